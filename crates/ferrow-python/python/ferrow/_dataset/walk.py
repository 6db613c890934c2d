"""Walks all that a data set holds or its code names, and hashes it.

The hash depends on values and on the order of the walk, never on addresses or on the hash seed.
"""

import argparse
import functools
import hashlib
import os
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from ferrow._dataset import arrays, code, parts
from ferrow._dataset.watch import ABSENT, FEW, Holder, Place, Variables
from ferrow._native import row_digest

SCALARS = frozenset({type(None), bool, int, float, complex, type(...), range})
NAMESPACES = (argparse.Namespace, SimpleNamespace)
#: Code that uses one of these may read any attribute.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "globals", "eval", "attrgetter"})
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, str, bytes, int, float)
#: Python keeps notes of its own in a class, and adds some later, as `pickle` does.
_NOTES = frozenset({"__dict__", "__weakref__", "__annotate_func__", "_abc_impl"})


class Walk:
    """One pass over the objects that `root` leads to, breadth first.

    A `glance` skips bulk data, and serves only to find what can be watched. The entries in
    `scratch` are left out.
    """

    def __init__(self, root: object, *, glance: bool = False, scratch: Collection[Place] = ()):
        #: Texts that may be paths, by the field that they were in.
        self.texts: defaultdict[str, list[str]] = defaultdict(list)
        self.holders: list[Holder] = []
        self.generators: list[Any] = []
        self.memos: list[Any] = []
        #: Arrays, tensors and sets, which are watched by their markers.
        self.arrays: list[Any] = []
        #: Whether it met an open file or the like.
        self.met_handle = False
        self._glance, self._scratch = glance, scratch
        self._hash = hashlib.sha256()
        self._queue: deque[tuple[str, Any]] = deque([("", root)])
        self._seen: dict[int, tuple[int, object]] = {}
        self._is_library: Callable[[type], bool] = functools.cache(code.is_library_class)
        self._mentioned: set[str] = set()
        self._namespaces: list[tuple[Any, set[str]]] = []
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            self._open_namespaces()
        self.digest = self._hash.digest()
        self._seen.clear()

    def _write(self, *words: object) -> None:
        self._hash.update(repr(words).encode())

    def _follow(self, field: str, values: Iterable[Any]) -> None:
        before = len(self._queue)
        self._queue.extend((field, value) for value in values)
        self._write(len(self._queue) - before)

    def _visit(self, field: str, value: Any) -> None:
        kind = type(value)
        if kind in SCALARS or value is ABSENT:
            self._write(hex(value) if kind is int else None if value is ABSENT else value)
        elif kind is str:
            self._write("str", value)
            self.texts[field].append(value)
            self._mentioned.add(value)
        elif kind in (bytes, bytearray):
            self._write(row_digest(bytes(value)) if len(value) > FEW else value)
            if len(value) <= FEW:
                self.texts[field].append(os.fsdecode(bytes(value)))
        elif issubclass(kind, PurePath):
            self._write("path")
            self._visit(field, str(value))
        elif kind is tuple:
            self._sequence(field, value)
        elif kind is frozenset:
            self._set(field, value)
        elif kind in (np.str_, np.bytes_):
            self._visit(field, value.item())
        elif issubclass(kind, np.generic):
            self._write(value.dtype, value.tobytes())
        elif id(value) in self._seen:
            self._write("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            try:
                self._object(field, value)
            except Exception as error:
                raise TypeError(
                    f"cannot fingerprint a {kind.__name__} that the data set holds ({error}); "
                    "give ferrow.cached a name and a version instead"
                ) from error

    def _object(self, field: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType) and code.is_library_module(value):
            return self._write(code.release(value.__name__))
        if kind is ModuleType or kind in NAMESPACES:
            return self._namespaces.append((value, set()))
        if kind is FunctionType:
            return self._function(value)
        if kind is CodeType:
            self._write(code.instructions(value))
            self._mentioned.update(value.co_names)
            return self._follow("", value.co_consts)
        if kind in _CONTAINERS:
            return self._contents(field, value)

        self._follow("", [kind])
        frame = value.gi_frame if kind is GeneratorType else None
        if frame and not code.is_library_code(frame.f_code, frame.f_globals):
            self._users_code(frame.f_code, frame.f_globals)
        if kind is MappingProxyType:
            self._follow(field, [dict(value)])
        elif parts.is_generator(value):
            self.generators.append(value)
        elif (called := parts.callable_parts(value)) is not None:
            self.memos += [value] if hasattr(value, "cache_clear") else []
            self._follow(field, called)
        elif not self._glance and (columns := parts.data_parts(value)) is not None:
            self._fields(field, columns)
        elif issubclass(kind, np.ndarray):
            self._array(field, value)
        elif parts.is_a(value, "torch", "Tensor"):
            self.arrays.append(value)
            has_data = not (self._glance or value.is_meta)
            self._write(value.dtype, tuple(value.shape), has_data and arrays.tensor_digest(value))
        elif parts.is_shared_number(value):
            self._variables(Variables(value.get_obj(), ["value"]))
        elif not parts.is_machinery(value):
            self._instance(field, value)

    def _instance(self, field: str, value: Any) -> None:
        kind = type(value)
        attributes = _attributes(value)
        if self._is_library(kind):
            # A library's code is not read, so it may use any of the settings that it was given.
            self._follow(field, [vars(it) for it in attributes.values() if type(it) in NAMESPACES])
        if (
            self._is_library(kind)
            and not self._glance
            and not parts.is_a(value, "threading", "local")
        ):
            recipe = parts.pickled_parts(value)
            if recipe is None:
                self.met_handle = True
                return self._follow(field, [*parts.handle_parts(value), *_settings(attributes)])
            return self._fields(field, recipe)
        if self._glance and kind.__module__.startswith("pandas"):
            return self._variables(Variables(value, parts.pandas_storage(value)))
        self._mapping("", attributes)
        slots = [
            name
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if type(member) is MemberDescriptorType
        ]
        self._variables(Variables(value, slots))
        if issubclass(kind, _CONTAINERS):
            self._contents(field, value)
        elif not self._glance and any(map(_is_native, kind.__mro__)):
            self._fields(field, parts.pickled_parts(value) or parts.handle_parts(value))

    def _contents(self, field: str, value: Any) -> None:
        base: Any = next(base for base in _CONTAINERS if isinstance(value, base))
        self._write(base.__name__)
        if base is dict:
            self._mapping(field, value)
        elif base in (set, frozenset):
            self._set(field, value)
        elif base in (list, tuple, deque):
            self.holders += [value] if self._glance and base is list else []
            if (id(value), None) not in self._scratch:
                self._sequence(field, self._without_scratch(value, list(base.__iter__(value))))
        else:
            self._follow(field, base.__getnewargs__(value))

    def _without_scratch(self, owner: object, values: list[Any]) -> list[Any]:
        for place, index in self._scratch:
            if place == id(owner) and isinstance(index, int) and index < len(values):
                values[index] = None
        return values

    def _fields(self, field: str, values: Iterable[Any]) -> None:
        for index, value in enumerate(values):
            self._follow(f"{field[-64:]}[{index}]", [value])

    def _sequence(self, field: str, values: Collection[Any]) -> None:
        """Takes a long list column by column, which is many times faster."""
        self._write("sequence", len(values))
        if len(values) <= FEW:
            return self._fields(field, values)
        if self._glance:
            return None
        kinds = set(map(type, values))
        if kinds == {str} or all(issubclass(kind, PurePath) for kind in kinds):
            texts = list(map(str, values))
            self._write(kinds == {str}, texts)
            self.texts[field] += texts
        elif kinds <= SCALARS:
            self._write(list(values))
        elif not self._is_table(kinds, values):
            self._follow(field, values)
        elif kinds == {dict}:
            names = tuple(next(iter(values)))
            self._fields(
                field, [dict.fromkeys(names), *zip(*map(dict.values, values), strict=True)]
            )
        else:
            self._write(kinds)
            self._fields(field, zip(*values, strict=True))

    def _is_table(self, kinds: set[type], rows: Collection[Any]) -> bool:
        """Whether `rows` are records of one form. If so they count as seen, which ends a cycle."""
        if kinds not in ({tuple}, {list}, {dict}) or len(next(iter(rows))) > FEW:
            return False
        if len(set(map(tuple if kinds == {dict} else len, rows))) > 1:
            return False
        if kinds != {tuple}:
            fresh = {id(row): (place, row) for place, row in enumerate(rows, len(self._seen))}
            if len(fresh) < len(rows) or not self._seen.keys().isdisjoint(fresh):
                return False
            self._seen |= fresh
        return True

    def _mapping(self, field: str, mapping: dict[Any, Any]) -> None:
        self.holders += [mapping] if self._glance else []
        if len(mapping) > FEW:
            self._fields(
                field, [] if self._glance else [tuple(mapping), tuple(dict.values(mapping))]
            )
            return
        self._write(len(mapping))
        for key, value in list(mapping.items()):
            if type(key) is str:
                self._write(key)
                self.texts[field + "{}"] += [] if key.isidentifier() else [key]
            else:
                self._follow(field + "{}", [key])
            self._entry(mapping, key, value)

    def _variables(self, variables: Variables) -> None:
        self.holders += [variables] if self._glance and variables else []
        self._write(variables.names)
        for name, value in zip(variables.names, variables, strict=True):
            self._entry(variables.owner, name, value)

    def _entry(self, owner: object, key: Hashable, value: Any) -> None:
        is_scratch = (id(owner), key) in self._scratch
        self._follow(key if type(key) is str else "", [] if is_scratch else [value])

    def _set(self, field: str, members: Collection[Any]) -> None:
        if self._glance:
            return self.arrays.append(members)
        plain = set(map(type, members)) in ({str}, {int})
        order = None if plain else lambda member: Walk(member).digest
        self._sequence(field, sorted(members, key=order))

    def _array(self, field: str, array: Any) -> None:
        self._write(str(array.dtype), array.shape)
        if isinstance(array, np.ma.MaskedArray):
            return self._follow(field, [array.data, array.mask])
        self.met_handle |= isinstance(array, np.memmap)
        if self._glance:
            return self.arrays.append(array)
        if window := arrays.mapped_from(array):
            self._follow(field, [*window, array.strides])
        elif array.dtype.hasobject or array.dtype.kind in "SUT":
            self._fields(field, [np.asarray(array).reshape(-1).tolist()])
        else:
            self._write(arrays.array_digest(np.asarray(array)))

    def _class(self, kind: type) -> None:
        self._write("class", kind.__qualname__)
        if self._is_library(kind):
            return self._write(code.release(kind.__module__))
        self._follow("", kind.__bases__)
        names = [
            name
            for name, member in vars(kind).items()
            if not name.startswith("__") or callable(member) or hasattr(member, "__get__")
        ]
        self._variables(Variables(kind, [name for name in names if name not in _NOTES]))

    def _function(self, function: FunctionType) -> None:
        if code.is_library_function(function):
            self._write(function.__code__.co_name, code.release(function.__globals__["__name__"]))
            if code.is_published(function):
                return
        else:
            self._users_code(function.__code__, function.__globals__)
        self._follow("", [function.__defaults__, function.__kwdefaults__, vars(function)])
        for cell in function.__closure__ or ():
            self._variables(Variables.of_cell(cell))

    def _users_code(self, body: CodeType, scope: dict[str, Any]) -> None:
        """Follows `body`, the modules that it imports and the globals in `scope` that it names."""
        names = code.references(body).globals
        self._follow("", [body, *code.imported_modules(body, scope)])
        self._variables(Variables(scope, [it for it in names if it != "__name__"]))

    def _open_namespaces(self) -> None:
        """Follows those attributes of modules and of parsed arguments that the code mentions.

        So a sweep over `args.learning_rate` shares one cache, though the data set holds `args`.
        """
        for index, (namespace, done) in enumerate(self._namespaces):
            contents = vars(namespace)
            is_script = contents.get("__name__") in ("__main__", "__mp_main__")
            if is_script or self._mentioned.isdisjoint(_REFLECTION):
                wanted = self._mentioned.intersection(contents)
            else:
                wanted = set(contents)
            names = sorted(name for name in wanted - done if not name.startswith("__"))
            if names:
                done.update(names)
                self._write("namespace", index)
                self._variables(Variables(contents, names))


def _attributes(value: object) -> dict[str, Any]:
    """Without asking a `__getattr__` that forwards."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        attributes = vars(value) if parts.is_a(value, "threading", "local") else {}
    return attributes if isinstance(attributes, dict) else {}


def _settings(attributes: dict[str, Any]) -> list[Any]:
    """The public attributes of a handle. The private ones say how far it has got."""
    return [value for name, value in attributes.items() if not name.startswith("_")]


def _is_native(kind: type) -> bool:
    """Whether `kind` is an extension's, whose objects have a state that no attribute shows."""
    return kind is not object and type(vars(kind).get("__new__")) is BuiltinFunctionType
