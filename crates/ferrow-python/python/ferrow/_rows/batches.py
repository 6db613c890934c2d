"""From a batch to its rows: the reverse of the stacking that `get_batch` does."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrow._rows import tuples
from ferrow._rows.parts import type_name

_HELP = (
    "a tuple or a dict is a batch's fields, as get_batch returns them, each with an entry for "
    "every id; if its items are the rows, pass a list of rows"
)


class _Rows:
    """Makes each row when it is asked for."""

    def __init__(self, row_at: Callable[[int], object]) -> None:
        self._row_at = row_at

    def __getitem__(self, position: int) -> object:
        return self._row_at(position)


def rows_of(batch: Any, count: int, path: str = "rows") -> Any:
    """What has the `count` rows of `batch` at 0, 1 and so on. Raises if it has another number."""
    cls = type(batch)
    if cls is tuple or tuples.is_named(batch):
        fields = [rows_of(it, count, f"{path}[{index}]") for index, it in enumerate(batch)]
        return _Rows(lambda at: tuple.__new__(cls, [field[at] for field in fields]))
    if cls is dict or cls is collections.OrderedDict:
        named = {key: rows_of(it, count, f"{path}[{key!r}]") for key, it in batch.items()}
        return _Rows(lambda at: cls({key: field[at] for key, field in named.items()}))

    is_field = path != "rows"
    if not _is_sequence(batch):
        wanted = f"a list; {_HELP}" if is_field else "a list of rows, or a tuple or a dict of these"
        raise TypeError(f"{path} is of type {type_name(cls)}, not an array, a tensor or {wanted}")
    if len(batch) != count:
        found = f"entries in {path}; {_HELP}" if is_field else "rows"
        raise ValueError(f"there are {count} ids and {len(batch)} {found}")
    if cls is np.memmap:
        batch = np.asarray(batch)
    if is_field and type(batch) is np.ndarray and _scalars_change_type(batch):
        return _Rows(lambda at: batch[at, ...])
    return batch


def _is_sequence(batch: Any) -> bool:
    """What iterates over its keys, its characters or in no order would be stored as nonsense."""
    if hasattr(batch, "keys") or isinstance(batch, str | bytes | bytearray):
        return False
    is_indexed = hasattr(batch, "__getitem__") and hasattr(batch, "__len__")
    return is_indexed and getattr(batch, "ndim", 1) != 0


def _scalars_change_type(array: Any) -> bool:
    """A scalar has the machine's byte order and no padding, so these would not stack again."""
    if array.ndim != 1:
        return False
    if array.dtype.kind in "SU":
        return any(it.dtype != array.dtype for it in array)
    return array.dtype.kind != "V" and not array.dtype.isnative
