import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "fashion_mnist.py"
FLAGS = ["--rows=4000", "--epochs=3", "--batch=32"]


def epochs(said):
    """The rows and the accuracy of each."""
    return [(int(rows), float(it)) for rows, it in re.findall(r"(\d+) rows .* accuracy (.*)", said)]


@pytest.mark.parametrize("has_files", [False, True], ids=["arrays", "JPEG files"])
def test_the_loader_reaches_a_dataloaders_accuracy(
    has_files, tmp_path, monkeypatch, capsys, caplog
):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *FLAGS, *flags, *photos])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return epochs(capsys.readouterr().out)

    photos = [f"--photos={tmp_path}"] if has_files else []
    images = runpy.run_path(str(EXAMPLE))["FashionMnist"](Path("/usr/share/datasets/fashion-mnist"))
    for index in range(4000 if has_files else 0):
        image, label = images[index]
        (tmp_path / str(label)).mkdir(exist_ok=True)
        image.save(tmp_path / f"{label}/{index}.jpg")

    theirs, ours = run("--no-cache"), run()
    assert max(it for _, it in ours) > max(it for _, it in theirs) - 0.04 > 0.65
    assert run() == ours and "in Python" not in caplog.text


def test_three_ranks_go_on_from_the_middle_of_an_epoch_of_two(tmp_path):
    def run(ranks, *flags):
        line = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        line += ["--standalone", "--local-addr=127.0.0.1", EXAMPLE, *FLAGS, "--checkpoint=run.pt"]
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(
            [*line, *flags],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        return epochs(done.stdout)

    assert [rows for rows, _ in run(2, "--stop-after=70")] == [1800, 13 * 32]
    (rest, _), (whole, accuracy) = run(3)
    assert (rest, whole) == (-(-(3600 - 2 * 13 * 32) // 3), 1200) and accuracy > 0.65
