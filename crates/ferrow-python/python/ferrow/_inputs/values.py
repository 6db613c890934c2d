"""Hashes values, each under the path by which it was reached, such as `dataset.cfg.size`.

A hash depends on values and on the order of the walk, never on addresses or on the hash seed.
"""

import functools
import hashlib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, MappingProxyType, MemberDescriptorType
from typing import Any

import numpy as np

from ferrow._inputs import arrays, code, handles, parts, uses
from ferrow._inputs.watch import ABSENT, FEW, Holder, Variables, path_to, slot
from ferrow._native import row_digest

SCALARS = frozenset({type(None), bool, int, float, complex, type(...), range})
CONTAINERS = (dict, list, tuple, set, frozenset, deque, str, bytes, int, float)
#: Past either limit, what a value holds is hashed under the value's own path.
_MOST_PATHS, _LONGEST_PATH = 20_000, 200
_SECRET = re.compile(r"pass|pwd|secret|token(?!iz|s)|key|auth|cred|salt|pin\b|otp|account", re.I)


class Values:
    """One pass over what some values lead to, breadth first. `Walk` adds code to it.

    A `glance` skips the bulk data at the paths that it is true of. It serves to find what can be
    watched. A path that ends in one of `skipped` is left out, with all that lies behind it.
    """

    def __init__(self, skipped: Collection[str], glance: Callable[[str], bool]) -> None:
        #: For a number or a flag that is no secret, the value as text.
        self.shown: dict[str, str] = {}
        self.holders: list[Holder] = []
        self.generators: list[Any] = []
        #: Arrays, tensors, sets and memos, which are watched by their markers.
        self.arrays: list[tuple[str, Any]] = []
        #: Each array that its marker only samples, with its digest.
        self.large_arrays: list[tuple[str, Any, bytes]] = []
        self.files: list[str] = []
        #: The first thing that holds data which cannot be hashed.
        self.uncheckable: str | None = None
        self._skipped = tuple("." + path for path in skipped)
        self._is_glance_at = glance
        self._hashes = defaultdict[str, Any](functools.partial(hashlib.blake2b, digest_size=16))
        self._queue: deque[tuple[str, bool, Any, str | None]] = deque()
        self._seen: dict[int, tuple[object, object]] = {}
        self._counts = Counter[str]()
        self._is_library: Callable[[type], bool] = functools.cache(code.is_library_class)
        self._mappings = functools.cache(handles.mappings)
        self._path, self._is_bulk = "", False

    @property
    def digests(self) -> dict[str, str]:
        return {path: it.hexdigest() for path, it in self._hashes.items()}

    def _write(self, *words: object) -> None:
        self._hashes[self._path].update(repr(words).encode())

    def _follow(self, values: Iterable[Any], name: str | None = None) -> None:
        """Values that are parts of the current one, and have no path of their own."""
        before = len(self._queue)
        self._queue.extend((self._path, self._is_bulk, value, name) for value in values)
        self._write(len(self._queue) - before)

    def _descend(self, path: str, value: Any, name: str | None = None) -> None:
        if ("." + path).endswith(self._skipped):
            return
        if self._is_bulk or len(path) > _LONGEST_PATH or len(self._hashes) > _MOST_PATHS:
            self._write(path[len(self._path) :])
            self._queue.append((self._path, True, value, name))
        else:
            self._queue.append((path, False, value, name))
            is_short = type(value) in SCALARS and (type(value) is not int or abs(value) < 10**18)
            if is_short and not _SECRET.search(path):
                self.shown[path] = repr(value)

    def _drain(self) -> None:
        while self._queue:
            self._path, self._is_bulk, value, name = self._queue.popleft()
            self._guarded(self._visit, value, value, name)

    def _guarded(self, step: Callable[..., None], value: object, *arguments: object) -> None:
        try:
            step(*arguments)
        except Exception as error:
            self._confine(
                f"a {type(value).__name__} that cannot be hashed ({type(error).__name__})"
            )

    def _confine(self, what: str) -> None:
        self.uncheckable = self.uncheckable or f"{what}, at {self._path}"

    def _visit(self, value: Any, name: str | None) -> None:
        kind = type(value)
        if kind in SCALARS:
            self._write(hex(value) if kind is int else value)
        elif value is ABSENT:
            self._write("absent")
        elif kind is str:
            self._write("str", value)
        elif kind in (bytes, bytearray):
            self._write(row_digest(bytes(value)) if len(value) > FEW else value)
        elif issubclass(kind, PurePath):
            self._write("path", str(value))
        elif kind is tuple:
            self._sequence(value)
        elif kind is frozenset:
            self._set(value)
        elif issubclass(kind, np.generic):
            self._write(value.dtype, value.tobytes())
        elif id(value) in self._seen:
            self._write("again", self._seen[id(value)][0])
        elif not self._takes(value, name):
            self._whole(value)

    def _takes(self, value: Any, name: str | None) -> bool:
        """Whether `value` is code, or an object of which the code reads only a part."""
        raise NotImplementedError

    def _mark_seen(self, value: object) -> None:
        self._counts[self._path] += 1
        self._seen[id(value)] = (self._path, self._counts[self._path]), value

    def _whole(self, value: Any) -> None:
        self._mark_seen(value)
        kind, is_glance = type(value), self._is_glance_at(self._path)
        if kind in CONTAINERS:
            return self._contents(value)
        self._follow([kind])
        if kind is MappingProxyType:
            self._follow([dict(value)])
        elif parts.is_generator(value):
            self.generators.append(value)
        elif (called := parts.callable_parts(value)) is not None:
            self._follow(called)
            if hasattr(value, "cache_info"):
                self.arrays.append((self._path, value))
                self._bulk([] if is_glance else parts.memo_contents(value))
        elif not is_glance and (columns := parts.data_parts(value)) is not None:
            self.files += parts.data_files(value)
            self._follow(columns)
        elif issubclass(kind, np.ndarray) or parts.is_a(value, "torch", "Tensor"):
            self._array(value)
        elif (shared := parts.shared_contents(value)) is not None:
            self._follow([shared])
        elif parts.is_memory(value):
            self._array(np.frombuffer(value, np.uint8))
        elif channel := parts.channel(value):
            self._confine(channel)
        elif issubclass(kind, Enum):
            self._write(value._name_)
            self._follow([value._value_])
        elif not (parts.is_machinery(value) or handles.is_output(value)):
            self._instance(value, is_glance)

    def _instance(self, value: Any, is_glance: bool) -> None:
        kind, held = type(value), attributes(value)
        is_librarys = self._is_library(kind) and not parts.is_a(value, "threading", "local")
        flags = _flags(kind, held) if is_librarys else {}
        for name, entries in flags.items():
            self._variables(path_to(self._path, name, 0), entries)
        if is_librarys and not is_glance:
            return self._pickled(value, flags)
        if is_glance and kind.__module__.startswith("pandas"):
            return self._variables(self._path, Variables(value, parts.pandas_storage(value), slot))
        self._mapping(held, without=flags)
        self._variables(self._path, Variables(value, slots(kind), slot))
        if issubclass(kind, CONTAINERS):
            self._contents(value)
        elif not is_glance and is_native(kind):
            self._pickled(value, ())

    def _pickled(self, value: Any, without: Collection[str]) -> None:
        recipe = parts.pickled_parts(value)
        if recipe is not None:
            if without and len(recipe) > 2 and type(recipe[2]) is dict:
                recipe[2] = {name: it for name, it in recipe[2].items() if name not in without}
            return self._follow(recipe)
        locations = handles.locations(value)
        files = [file for it in locations for file in handles.files_at(it, self._mappings())]
        if not files:
            self._confine(f"a {type(value).__module__}.{type(value).__qualname__}")
        self.files += files
        # A handle's private attributes say how far it has got.
        public = {name: it for name, it in attributes(value).items() if name[0] != "_"}
        self._follow([*locations, public])

    def _contents(self, value: Any) -> None:
        base: Any = next(base for base in CONTAINERS if isinstance(value, base))
        self._write(base.__name__)
        if base is dict:
            self._mapping(value)
        elif base in (set, frozenset):
            self._set(value)
        elif base in (list, tuple, deque):
            self._hold(self._path, value if base is list else None)
            self._sequence(value if type(value) is list else list(base.__iter__(value)))
        else:
            self._follow(base.__getnewargs__(value))

    def _hold(self, path: str, container: Any) -> None:
        if container is not None and self._is_glance_at(path):
            self.holders.append(Holder(path, container))

    def _bulk(self, values: Iterable[Any]) -> None:
        was_bulk, self._is_bulk = self._is_bulk, True
        self._follow(values)
        self._is_bulk = was_bulk

    def _sequence(self, values: Collection[Any]) -> None:
        """Takes a long list column by column, which is many times faster."""
        self._write("sequence", len(values))
        if len(values) <= FEW:
            for position, value in enumerate(values):
                self._descend(path_to(self._path, None, position), value)
            return
        if self._is_glance_at(self._path):
            return
        kinds = set(map(type, values))
        if kinds == {str} or all(issubclass(kind, PurePath) for kind in kinds):
            texts = list(values) if kinds == {str} else list(map(str, values))
            joined = "\0".join(texts)
            is_plain = joined.count("\0") == len(texts) - 1
            self._write(
                kinds == {str},
                row_digest(joined.encode(errors="surrogatepass")) if is_plain else texts,
            )
        elif kinds <= SCALARS:
            self._write(list(values))
        elif not self._is_table(kinds, values):
            self._bulk(values)
        elif kinds == {dict}:
            names = tuple(next(iter(values)))
            self._bulk([names, *([row[name] for row in values] for name in names)])
        else:
            self._write(kinds)
            self._bulk([row[column] for row in values] for column in range(len(next(iter(values)))))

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
            self._seen.update(fresh)
        return True

    def _mapping(self, mapping: dict[Any, Any], without: Collection[str] = ()) -> None:
        self._hold(self._path, mapping)
        if len(mapping) > FEW:
            is_glance = self._is_glance_at(self._path)
            return self._bulk([] if is_glance else [tuple(mapping), tuple(dict.values(mapping))])
        entries = [it for it in dict.items(mapping) if not (without and it[0] in without)]
        paths = [path_to(self._path, key, at) for at, (key, _) in enumerate(entries)]
        kept = [at for at, path in enumerate(paths) if not ("." + path).endswith(self._skipped)]
        self._bulk(entries[at][0] for at in kept)
        for at in kept:
            self._descend(paths[at], entries[at][1])

    def _variables(self, path: str, variables: Variables, names: Iterable[str | None] = ()) -> None:
        """Each has the next of `names` in the code. One without a name is used whole."""
        self._hold(path, variables or None)
        named = iter(names)
        for position, (key, value) in enumerate(zip(variables.names, variables, strict=True)):
            if not key.isidentifier():
                self._write(key)
            self._descend(path_to(path, key, position), value, next(named, None))

    def _set(self, members: Collection[Any]) -> None:
        if self._is_glance_at(self._path):
            return self.arrays.append((self._path, members))
        is_plain = set(map(type, members)) in ({str}, {int})
        self._bulk([sorted(members, key=None if is_plain else self._digest_alone)])

    def _digest_alone(self, value: object) -> list[tuple[str, str]]:
        raise NotImplementedError

    def _array(self, array: Any) -> None:
        self._write(str(array.dtype), tuple(array.shape))
        is_numpys = isinstance(array, np.ndarray)
        if isinstance(array, np.ma.MaskedArray):
            return self._follow([array.data, array.mask])
        if not is_numpys and vars(array):
            self._follow([vars(array)])
        if self._is_glance_at(self._path):
            return self.arrays.append((self._path, array))
        is_borrowed = is_numpys and array.base is not None and not array.flags.writeable
        if is_borrowed and (window := handles.mapped_from(array.ctypes.data, self._mappings())):
            self.files.append(window[0])
            self._write(window, array.strides)
        elif is_numpys and (array.dtype.hasobject or array.dtype.kind == "T"):
            self._bulk([np.asarray(array).reshape(-1).tolist()])
        elif is_numpys or not array.is_meta:
            array = np.asarray(array) if is_numpys else array
            self._write(digest := arrays.digest(array))
            self.large_arrays += [(self._path, array, digest)] if arrays.is_sampled(array) else []


def attributes(value: object) -> dict[str, Any]:
    """Without asking a `__getattr__` that forwards."""
    held = vars(value) if parts.is_a(value, "threading", "local") else slot(value, "__dict__")
    return held if isinstance(held, dict) else {}


def slots(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    ]


def is_native(kind: type) -> bool:
    """Whether objects of `kind` have a state that no attribute shows."""
    return any(
        base is not object and type(vars(base).get("__new__")) is BuiltinFunctionType
        for base in kind.__mro__
    )


def _flags(kind: type, held: dict[str, Any]) -> dict[str, Variables]:
    """The entries that a library's object reads of its dicts of flags, where others leave notes."""
    return {
        name: Variables(value, keys)
        for name, value in held.items()
        if type(value) is dict and name[:1] != "_" and set(map(type, value.values())) <= {bool}
        if (keys := uses.literal_keys(kind, name))
    }
