"""Jobs and training under a real Slurm and Open MPI, on the three nodes of `ci/slurm.sh`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[4]
RANK = [sys.executable, Path(__file__).with_name("rank.py")]
EXAMPLES = ROOT / "crates/ferrow-python/examples"
# The first node gets ranks 0, 1 and 4, and so two daemons. Rank 3 is alone on its node.
FIVE = ["--nodes=3", "--ntasks=5", "--distribution=plane=2"]
LAUNCHERS = {
    "pmi2": ["srun", "--mpi=pmi2", *FIVE],
    "pmix": ["srun", "--mpi=pmix", *FIVE],
    "mpirun": ["salloc", *FIVE, "mpirun.openmpi", "--allow-run-as-root", "--bind-to", "none"],
}


def on_cluster(*command, cwd=None, **variables):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "OMPI_MCA_pml": "ob1"} | variables
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    line = [ROOT / "ci/slurm.sh", *command]
    done = subprocess.run(line, cwd=cwd, env=variables, text=True, timeout=400, **streams)
    return done.returncode, done.stdout


def succeeds(*command):
    status, said = on_cluster(*command)
    assert status == 0 and said.count("of 5 is done") == 5, said


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_job_spans_the_nodes(launcher):
    succeeds(*LAUNCHERS[launcher], *RANK, "ring")


@pytest.mark.parametrize("part", ["mpi first", "mpi second"])
@pytest.mark.parametrize("launcher", ["pmix", "mpirun"])
def test_mpi_works_in_the_same_process_whichever_starts_and_ends_first(launcher, part):
    succeeds(*LAUNCHERS[launcher], *RANK, part)


@pytest.mark.parametrize("victim", ["1", "3"])
@pytest.mark.parametrize("launcher", ["pmi2", "pmix"])
def test_a_rank_that_dies_before_it_joins_ends_the_job_and_is_named(launcher, victim):
    status, said = on_cluster(*LAUNCHERS[launcher], *RANK, "before", victim)
    assert status != 0 and f"rank {victim} has ended without joining" in said, said


def test_a_rank_that_is_only_late_is_waited_for():
    succeeds(*LAUNCHERS["pmi2"], *RANK, "late", "3")


@pytest.mark.parametrize("victim", ["0", "1", "3"])
def test_a_rank_that_is_killed_later_is_named_by_all_though_slurm_lets_them_run(victim):
    status, said = on_cluster(*LAUNCHERS["pmi2"], *RANK, "after", victim)
    failures = re.findall(r"JobFailed: .*", said)
    assert status != 0 and len(failures) == 4, said
    assert any(re.search(rf"ranks? {victim}\b", it) for it in failures), said


def test_a_missing_interface_or_library_is_named():
    status, said = on_cluster("srun", "--mpi=none", *FIVE, *RANK, "ring")
    assert status != 0 and "give it --mpi=pmix or --mpi=pmi2" in said, said
    status, said = on_cluster(*LAUNCHERS["pmix"], *RANK, "ring", FERROW_PMIX="/no/libpmix.so")
    assert status != 0 and "set FERROW_PMIX" in said, said


def test_the_sample_script_trains_on_a_pool_and_the_local_order_spares_the_network(tmp_path):
    def train(*flags):
        # node-2 runs neither srun nor the store.
        count = "srun --nodelist=node-2 cat /proc/net/dev"
        script = f'sbatch --wait --output=out "$@" && cat out && {count}'
        job = [EXAMPLES / "train.sbatch", Path(__file__).with_name("epochs.py"), *flags]
        status, said = on_cluster("bash", "-c", script, "bash", *job, cwd=tmp_path)
        assert status == 0 and "every row came once" in said, said + (tmp_path / "out").read_text()
        return int(re.search(r"eth0: *(\d+)", said)[1])

    row_bytes, rows, epochs = 16 << 10, 3000, 3
    read = row_bytes * rows * epochs / 3
    assert train("local") < 0.1 * read and train("usual") > 0.6 * read
