"""Filling a cache: each row once, whatever happens to the rows or to the server."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import command
from ramps import PROBES, Calls, Ramps

import ferrow
from ferrow import _native


def test_each_row_is_computed_once_among_many_threads(tmp_path):
    ramps = Ramps(tmp_path, rows=300)
    wrappers = [ferrow.cached(ramps) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(lambda it: it.__getitems__([*range(300), 0]), wrappers))
    assert [[label for _, label in batch] for batch in batches] == [[*range(300), 0]] * 4
    assert ramps.log.take().total() == 300 + 4 * PROBES


def test_a_computed_row_is_a_copy_too():
    source = np.zeros(3)
    assert not np.shares_memory(ferrow.cached([source])[0], source)


@pytest.mark.parametrize("error", [ZeroDivisionError, ferrow.ServerGone])
def test_a_failure_to_compute_passes_through_and_keeps_the_earlier_rows(error):
    def row(index):
        if index == 3:
            raise error("of this row")

    train = ferrow.cached(Calls(row))
    with pytest.raises(error, match="of this row"):
        train.__getitems__([1, 2, 3, 4])
    assert [index in train.cache for index in (1, 2, 3, 4)] == [True, True, False, False]


def test_a_server_that_stops_in_mid_batch_costs_no_row_twice():
    computed = []

    def row(index):
        computed.append(index)
        if index == 3:
            command("cache", "stop")
        return index

    train = ferrow.cached(Calls(row), "rows", version=1)
    assert train[1] == 1
    with pytest.warns(ferrow.CacheWarning, match="goes on by computing its rows"):
        assert train.__getitems__([1, 2, 3, 4]) == computed == [1, 2, 3, 4]


def test_a_build_that_fails_is_taken_over_by_one_waiter():
    attempts = []

    def rows():
        attempts.append(None)
        yield from range(50)
        if len(attempts) == 1:
            raise OSError("the source broke")

    with ThreadPoolExecutor(4) as threads:
        builds = [threads.submit(_native.Caches("rows").build, "v1", rows) for _ in range(4)]
    caches = [build.result() for build in builds if not build.exception()]
    assert [cache.get_batch(range(len(cache))).tolist() for cache in caches] == [[*range(50)]] * 3
    assert len(attempts) == 2
    assert caches[0].stats()["state"] == "ready"
