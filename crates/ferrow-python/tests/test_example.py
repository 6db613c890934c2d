import re
import runpy
import sys
from pathlib import Path

from ramps import PROBES

EXAMPLE = Path(__file__).parents[1] / "examples" / "fashion_mnist.py"


def test_the_loss_is_the_same_and_a_second_run_decodes_only_the_probes(monkeypatch, capsys):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, "--rows=2048", "--epochs=2", *flags])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        said = capsys.readouterr().out
        losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", said)]
        return losses, int(re.search(r"decoded (\d+)", said)[1])

    losses, decoded = run("--no-cache")
    assert losses[1] < losses[0] and decoded == 2 * 2048
    assert run() == (losses, 2048 + PROBES)
    assert run() == (losses, PROBES)
