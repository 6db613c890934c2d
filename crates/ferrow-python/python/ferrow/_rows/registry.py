"""The classes that this process has stored or digested, which are all that a row may name."""

import enum
import functools
import sys
import zlib
from collections.abc import Iterable
from typing import Any, Literal, cast

from ferrow._native import UnsupportedRow

#: Whether a row held an instance of the class, or the class itself. Neither allows the other.
Role = Literal["instance", "class"]

_classes: dict[tuple[Role, str], type] = {}


class UnknownClass(UnsupportedRow):
    """A stored row holds a class that this process has not produced."""


def register(role: Role, cls: type) -> str:
    """Lets rows name `cls`, in place of any other class of that name, and returns the name."""
    name = name_of(cls)
    _classes[role, name] = cls
    return name


def find(role: Role, name: str) -> type | None:
    return _classes.get((role, name))


def require(role: Role, name: str) -> type:
    """The class called `name`. Raises `UnknownClass`."""
    if (cls := find(role, name)) is not None:
        return cls
    plain = str(name).partition("#")[0]
    has_namesake = any(it[0] == role and it[1].partition("#")[0] == plain for it in list(_classes))
    cause = "had other fields when it was stored" if has_namesake else "this process has not stored"
    raise UnknownClass(
        f"cannot read a row that holds the class {plain.replace(':', '.')}, which {cause}; "
        "compute such a row in this process and put it first, in this cache or any other"
    )


def produced() -> object:
    """A small picklable description of the registry, for `adopt` in another process."""
    return tuple((role, name, id(cls)) for (role, name), cls in list(_classes.items()))


def adopt(description: object) -> None:
    """Registers those classes of `produced()` that exist here already. It imports nothing.

    `description` must come from a process that is trusted, and never from a cache.
    """
    everything: dict[int, type] = {}
    for role, name, address in cast(Iterable[tuple[Role, str, int]], description):
        module, _, path = name.partition("#")[0].partition(":")
        if id(find(role, name)) == address or module not in sys.modules:
            continue
        cls = loaded(module, path)
        if not (isinstance(cls, type) and name_of(cls) == name):
            everything = everything or _all_classes()
            found = [
                it for it in everything.values() if it.__qualname__ == path and name_of(it) == name
            ]
            # A fork has its parent's addresses, which tell apart classes of one name.
            found = [it for it in found if id(it) == address] or found
            if len(found) != 1:
                continue
            (cls,) = found
        register(role, cls)


def loaded(module: str, path: str) -> Any:
    """What `module` has at `path`, if it has been imported. It runs no module's `__getattr__`."""
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        try:
            found = object.__getattribute__(found, "__dict__").get(name)
        except AttributeError:
            return None
    return found


def module_of(cls: type) -> str:
    """A spawned process has its parent's main module under another name."""
    return "__main__" if cls.__module__ == "__mp_main__" else cls.__module__


@functools.lru_cache(maxsize=1024)
def name_of(cls: type) -> str:
    fields: Iterable[str]
    if issubclass(cls, enum.Enum):
        fields = cls.__members__
    elif issubclass(cls, tuple):
        fields = getattr(cls, "_fields", ())
    else:
        fields = getattr(cls, "__dataclass_fields__", ()) or getattr(cls, "__pydantic_fields__", ())
    return name_from(module_of(cls), cls.__qualname__, tuple(fields))


@functools.lru_cache(maxsize=1024)
def name_from(module: str, path: str, fields: tuple[str, ...]) -> str:
    """The fields tell apart the classes that one function makes, and one class's revisions."""
    checksum = f"#{zlib.crc32(','.join(fields).encode()):08x}" if fields else ""
    return f"{module}:{path}{checksum}"


def _all_classes() -> dict[int, type]:
    found: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        cls = pending.pop()
        if id(cls) not in found:
            found[id(cls)] = cls
            pending += type.__subclasses__(cls)
    return found
