"""An instance of any class, as the class's name, the contents of its base, and its attributes.

Neither `__init__`, `__setstate__` nor what `__reduce__` names is run to rebuild it. They would be
given a row's values, and some of them unpickle or import what they are given.
"""

import dataclasses
import enum
import functools
import struct
import types
from typing import Any

from ferrow._rows import bases, registry
from ferrow._rows.parts import Parts, exactly, ordinary, type_name

_POINTER_BYTES = struct.calcsize("P")
#: Set in `type.__flags__` when the pointer to `__dict__` lies before the instance.
_MANAGED_DICT = 1 << 4
_COPY_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")
_STANDARD_NAMES = {cls: name for name, cls in bases.STANDARD.items()}


@dataclasses.dataclass
class _Layout:
    """Where the instances of one class keep their state."""

    base: bases.Base
    slots: dict[str, Any]
    has_dict: bool
    #: Whether an instance has been seen to come back.
    is_tried: bool = False


def object_parts(value: Any) -> Parts:
    cls: type = type(value)
    layout = _layout(cls)
    contents = layout.base.contents(value)
    if not layout.is_tried:
        _try(value, layout, contents)
        layout.is_tried = True
    attributes = _attributes(value, layout)
    return "object", (_name("instance", cls), contents), attributes


def make(name: str, contents: Any) -> object:
    """The object without its attributes, which may refer back to it."""
    cls = _class("instance", name)
    return _layout(cls).base.make(cls, contents)


def fill(made: Any, attributes: Any) -> None:
    cls: type = type(made)
    layout = _layout(cls)
    for name in layout.slots.keys() & exactly(attributes, dict).keys():
        layout.slots[name].__set__(made, attributes.pop(name))
    if not layout.has_dict:
        if attributes:
            raise TypeError(f"a stored {type_name(cls)} has attributes that its class lacks")
    elif attributes.get("__dict__") is made:
        object.__setattr__(made, "__dict__", made)
        ordinary(dict(dict.items(made)))
    else:
        own = _own_dict(made)
        # NumPy has run `__array_finalize__`, which sets defaults.
        own.clear()
        own.update(ordinary(attributes))


def class_parts(cls: type) -> Parts:
    return "class", None, _name("class", cls)


def named_class(_: None, name: str) -> type:
    return _class("class", name)


def _name(role: registry.Role, cls: type) -> str:
    return _STANDARD_NAMES.get(cls) or registry.register(role, cls)


def _class(role: registry.Role, name: str) -> type:
    return bases.STANDARD.get(exactly(name, str)) or registry.require(role, name)


def _own_dict(value: object) -> Any:
    return object.__getattribute__(value, "__dict__")


def _attributes(value: object, layout: _Layout) -> dict[str, object]:
    own = _own_dict(value) if layout.has_dict else {}
    attributes = ordinary(dict(dict.items(own)))
    if own is value:
        attributes = {"__dict__": value}
    for name, slot in layout.slots.items():
        if name in attributes:
            raise TypeError(f"its __dict__ has {name!r}, which is also a slot")
        try:
            attributes[name] = slot.__get__(value)
        except AttributeError:
            continue
    return attributes


@functools.lru_cache(maxsize=1024)
def _layout(cls: type) -> _Layout:
    root, base = bases.nearest(cls)
    if issubclass(cls, enum.Enum):
        return _Layout(base, {}, has_dict=False)
    added = [it for it in reversed(cls.__mro__) if it not in root.__mro__]
    slots = [
        (name, slot)
        for owner in added
        if "__slots__" in vars(owner)
        for name, slot in vars(owner).items()
        if isinstance(slot, types.MemberDescriptorType) and slot.__objclass__ is owner
    ]
    if cls is object or _size(cls) != _size(root) + len(slots) * _POINTER_BYTES:
        raise TypeError(f"its type is {type_name(cls)}, whose state is not in its attributes")
    if any("__del__" in vars(it) for it in added):
        raise TypeError(f"its type is {type_name(cls)}, whose __del__ would run for each copy")
    return _Layout(base, dict(slots), has_dict=cls.__dictoffset__ != 0)


def _size(cls: type) -> int:
    """An instance's bytes, less its pointers to `__dict__` and to weak references."""
    holds_dict = cls.__dictoffset__ != 0 and not cls.__flags__ & _MANAGED_DICT
    return cls.__basicsize__ - _POINTER_BYTES * (holds_dict + (cls.__weakrefoffset__ > 0))


def _try(value: Any, layout: _Layout, contents: object) -> None:
    """Refuses a class that its base cannot make, or that says it is not to be copied."""
    cls = type(value)
    root, _ = bases.nearest(cls)
    try:
        is_sound = type(layout.base.make(cls, contents)) is cls
        if any(getattr(cls, it, None) != getattr(root, it, None) for it in _COPY_HOOKS):
            is_sound = is_sound and _reduces_to_a_copy(value)
    except Exception as error:
        raise TypeError(f"its type is {type_name(cls)}, which cannot be copied: {error}") from None
    if not is_sound:
        raise TypeError(f"its type is {type_name(cls)}, of which a copy would not be equal")


def _reduces_to_a_copy(value: Any) -> bool:
    """It does not if it is a singleton, or has itself replaced when it leaves the process."""
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return False
    function, arguments, *state = reduced
    if arguments or state:
        return True
    copy = function()
    return type(copy) is type(value) and copy is not value
