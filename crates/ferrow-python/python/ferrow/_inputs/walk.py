"""Follows a data set's code into the state that it can read, and leaves the rest out."""

import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import (
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from ferrow._inputs import code, parts, source, uses
from ferrow._inputs.values import CONTAINERS, SCALARS, Values, attributes, is_native
from ferrow._inputs.watch import ABSENT, Variables, attempt, entry, slot

ROOT = "dataset"
#: Python keeps notes of its own in a class, and adds some later, as `pickle` does.
_NOTES = frozenset({"__dict__", "__weakref__", "__annotate_func__", "_abc_impl"})
#: The methods through which a loader or a library works an object without naming them.
_PROTOCOL = frozenset(
    {"__call__", "__getitem__", "__getitems__", "__len__", "__iter__", "__next__", "__bool__"}
    | {"__contains__", "__getattr__", "__enter__", "__exit__", "__array__"}
)
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__")
_BY_KEY = frozenset({"get", "__getitem__", "__contains__"})


@dataclass
class _Partial:
    """An object of which only what the code names has been followed so far."""

    path: str
    value: Any
    names: set[str] = field(default_factory=set)
    #: Whether it gets to code that has not been read.
    escapes: bool = False
    followed: set[tuple[str, str]] = field(default_factory=set)


class Walk(Values):
    """All that `root` can read when it is indexed or iterated, and all that `functions` can."""

    def __init__(
        self,
        root: object,
        functions: Iterable[FunctionType] = (),
        *,
        skipped: Collection[str] = (),
        glance: Callable[[str], bool] = lambda _: False,
    ) -> None:
        super().__init__(skipped, glance)
        #: The ids of the user's code objects that it has hashed.
        self.covered: set[int] = set()
        self.packages: set[str] = set()
        self._uses = uses.Uses()
        self._partials: dict[int, _Partial] = {}
        #: The ids of the code whose first parameter is known.
        self._methods: set[int] = set()
        #: The modules that code imports, and that are not there yet.
        self._awaited: set[str] = set()
        self._members: Callable[[type], dict[str, Any]] = functools.cache(_members)
        self._descend(ROOT, root)
        for function in functions:
            self._descend(function.__qualname__, function)
        # What is followed brings more code, which names more.
        while self._queue:
            self._drain()
            for partial in list(self._partials.values()):
                if id(partial.value) not in self._seen:
                    self._path, self._is_bulk = partial.path, False
                    self._guarded(self._open, partial.value, partial)
        self._seen.clear()

    def _digest_alone(self, value: object) -> list[tuple[str, str]]:
        return sorted(Walk(value).digests.items())

    def _takes(self, value: Any, name: str | None) -> bool:
        kind = type(value)
        if issubclass(kind, type) and (name is None or self._is_library(value)):
            self._class(value)
        elif kind is FunctionType:
            self._function(value)
        elif kind.__name__ == "cython_function_or_method" and code.is_published(value):
            self.packages.add(code.package_of(value.__module__))
            self._write(value.__qualname__, value.__module__)
        elif kind is CodeType:
            self.covered.add(id(value))
            self.shown.setdefault(self._path, "code")
            self._write(code.instructions(value))
            self._bulk(value.co_consts)
        elif kind in (MethodType, functools.partial):
            return self._bound(value)
        elif kind is GeneratorType and (frame := value.gi_frame):
            if not code.is_library_code(frame.f_code, frame.f_globals):
                self._users_code(frame.f_code, frame.f_globals)
            return False
        elif "__ferrow_identity__" in self._members(kind):
            self._mark_seen(value)
            self._variables(self._path, Variables(vars(value), value.__ferrow_settings__))
            self._write(value.__ferrow_identity__())
        elif issubclass(kind, ModuleType):
            self._write(value.__name__.replace("__mp_main__", "__main__"))
            self._extension(value)
            self._partial(value, name)
        elif self._is_bulk or parts.is_machinery(value) or parts.is_generator(value):
            return False
        elif name is not None or self._is_worker(value):
            self._partial(value, name)
        else:
            return False
        return True

    def _partial(self, value: Any, name: str | None) -> None:
        if (partial := self._partials.get(id(value))) is None:
            partial = self._partials[id(value)] = _Partial(self._path, value)
            kinds = value.__mro__ if isinstance(value, type) else type(value).__mro__
            self._write([it.__qualname__ for it in kinds])
            self.packages.update(
                code.package_of(it.__module__) for it in kinds if self._is_library(it)
            )
        elif partial.path != self._path and not isinstance(value, ModuleType):
            self._write("again", partial.path)
        partial.escapes |= name is None
        partial.names.update([name] if name else [])

    def _is_worker(self, value: object) -> bool:
        """Whether it is the user's data set or transform, which others only call or index."""
        kind = type(value)
        if self._is_library(kind) or issubclass(kind, (type, Mapping, *CONTAINERS)):
            return False
        is_stream = parts.is_a(value, "torch.utils.data", "IterableDataset")
        has_role = is_stream or not {"__call__", "__getitem__"}.isdisjoint(self._members(kind))
        return has_role and not is_native(kind)

    def _open(self, partial: _Partial) -> None:
        value, use = partial.value, self._uses.of(partial.names)
        if isinstance(value, ModuleType):
            return self._open_module(partial, use)
        kind = type(value)
        if not self._is_keyed(value):
            is_parsed = parts.is_a(value, "argparse", "Namespace")
            use.attributes |= use.keys if is_parsed or not use.keys else _BY_KEY
            use.keys.clear()
        wanted = [("key", key) for key in use.keys] + [("attribute", it) for it in use.attributes]
        partial.escapes |= use.is_whole or type(kind.__getattribute__) is FunctionType
        for how, name in sorted(set(wanted) - partial.followed):
            if partial.escapes and not self._is_worker(value):
                break
            partial.followed.add((how, name))
            follow = self._key if how == "key" else self._attribute
            partial.escapes |= not follow(partial, name)
        if partial.escapes and (self._uses.reflects or not self._is_worker(value)):
            self._class(value) if isinstance(value, type) else self._whole(value)
        elif partial.escapes:
            self._open_escaped(partial)

    def _open_escaped(self, partial: _Partial) -> None:
        """Its own bases can read what they mention, and any other code what the user's names."""
        kind: type = type(partial.value)
        own = (base for base in kind.__mro__ if not self._is_library(base))
        available = set(attributes(partial.value)).union(*map(vars, own)) - {"__init__"}
        inherited = {it for it in code.library_mentions(kind) if not it.startswith("__")}
        for name in sorted(available):
            how = "whole" if name in inherited else "attribute"
            is_named = name in inherited or name in _PROTOCOL or name in self._uses.by_name
            if is_named and (how, name) not in partial.followed:
                partial.followed.add((how, name))
                self._attribute(partial, name, is_whole=how == "whole")

    def _open_module(self, partial: _Partial, use: uses.Use) -> None:
        module = partial.value
        is_library, contents = code.is_library_module(module), vars(module)
        is_whole = (partial.escapes or use.is_whole) and not is_library
        how = "whole" if is_whole else "attribute"
        names = [it for it in contents if not it.startswith("__")] if is_whole else use.attributes
        names = sorted(name for name in names if (how, name) not in partial.followed)
        partial.followed.update((how, name) for name in names)
        if is_library:
            self.packages.add(code.package_of(module.__name__))
            # Which functions and modules a library has loaded so far says nothing. Its settings do.
            for name in names:
                if isinstance(contents.get(name), ModuleType):
                    inner = _Partial(self._path, contents[name])
                    inner = self._partials.setdefault(id(inner.value), inner)
                    inner.names.add(name)
                    self._open(inner)
            names = [it for it in names if _is_setting(contents.get(it, ABSENT))]
        self._variables(_prefix(contents), Variables(contents, names), () if is_whole else names)

    def _is_keyed(self, value: object) -> bool:
        """Whether a look-up by key reads that entry alone."""
        kind = type(value)
        own = (base for base in kind.__mro__ if not self._is_library(base))
        is_plain = "__missing__" not in self._members(kind) and _BY_KEY.isdisjoint(
            set().union(*map(vars, own))
        )
        return is_plain and issubclass(kind, Mapping)

    def _key(self, partial: _Partial, key: str) -> bool:
        if type(partial.value) is not dict:
            return self._computed(partial, key, operator.getitem)
        self._variables(partial.path, Variables(partial.value, [key]), [key])
        return True

    def _attribute(self, partial: _Partial, name: str, *, is_whole: bool = False) -> bool:
        """Follows one attribute. `False` if that gives the object to code that is not read."""
        value, names = partial.value, [None if is_whole else name]
        is_class, kind = isinstance(value, type), type(value)
        bases = [base for base in (value if is_class else kind).__mro__ if name in vars(base)]
        held, is_contained = attributes(value), True
        for base in bases:
            member = vars(base)[name]
            if type(member) is MemberDescriptorType and not is_class:
                self._variables(partial.path, Variables(value, [name], slot), names)
            elif not self._is_library(base):
                is_code = hasattr(type(member), "__get__")
                self._variables(
                    base.__qualname__, Variables(base, [name]), () if is_code else names
                )
                is_contained &= not is_code or self._bind(partial, member, name)
            elif (
                isinstance(member, property) and not self._is_library(kind) and not partial.escapes
            ):
                is_contained &= self._computed(partial, name, getattr)
            elif hasattr(type(member), "__get__") or is_class:
                is_contained = False
        if is_class:
            return is_contained and bool(bases) and name != "__call__"
        if not bases and name not in held and "__getattr__" in self._members(kind):
            if isinstance(value, dict) or code.is_library_function(kind.__getattr__):
                return name.startswith("__") or self._computed(partial, name, getattr)
            partial.escapes = True
        if name in held or not (bases or name.startswith("__")):
            self._variables(partial.path, Variables(held, [name]), names)
        elif not all(hasattr(vars(base)[name], "__get__") for base in bases):
            # The object may yet get one of its own, which hides the class's.
            self._variables(partial.path, Variables(held, [name]), names)
        return is_contained

    def _computed(self, partial: _Partial, name: str, read: Callable[[Any, str], Any]) -> bool:
        """Asks a library for an entry of its settings, unless it makes a new object each time."""
        variables = Variables(partial.value, [name], functools.partial(attempt, read))
        (first,), (second,) = variables, variables
        if first is not second and not is_same_plain(first, second):
            return False
        self._variables(partial.path, variables, [name])
        return True

    def _bind(self, partial: _Partial, member: Any, name: str) -> bool:
        """Gives the object the name that its method has for it."""
        receiver = partial.value
        if isinstance(member, staticmethod):
            return True
        if isinstance(member, classmethod):
            receiver = receiver if isinstance(receiver, type) else type(receiver)
        is_property = isinstance(member, property | functools.cached_property)
        function = (
            member if type(member) is FunctionType else (parts.callable_parts(member) or [0])[0]
        )
        if (parameter := _parameter(function, 0)) is None:
            return False
        if isinstance(member, property):
            self._uses.by_name[uses.qualified(function.__code__, uses.RESULT)].aliases.add(name)
        self._queue.append((partial.path, False, receiver, parameter))
        self._pass_arguments(function, receiver)
        return is_property or type(member) in (FunctionType, classmethod)

    def _bound(self, bound: Any) -> bool:
        """Follows a method or a partial, whose arguments get the names of the parameters."""
        if type(bound) is MethodType:
            function, given = bound.__func__, {0: bound.__self__}
        else:
            function, given = bound.func, dict(enumerate(bound.args)) | bound.keywords
        if type(function) is not FunctionType:
            return False
        self._follow([function])
        self._pass_arguments(function, given.get(0))
        for at, value in given.items():
            positional = "self" if type(bound) is MethodType else f"args[{at}]"
            label = at if isinstance(at, str) else positional
            self._descend(f"{self._path}.{label}", value, _parameter(function, at))
        return True

    def _pass_arguments(self, function: FunctionType, receiver: object) -> None:
        """Follows what `function` gives to other methods of `receiver`."""
        if code.is_library_function(function):
            return
        kind = receiver if isinstance(receiver, type) else type(receiver)
        self._methods.add(id(function.__code__))
        for argument in uses.read(function.__code__).arguments:
            if argument.is_method:
                method = attributes(receiver).get(argument.callee) is None and self._members(
                    kind
                ).get(argument.callee)
                at = argument.slot + 1 if isinstance(argument.slot, int) else argument.slot
                self._uses.give(function.__code__, argument.name, _parameter(method, at))

    def _class(self, kind: type) -> None:
        self._write("class", kind.__qualname__)
        if self._is_library(kind):
            self.packages.add(code.package_of(kind.__module__))
            return self._write(kind.__module__)
        self._mark_seen(kind)
        self._extension(sys.modules.get(kind.__module__))
        self._follow(kind.__bases__)
        names = [
            name
            for name, member in vars(kind).items()
            if not name.startswith("__") or callable(member) or hasattr(member, "__get__")
            if name not in _NOTES and type(member) is not MemberDescriptorType
        ]
        self._is_bulk = False
        self._variables(kind.__qualname__, Variables(kind, names))

    def _extension(self, module: ModuleType | None) -> None:
        """The user's native code is known by its file, and by those that it may be linked to."""
        if code.is_users_extension(module):
            loaded = (it.path for it in self._mappings() if it.is_executable)
            self.files += [it for it in loaded if not code.is_library_file(it)]

    def _function(self, function: FunctionType) -> None:
        body, is_library = function.__code__, code.is_library_function(function)
        if is_library:
            module = function.__globals__.get("__name__")
            self.packages.add(code.package_of(module))
            self._write(function.__qualname__, body.co_name, module)
            if code.is_published(function):
                return
        else:
            self._users_code(body, function.__globals__)
            # A notebook's `autoreload` replaces these in place.
            self._hold(function.__qualname__, Variables(function, _FUNCTION_PARTS, slot))
            self._hold(function.__qualname__, function.__kwdefaults__)
        self._mark_seen(function)
        defaults = function.__defaults__ or ()
        named = dict(zip(body.co_varnames[: body.co_argcount][::-1], defaults[::-1], strict=False))
        for name, value in (named | (function.__kwdefaults__ or {})).items():
            self._descend(f"{self._path}.{name}", value, _parameter(function, name))
        self._follow([vars(function)] if vars(function) else [])
        for name, cell in zip(body.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                contents = Variables(cell, [name], lambda it, _: slot(it, "cell_contents"))
                self._variables(
                    self._path, contents, () if is_library else [uses.variable(body, name)]
                )

    def _users_code(
        self, body: CodeType, scope: dict[str, Any], *, is_exported: bool = False
    ) -> None:
        """Follows `body`, the globals in `scope` that it names and the modules that it imports.

        If it `is_exported`, others can take from it whatever it imports.
        """
        self._follow([body])
        reading, mentioned = self._uses.add(body), code.mentions(body)
        for argument in reading.arguments:
            if not argument.is_method:
                callee = None if argument.callee in body.co_freevars else scope.get(argument.callee)
                self._uses.give(body, argument.name, _parameter(callee, argument.slot))
            elif id(body) not in self._methods:
                self._uses.give(body, argument.name, None)
        was_bulk, self._is_bulk = self._is_bulk, False
        if reading.reads_any_variable:
            self._variables(_prefix(scope), Variables(scope, (it for it in scope if it[:1] != "_")))
        names = sorted(it for it in mentioned if it in scope and uses.VARIABLE + it in reading.uses)
        names = [it for it in names if it != "__name__"]
        self._variables(
            _prefix(scope), Variables(scope, names), (uses.variable(body, it) for it in names)
        )
        for name, module in code.users_modules().items() if reading.imports_by_name else ():
            self._descend(name, module)
        for imported in reading.imports:
            if is_exported:
                self._uses.give(body, uses.VARIABLE + imported.variable, None)
            self._import(body, imported, uses.absolute(imported, scope.get("__package__")))
        self._is_bulk = was_bulk

    def _import(self, body: CodeType, imported: uses.Import, name: str) -> None:
        if not name or not code.is_users_package(code.package_of(name)):
            self.packages.update({code.package_of(name)} & sys.modules.keys())
            return
        module, variable = entry(sys.modules, name), uses.variable(body, imported.variable)
        self._unimported(f"{name}.{imported.member}" if imported.member else name)
        if module is not ABSENT and imported.member:
            self._variables(name, Variables(vars(module), [imported.member]), [variable])
        elif module is not ABSENT and imported.variable:
            self._descend(name, module, variable)

    def _unimported(self, name: str) -> None:
        """A module that a row will import can read the settings of those that are there."""
        while name and name not in sys.modules and name not in self._awaited:
            self._awaited.add(name)
            if found := source.unimported(name):
                self._hold("sys.modules", Variables(sys.modules, [name]))
                path, self._path = self._path, name
                self._users_code(found[0], {"__package__": found[1]}, is_exported=True)
                self._path = path
            name = name.rpartition(".")[0]


def is_same_plain(first: object, second: object) -> bool:
    return type(first) is type(second) in (SCALARS | {str}) and first == second


def _is_setting(value: object) -> bool:
    if type(value) is FunctionType:
        return not code.is_library_function(value)
    is_config = hasattr(type(value), "__getattr__") or not callable(value)
    return is_config and value is not ABSENT and not isinstance(value, ModuleType | type)


def _members(kind: type) -> dict[str, Any]:
    return {name: it for base in reversed(kind.__mro__) for name, it in vars(base).items()}


def _prefix(scope: dict[str, Any]) -> str:
    name = str(scope.get("__name__", ""))
    return "" if name in ("__main__", "__mp_main__") else name


def _parameter(function: object, at: int | str) -> str | None:
    """The name that an argument gets, if `function` is the user's and has a parameter for it."""
    if type(function) is not FunctionType or code.is_library_function(function):
        return None
    body = function.__code__
    if isinstance(at, int):
        return uses.variable(body, body.co_varnames[at]) if at < body.co_argcount else None
    is_known = at in body.co_varnames[: body.co_argcount + body.co_kwonlyargcount]
    return uses.variable(body, at) if is_known else None
