"""The types whose contents are not attributes. Every stored object derives from one of them.

Each is read and made through its own methods, so nothing that a subclass overrides is run.
"""

import array
import collections
import datetime as dt
import decimal
import enum
import fractions
import functools
import json
import pathlib
import sys
import threading
import types
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ferrow._native import UnsupportedRow, row_digest
from ferrow._rows import arrays, registry
from ferrow._rows.parts import exactly


class Base(NamedTuple):
    #: The contents of an instance, as a value that a row may hold. Raises `TypeError`.
    contents: Callable[[Any], object]
    #: An instance of the given class that has those contents, and no attributes yet.
    make: Callable[[Any, Any], Any]


def nearest(cls: type) -> tuple[type, Base]:
    """The first of the bases that `cls` derives from, which is `object` at worst."""
    if issubclass(cls, enum.Enum):
        return cls, _FLAG if issubclass(cls, enum.Flag) else _ENUM
    bases = _BASES | {registry.loaded(*name): base for name, base in _LIBRARY_BASES.items()}
    return next((it, bases[it]) for it in cls.__mro__ if it in bases)


def _whole(base: Any, contents: Callable[[Any], object]) -> Base:
    """For a type that is made from one argument."""
    return Base(contents, base.__new__)


def _fields(base: Any, *names: str) -> Base:
    """For a type that is made from its fields in order."""
    return Base(lambda it: _read(base, it, *names), lambda cls, parts: base.__new__(cls, *parts))


def _filled(base: Any, contents: Callable[[Any], object]) -> Base:
    """For a mutable type, whose `__init__` takes the contents."""
    return Base(contents, lambda cls, items: _initialised(base, cls, items))


def _initialised(base: Any, cls: type, *arguments: object) -> Any:
    made = base.__new__(cls)
    # A dict would call the `keys` attribute of any other argument.
    base.__init__(made, *(exactly(it, bytes, dict, int, list, types.NoneType) for it in arguments))
    return made


def _read(base: type, value: object, *names: str) -> tuple[Any, ...]:
    return tuple(getattr(base, name).__get__(value) for name in names)


def _clock(base: Any, *names: str) -> Base:
    names += ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
    return Base(
        lambda it: _read(base, it, *names),
        lambda cls, parts: base.__new__(cls, *parts[:-1], fold=parts[-1]),
    )


class _Ordering(threading.local):
    def __init__(self) -> None:
        self.sets: set[int] = set()


_ordering = _Ordering()


def _members(value: Any) -> list[Any]:
    """A set's members, in an order that no hash seed changes."""
    base: Any = set if isinstance(value, set) else frozenset
    members = list(base.__iter__(value))
    if {type(it) for it in members} in ({int}, {str}):
        return sorted(members)
    if id(value) in _ordering.sets:
        raise TypeError("it contains itself")
    _ordering.sets.add(id(value))
    try:
        return sorted(members, key=row_digest)
    except UnsupportedRow as refusal:
        raise TypeError(str(refusal).replace("cannot store row", "at a member", 1)) from None
    finally:
        _ordering.sets.remove(id(value))


def _ordered_dict(cls: Any, items: Any) -> object:
    made = collections.OrderedDict.__new__(cls)
    for key, value in dict.items(items):
        collections.OrderedDict.__setitem__(made, key, value)
    return made


def _default_dict_contents(value: Any) -> tuple[object, ...]:
    (factory,) = _read(collections.defaultdict, value, "default_factory")
    return _factory(factory), dict(dict.items(value))


def _factory(factory: object) -> Any:
    if factory is not None and not isinstance(factory, type):
        raise TypeError(f"its default_factory is {factory!r}; use a class, such as list")
    return factory


def _default_dict(cls: Any, parts: Any) -> object:
    factory, items = parts
    made = collections.defaultdict.__new__(cls)
    collections.defaultdict.__init__(made, _factory(factory), exactly(items, dict))
    return made


def _path(cls: Any, text: str) -> object:
    made = pathlib.PurePath.__new__(cls, exactly(text, str))
    if sys.version_info >= (3, 12):
        pathlib.PurePath.__init__(made, text)
    return made


def _uuid(cls: Any, parts: Any) -> object:
    made = object.__new__(cls)
    uuid.UUID.__init__(made, hex=exactly(parts[0], str), is_safe=uuid.SafeUUID(parts[1]))
    return made


_zones = functools.cache(zoneinfo.available_timezones)


def _zone_key(key: object) -> str:
    """`ZoneInfo` would look for any other key among files and packages."""
    if type(key) is not str or key not in _zones():
        raise TypeError(f"this machine has no time zone {key!r}")
    return key


def _member_name(member: Any) -> str:
    if type(member).__members__.get(member._name_) is not member:
        raise TypeError("it is not one of the members that its enum declares")
    return str(member._name_)


def _encoding_contents(encoding: Any) -> bytes:
    """The tokenizer writes the ranges of a pair's sequences in the order of a hash table."""
    state = json.loads(encoding.__getstate__())
    return json.dumps(state, sort_keys=True, separators=(",", ":")).encode()


def _encoding(cls: Any, state: bytes) -> object:
    made = cls()
    made.__setstate__(exactly(state, bytes))
    return made


_ENUM = Base(_member_name, lambda cls, name: cls.__members__[name])
_FLAG = Base(lambda flags: flags._value_, lambda cls, bits: cls(exactly(bits, int)))
_PATH = Base(pathlib.PurePath.__str__, _path)

_BASES: dict[type, Base] = {
    object: Base(lambda _: None, lambda cls, _: object.__new__(cls)),
    int: _whole(int, int.__int__),
    float: _whole(float, float.__float__),
    complex: _fields(complex, "real", "imag"),
    str: _whole(str, str.__str__),
    bytes: _whole(bytes, lambda it: bytes(memoryview(it))),
    bytearray: _filled(bytearray, lambda it: bytes(memoryview(it))),
    tuple: _whole(tuple, lambda it: tuple(tuple.__iter__(it))),
    list: _filled(list, list.copy),
    dict: _filled(dict, lambda it: dict(dict.items(it))),
    set: _filled(set, _members),
    frozenset: _whole(frozenset, _members),
    range: _fields(range, "start", "stop", "step"),
    slice: _fields(slice, "start", "stop", "step"),
    types.EllipsisType: Base(lambda _: None, lambda *_: ...),
    types.SimpleNamespace: Base(lambda _: None, lambda cls, _: types.SimpleNamespace.__new__(cls)),
    array.array: Base(
        lambda it: (it.typecode, array.array.tobytes(it)),
        lambda cls, parts: array.array.__new__(cls, *parts),
    ),
    collections.OrderedDict: Base(
        lambda it: dict(collections.OrderedDict.items(it)), _ordered_dict
    ),
    collections.defaultdict: Base(_default_dict_contents, _default_dict),
    collections.deque: Base(
        lambda it: (list(collections.deque.__iter__(it)), it.maxlen),
        lambda cls, parts: _initialised(collections.deque, cls, *parts),
    ),
    dt.date: _fields(dt.date, "year", "month", "day"),
    dt.datetime: _clock(dt.datetime, "year", "month", "day"),
    dt.time: _clock(dt.time),
    dt.timedelta: _fields(dt.timedelta, "days", "seconds", "microseconds"),
    dt.timezone: Base(lambda it: it.__getinitargs__(), lambda cls, parts: cls(*parts)),
    zoneinfo.ZoneInfo: Base(
        lambda it: _zone_key(it.key), lambda cls, key: zoneinfo.ZoneInfo(_zone_key(key))
    ),
    decimal.Decimal: _whole(decimal.Decimal, decimal.Decimal.__str__),
    fractions.Fraction: Base(
        fractions.Fraction.as_integer_ratio,
        lambda cls, parts: fractions.Fraction.__new__(cls, *(exactly(it, int) for it in parts)),
    ),
    uuid.UUID: Base(lambda it: (it.hex, it.is_safe.value), _uuid),
    pathlib.PurePath: _PATH,
    pathlib.Path: _PATH,
    pathlib.PosixPath: _PATH,
    pathlib.PurePosixPath: _PATH,
    pathlib.PureWindowsPath: _PATH,
    np.ndarray: Base(
        lambda it: np.ndarray.view(it, np.ndarray),
        lambda cls, plain: exactly(plain, np.ndarray).view(cls),
    ),
}

#: Those of libraries that may not be installed, by module and name.
_LIBRARY_BASES = {
    ("torch", "Tensor"): Base(arrays.plain_tensor, arrays.tensor_as),
    ("tokenizers", "Encoding"): Base(_encoding_contents, _encoding),
}

#: The classes that every process knows, by names that no version of Python changes.
STANDARD: dict[str, type] = {
    cls.__name__: cls
    for cls in [*_BASES, bool, collections.Counter]
    if cls not in (object, pathlib.Path, pathlib.PurePath)
}
