"""Applies the `transform` that runs after the cache."""

from collections.abc import Callable
from functools import partial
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
        if isinstance(row, tuple | list) and not (moves_targets and has_target(row[1:]))
        else transform(row)
        for row in rows
    ]


def has_target(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(has_target, value.values() if isinstance(value, dict) else value))
    is_any = partial(is_a, value, "torchvision.tv_tensors")
    return is_any("TVTensor") and not (is_any("Image") or is_any("Video"))
