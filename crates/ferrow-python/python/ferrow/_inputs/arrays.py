"""The contents of NumPy's arrays and torch's tensors.

They are hashed in pieces, so that a copy takes only a piece's room. A quantized tensor is the
exception: it is dequantized whole.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrow._native import row_digest

_PIECE_BYTES = 16 << 20
#: An array up to this size is compared whole before every read.
_WATCHED_BYTES = 16 << 10


def array_digest(array: NDArray[Any]) -> bytes:
    """Of the elements in C order. They must not be Python objects."""
    pieces = (np.ascontiguousarray(it).reshape(-1).view(np.uint8) for it in _pieces(array))
    return b"".join(map(row_digest, pieces))


def tensor_digest(tensor: Any) -> bytes:
    """Of the elements in C order, on whatever device they are."""
    import torch

    if tensor.is_cuda and not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        raise RuntimeError("a forked process must not call CUDA")
    tensor = tensor.detach().as_subclass(torch.Tensor)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    pieces = (it.cpu().resolve_conj().resolve_neg().flatten() for it in _pieces(tensor))
    dense = (it.clone(memory_format=torch.contiguous_format) for it in pieces)
    return b"".join(row_digest(it.view(torch.uint8).numpy()) for it in dense)


def _pieces(array: Any) -> Iterator[Any]:
    if array.nbytes <= _PIECE_BYTES or not array.ndim:
        yield from [array] if array.nbytes else []
    elif step := _PIECE_BYTES * len(array) // array.nbytes:
        yield from (array[start : start + step] for start in range(0, len(array), step))
    else:
        for row in array:
            yield from _pieces(row)


def is_sampled(array: Any) -> bool:
    """Whether a change to a few elements would get past its marker."""
    is_large = getattr(array, "nbytes", 0) > _WATCHED_BYTES
    return is_large and (array.flags.writeable if isinstance(array, np.ndarray) else array.is_cpu)


def digest(array: Any) -> bytes:
    return array_digest(array) if isinstance(array, np.ndarray) else tensor_digest(array)


def marker(array: Any) -> Callable[[], object]:
    """A quick reading that changes with a small array, and with a large one's order or scale."""
    if isinstance(array, set | frozenset):
        return array.__len__ if len(array) > 256 else array.copy
    if hasattr(array, "cache_info"):
        return lambda: array.cache_info().currsize
    if isinstance(array, np.ndarray):
        return functools.partial(_sample, array)
    version = (lambda: None) if array.is_inference() else lambda: array._version
    with suppress(RuntimeError, TypeError):
        # Its version does not show what another process writes, or NumPy.
        if not array.requires_grad:
            elements = marker(array.numpy())
            return lambda: (version(), elements())
    return version


def _sample(array: NDArray[Any]) -> bytes:
    if array.nbytes <= _WATCHED_BYTES:
        return array.tobytes()
    return array.flat[_places(array.size)].tobytes() if array.flags.writeable else b""


@functools.lru_cache(1024)
def _places(size: int) -> NDArray[np.intp]:
    # Steps of the golden ratio do not fall in line with any of an array's dimensions.
    return (np.arange(32) * 0.6180339887 % 1 * size).astype(np.intp)
