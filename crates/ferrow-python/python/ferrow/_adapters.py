"""The types that a row may hold beside plain arrays, tensors and Python's own.

Each is taken apart into a kind, details and contents, which the native module can store. Putting
it together calls only what is written here: nothing in a row is imported or run.
"""

import collections
import functools
import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

Parts = tuple[str | None, object, object]

#: The kinds of which a batch is the same kind, around the stacked contents.
STACKABLE_KINDS = frozenset({"ml_dtypes", "namedtuple", "OrderedDict", "records", "tensor bits"})

_SUPPORTED = (
    "a row is made of arrays, CPU tensors, numbers, strings, bytes, None, PIL images, "
    "and tuples, lists and dicts of these"
)
_TV_TENSORS = ("BoundingBoxes", "Image", "KeyPoints", "Mask", "Video")


def take_apart(value: Any) -> Parts:
    """The parts of `value`. Without a kind it is stored as its contents. Raises `TypeError`."""
    cls = type(value)
    if cls is int:
        return "int", None, hex(value)
    if cls is str:
        return "str", None, value.encode(errors="surrogatepass")
    if cls is complex:
        return "complex", None, (value.real, value.imag)
    if cls is bytearray:
        return "bytearray", None, bytes(value)
    if cls is collections.OrderedDict:
        return "OrderedDict", None, dict(value)
    if cls is np.memmap:
        return None, None, np.asarray(value)
    if cls is np.ndarray or isinstance(value, np.generic):
        return _array_parts(value)
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
        return "namedtuple", (module, cls.__qualname__, tuple(cls._fields)), tuple(value)
    if cls is _loaded("torch", "Size"):
        return "Size", None, tuple(value)
    if cls is _loaded("torch", "Tensor"):
        return _tensor_parts(value)
    if cls.__name__ in _TV_TENSORS and cls is _loaded("torchvision.tv_tensors", cls.__name__):
        return _tv_tensor_parts(value)
    if isinstance(value, _loaded("PIL.Image", "Image") or ()):
        return _image_parts(value)
    name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    raise TypeError(f"its type is {name}; {_SUPPORTED}")


def put_together(kind: str, details: Any, contents: Any) -> object:
    """The value that had these parts. In a view, tensors and bytes come as arrays and buffers."""
    if kind not in _MAKERS:
        raise TypeError(f"a newer version of ferrow stored this row, which holds a {kind!r}")
    return _MAKERS[kind](details, contents)


def _loaded(module: str, path: str) -> Any:
    """What `module` has at `path`, if it has been imported. It runs no module's `__getattr__`."""
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


def _array_parts(value: Any) -> Parts:
    dtype = value.dtype
    is_extension = dtype.type.__module__ == "ml_dtypes"
    if dtype.itemsize == 0:
        raise TypeError(f"its elements, of type {dtype}, take no bytes")
    if dtype.hasobject or not (is_extension or dtype.kind in "VMm"):
        raise TypeError(f"its elements are of type {dtype}, which has no fixed size")
    raw = np.asarray(value, order="C").view(f"V{dtype.itemsize}")
    is_scalar = isinstance(value, np.generic)
    if is_extension:
        return "ml_dtypes", (dtype.name, is_scalar), raw
    return "records", (dtype_to_descr(dtype), is_scalar), raw


def _array(dtype: Any, is_scalar: bool, raw: Any) -> object:
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise TypeError("a stored row claims to hold Python objects")
    return raw.view(dtype)[()] if is_scalar else raw.view(dtype)


def _ml_dtypes_array(details: Any, raw: Any) -> object:
    import ml_dtypes

    return _array(getattr(ml_dtypes, details[0]), details[1], raw)


def _tensor_parts(tensor: Any) -> Parts:
    import torch

    if not tensor.is_cpu:
        raise TypeError(f"it is a tensor on {tensor.device}; move it with .cpu()")
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size())
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or bits is None:
        raise TypeError("it is a sparse, nested or quantized tensor; make a plain one of it")
    plain = tensor.detach().resolve_conj().resolve_neg()
    return "tensor bits", str(tensor.dtype).removeprefix("torch."), plain.view(bits)


def _tensor(dtype: str, bits: Any) -> object:
    import torch

    if isinstance(bits, np.ndarray):
        raise TypeError(f"NumPy has no {dtype} to view this row with; use get")
    return bits.view(getattr(torch, dtype))


def _tv_tensor_parts(tensor: Any) -> Parts:
    import torch

    state = {name: getattr(it, "name", it) for name, it in vars(tensor).items()}
    return "tv_tensor", (type(tensor).__name__, state), tensor.as_subclass(torch.Tensor)


def _tv_tensor(details: Any, tensor: Any) -> object:
    from torchvision import tv_tensors

    if isinstance(tensor, np.ndarray):
        return tensor
    name, state = details
    made = tensor.as_subclass(getattr(tv_tensors, name))
    vars(made).update(state)
    if "format" in state:
        made.format = tv_tensors.BoundingBoxFormat[state["format"]]
    return made


def _image_parts(image: Any) -> Parts:
    pixels = image.tobytes()
    palette = image.palette and (image.palette.mode, bytes(image.getpalette(image.palette.mode)))
    return "PIL", (image.mode, image.size, palette, _plain(image.info)), pixels


def _plain(note: Any) -> object:
    """An image's `info`, without the classes of the plug-in that read it."""
    if isinstance(note, dict):
        return {_plain(key): _plain(value) for key, value in note.items()}
    if isinstance(note, list | tuple):
        return (list if isinstance(note, list) else tuple)(map(_plain, note))
    if isinstance(note, numbers.Real) and not isinstance(note, int):
        return float(note)
    if note is None or type(note) in (bool, int, bytes):
        return note
    return int(note) if isinstance(note, int) else "".join(str(note))


def _image(details: Any, pixels: Any) -> object:
    from PIL import Image

    mode, size, palette, info = details
    image = Image.frombytes(mode, size, pixels)
    if palette:
        image.putpalette(palette[1], palette[0])
    image.info = info
    return image


def _namedtuple(details: Any, items: Any) -> object:
    module, path, fields = details
    cls = _loaded(module, path)
    if not (isinstance(cls, type) and getattr(cls, "_fields", None) == fields):
        cls = _stand_in(path.rpartition(".")[2], fields)
    return tuple.__new__(cls, items)


@functools.lru_cache(maxsize=256)
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    """For a named tuple whose class this process does not have."""
    return collections.namedtuple(name, fields, rename=True)


def _size(_: None, lengths: Any) -> object:
    import torch

    return torch.Size(lengths)


_MAKERS: dict[str, Callable[[Any, Any], object]] = {
    "bytearray": lambda _, contents: bytearray(contents),
    "complex": lambda _, parts: complex(*parts),
    "int": lambda _, digits: int(digits, 16),
    "ml_dtypes": _ml_dtypes_array,
    "namedtuple": _namedtuple,
    "OrderedDict": lambda _, items: collections.OrderedDict(items),
    "PIL": _image,
    "records": lambda details, raw: _array(descr_to_dtype(details[0]), details[1], raw),
    "Size": _size,
    "str": lambda _, encoded: str(encoded, errors="surrogatepass"),
    "tensor bits": _tensor,
    "tv_tensor": _tv_tensor,
}
