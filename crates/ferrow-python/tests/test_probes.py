"""Probes leave no trace in the caller, and find what must not be cached by trying."""

import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from ramps import Calls, Log
from torch import initial_seed
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import ferrow

pytestmark = pytest.mark.filterwarnings("error::ferrow.CacheWarning")


def test_probes_start_no_thread_print_nothing_and_move_no_file(tmp_path, capfd):
    (tmp_path / "rows").write_bytes(bytes(range(40)))
    pool, threads = ThreadPoolExecutor(2), threading.active_count()
    ferrow.Cache("starts the server")
    capfd.readouterr()
    with open(tmp_path / "rows", "rb", buffering=0) as file:

        def row(index):
            print("computed", flush=True)
            file.seek(index)
            return sum(pool.map(abs, file.read(1)))

        train = ferrow.cached(Calls(row))
        assert (file.tell(), threading.active_count(), capfd.readouterr()) == (0, threads, ("", ""))
        assert list(DataLoader(train, None, num_workers=1, timeout=60)) == list(range(40))
        assert len(train.cache) == 40


def test_probes_send_nothing_through_a_connection_of_the_caller():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        with pytest.warns(ferrow.CacheWarning, match="cannot be probed.*BrokenPipeError.*version="):
            train = ferrow.cached(Calls(lambda index: ours.send(bytes([index]))))
        assert train[13] == 1 and theirs.recv(100) == bytes([13])


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [(lambda: threading.Event().wait(), "a row took over"), (lambda: os._exit(1), "died")],
)
def test_what_hangs_or_dies_in_a_fork_is_cached_only_on_request(mishap, cause, monkeypatch):
    monkeypatch.setattr("ferrow._inputs.fork.DEADLINE_SECONDS", 1)
    parent = os.getpid()
    dataset = Calls(lambda index: index if os.getpid() == parent else mishap())
    with pytest.warns(ferrow.CacheWarning, match=f"cannot be probed: .*{cause}"):
        train = ferrow.cached(dataset)
    assert list(train) == list(range(40)) and train.cache is None
    for request in ({"name": "rows", "version": 1}, {"allow_random": True}):
        train = ferrow.cached(dataset, **request)
        assert list(train) == list(range(40)) and len(train.cache) == 40


def test_a_forked_worker_leaves_the_generators_of_cuda_alone(monkeypatch):
    class Generator:
        """As PyTorch's, which cannot be read after a fork."""

        initial_seed = set_state = None

        def get_state(self):
            assert os.getpid() == parent
            return torch.zeros(1)

    parent = os.getpid()
    monkeypatch.setattr(torch.cuda, "default_generators", (Generator(),))
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: os.getpid() != parent)
    train = ferrow.cached(Calls(abs))
    assert list(DataLoader(train, None, num_workers=1)) == list(range(40))
    assert len(train.cache) == 40


def rarely(seed):
    return np.random.default_rng(seed).random() < 1e-9


SURROUNDINGS = {
    "seed": lambda index: initial_seed() + index,
    "worker": lambda _: worker.id if (worker := get_worker_info()) else 0,
    "process": lambda _: os.getpid(),
    "time": lambda _: int(time.time() / 60),
    "rarely the seed": lambda index: rarely([torch.initial_seed(), index]),
    "rarely the worker's seed": lambda _: rarely(it.seed if (it := get_worker_info()) else 0),
    "rarely no seed": lambda _: rarely(None),
}


@pytest.mark.parametrize("pin", [{}, {"name": "rows", "version": 1}])
@pytest.mark.parametrize("row", SURROUNDINGS.values(), ids=SURROUNDINGS)
def test_a_row_that_depends_on_its_surroundings_is_not_cached(row, pin):
    with pytest.warns(ferrow.CacheWarning, match="its rows are random"):
        assert ferrow.cached(Calls(row), **pin).cache is None


def test_a_legacy_generator_that_is_seeded_by_the_index_is_not_random():
    train = ferrow.cached(Calls(lambda index: np.random.RandomState(index).rand()))
    assert train[3] == np.random.RandomState(3).rand() and 3 in train.cache


def test_a_row_that_is_not_exactly_repeatable_is_cached_under_a_version():
    dataset = Calls(lambda _: time.perf_counter_ns())
    with pytest.warns(ferrow.CacheWarning, match="not exactly repeatable.*version="):
        assert ferrow.cached(dataset).cache is None
    assert len({ferrow.cached(dataset, "rows", version=1)[3] for _ in range(2)}) == 1


class Shuffles(IterableDataset):
    def __init__(self, seed):
        self.seed, self.epoch = seed, 0

    def __iter__(self):
        yield from np.random.default_rng([self.seed(), self.epoch]).permutation(30).tolist()


@pytest.mark.parametrize(
    "seed", [initial_seed, os.getpid, lambda: it.seed if (it := get_worker_info()) else 0]
)
def test_a_stream_that_depends_on_its_surroundings_is_refused(seed):
    with pytest.raises(ValueError, match="allow_random=True"):
        ferrow.cached(Shuffles(seed))


def test_a_stream_follows_its_epoch_and_its_files(tmp_path):
    (tmp_path / "seed").write_text("1")
    stream = Shuffles(lambda: int(Path(tmp_path, "seed").read_text()))
    train = ferrow.cached(stream)
    for train.epoch in range(3):
        assert list(train) == list(stream)
    (tmp_path / "seed").write_text("2")
    assert list(ferrow.cached(stream)) == list(stream)


class Queries:
    def __init__(self, folder):
        self.batches = Log(folder)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index

    def __getitems__(self, indices):
        self.batches.add(len(indices))
        return list(indices)


def test_misses_go_through_the_data_sets_own_batches(tmp_path):
    train = ferrow.cached(Queries(tmp_path))
    train.batches.take()
    assert train[1] == 1
    assert torch.cat(list(DataLoader(train, 20))).tolist() == list(range(40))
    assert train.batches.take() == {1: 1, 19: 1, 20: 1}


def pad(batch):
    width = max(map(len, batch["ids"]))
    return {"ids": [torch.tensor(ids + [0] * (width - len(ids))) for ids in batch["ids"]]}


def test_a_row_that_depends_on_its_batch_is_not_cached():
    table = datasets.Dataset.from_dict({"ids": [[1] * (1 + i % 7) for i in range(40)]})
    table = table.with_transform(pad)
    with pytest.warns(ferrow.CacheWarning, match="a row depends on its batch"):
        train = ferrow.cached(table)
    torch.testing.assert_close(list(DataLoader(train, 4)), list(DataLoader(table, 4)))
    assert ferrow.cached(table, allow_random=True).cache is not None


def test_a_batch_that_comes_collated_passes_through():
    class Collates(Calls):
        def __getitems__(self, indices):
            return torch.tensor(indices)

    with pytest.warns(ferrow.CacheWarning, match="does not give a list of rows"):
        train = ferrow.cached(Collates(abs))
    assert next(iter(DataLoader(train, 4, collate_fn=lambda it: it))).tolist() == [0, 1, 2, 3]
