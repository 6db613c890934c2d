"""Which kind each value is stored as. `docs/formats/python-rows.md` lists their parts.

The native module puts together the kinds `object` and `enclosing` itself, since they may form
cycles.
"""

import collections
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrow._rows import arrays, images, objects, tuples
from ferrow._rows.parts import Parts, exactly
from ferrow._rows.registry import loaded

#: The kinds of which a batch is the same kind, around the stacked contents.
STACKABLE_KINDS = frozenset(
    {"ml_dtypes", "namedtuple", "npy records", "OrderedDict", "records", "tensor bits"}
)
#: The kinds whose contents are not copied for a view, where tensors and bytes change their type.
VIEWABLE_KINDS = STACKABLE_KINDS | {"bytearray", "PIL", "str", "tv_tensor"}


def take_apart(value: Any) -> Parts:
    """The parts of `value`, whose class rows may name from now on. Raises `TypeError`."""
    cls = type(value)
    if cls is int:
        return "int", None, hex(value)
    if cls is str:
        return "str", None, value.encode(errors="surrogatepass")
    if cls is complex:
        return "complex", None, (value.real, value.imag)
    if cls is bytearray:
        return "bytearray", None, bytes(value)
    if cls is collections.OrderedDict and not vars(value):
        return "OrderedDict", None, dict(value)
    if cls is np.memmap:
        return None, None, np.asarray(value)
    if cls is np.ndarray or (isinstance(value, np.generic) and cls is value.dtype.type):
        return arrays.array_parts(value)
    if tuples.is_named(value):
        return tuples.named_parts(value)
    if cls.__module__ == "torch" and cls is loaded("torch", cls.__name__):
        match cls.__name__:
            case "Tensor":
                return arrays.tensor_parts(value)
            case "Size":
                return "Size", None, tuple(value)
            case "dtype" | "device":
                return f"torch.{cls.__name__}", None, arrays.torch_name(value)
    if cls.__name__ in arrays.TV_TENSORS and cls is loaded("torchvision.tv_tensors", cls.__name__):
        return arrays.tv_tensor_parts(value)
    if isinstance(value, loaded("PIL.Image", "Image") or ()):
        return images.image_parts(value)
    if isinstance(value, np.dtype):
        return arrays.dtype_parts(value)
    if isinstance(value, type):
        return objects.class_parts(value)
    if cls is weakref.ref and value.__callback__ is None:
        return "weakref", None, value()
    return objects.object_parts(value)


def put_together(kind: str, details: Any, contents: Any) -> object:
    """The value that had these parts. In a view, tensors and bytes come as arrays and buffers."""
    if kind not in _MAKERS:
        raise TypeError(f"a newer version of ferrow stored this row, which holds a {kind!r}")
    return _MAKERS[kind](details, contents)


_MAKERS: dict[str, Callable[[Any, Any], object]] = {
    "bytearray": lambda _, contents: bytearray(contents),
    "class": objects.named_class,
    "complex": lambda _, parts: complex(*parts),
    "dtype": arrays.dtype,
    "file name": lambda _, name: os.fsdecode(name),
    "int": lambda _, digits: int(digits, 16),
    "ml_dtypes": arrays.ml_dtypes_array,
    "namedtuple": tuples.named,
    "npy records": arrays.npy_records,
    "objects": arrays.objects,
    "OrderedDict": lambda _, items: collections.OrderedDict(exactly(items, dict)),
    "PIL": images.image,
    "records": arrays.records,
    "Size": arrays.torch_size,
    "sparse": arrays.sparse_tensor,
    "str": lambda _, encoded: str(encoded, errors="surrogatepass"),
    "tensor bits": arrays.tensor,
    "torch.device": arrays.torch_device,
    "torch.dtype": lambda _, name: arrays.torch_dtype(name),
    "tv_tensor": arrays.tv_tensor,
    "weakref": lambda _, referent: weakref.ref(referent),
}
