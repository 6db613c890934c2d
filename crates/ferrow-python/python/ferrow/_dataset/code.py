"""Tells the user's code from libraries, and reads what the user's code refers to.

The user's code is hashed by its instructions and followed into all that it names. A library's is
known by its name, its version and the contents of its file.
"""

import dis
import functools
import hashlib
import importlib
import importlib.util
import os
import sys
import sysconfig
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_LIBRARY_FOLDERS = (
    os.path.join(sysconfig.get_path("stdlib"), ""),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
    "<frozen ",
)


def is_library_file(path: str) -> bool:
    return (
        path.startswith(_LIBRARY_FOLDERS) or "/site-packages/" in path or "/dist-packages/" in path
    )


def is_library_module(module: ModuleType) -> bool:
    contents = vars(module)
    if path := contents.get("__file__"):
        return is_library_file(path)
    if folders := list(contents.get("__path__") or ()):
        return is_library_file(folders[0] + "/")
    # Built in, made by an extension, or a notebook.
    top = module.__name__.partition(".")[0]
    parent = sys.modules.get(top, module)
    return top in sys.stdlib_module_names or (parent is not module and is_library_module(parent))


def is_library_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if module is None or not is_library_module(module):
        return False
    # A class that `type()` or a factory made of the user's functions has the factory's module.
    return not any(
        isinstance(member, FunctionType) and not is_library_function(member)
        for member in vars(kind).values()
    )


def is_library_function(function: FunctionType) -> bool:
    return is_library_code(function.__code__, function.__globals__)


def is_library_code(code: CodeType, scope: dict[str, Any]) -> bool:
    """`scope` holds the globals with which `code` runs."""
    # Code from `exec`, such as a dataclass's methods, has no file of its own.
    path = code.co_filename
    return is_library_file(scope.get("__file__") or path) or is_library_file(path)


def is_published(function: Any) -> bool:
    """Whether a library offers `function` by name, so that it holds nothing of the user's."""
    found: Any = sys.modules.get(function.__module__)
    if found is None or not is_library_module(found):
        return False
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


@functools.cache
def release(module_name: str) -> str:
    """Tells one release of a library's module from another."""
    package = getattr(sys.modules.get(module_name.partition(".")[0]), "__dict__", {})
    path = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__") or ""
    contents = ""
    if path.endswith(".py"):
        with suppress(OSError), open(path, "rb") as file:
            contents = hashlib.sha256(file.read()).hexdigest()
    return f"{module_name} {package.get('__version__')} {contents}"


def instructions(code: CodeType) -> str:
    """What `code` does, apart from its constants. Its file and its lines are left out."""
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    names = code.co_names, code.co_varnames, code.co_freevars
    return repr((code.co_code, getattr(code, "co_exceptiontable", b""), signature, names))


class References(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]


@functools.lru_cache(4096)
def references(code: CodeType) -> References:
    """The globals that `code` and the code inside it use, and the modules that they import."""
    names, imports = [], []
    constants: list[Any] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
            names.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level, members = constants[-2:]
            module = "." * (level or 0) + instruction.argval
            imports.append(module)
            prefix = module + "." if instruction.argval else module
            imports.extend(prefix + member for member in members or ())
        elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names.extend(references(inner).globals)
            imports.extend(references(inner).imports)
    return References(tuple(dict.fromkeys(names)), tuple(dict.fromkeys(imports)))


def imported_modules(code: CodeType, scope: dict[str, Any]) -> list[ModuleType]:
    """The user's modules that `code` imports when it runs, whether or not it has run yet."""
    modules = []
    for name in references(code).imports:
        # A member of a module is no module, and an import may be there to fail.
        with suppress(Exception):
            name = importlib.util.resolve_name(name, scope.get("__package__"))
            top = name.partition(".")[0]
            if _is_users(top):
                modules.append(importlib.import_module(top))
                modules.append(importlib.import_module(name))
    return modules


def _is_users(package: str) -> bool:
    if package in sys.modules:
        return not is_library_module(sys.modules[package])
    spec = importlib.util.find_spec(package)
    if spec is None or package in sys.stdlib_module_names:
        return False
    return not is_library_file(spec.origin or next(iter(spec.submodule_search_locations or ())))
