"""`ferrow.cached` across workers and jobs, and when processes die or memory runs out."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from conftest import command
from ramps import PROBES, Ramps, firsts
from torch.utils.data import DataLoader

import ferrow

FORK = multiprocessing.get_context("fork")


def kill(process):
    os.kill(process, signal.SIGKILL)
    while command("cache", "info", check=False).returncode == 0:
        pass


def server_of(train):
    return train.cache.stats()["servers"][0]["pid"]


def run_jobs(count, job, *arguments):
    with ProcessPoolExecutor(count, FORK) as pool:
        jobs = [pool.submit(job, *arguments) for _ in range(count)]
        return [job.result(timeout=100) for job in jobs]


@pytest.fixture
def said(tmp_path):
    """The warnings of this process and of those that it forks."""
    path = tmp_path / "warnings"
    path.touch()

    def note(message, category, *_):
        if category is ferrow.CacheWarning:
            with open(path, "a") as file:
                print(message, file=file)

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        yield lambda: path.read_text().splitlines()


@pytest.mark.parametrize(
    ("method", "persistent"),
    [("fork", False), ("fork", True), ("spawn", True), ("forkserver", True)],
)
def test_workers_share_rows_however_they_start(method, persistent, tmp_path):
    FORK.set_forkserver_preload(["ramps"])
    ramps = Ramps(tmp_path)
    ramps.log.shared = (
        multiprocessing.get_context(method).Value("q"),
        torch.zeros(1).share_memory_(),
    )
    train = ferrow.cached(ramps)
    loading = {"multiprocessing_context": method, "persistent_workers": persistent}
    loader = DataLoader(
        train, 8, shuffle=True, num_workers=1 if method == "spawn" else 2, **loading
    )
    assert firsts(loader) == firsts(loader) == firsts(train) == list(range(40))
    assert train.log.take().total() == 40 + PROBES


def cold_job(folder):
    return firsts(ferrow.cached(Ramps(folder, rows=400)))


def test_eight_cold_jobs_compute_each_row_once(tmp_path):
    assert run_jobs(8, cold_job, tmp_path) == [list(range(400))] * 8
    counts = Ramps(tmp_path).log.take()
    assert sorted(counts.values()) == [1] * (400 - 8) + [1 + PROBES] * 8


class Stalls(Ramps):
    """Never finishes row 13 in a process that is called "filler"."""

    def __init__(self, folder):
        super().__init__(folder)
        self.stalled = FORK.Event()

    def __getitem__(self, index):
        if index == 13 and multiprocessing.current_process().name == "filler":
            self.stalled.set()
            signal.pause()
        return super().__getitem__(index)


def stalled_filler(train):
    filler = FORK.Process(target=firsts, args=[train], name="filler", daemon=True)
    filler.start()
    assert train.stalled.wait(60)
    return filler


def test_the_rows_of_a_killed_filler_are_taken_over(tmp_path, said):
    train = ferrow.cached(Stalls(tmp_path))
    filler = stalled_filler(train)
    batches = iter(DataLoader(train, 8, num_workers=2))
    next(batches)
    filler.kill()
    assert [label for _, labels in batches for label in labels] == list(range(8, 40))
    assert len(train.cache) == 40 and not said()


def test_a_job_starts_after_the_filler_and_the_server_were_killed(tmp_path, said):
    train = ferrow.cached(Stalls(tmp_path))
    stalled_filler(train).kill()
    kill(server_of(train))
    train = ferrow.cached(Stalls(tmp_path))
    assert firsts(train) == list(range(40))
    assert len(train.cache) == 40 and not said()


@pytest.mark.parametrize("workers", [0, 2])
def test_training_goes_on_with_one_warning_when_the_server_dies(workers, tmp_path, said):
    train = ferrow.cached(Ramps(tmp_path, rows=200))
    loader, seen = DataLoader(train, 8, num_workers=workers), []
    for rows, _ in loader:
        seen += rows[:, 0].tolist()
        if len(seen) == 16:
            kill(server_of(train))
    assert seen == firsts(loader) == list(range(200))
    assert len(said()) == 1 and "'Ramps' goes on by computing its rows" in said()[0]


def test_it_says_at_once_what_share_will_fit(tmp_path, monkeypatch, said):
    monkeypatch.setenv("FERROW_MEMORY", "16MiB")
    train = ferrow.cached(Ramps(tmp_path, rows=320, width=32 << 10))
    share = int(re.search(r"needs about 40\S* MiB .* about (\d+)% of its rows", said()[0])[1])
    assert firsts(train, num_workers=2) == list(range(320))
    train.log.take()
    assert firsts(train, shuffle=True) == list(range(320))
    assert 100 - train.log.take().total() * 100 / 320 == pytest.approx(share, abs=6)
    assert len(said()) == 1


def test_training_goes_on_with_one_warning_when_the_server_fills_up(tmp_path, monkeypatch, said):
    monkeypatch.setenv("FERROW_MEMORY", "16MiB")
    train = ferrow.cached(Ramps(tmp_path, rows=160, width=16 << 10))
    other = ferrow.Cache("other")
    other.put(0, bytes(8 << 20))
    assert not said()
    for _ in range(2):
        assert firsts(train, num_workers=2) == list(range(160))
    assert len(said()) == 1 and "the memory budget of 16" in said()[0]


def test_rows_outlive_the_server_and_damaged_ones_are_computed_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FERROW_SPILL_DIR", str(tmp_path / "spill"))
    ramps = Ramps(tmp_path, width=1024)

    def restarted_job():
        assert firsts(ferrow.cached(ramps)) == list(range(40))
        command("cache", "stop")
        return ramps.log.take().total() - PROBES

    assert [restarted_job(), restarted_job()] == [40, 0]
    rows = max((tmp_path / "spill").glob("*.rows"), key=lambda it: b"inputs" not in it.read_bytes())
    os.truncate(rows, 20 * 4096)
    assert 0 < restarted_job() <= 40


def pss(process, kind):
    rollup = Path(f"/proc/{process}/smaps_rollup").read_text()
    return int(re.search(rf"Pss_{kind}: +(\d+)", rollup)[1]) << 10


def reading_rank(folder, everyone):
    train = ferrow.cached(Ramps(folder, rows=1024, width=16 << 10))
    loader = DataLoader(train, 4, True, num_workers=2, persistent_workers=True, collate_fn=len)
    sum(loader)
    processes = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    everyone.wait()
    shared = sum(pss(process, "Shmem") for process in processes)
    server = server_of(train)
    of_server = pss(server, "Shmem") + pss(server, "Anon")
    everyone.wait()
    return shared, of_server


def test_four_ranks_with_two_workers_each_hold_one_copy(tmp_path):
    with FORK.Manager() as manager:
        ranks = run_jobs(4, reading_rank, tmp_path, manager.Barrier(4, timeout=100))
    shared = sum(shared for shared, _ in ranks)
    assert shared > 32 << 20, "the workers read the rows in place"
    assert 1 <= (shared + ranks[0][1]) / (64 << 20) < 1.4


SCRIPT = """
import ferrow, knobs
WORDS = {"ant", "bee", "cat", "dog"}
class Rows:
    def __len__(self): return 100
    def __getitem__(self, index):
        print("computed")
        return knobs.VALUE if index == 13 and "ant" in WORDS else 0
print("row", list(ferrow.cached(Rows()))[13])
"""


def test_a_rerun_finds_its_rows_until_an_imported_constant_changes(tmp_path):
    def run(value, seed):
        (tmp_path / "knobs.py").write_text(f"VALUE = {value}")
        environment = os.environ | {"PYTHONHASHSEED": seed}
        line = [sys.executable, "-B", tmp_path / "train.py"]
        lines = subprocess.check_output(line, env=environment, text=True).splitlines()
        return lines[-1], lines.count("computed")

    (tmp_path / "train.py").write_text(SCRIPT)
    assert run(1, seed="1") == ("row 1", 100)
    assert run(1, seed="2") == ("row 1", 0)
    assert run(2, seed="2") == ("row 2", 100)


SPAWNING = """
import ferrow, multiprocessing, numpy
SETTINGS = {"scale": numpy.array(1)}
class Rows:
    def __len__(self): return 100
    def __getitem__(self, index): return index * SETTINGS["scale"]
if __name__ == "__main__":
    SETTINGS["scale"] = numpy.array(2)
    train = ferrow.cached(Rows())
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(sum, [train]), sum(train))
"""


def test_a_spawned_worker_whose_globals_differ_keeps_its_rows_apart(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNING)
    assert subprocess.check_output([sys.executable, tmp_path / "train.py"]) == b"4950 9900\n"
