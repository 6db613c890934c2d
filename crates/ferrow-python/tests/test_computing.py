"""The native calls under `ferrow.cached`."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import command

import ferrow
from ferrow import _native


def test_each_row_is_computed_once_among_many_clients():
    computed = []

    def compute(id):
        computed.append(id)
        return id * 2

    def read(_):
        return _native.get_or_compute(ferrow.Cache("rows"), [*range(300), 0], compute)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(read, range(8))) == [([*range(0, 600, 2), 0], None)] * 8
    assert sorted(computed) == list(range(300))


def test_a_computed_row_is_a_copy_too():
    source = np.zeros(3)
    rows, _ = _native.get_or_compute(ferrow.Cache("rows"), [0], lambda _: source)
    assert not np.shares_memory(rows[0], source)


@pytest.mark.parametrize("error", [ZeroDivisionError(), ferrow.ServerGone("of another cache")])
def test_a_failure_to_compute_passes_through_and_keeps_the_earlier_rows(error):
    def compute(id):
        if id == 2:
            raise error

    cache = ferrow.Cache("rows")
    with pytest.raises(type(error)) as raised:
        _native.get_or_compute(cache, range(4), compute)
    assert raised.value is error
    assert _native.get_present(cache, range(4)) == {0: None, 1: None}


def test_a_server_that_stops_in_mid_batch_costs_no_row_twice():
    cache, computed = ferrow.Cache("rows"), []
    cache.put(0, "stored")

    def compute(id):
        computed.append(id)
        if id == 2:
            command("cache", "stop")
        return id

    rows, trouble = _native.get_or_compute(cache, range(4), compute)
    assert (rows, computed, type(trouble)) == (["stored", 1, 2, 3], [1, 2, 3], ferrow.ServerGone)


def test_a_full_cache_still_gives_every_row(monkeypatch):
    monkeypatch.setenv("FERROW_MEMORY", "8MiB")
    cache = ferrow.Cache("rows")
    expected = _native.room_bytes(cache) / _native.row_bytes(bytes(100_000))
    rows, trouble = _native.get_or_compute(cache, range(200), lambda id: bytes([id]) * 100_000)
    assert [row[-1] for row in rows] == list(range(200))
    assert type(trouble) is ferrow.CacheFull
    assert 0.7 * expected < len(cache) <= expected


def test_a_build_that_fails_is_taken_over_by_one_waiter():
    attempts = []

    def rows():
        attempts.append(None)
        yield from range(50)
        if len(attempts) == 1:
            raise OSError("the source broke")

    with ThreadPoolExecutor(4) as threads:
        builds = [threads.submit(_native.build, "rows", "v1", rows) for _ in range(4)]
    caches = [build.result() for build in builds if not build.exception()]
    assert [cache.get_batch(range(len(cache))).tolist() for cache in caches] == [[*range(50)]] * 3
    assert len(attempts) == 2
    assert caches[0].stats()["state"] == "ready"


def test_file_stamps_are_the_kernels_in_the_order_of_the_paths(tmp_path):
    paths = [tmp_path / str(number) for number in range(1200)]
    for size, path in enumerate(paths):
        path.write_bytes(bytes(size))
    expected = [[it.st_size, it.st_mtime_ns, it.st_ctime_ns] for it in map(os.stat, paths)]
    stamps = np.frombuffer(_native.file_stamps([tmp_path, "no\0file", *paths]), np.int64)
    assert stamps.reshape(-1, 3).tolist() == [[-2, 0, 0], [-1, 0, 0], *expected]
