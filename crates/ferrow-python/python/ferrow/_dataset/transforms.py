"""Applies the `transform` that runs after the cache."""

import sys
from collections.abc import Callable
from typing import Any

from ferrow._inputs.parts import is_a

Transform = Callable[[Any], Any]


def apply(transform: Transform, rows: list[Any]) -> list[Any]:
    """To the first element of each tuple or list, and to any other row whole.

    torchvision's v2 transforms get the whole of a row that has boxes, masks or key points.
    """
    moves_targets = is_a(transform, "torchvision.transforms.v2", "Transform")
    return [
        getattr(row, "_make", type(row))([transform(row[0]), *row[1:]])
        if isinstance(row, tuple | list) and not (moves_targets and _has_target(row[1:]))
        else transform(row)
        for row in rows
    ]


def _has_target(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_target, value.values() if isinstance(value, dict) else value))
    kinds = sys.modules["torchvision.tv_tensors"]
    return isinstance(value, kinds.TVTensor) and not isinstance(value, kinds.Image | kinds.Video)
