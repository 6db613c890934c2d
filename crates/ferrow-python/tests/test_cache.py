"""`ferrow.Cache`, call by call."""

import gc
import multiprocessing
import pickle
import weakref
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from conftest import command
from PIL import Image

import ferrow
from ferrow._native import row_digest

Sample = namedtuple("Sample", ["image", "label"])
FLOAT8 = torch.float8_e4m3fn
ROWS = np.random.default_rng(0).integers(0, 256, (1000, 28, 28), np.uint8)


@pytest.fixture
def cache():
    cache = ferrow.Cache("rows")
    cache.put_batch(range(len(ROWS)), ROWS)
    return cache


def test_a_second_handle_sees_the_rows_and_the_counts(cache):
    other = ferrow.Cache("rows")
    assert (len(other), 999 in other, np.int32(3) in other) == (1000, True, True)
    assert not any(id in other for id in [1000, -1, 2**64, "3", None])
    other.get_batch([1, 2, 3])
    stats = other.stats()
    assert (stats["rows"], stats["data_bytes"], stats["hits"]) == (1000, ROWS.nbytes, 3)
    assert stats.keys() == ferrow.Stats.__annotations__.keys()
    assert stats["servers"][0].keys() == ferrow.ServerStats.__annotations__.keys()


def test_fingerprints_and_sessions_keep_caches_apart():
    keys = [{"fingerprint": "a"}, {"fingerprint": "b"}, {"session": "it's"}]
    for number, key in enumerate(keys):
        ferrow.Cache("rows", **key).put(0, number)
    assert [ferrow.Cache("rows", **key).get(0) for key in keys] == [0, 1, 2]
    assert repr(ferrow.Cache("rows", **keys[2])) == "ferrow.Cache('rows', session=\"it's\")"
    assert len(ferrow.Cache("rows")) == 0
    with pytest.raises(ValueError, match="1 to 255 bytes"):
        ferrow.Cache("")


def test_changing_what_get_returned_changes_nothing_else(cache):
    cache.put(1000, (torch.ones(3), 7))
    cache.get(0)[:] = 0
    cache.get_batch([0])[:] = 0
    cache.get(1000)[0].mul_(5)
    assert (cache.get(0) == ROWS[0]).all()
    assert cache.get(1000)[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("id", [1000, -1, 2**64])
def test_a_missing_id_is_a_key_error(cache, id):
    for read in [cache.get, cache.view, lambda id: cache.get_batch(np.array([5, id], object))]:
        with pytest.raises(KeyError) as raised:
            read(id)
        assert raised.value.args == (id,)


def test_a_row_never_changes(cache):
    cache.put(7, ROWS[7])
    with pytest.raises(ferrow.RowConflict, match="row 7"):
        cache.put(7, ROWS[8])
    assert (cache.get(7) == ROWS[7]).all()


def test_ids_come_in_any_form(cache):
    wanted = np.array([9, 6, 3])
    strided = np.array([9, 0, 6, 0, 3])[::2]
    arrays = [wanted, strided, wanted.astype("u1"), wanted.astype(">i8"), torch.tensor(wanted)]
    for ids in [*arrays, [9, 6, 3], range(9, 0, -3), iter(wanted), list(torch.tensor(wanted))]:
        assert (cache.get_batch(ids) == ROWS[wanted]).all()
    assert cache.get_batch([]).shape == (0, 28, 28)


def test_what_are_not_ids_is_refused(cache):
    for ids in [3, [1.0], "12", b"12", np.ones(2), np.ones(2, bool), np.ones((1, 1), int)]:
        with pytest.raises(TypeError, match="integer"):
            cache.get_batch(ids)
    with pytest.raises(ValueError, match="at most"):
        cache.get_batch(range(10**12))
    with pytest.raises(ValueError, match="not -1"):
        cache.put_batch(np.array([-1]), ROWS[:1])
    with pytest.raises(ValueError, match="1 ids and 2 rows"):
        cache.put_batch([2000], ROWS[:2])


def test_what_are_not_rows_in_order_is_refused(cache):
    for rows in [{"a": 1, "b": 2}, pandas.DataFrame({"a": [1, 2], "b": [3, 4]}), {1, 2}, "ab"]:
        with pytest.raises(TypeError, match="list of rows"):
            cache.put_batch([2000, 2001], rows)


def test_out_is_filled_and_returned(cache):
    for out in [np.empty((2, 28, 28), np.uint8), torch.empty(2, 28, 28, dtype=torch.uint8)]:
        assert cache.get_batch([4, 4], out=out) is out
        assert out.tolist() == ROWS[[4, 4]].tolist()


def test_an_out_that_does_not_fit_is_left_alone(cache):
    frozen = np.zeros((2, 28, 28), np.uint8)
    frozen.flags.writeable = False
    for out, cause in [
        (np.zeros((3, 28, 28), np.uint8), r"uint8\[3, 28, 28\].*uint8\[2, 28, 28\]"),
        (np.zeros((2, 28, 28), np.int8), "out is int8"),
        (np.zeros((2, 28, 28), np.uint8, order="F"), "contiguous"),
        (torch.zeros(2, 28, 56, dtype=torch.uint8)[..., ::2], "contiguous"),
        (frozen, "writable"),
    ]:
        with pytest.raises(ValueError, match=cause):
            cache.get_batch([0, 1], out=out)
        assert not out.any()


@pytest.mark.parametrize(
    "rows",
    [
        np.arange(5.0),
        np.asfortranarray(ROWS[:5]),
        np.zeros((5, 0)),
        np.ones((5, 2), [("x", "i2"), ("y", "f4")]),
        torch.arange(10).reshape(5, 2).bfloat16(),
        torch.arange(5),
    ],
    ids=lambda rows: f"{rows.dtype}",
)
def test_a_batch_is_its_rows_one_by_one(rows):
    cache = ferrow.Cache("rows")
    cache.put_batch(range(5), rows)
    for id, row in enumerate(rows):
        cache.put(id, row)
    for _ in range(2):
        batch = cache.get_batch(range(5))
        assert (type(batch), batch.dtype, batch.shape) == (type(rows), rows.dtype, rows.shape)
        assert batch.tolist() == rows.tolist()


def test_tuples_and_dicts_are_stacked_field_by_field():
    cache = ferrow.Cache("rows")
    rows = [(torch.full((2,), n), {"label": n, "path": "x" * n, "ids": [n] * n}) for n in range(3)]
    cache.put_batch(range(3), rows)
    images, fields = cache.get_batch([2, 1])
    assert torch.equal(images, torch.tensor([[2, 2], [1, 1]]))
    assert fields.pop("label").tolist() == [2, 1]
    assert fields == {"path": ["xx", "x"], "ids": [[2, 2], [1]]}


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(
    "row_at",
    [
        lambda n: (ROWS[n, :2, :2], ROWS[n, 2:4, :2]),
        lambda n: (torch.full((2,), n), np.int64(n)),
        lambda n: {"a": torch.tensor(n).bfloat16(), 1: {"b": (np.float32(n), "x" * n, None)}},
        lambda n: Sample(Image.new("L", (2, 2), n), OrderedDict(ids=[n] * n, raw=b"x" * n)),
        lambda n: [ROWS[n], n],
        lambda n: ((), {}, {n}, torch.Size([n]), (n, n) if n else None, 2**64 + n),
        lambda n: (np.ones(2, [("x", ">i2")])[0], np.ones(2, "M8[s]"), torch.ones(2).to(FLOAT8)),
        lambda n: (np.str_(n), np.array("x" * n, "U9"), np.array(n, ">i4")),
        lambda n: (),
    ],
)
def test_put_batch_takes_what_get_batch_returns(row_at, count):
    ids, first, second = range(count), ferrow.Cache("first"), ferrow.Cache("second")
    first.put_batch(ids, [row_at(id) for id in ids])
    second.put_batch(ids, first.get_batch(ids))
    assert [row_digest(second.get(id)) for id in ids] == [row_digest(row_at(id)) for id in ids]


def test_pythons_numbers_return_from_a_batch_as_numpys():
    ids, first, second = [0, 1], ferrow.Cache("first"), ferrow.Cache("second")
    first.put_batch(ids, [(7, 0.5, True), (8, 1.5, False)])
    second.put_batch(ids, first.get_batch(ids))
    assert row_digest(second.get_batch(ids)) == row_digest(first.get_batch(ids))
    assert list(map(type, second.get(0))) == [np.int64, np.float64, np.bool_]


def test_a_tuple_of_rows_is_refused_with_both_readings():
    cache = ferrow.Cache("rows")
    with pytest.raises(
        ValueError, match=r"2 ids and 28 entries in rows\[0\].*fields.*list of rows"
    ):
        cache.put_batch([0, 1], (ROWS[0], ROWS[1]))
    with pytest.raises(TypeError, match=r"rows\[0\]\['label'\] is of type int.*list of rows"):
        cache.put_batch([0, 1], ({"label": 1}, {"label": 2}))
    assert len(cache) == 0


def test_a_named_tuple_is_stacked_as_itself_and_its_images_as_a_list():
    cache, image = ferrow.Cache("rows"), Image.new("L", (2, 2), 7)
    cache.put_batch([0, 1], [Sample(image, 0.5), Sample(image, 1.5)])
    batch = cache.get_batch([1, 0])
    assert (type(batch), batch.image, batch.label.tolist()) == (Sample, [image] * 2, [1.5, 0.5])


def test_numbers_that_no_array_holds_exactly_stay_a_list():
    cache = ferrow.Cache("rows")
    cache.put_batch([0, 1], [2**53 + 1, 0.5])
    assert cache.get_batch([0, 1]) == [2**53 + 1, 0.5]


def test_a_lazily_conjugated_out_is_refused():
    cache = ferrow.Cache("rows")
    cache.put(0, torch.tensor([1j]))
    with pytest.raises(TypeError, match="plain tensor"):
        cache.get_batch([0], out=torch.tensor([[0j]]).conj())


def test_rows_of_one_size_and_two_types_are_never_mixed(cache):
    cache.put(1000, ROWS[0].view(np.int8))
    with pytest.raises(ValueError, match=r"uint8\[28, 28\] for id 0, and is int8.* id 1000"):
        cache.get_batch([0, 1000])
    assert cache.get_batch([1000]).dtype == np.int8
    assert cache.get_batch([0]).dtype == np.uint8


def test_a_view_is_read_only(cache):
    cache.put(1000, {"image": torch.ones(3), "jpeg": b"abc", "label": 1})
    view, fields = cache.view(3), cache.view(1000)
    assert fields["jpeg"].readonly and (fields["jpeg"], fields["label"]) == (b"abc", 1)
    for array in [view, fields["image"]]:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("size", [10, 100_003])
def test_a_view_that_torch_writes_to_changes_no_other_read(size):
    cache, rows = ferrow.Cache("rows"), np.arange(3 * size).reshape(3, size)
    cache.put_batch(range(3), rows)
    views = [cache.view(id) for id in (0, 1, 1, 2)]
    torch.from_numpy(views[1]).add_(1)
    assert (np.stack(views) == [rows[0], rows[1] + 1, rows[1], rows[2]]).all()
    assert (cache.view(1) == rows[1]).all() and (cache.get_batch(range(3)) == rows).all()


def test_a_large_view_copies_nothing():
    def private_bytes():
        status = Path("/proc/self/status").read_text()
        return int(status.split("RssAnon:")[1].split()[0]) << 10

    cache = ferrow.Cache("rows")
    cache.put(0, np.ones(16 << 20, np.uint8))
    before = private_bytes()
    views = [cache.view(0) for _ in range(8)]
    assert all(view.min() == 1 for view in views) and private_bytes() - before < 16 << 20


def test_a_view_of_other_types_is_their_copy_or_is_refused():
    cache, row = ferrow.Cache("rows"), (Image.new("L", (2, 2), 7), "\udc80", bytearray(b"a"), 2j)
    cache.put_batch([0, 1], [row, torch.ones(1, dtype=torch.bfloat16)])
    assert cache.view(0) == row
    with pytest.raises(TypeError, match="bfloat16"):
        cache.view(1)


def test_a_view_outlives_its_cache_and_its_server():
    cache = ferrow.Cache("rows")
    cache.put(0, ROWS)
    view = cache.view(0)[5:]
    cache.drop()
    del cache
    gc.collect()
    command("cache", "stop")
    assert (view == ROWS[5:]).all()


def test_dropping_frees_the_name_and_spares_its_next_holder(cache):
    cache.drop()
    with pytest.raises(ferrow.CacheDropped):
        cache.get(0)
    successor = ferrow.Cache("rows")
    successor.put(0, "new")
    cache.drop()
    assert (len(successor), successor.get(0)) == (1, "new")


def test_the_command_and_python_read_each_others_rows(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/a.txt").write_text("text")
    np.save(tmp_path / "rows.npy", ROWS)
    ferrow.Cache("ours").put_batch([0, 1], [b"ab", np.frombuffer(b"cd", np.uint8)])
    command("cache", "load", "array", tmp_path / "rows.npy")
    command("cache", "load", "files", tmp_path / "folder")
    ferrow.Cache("array", fingerprint="another").put(8, b"of the same name")

    assert command("cache", "cat", "ours").stdout == "abcd"
    assert (ferrow.Cache("array").get_batch([8, 1]) == ROWS[[8, 1]]).all()
    file = ferrow.Cache("files").get(0)
    assert (list(file), bytes(file["data"]), file["path"]) == (["data", "path"], b"text", "a.txt")


def test_threads_share_a_cache(cache):
    def work(thread):
        for id in range(1000 + thread, 1400, 4):
            cache.put(id, ROWS[id - 1000])
            assert (cache.get_batch([id, id - 1000]) == ROWS[id - 1000]).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert len(cache) == 1400


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_process_uses_its_parents_cache(cache, method):
    child = multiprocessing.get_context(method).Process(target=cache.put, args=(1000, method))
    child.start()
    child.join()
    assert cache.get(1000) == method


def test_a_pickle_holds_no_rows_and_starts_no_server(cache):
    pickled = pickle.dumps(cache)
    assert len(pickled) < 300
    assert (pickle.loads(pickled).get(1) == ROWS[1]).all()
    command("cache", "stop")
    with pytest.raises(ferrow.ServerGone):
        pickle.loads(pickled).get(1)


@pytest.mark.parametrize(
    "hold",
    [lambda it: it, lambda it: it[1:].T, torch.from_numpy, memoryview],
    ids=["itself", "slice", "tensor", "buffer"],
)
@pytest.mark.parametrize("call", ["get", "get_batch"])
@pytest.mark.parametrize("is_field", [False, True])
def test_a_large_array_gives_its_memory_to_another_only_when_nothing_holds_it(hold, call, is_field):
    # A cache that is collected in the middle would let go of the memory.
    gc.collect()
    cache = ferrow.Cache("large")
    for id in range(3):
        row = np.full(1 << 20, id, np.uint8)
        cache.put(id, (row, id) if is_field else row)

    def read(id):
        found = cache.get(id) if call == "get" else cache.get_batch([id, id])
        return found[0] if is_field else found

    first = read(0)
    block, held = weakref.ref(first.base), hold(first)
    del first
    second = read(1)
    assert second.base is not block() and not np.asarray(held).any()
    del held
    third = read(2)
    assert third.base is block() and third.flags.writeable
    assert (second == 1).all() and (third == 2).all()


def test_only_the_latest_arrays_are_kept_for_reuse_and_none_outlives_the_cache():
    gc.collect()
    cache = ferrow.Cache("large")
    cache.put(0, np.zeros(64 << 10, np.uint8))
    blocks = [weakref.ref(row.base) for row in [cache.get(0) for _ in range(1030)]]
    assert [block() is not None for block in blocks] == [False] * 6 + [True] * 1024
    del cache
    assert all(block() is None for block in blocks)
