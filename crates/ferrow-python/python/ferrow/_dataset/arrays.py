"""The contents of NumPy's arrays and torch's tensors.

They are hashed in pieces, so that a copy takes only a piece's room. A quantized tensor is the
exception: it is dequantized whole.
"""

import functools
import mmap
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrow._native import row_digest

_PIECE_BYTES = 16 << 20


def array_digest(array: NDArray[Any]) -> bytes:
    """Of the elements in C order. They must not be Python objects."""
    pieces = (np.ascontiguousarray(it).reshape(-1).view(np.uint8) for it in _pieces(array))
    return b"".join(map(row_digest, pieces))


def tensor_digest(tensor: Any) -> bytes:
    """Of the elements in C order, on whatever device they are."""
    import torch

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


def mapped_from(array: NDArray[Any]) -> tuple[str, int] | None:
    """The file that `array` is a window on, and where in the file it starts."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    is_mapped = isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)
    # What is written through a mapping does not reliably show in the file's times.
    if not is_mapped or whole.filename is None or whole.mode != "r":
        return None
    return str(whole.filename), whole.offset + array.ctypes.data - whole.ctypes.data


def marker(array: Any) -> Callable[[], object]:
    """A quick reading that changes when an array is shuffled or scaled in place, or a set grows."""
    if isinstance(array, set | frozenset):
        return array.__len__
    if isinstance(array, np.ndarray):
        return functools.partial(_sample, array)
    with suppress(RuntimeError, TypeError):
        # Another process may write to it, which its version would not show.
        if array.is_shared():
            return marker(array.numpy())
    return lambda: None if array.is_inference() else array._version


def _sample(array: NDArray[Any]) -> bytes:
    return array.flat[_places(array.size)].tobytes() if array.flags.writeable else b""


@functools.lru_cache(1024)
def _places(size: int) -> NDArray[np.intp]:
    # Steps of the golden ratio do not fall in line with any of an array's dimensions.
    return (np.arange(32 if size else 0) * 0.6180339887 % 1 * size).astype(np.intp)
