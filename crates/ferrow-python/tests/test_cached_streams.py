"""`ferrow.cached` on iterable data sets."""

import gc
import json
import os
import random

import datasets
import pytest
import torch
from conftest import command
from datasets.distributed import split_dataset_by_node
from ramps import PROBES, Log, firsts
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import ferrow


class Sharding(IterableDataset):
    """Splits itself among ranks and workers, and gives one buffer again and again."""

    def __init__(self, folder, rows=30):
        self.log, self.rows = Log(folder), rows

    def __iter__(self):
        rows = range(self.rows)[int(os.getenv("RANK", "0")) :: int(os.getenv("WORLD_SIZE", "1"))]
        if worker := get_worker_info():
            rows = rows[worker.id :: worker.num_workers]
        buffer = torch.zeros(2)
        for index in rows:
            self.log.add(index)
            yield buffer.fill_(index), index


def test_it_is_read_once_and_whole_and_then_has_indices(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    stream = Sharding(tmp_path)
    train = ferrow.cached(stream)
    assert len(train) == 30 and train[-1][1] == 29 and os.environ["RANK"] == "1"
    assert firsts(train, shuffle=True, num_workers=2) == list(range(30))
    assert stream.log.take().total() == 30 + PROBES
    assert firsts(ferrow.cached(Sharding(tmp_path))) == list(range(30))
    assert stream.log.take().total() == PROBES
    assert len(ferrow.cached(Sharding(tmp_path, rows=31))) == 31


class WrapsInWorker(IterableDataset):
    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        yield len(ferrow.cached(Sharding(self.folder))), get_worker_info().id


def test_a_worker_that_builds_it_reads_more_than_its_shard(tmp_path):
    loader = DataLoader(WrapsInWorker(tmp_path), None, num_workers=2)
    assert list(loader) == [[30, 0], [30, 1]]


@pytest.mark.filterwarnings("error::ferrow.CacheWarning")
def test_one_that_was_made_for_one_rank_is_refused():
    stream = datasets.Dataset.from_dict({"a": range(20)}).to_iterable_dataset(2)
    assert list(ferrow.cached(stream)) == [{"a": a} for a in range(20)]
    with pytest.raises(ValueError, match="world_size=2, so it gives one rank's share"):
        ferrow.cached(split_dataset_by_node(stream, rank=0, world_size=2))


def test_generators_that_begin_alike_are_told_apart():
    for length in (0, 20, 21):
        assert list(ferrow.cached(index for index in range(length))) == list(range(length))


def test_short_generators_are_told_apart_even_if_they_may_be_random():
    for rows in ([0, 1], [0, 7, 14]):
        assert list(ferrow.cached((row for row in rows), allow_random=True)) == rows


def test_a_read_that_fails_keeps_nothing(monkeypatch):
    def rows():
        yield from range(20)
        yield int(os.getenv("LAST"))

    monkeypatch.setenv("LAST", "broken")
    with pytest.raises(ValueError, match="broken"):
        ferrow.cached(rows())
    monkeypatch.setenv("LAST", "20")
    assert list(ferrow.cached(rows())) == list(range(21))


def test_a_shuffled_one_is_refused_unless_that_is_allowed():
    def rows():
        yield from range(20)
        yield from random.sample(range(20, 30), 10)

    with pytest.raises(ValueError, match="Python's generator"):
        ferrow.cached(rows())
    with pytest.raises(ValueError, match="without a seed"):
        ferrow.cached(random.Random().random() for _ in range(20))
    assert sorted(ferrow.cached(rows(), allow_random=True)) == list(range(30))


def test_training_goes_on_when_its_cache_is_lost(tmp_path):
    train = ferrow.cached(Sharding(tmp_path))
    command("cache", "drop", "Sharding")
    with pytest.warns(ferrow.CacheWarning, match="a copy in each process"):
        assert firsts(train) == list(range(30))


def test_the_cache_of_an_earlier_pipeline_is_dropped_for_room(monkeypatch):
    monkeypatch.setenv("FERROW_MEMORY", "16MiB")
    for version in range(3):
        rows = (torch.full((250_000,), float(version)) for _ in range(10))
        train = ferrow.cached(rows, name="stream", version=str(version))
        assert train[9][0] == version
        del train
        gc.collect()
    listed = json.loads(command("cache", "list", "--json").stdout)
    assert [cache["rows"] for cache in listed] == [10]
