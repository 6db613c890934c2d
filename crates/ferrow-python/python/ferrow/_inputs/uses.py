"""What code can do with the value behind each name, on any of its branches.

`self.cfg.size` reads only `size` of whatever is called `cfg`. A value that is used in any way
that is not understood here is used whole. So is every name in code whose source is not at hand.
"""

import ast
import functools
import importlib.util
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from ferrow._inputs import code as codes
from ferrow._inputs.source import Definition, definitions

#: Variables start with this. Other names are attributes and keys, of whatever object.
VARIABLE = "$"
#: Stands for what a function returns.
RESULT = VARIABLE + "return"
#: Code that calls one of these may read any variable.
_SCOPE_REFLECTION = frozenset({"globals", "locals", "eval", "exec"})
#: Code that uses one of these, or computes a name for `getattr`, may read any attribute.
_REFLECTION = frozenset({"vars", "__dict__", "attrgetter", "methodcaller"})
#: Code that uses one of these may get any module.
_IMPORT_REFLECTION = frozenset({"import_module", "__import__"})
_LOOK_UPS = ("getattr", "hasattr")


@dataclass
class Use:
    attributes: set[str] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    #: The names that the value gets, whose uses are its own too.
    aliases: set[str] = field(default_factory=set)
    is_whole: bool = False

    def add(self, other: "Use") -> None:
        self.attributes |= other.attributes
        self.keys |= other.keys
        self.is_whole |= other.is_whole


class Argument(NamedTuple):
    """A value that is given to a global function, or to a method of the first parameter."""

    name: str
    callee: str
    is_method: bool
    slot: int | str


class Import(NamedTuple):
    #: It is empty for a module that is only loaded, as `a.b` is by `import a.b`.
    variable: str
    module: str
    #: The attribute of the module that the variable gets, or else it gets the module.
    member: str | None


class Reading:
    """The uses in one function, with those of the functions inside it."""

    def __init__(self, code: CodeType) -> None:
        self.uses = defaultdict[str, Use](Use)
        self.arguments: list[Argument] = []
        self.imports: list[Import] = []
        self._first = code.co_varnames[0] if code.co_argcount else ""
        names = {name for part in codes.nested(code) for name in part.co_names}
        self.reflects = not _REFLECTION.isdisjoint(names)
        self.imports_by_name = not _IMPORT_REFLECTION.isdisjoint(names)
        # A private name is spelled otherwise in the source than in the object.
        is_mangled = any(name[:1] == "_" and "__" in name[2:-2] for name in names)
        roots = [] if is_mangled else definitions(code)
        for root in roots:
            self._read(root)
        called = {it for it in _SCOPE_REFLECTION if VARIABLE + it in self.uses} if roots else names
        self.reads_any_variable = not _SCOPE_REFLECTION.isdisjoint(called)
        if self.reads_any_variable or not roots:
            self.reflects |= self.reads_any_variable or "getattr" in names
            for name in codes.mentions(code):
                self.uses[name].is_whole = True
            for name in (*names, *code.co_varnames, *code.co_freevars):
                self.uses[VARIABLE + name].is_whole = True
        if not roots:
            self.imports = [Import(name, name, None) for name in sorted(names)]

    def _read(self, root: Definition) -> None:
        nodes = list(ast.walk(root))
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self._has_inner_function = any(isinstance(it, Definition) for it in nodes[1:])
        self._outer = {
            name for it in nodes if isinstance(it, ast.Global | ast.Nonlocal) for name in it.names
        }
        self._local = (
            {it.arg for it in nodes if isinstance(it, ast.arg)}
            | {it.id for it in nodes if isinstance(it, ast.Name) and type(it.ctx) is not ast.Load}
            | {it.name for it in nodes[1:] if isinstance(it, ast.FunctionDef | ast.ClassDef)}
        )
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._import(node)
            elif isinstance(node, ast.expr) and (name := self._name(node)):
                self._note(node, name)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                module = "." * node.level + (node.module or "")
                self.imports.append(Import(alias.asname or alias.name, module, alias.name))
            else:
                module = alias.name if alias.asname else codes.package_of(alias.name)
                self.imports.append(Import(alias.asname or module, module, None))
                self.imports.append(Import("", alias.name, None))

    def _name(self, node: ast.expr) -> str | None:
        """The name of what `node` reads."""
        is_written = type(getattr(node, "ctx", None)) in (ast.Store, ast.Del)
        if is_written and not isinstance(self._parents[node], ast.AugAssign):
            return None
        match node:
            case ast.Name(id=variable):
                return VARIABLE + variable
            case ast.Call(func=ast.Name(id="super")):
                return VARIABLE + self._first
            case (
                ast.Attribute(attr=name)
                | ast.Subscript(slice=ast.Constant(value=str(name)))
                | ast.Call(ast.Attribute(attr="get"), [ast.Constant(value=str(name)), *_])
                | ast.Call(ast.Name(id="getattr"), [_, ast.Constant(value=str(name)), *_])
            ):
                return name
            case ast.Call(func=ast.Name(id="getattr")):
                self.reflects = True
        return None

    def _note(self, node: ast.expr, name: str) -> None:
        use, parent = self.uses[name], self._parents[node]
        match parent:
            case ast.Attribute(attr=attribute):
                match self._parents[parent]:
                    case ast.Call(
                        ast.Attribute(attr="get") as get, [ast.Constant(str(key)), *_]
                    ) if get is parent:
                        use.keys.add(key)
                    case _ if self._name(parent):
                        use.attributes.add(attribute)
            case ast.Subscript(slice=ast.Constant(value=str(key))):
                use.keys |= {key} if self._name(parent) else set()
            case ast.Compare(ast.Constant(value=str(key)), [ast.In() | ast.NotIn()]):
                use.keys.add(key)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant()]):
                pass
            case ast.If() | ast.While() | ast.UnaryOp(op=ast.Not()):
                use.attributes |= {"__bool__", "__len__"}
            case ast.Assign(targets=[ast.Name(id=variable)]) if variable not in self._outer:
                use.aliases.add(VARIABLE + variable)
            case ast.Return() if not self._has_inner_function:
                use.aliases.add(RESULT)
            case ast.Call(func=callee) if callee is node:
                use.attributes.add("__call__")
            case ast.Call(args=given) if not any(isinstance(it, ast.Starred) for it in given):
                self._pass(name, parent, given.index(node))
            case ast.keyword(arg=str(slot)) if isinstance(call := self._parents[parent], ast.Call):
                self._pass(name, call, slot)
            case _:
                use.is_whole = True

    def _pass(self, name: str, call: ast.Call, slot: int | str) -> None:
        use = self.uses[name]
        match call:
            case ast.Call(ast.Name(id="len")):
                use.attributes.add("__len__")
            case ast.Call(ast.Name(id="isinstance" | "callable")):
                pass
            case ast.Call(ast.Name(id=function), [_, ast.Constant(value=str(attribute)), *_]) if (
                function in _LOOK_UPS and slot == 0
            ):
                use.attributes.add(attribute)
            case ast.Call(ast.Name(id=function)) if function not in self._local:
                self.arguments.append(Argument(name, function, False, slot))
            case ast.Call(ast.Attribute(ast.Name(id=self._first), attr=method)):
                self.arguments.append(Argument(name, method, True, slot))
            case _:
                use.is_whole = True


read = functools.lru_cache(4096)(Reading)


def absolute(imported: Import, package: str | None) -> str:
    with suppress(ImportError, ValueError):
        return importlib.util.resolve_name(imported.module, package)
    return ""


class Uses:
    """The uses in all the code that has been added, by names that are unique among it."""

    def __init__(self) -> None:
        self.by_name = defaultdict[str, Use](Use)
        self.reflects = False
        self._added: dict[int, CodeType] = {}

    def add(self, code: CodeType) -> Reading:
        reading = read(code)
        if id(code) not in self._added:
            self._added[id(code)] = code
            self.reflects |= reading.reflects
            for name, use in reading.uses.items():
                own = self.by_name[qualified(code, name)]
                own.add(use)
                own.aliases.update(qualified(code, alias) for alias in use.aliases)
        return reading

    def give(self, code: CodeType, name: str, parameter: str | None) -> None:
        """Notes that `code` passes a value to `parameter`, or else to code that is not read."""
        use = self.by_name[qualified(code, name)]
        use.aliases.update([parameter] if parameter else [])
        use.is_whole |= parameter is None

    def of(self, names: Iterable[str]) -> Use:
        """What is done with a value that has these names."""
        total, pending = Use(), list(names)
        while pending:
            if (name := pending.pop()) not in total.aliases:
                total.aliases.add(name)
                use = self.by_name.get(name) or Use()
                total.add(use)
                pending += use.aliases
                # Only a property's result is followed to where it is used.
                total.is_whole |= name.endswith(RESULT) and not use.aliases
        return total


def qualified(code: CodeType, name: str) -> str:
    return f"{id(code)}{name}" if name.startswith(VARIABLE) else name


def variable(code: CodeType, name: str) -> str:
    return qualified(code, VARIABLE + name)


@functools.lru_cache(1024)
def literal_keys(kind: type, attribute: str) -> tuple[str, ...] | None:
    """The keys by which a library's class reads a dict of its own, if it computes none."""
    uses = Uses()
    for method in codes.library_methods(kind):
        if attribute in codes.mentions(method):
            uses.add(method)
    use = uses.of([attribute])
    is_literal = use.keys and not (use.is_whole or use.attributes)
    return tuple(sorted(use.keys)) if is_literal else None
