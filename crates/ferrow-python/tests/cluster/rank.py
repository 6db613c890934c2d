"""Usage: rank.py PART [VICTIM]. One rank of a job, under whichever launcher."""

import ctypes
import os
import signal
import sys

import ferrow

part, victim = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else None
is_victim = int(os.environ.get("PMIX_RANK") or os.environ.get("PMI_RANK", -1)) == victim


def start_mpi():
    mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
    assert mpi.MPI_Init(None, None) == 0
    return mpi


def sum_by_mpi(mpi, own):
    kind, plus, world = (
        ctypes.byref(ctypes.c_char.in_dll(mpi, f"ompi_mpi_{name}"))
        for name in ("int", "op_sum", "comm_world")
    )
    total = ctypes.c_int()
    mpi.MPI_Allreduce(ctypes.byref(ctypes.c_int(own)), ctypes.byref(total), 1, kind, plus, world)
    return total.value


if is_victim and part == "before":
    sys.exit(3)
if is_victim and part == "late":
    # It comes once another rank has asked Slurm whether it lives.
    ask = ["scontrol", "--oneliner", "show", "step", os.environ["SLURM_JOB_ID"]]
    while os.popen(" ".join(ask)).read().count("Name=ferrow-join") == 0:
        pass

mpi = start_mpi() if part == "mpi first" else None
job = ferrow.Job()
mpi = start_mpi() if part == "mpi second" else mpi
job.send((job.rank + 1) % job.size, job.rank)
sender, message = job.recv(timeout=60)
assert message.value == sender == (job.rank - 1) % job.size
job.barrier()
if part == "after":
    if is_victim:
        os.kill(os.getpid(), signal.SIGKILL)
    job.recv()
rank, size = job.rank, job.size
if part == "mpi second":
    assert sum_by_mpi(mpi, rank) == sum(range(size)) and mpi.MPI_Finalize() == 0
    job.barrier()
if part == "mpi first":
    del job
    assert sum_by_mpi(mpi, rank) == sum(range(size)) and mpi.MPI_Finalize() == 0
os.write(1, f"rank {rank} of {size} is done\n".encode())
