"""A two-node torchrun job. The nodes are network namespaces, each with its own server."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ferrow

HERE = Path(__file__).parent
IMAGES, IMAGE_BYTES, BUDGET = 160, 128 * 128 * 3 * 4, 24 << 20


def start_node(folder, number, hosts, cleanup):
    """With a copy of the images of its own, which has the same path and other times."""
    (folder / f"node-{number}" / "photos").mkdir(parents=True)
    for index in range(IMAGES):
        pixels = np.random.default_rng(index).integers(
            0, 100 + index % 2 * 150, (8, 8, 3), np.uint8
        )
        Image.fromarray(pixels).save(folder / f"node-{number}" / "photos" / f"{index:03}.jpg")
    (folder / "here").mkdir(exist_ok=True)
    mount = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" here && cd here && exec "$@"']
    address, *enter = hosts[number]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
    torchrun += [f"--rdzv-endpoint={hosts[0][0]}:29400", "--rdzv-backend=c10d"]
    torchrun += [f"--rdzv-conf=is_host={number == 0}", f"--local-addr={address}"]
    environment = os.environ | {
        "FERROW_DIR": cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ferrow-")),
        "FERROW_MEMORY": str(BUDGET),
        "GLOO_SOCKET_IFNAME": "eth0",
        "OMP_NUM_THREADS": "1",
        # Or else a restarted group may find the addresses that the last one left in the store.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    line = [*enter, *mount, f"node-{number}", *torchrun, HERE / "torchrun_job.py", folder]
    return subprocess.Popen(line, env=environment, cwd=folder)


def test_two_nodes_train_on_more_than_either_holds_through_a_restart_and_a_death(tmp_path):
    assert IMAGES * IMAGE_BYTES > BUDGET
    script, pipe = HERE.parents[2] / "ci" / "hosts.sh", subprocess.PIPE
    # The hosts end with the script's input, and so does all that runs on them.
    with (
        ExitStack() as cleanup,
        subprocess.Popen([script, "2"], stdin=pipe, stdout=pipe, text=True) as network,
    ):
        hosts = [network.stdout.readline().split() for _ in range(2)]
        nodes = [start_node(tmp_path, number, hosts, cleanup) for number in range(2)]
        assert [node.wait(timeout=400) for node in nodes] == [0, 0]
    cold, warm, killed, plain = map(json.loads, (tmp_path / "reports").read_text().splitlines())

    assert sorted(cold["decoded"].values()) == [1] * (IMAGES - 8) + [1 + 2 * 2] * 8

    assert [it["pid"] for it in warm["servers"]] == [it["pid"] for it in cold["servers"]]
    assert len(warm["servers"]) == 2 and list(warm["decoded"].values()) == [2 * 2] * 8
    assert warm["stream"] == list(range(30))

    assert killed["losses"] == warm["losses"] == plain["losses"]
    assert IMAGES / 4 < len(killed["decoded"]) < IMAGES * 3 / 4
    (warning,) = killed["warnings"]
    assert f"computing the rows of the server {warm['servers'][-1]['address']}" in warning


def test_the_same_script_runs_without_a_launcher_but_not_before_its_group_is_made(monkeypatch):
    assert list(ferrow.cached(range(3), pool=True)) == [0, 1, 2]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        ferrow.cached(range(3), pool=True)
