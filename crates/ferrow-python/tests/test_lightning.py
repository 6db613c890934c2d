"""Whole runs of a Lightning script, which starts its second rank itself."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from conftest import command
from PIL import Image
from ramps import PROBES

JOB = Path(__file__).parent / "lightning_job.py"
ROWS, RANKS = 12, 2


class Run(NamedTuple):
    losses: list
    #: Apart from the probes.
    decoded: int
    said: str


@pytest.fixture
def run(photos, tmp_path):
    def run(*flags):
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        line = [sys.executable, JOB, photos, *flags]
        done = subprocess.run(
            line, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        losses = [json.loads((tmp_path / f"losses-{it}.json").read_text()) for it in range(RANKS)]
        decoded = len((tmp_path / "decoded.txt").read_text().splitlines())
        (tmp_path / "decoded.txt").unlink()
        return Run(losses, decoded - RANKS * PROBES, done.stderr)

    return run


def test_runs_share_one_cache_until_a_photo_is_edited(run, photos):
    assert run("--cached", "--lr=0.2").decoded == ROWS
    before = run("--cached")
    assert before.decoded == 0
    assert len(json.loads(command("cache", "list", "--json").stdout)) == 1

    Image.new("RGB", (30, 20), "red").save(photos / "dog" / "3.jpg")
    after = run("--cached")
    assert after.decoded == ROWS and "dog/3.jpg changed" in after.said
    assert before.losses != after.losses == run().losses


def test_the_ranks_of_one_run_share_the_rows_that_no_later_run_can_check(run):
    confined = run("--cached", "--socket")
    assert confined.decoded == ROWS and "version=" in confined.said
