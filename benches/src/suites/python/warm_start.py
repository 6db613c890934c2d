"""Times `ferrow.cached` on a full cache whose rows have each read a file of their own."""

import multiprocessing
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import hear, private_server, tell
from torch.utils.data import Dataset

import ferrow

FILES_A_FOLDER = 1000
PROBE_ROWS = 16


class Labelled(Dataset[tuple[bytes, int]]):
    """Holds what an `ImageFolder` does."""

    def __init__(self, root: str, count: int) -> None:
        labels = [index // FILES_A_FOLDER for index in range(count)]
        self.samples = [(f"{root}/{it}/{index:07}.txt", it) for index, it in enumerate(labels)]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        path, label = self.samples[index]
        with open(path, "rb") as file:
            return file.read(), label


def fill(rows: Labelled) -> float:
    for path, _ in rows.samples[::FILES_A_FOLDER]:
        Path(path).parent.mkdir()
    for path, _ in rows.samples:
        os.mknod(path)
    ferrow.cached(rows).warm(num_workers=2, batch_size=1024)
    return 0


def start(rows: Labelled) -> float:
    started = time.perf_counter()
    cache = ferrow.cached(rows).cache
    seconds = time.perf_counter() - started
    assert cache is not None and len(cache) == len(rows), "the start was cold"
    return seconds


def stat(rows: Labelled) -> float:
    paths = [path for path, _ in rows.samples]
    started = time.perf_counter()
    deque(map(os.stat, paths), 0)
    return time.perf_counter() - started


def probe(rows: Labelled) -> float:
    started = time.perf_counter()
    deque(map(rows.__getitem__, range(PROBE_ROWS)), 0)
    return time.perf_counter() - started


def run(work: Callable[[Labelled], float], root: str, count: int) -> float:
    return work(Labelled(root, count))


def main() -> None:
    """Each request names the work, which a process does that has not used Ferrow yet."""
    count, fork = hear(), multiprocessing.get_context("fork")
    with private_server(), tempfile.TemporaryDirectory() as root:

        def in_new_process(work: Callable[[Labelled], float]) -> float:
            with ProcessPoolExecutor(1, fork) as process:
                return process.submit(run, work, root, count).result()

        in_new_process(fill)
        tell("ready")
        while name := hear():
            tell(in_new_process({"start": start, "stat": stat, "probe": probe}[name]))


if __name__ == "__main__":
    main()
