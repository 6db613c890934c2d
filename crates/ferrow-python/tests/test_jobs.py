"""`ferrow.Job`, and jobs that outlive a rank."""

import sys

import pytest
from conftest import command

import ferrow

PRELUDE = """
import asyncio, os, ferrow, numpy as np
restarts = int(os.environ.get("FERROW_RESTARTS", 0))
if os.environ["FERROW_RANK"] == "2" and os.environ.get("EARLY") and not restarts:
    os._exit(3)
job = ferrow.Job()
"""


def run(program, *flags):
    done = command("run", "-n3", *flags, sys.executable, "-c", PRELUDE + program, check=False)
    return done.returncode, sorted(done.stdout.splitlines()), done.stderr


def test_ranks_exchange_arrays_and_read_each_others_memory():
    status, lines, errors = run("""
right = (job.rank + 1) % job.size
region = job.endpoint.register(4)
region.array[:] = job.rank
job.put("region", region.handle)
job.barrier()
job.send(right, np.full(2, job.rank))
left, message = asyncio.run(job.recv_async())
print(job.rank, left, message.value, job.peer(right).read(job.get(right, "region"), 0, 1)[0])
job.barrier()
""")
    assert (status, lines) == (0, ["0 2 [2 2] 1", "1 0 [0 0] 2", "2 1 [1 1] 0"]), errors


def test_the_others_are_told_of_a_death_and_go_on():
    status, lines, errors = run(
        """
if job.rank == 2:
    for rank in (0, 1):
        job.peer(rank).call("bye", timeout=60)
    os.kill(os.getpid(), 9)
while (event := job.endpoint.incoming(60))[0] != "ended":
    event[0] == "call" and event[2].reply("")
job.barrier()
job.send(1 - job.rank, "still here")
print(job.rank_of(event[1]), event[2].is_closed, job.lost_ranks(), job.recv(60)[1].value)
job.barrier()
""",
        "--restart=0",
    )
    assert (status, lines) == (137, ["2 False [2] still here"] * 2), errors
    assert "rank 2 was killed" in errors and "went on without it" in errors


@pytest.mark.parametrize("death", ["os.kill(os.getpid(), 9)", "raise SystemExit(1)"])
def test_a_restarted_rank_joins_again_with_all_that_was_put(death):
    status, lines, errors = run(
        f"""
if not restarts:
    job.put("word", b"from %d" % job.rank)
    job.barrier()
if job.rank == 2:
    job.peer(0).call(restarts, timeout=60)
    if restarts < 2:
        {death}
    print(job.get(1, "word"), job.recv(60)[1].value)
if job.rank == 0:
    for _ in range(3):
        (call := job.endpoint.recv_call(60)).reply("")
        print("run", call.request.value)
    job.send(2, "welcome back")
job.barrier()
""",
        "--restart=2",
    )
    assert (status, lines) == (0, ["b'from 1' welcome back", "run 0", "run 1", "run 2"]), errors
    assert errors.count("is started again") == 2


def test_a_rank_that_dies_before_the_others_have_joined_is_waited_for(monkeypatch):
    monkeypatch.setenv("EARLY", "1")
    assert run("job.barrier(); print(restarts)", "--restart=1")[:2] == (0, ["0", "0", "1"])
    status, _, errors = run("")
    assert status == 3 and "rank 2 exited with status 3, which ended the job" in errors


def test_outside_a_launcher_there_is_no_job():
    with pytest.raises(ferrow.JobFailed, match="ferrow run"):
        ferrow.Job()
