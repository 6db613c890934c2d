"""The rows that `ferrow cache load` stores, as Python reads them."""

import os

import numpy as np
import pytest
from conftest import command

import ferrow

DTYPES = [
    [("x", "<f4"), ("y", ">i2", (2, 3))],
    np.dtype("u1,f8", align=True),
    [(("title", "é"), [("it's \\ \"\n", "u1")])],
    [(f"field number {n}", "u1") for n in range(100)],
]


@pytest.fixture(autouse=True)
def server(own_server):
    command("cache", "start")


def test_a_files_path_is_text_whatever_its_bytes(tmp_path):
    names = ["кот.txt", os.fsdecode(b"\xff")]
    for name in names:
        (tmp_path / name).write_text("a")
    command("cache", "load", "files", tmp_path)
    cache = ferrow.Cache("files")
    assert [cache.get(0)["path"], cache.view(1)["path"]] == names
    assert cache.get_batch([0, 1])["path"] == names


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_records_keep_their_fields(tmp_path, dtype, shape):
    dtype = np.dtype(dtype)
    raw = np.arange(np.prod(shape) * dtype.itemsize) % 61
    records = raw.astype("u1").view(dtype).reshape(shape)
    np.save(tmp_path / "rows.npy", records)
    np.savez(tmp_path / "rows.npz", label=np.arange(3), record=records)
    command("cache", "load", "one", tmp_path / "rows.npy")
    command("cache", "load", "two", tmp_path / "rows.npz")
    one, two = ferrow.Cache("one"), ferrow.Cache("two")

    assert list(two.get(1)) == ["label", "record"]
    for row in one.get(1), one.view(1), two.get(1)["record"]:
        assert (type(row), row.dtype) == (type(records[1]), dtype)
        assert (row == records[1]).all()
    for batch in one.get_batch([2, 0]), two.get_batch([2, 0])["record"]:
        assert batch.dtype == dtype
        assert (batch == records[[2, 0]]).all()


def test_an_arrays_name_does_not_change_its_type(tmp_path):
    np.savez(tmp_path / "rows.npz", tensor=np.ones((3, 2)), bytes=np.ones((3, 2), np.uint8))
    command("cache", "load", "rows", tmp_path / "rows.npz")
    cache = ferrow.Cache("rows")
    assert {*map(type, [*cache.get(0).values(), *cache.get_batch([1]).values()])} == {np.ndarray}
