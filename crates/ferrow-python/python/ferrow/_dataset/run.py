"""Names a run, so that its ranks share the rows that no later run may use."""

import os
import secrets
import sys
from collections import Counter
from pathlib import Path

_OWN = secrets.token_hex(16)
_calls = Counter[str]()


def _renew() -> None:
    global _OWN
    _OWN = secrets.token_hex(16)


os.register_at_fork(after_in_child=_renew)


def next_run(name: str) -> str:
    """Each call of `ferrow.cached` is a run. Ranks make their calls in the same order."""
    _calls[name] += 1
    return f"{_job()} {_calls[name]}"


def _job() -> str:
    distributed, variables = sys.modules.get("torch.distributed"), os.environ
    is_worker = (torch := sys.modules.get("torch")) and torch.utils.data.get_worker_info()
    if (
        distributed
        and distributed.is_available()
        and distributed.is_initialized()
        and not is_worker
    ):
        # The first rank to get here names the job, and no rank waits for another.
        store = distributed.distributed_c10d._get_default_store()
        return str(store.compare_set("ferrow/run", "", _OWN).decode())
    if error_file := variables.get("TORCHELASTIC_ERROR_FILE"):
        # torchrun makes a folder with a random name for each attempt, and one in it for each rank.
        return str(Path(error_file).parent.parent)
    if variables.get("SLURM_STEP_NUM_TASKS", "1") != "1" and "SLURM_PTY_PORT" not in variables:
        return repr([variables.get(f"SLURM_{it}") for it in ("JOB_ID", "STEP_ID", "RESTART_COUNT")])
    return _OWN
