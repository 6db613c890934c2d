"""Named tuples, which any process can read: one that lacks the class makes a stand-in."""

import collections
import functools
from typing import Any

from ferrow._rows import registry
from ferrow._rows.parts import Parts, exactly


def is_named(value: object) -> bool:
    """Whether `value` is a named tuple, and has no state beside its fields."""
    is_tuple = isinstance(value, tuple) and hasattr(type(value), "_fields")
    return is_tuple and not getattr(value, "__dict__", None)


def named_parts(value: Any) -> Parts:
    cls: Any = type(value)
    if (details := vars(cls).get("_stands_in_for")) is None:
        registry.register("instance", cls)
        details = registry.module_of(cls), cls.__qualname__, tuple(cls._fields)
    return "namedtuple", details, tuple(value)


def named(details: Any, items: Any) -> object:
    return tuple.__new__(_class(*details), items)


def _class(module: str, path: str, fields: tuple[str, ...]) -> Any:
    if cls := registry.find("instance", registry.name_from(module, path, fields)):
        return cls
    cls = registry.loaded(module, exactly(path, str))
    if isinstance(cls, type) and issubclass(cls, tuple) and getattr(cls, "_fields", 0) == fields:
        return cls
    return _stand_in(module, path, fields)


@functools.lru_cache(maxsize=256)
def _stand_in(module: str, path: str, fields: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    cls = make(path.rpartition(".")[2], exactly(fields, tuple), rename=True)
    cls._stands_in_for = module, path, fields
    return cls
