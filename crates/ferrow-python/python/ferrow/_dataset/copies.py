"""Copies a row that did not pass through the cache, so that it too is the caller's to change."""

import copy
from typing import Any

from ferrow._inputs.parts import is_a


def private_copy(row: Any) -> Any:
    # `deepcopy` would copy the whole storage of which a tensor is a slice.
    if is_a(row, "torch", "Tensor"):
        return row.clone()
    if type(row) in (tuple, list):
        return type(row)(map(private_copy, row))
    if isinstance(row, tuple) and hasattr(row, "_make"):
        return row._make(map(private_copy, row))
    if type(row) is dict:
        return {key: private_copy(value) for key, value in row.items()}
    try:
        return copy.deepcopy(row)
    except (TypeError, copy.Error):
        return row  # It holds an open file or the like.
