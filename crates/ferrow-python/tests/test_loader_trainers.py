import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

JOB = Path(__file__).with_name("trainers_job.py")


@pytest.mark.parametrize("trainer", ["lightning", "accelerate"])
def test_a_trainers_ranks_share_each_epoch_and_resume_in_its_middle(trainer, tmp_path):
    line = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    line += ["--local-addr=127.0.0.1", JOB, trainer]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        line, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((tmp_path / f"seen-{rank}.json").read_text()) for rank in range(2)]
    orders = [ranks[0][f"whole {epoch}"] + ranks[1][f"whole {epoch}"] for epoch in range(3)]
    assert all(sorted(it) == list(range(24)) for it in orders) and len(set(map(tuple, orders))) == 3
    for seen in ranks:
        assert (seen["resumed 1"], seen["resumed 2"]) == (seen["whole 1"][6:], seen["whole 2"])
