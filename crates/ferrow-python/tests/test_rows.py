"""What a row may hold, and how it comes back."""

import collections
import io
import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

import ferrow
from ferrow import _native

Sample = collections.namedtuple("Sample", ["image", "label"])
GRID = np.arange(24).reshape(2, 3, 4)
RECORD = np.dtype([("x", "<f4", (2,)), ("name", "S3"), ("inner", [("y", ">i2")])], align=True)


def assert_same(found, row):
    assert type(found) is type(row)
    if isinstance(row, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (row.dtype, row.shape)
        np.testing.assert_array_equal(found, row)
    elif isinstance(row, torch.Tensor):
        assert (found.dtype, found.shape, vars(found)) == (row.dtype, row.shape, vars(row))
        assert found.tolist() == row.tolist()
    elif isinstance(row, dict):
        assert_same(list(found.items()), list(row.items()))
    elif isinstance(row, tuple | list):
        for pair in zip(found, row, strict=True):
            assert_same(*pair)
    else:
        assert found == row or repr(found) == repr(row) == "nan"


def assert_round_trips(rows):
    cache = ferrow.Cache("rows")
    for id, row in enumerate([*rows, *[{"inside": [row]} for row in rows]]):
        cache.put(id, row)
        assert_same(cache.get(id), row)


def test_arrays_of_every_type_and_layout():
    types = [*"?bBhHiIlLefdgFDG", ">i4", ">f8", "S5", "U3", "M8[ns]", "m8[s]", "M8[10s]"]
    types += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    arrays = [GRID.astype(dtype) for dtype in types]
    layouts = [np.asfortranarray(GRID), GRID[::-1, :, ::2], GRID.T, np.broadcast_to(7, (2, 2))]
    unaligned = np.frombuffer(bytes(range(17)), "<i8", offset=1)
    odd = [np.array(5), np.zeros((0, 3)), unaligned, np.ones(3, RECORD), np.ones(3, RECORD)[::2]]
    scalars = [array[1, 2, 3] for array in arrays] + [np.ones(1, RECORD)[0], np.str_("")]
    assert_round_trips(arrays + layouts + odd + scalars)


def test_tensors_of_every_type_and_layout():
    grid = torch.from_numpy(GRID)
    names = "bool uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float32 float64 complex64"
    tensors = [grid.to(getattr(torch, name)) for name in [*names.split(), "float8_e4m3fn"]]
    tensors += [tensor.permute(2, 0, 1)[::2] for tensor in tensors]
    tensors += [tensor[0, 0, 1] for tensor in tensors]
    tensors += [torch.zeros(0, 2), (grid * 1j).conj(), grid.float().requires_grad_(), grid.shape]
    tensors += [torch.ones(2, dtype=torch.bfloat16, requires_grad=True), grid[:1].expand(3, 3, 4)]
    assert_round_trips(tensors)


def test_arrays_of_objects_and_of_strings_of_any_length():
    objects = np.array([[None, "a"], [1.5, {"b": 2}]], object)
    lists = np.empty(2, object)
    lists[:] = [[1, 2], [3, 4]]
    strings = np.array(["a", None, "bcd"], np.dtypes.StringDType(na_object=None))
    assert_round_trips([objects, objects.T, objects[0, 1, ...], objects[:0], lists, strings])


def test_element_types_and_devices():
    types = ["f4", ">i2", "U3", "O", "M8[ns]", "T", RECORD, ml_dtypes.bfloat16]
    assert_round_trips([*map(np.dtype, types), np.float32, torch.float16, torch.device("cuda:1")])


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_keep_their_layout():
    dense, cache = torch.eye(4), ferrow.Cache("rows")
    repeated = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,))
    blocks = dense.to_sparse_bsr((2, 2))
    for id, row in enumerate([dense.to_sparse(), repeated, dense.to_sparse_csc(), blocks]):
        cache.put(id, row)
        assert repr(cache.get(id)) == repr(row)


def test_torchvision_tensors_keep_their_class_and_their_canvas():
    boxes = tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYWH", canvas_size=(8, 9))
    assert_round_trips([tv_tensors.Image(GRID), tv_tensors.Mask(GRID[0]), boxes])


def test_pythons_own_values():
    numbers = [0, -1, 2**63 - 1, 2**63, -(10**5000), True, 1.5, float("nan"), float("inf"), 2j]
    texts = ["", "naïve\0 😀", "lone \udc80", b"", b"\0\xff", bytearray(b"ab"), None]
    containers = [(), [], {}, {1: "a", (2, b"k"): None}, collections.OrderedDict(b=1, a=GRID)]
    assert_round_trips([*numbers, *texts, *containers, Sample(GRID, 3)])


def test_long_lists_and_thousands_of_arrays():
    annotations = [{"box": np.float32([n, 1]), "area": np.int16(n), "id": b"x"} for n in range(900)]
    assert_round_trips([list(range(20_000)), annotations])


def test_random_nestings():
    generator = random.Random(1)

    def make(depth):
        choice = generator.randrange(8 if depth < 4 else 5)
        if choice < 5:
            dtype = generator.choice("BhfdG")
            return [None, generator.random(), "é", b"abc", GRID[0, 0, :depth].astype(dtype)][choice]
        items = [make(depth + 1) for _ in range(generator.randrange(5))]
        return [items, tuple(items), dict(enumerate(items))][choice - 5]

    assert_round_trips([make(0) for _ in range(150)])


def test_images_of_every_mode():
    rgb = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(4, 5, 3))
    images = [rgb.convert(mode) for mode in ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "F"]]
    images += [Image.fromarray(GRID[0].astype(np.uint16)), rgb.convert("RGBA").quantize(4)]
    assert_round_trips([*images, Image.new("L", (0, 0))])


@pytest.mark.parametrize(("format", "mode"), [("JPEG", "RGB"), ("GIF", "P"), ("TIFF", "L")])
def test_an_opened_file_comes_back_as_its_copy(format, mode):
    file = io.BytesIO()
    Image.linear_gradient("L").convert(mode).save(file, format, dpi=(72, 72), transparency=0)
    cache = ferrow.Cache("rows")
    cache.put(0, Image.open(file))
    assert cache.get(0) == Image.open(file).copy()


def test_a_slice_of_a_mapped_file_comes_back_as_an_array(tmp_path):
    np.save(tmp_path / "grid.npy", GRID)
    mapped, cache = np.load(tmp_path / "grid.npy", mmap_mode="r"), ferrow.Cache("rows")
    cache.put(0, mapped[0])
    cache.put_batch([0, 1], mapped)
    assert_same(cache.get_batch([0, 1]), GRID)


def test_a_named_tuple_whose_class_is_gone_keeps_its_name_and_fields():
    cache = ferrow.Cache("rows")
    row = "collections.namedtuple('Local', ['x', 'y'])(1, 2)"
    writer = f"import collections, ferrow; ferrow.Cache('rows').put(0, {row})"
    subprocess.run([sys.executable, "-c", writer], check=True)
    assert repr(cache.get(0)) == "Local(x=1, y=2)"
    cache.put(0, cache.get(0))


def test_anything_else_is_refused_with_its_field():
    cycle = []
    cycle += [cycle, cycle]
    cache = ferrow.Cache("rows")
    for value, cause in [
        (object(), "its type is object"),
        (np.zeros(1, [("x", object)]), "no fixed size"),
        (np.dtype("f4", metadata={"unit": "m"}), "metadata"),
        (np.ndarray(2, "S0"), "no bytes"),
        (torch.ones(1, device="meta"), "on meta"),
        (torch.ones(2).to_mkldnn(), "opaque"),
        (np.zeros(2 << 30, np.uint8), "at most"),
        (cycle, "contains itself"),
    ]:
        with pytest.raises(ferrow.UnsupportedRow, match=rf"row\[1\]\['meta'\]\[0\].*{cause}"):
            cache.put(0, (GRID, {"meta": [value]}))
    assert len(cache) == 0


def test_a_digest_tells_rows_apart_exactly_when_they_are_stored_differently():
    rows = [1, 1.0, True, np.int64(1), np.array(1), np.array([1]), torch.tensor(1), (1,), [1], "1"]
    assert len({_native.row_digest(row) for row in rows}) == len(rows)
    assert _native.row_digest(GRID) == _native.row_digest(np.asfortranarray(GRID))
