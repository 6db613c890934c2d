"""The arrays and tensors that no column can hold as they are, and their element types."""

import functools
import json
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from ferrow._rows.parts import Parts, exactly, ordinary
from ferrow._rows.registry import loaded

TV_TENSORS = ("BoundingBoxes", "Image", "KeyPoints", "Mask", "Video")

#: The methods that give a sparse tensor's indices and values, by layout.
_SPARSE = {
    "sparse_coo": ("_indices", "_values"),
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


def array_parts(value: Any) -> Parts:
    dtype = value.dtype
    if dtype.kind in "OT":
        return "objects", (dtype, value.shape), value.ravel().tolist()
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


def records(details: Any, raw: Any) -> object:
    return _array(descr_to_dtype(details[0]), details[1], raw)


def npy_records(pieces: Any, raw: Any) -> object:
    """Records that `ferrow cache load` stored, whose fields are JSON in `pieces`."""
    return _array(_npy_dtype(pieces), raw.ndim == 0, raw)


@functools.lru_cache(maxsize=64)
def _npy_dtype(pieces: tuple[str, ...]) -> Any:
    def name(it: Any) -> Any:
        if isinstance(it, list):  # A title, and the name.
            return tuple(map(name, it))
        return it.encode("latin-1", "backslashreplace").decode("unicode_escape")

    def descr(it: Any) -> Any:
        return it if isinstance(it, str) else [(name(n), descr(t), tuple(s)) for n, t, s in it]

    return descr_to_dtype(descr(json.loads("".join(pieces))))


def ml_dtypes_array(details: Any, raw: Any) -> object:
    return _array(_ml_dtype(details[0]), details[1], raw)


def _ml_dtype(name: str) -> Any:
    import ml_dtypes

    return np.dtype(vars(ml_dtypes)[name])


def _array(dtype: Any, is_scalar: bool, raw: Any) -> object:
    if dtype.hasobject:
        raise TypeError("a stored row claims to hold Python objects")
    array = exactly(raw, np.ndarray).view(dtype)
    return array[()] if is_scalar else array


def objects(details: Any, items: Any) -> object:
    dtype, shape = details
    if not isinstance(dtype, np.dtype) or dtype.kind not in "OT":
        raise TypeError("a stored array of objects has another element type")
    array = np.empty(len(exactly(items, list)), dtype)
    for index, item in enumerate(items):
        array[index] = item
    return array.reshape(shape)


def dtype_parts(value: Any) -> Parts:
    parts: Parts
    if value.kind == "T":
        options = {it: getattr(value, it) for it in ("coerce", "na_object") if hasattr(value, it)}
        parts = "dtype", "StringDType", options
    elif value.type.__module__ == "ml_dtypes":
        parts = "dtype", "ml_dtypes", value.name
    else:
        parts = "dtype", None, value.metadata or dtype_to_descr(value)
    if value.metadata or dtype(*parts[1:]) != value:
        raise TypeError(f"the type {value} has metadata or a shape, which would be lost")
    return parts


def dtype(family: Any, description: Any) -> object:
    if family == "StringDType":
        return np.dtypes.StringDType(**exactly(description, dict))
    return _ml_dtype(description) if family == "ml_dtypes" else descr_to_dtype(description)


def torch_name(value: object) -> str:
    return str(value).removeprefix("torch.")


def torch_dtype(name: str) -> Any:
    import torch

    # `getattr` would import whichever of PyTorch's lazy modules a row names.
    return exactly(vars(torch).get(name), torch.dtype)


def torch_device(_: None, name: Any) -> object:
    import torch

    return torch.device(exactly(name, str))


def torch_size(_: None, lengths: Any) -> object:
    import torch

    return torch.Size(lengths)


def tensor_parts(tensor: Any) -> Parts:
    import torch

    if not tensor.is_cpu:
        raise TypeError(f"it is a tensor on {tensor.device}; move it with .cpu()")
    if (layout := torch_name(tensor.layout)) in _SPARSE:
        is_coalesced = layout == "sparse_coo" and tensor.is_coalesced()
        pieces = tuple(getattr(tensor.detach(), method)() for method in _SPARSE[layout])
        return "sparse", (layout, tuple(tensor.shape), is_coalesced), pieces
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size())
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or bits is None:
        raise TypeError("it is a nested, quantized or opaque tensor; make a plain one of it")
    plain = tensor.detach().resolve_conj().resolve_neg()
    return "tensor bits", torch_name(tensor.dtype), plain.view(bits)


def tensor(dtype: str, bits: Any) -> object:
    import torch

    if isinstance(bits, np.ndarray):
        raise TypeError(f"NumPy has no {dtype} to view this row with; use get")
    return exactly(bits, torch.Tensor).view(torch_dtype(dtype))


def sparse_tensor(details: Any, pieces: Any) -> object:
    """Indices are checked, since PyTorch would follow wrong ones out of its memory."""
    import torch

    layout, shape, is_coalesced = details
    *indices, values = (exactly(it, torch.Tensor) for it in pieces)
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(
            indices[0], values, shape, check_invariants=True, is_coalesced=is_coalesced
        )
    layout = exactly(vars(torch).get(layout), torch.layout)
    return torch.sparse_compressed_tensor(
        indices[0], indices[1], values, shape, layout=layout, check_invariants=True
    )


def plain_tensor(tensor: Any) -> object:
    """The elements of an instance of a subclass."""
    import torch

    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError("it is a tensor with its own __torch_dispatch__; make a plain one of it")
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.detach(tensor)


def tensor_as(cls: Any, plain: Any) -> object:
    return exactly(plain, loaded("torch", "Tensor")).as_subclass(cls)


def tv_tensor_parts(tensor: Any) -> Parts:
    state = ordinary(dict(vars(tensor)))
    if type(tensor).__name__ == "BoundingBoxes":
        state["format"] = tensor.format.name
    return "tv_tensor", (type(tensor).__name__, state), plain_tensor(tensor)


def tv_tensor(details: Any, tensor: Any) -> object:
    from torchvision import tv_tensors

    if isinstance(tensor, np.ndarray):
        return tensor
    name, state = details
    if name not in TV_TENSORS:
        raise TypeError(f"a stored row claims that {name!r} is one of torchvision's tensors")
    made: Any = tensor_as(getattr(tv_tensors, name), tensor)
    vars(made).update(ordinary(state))
    if name == "BoundingBoxes":
        made.format = tv_tensors.BoundingBoxFormat[state["format"]]
    return made
