"""Tells the user's code from libraries.

The user's code is hashed and followed into all that it names. A library is known by its version
and by the files of its modules.
"""

import functools
import importlib.util
import inspect
import os
import sys
import sysconfig
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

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
    top = package_of(module.__name__)
    parent = sys.modules.get(top, module)
    return top in sys.stdlib_module_names or (parent is not module and is_library_module(parent))


def is_users_package(package: str) -> bool:
    """It is not imported for this."""
    if sys.modules.get(package):
        return not is_library_module(sys.modules[package])
    with suppress(ImportError, ValueError):
        if package not in sys.stdlib_module_names and (spec := importlib.util.find_spec(package)):
            folders = iter(spec.submodule_search_locations or ())
            return not is_library_file(spec.origin or next(folders, ""))
    return False


def is_users_extension(module: ModuleType | None) -> bool:
    path = getattr(module, "__dict__", {}).get("__file__") or ""
    return path.endswith(".so") and not is_library_file(path)


def users_modules() -> dict[str, ModuleType]:
    """Those that have been imported, but for the script."""
    return {
        name: it
        for name, it in sorted(sys.modules.copy().items())
        if type(it) is ModuleType and vars(it).get("__file__") and not is_library_module(it)
        if name not in ("__main__", "__mp_main__")
    }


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
    is_constructor = str(scope.get("__name__")).startswith("namedtuple_") and path == "<string>"
    return is_constructor or is_library_file(scope.get("__file__") or path) or is_library_file(path)


def is_published(function: Any) -> bool:
    """Whether a library offers `function` by name, so that it holds nothing of the user's."""
    found: Any = sys.modules.get(function.__module__)
    if found is None or not is_library_module(found):
        return False
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def releases(packages: Collection[str]) -> dict[str, str]:
    """The version and the place of each installed package among `packages`."""
    loaded = {name: getattr(sys.modules.get(name), "__dict__", {}) for name in _installed(packages)}
    return {
        name: f"{contents.get('__version__')} {contents.get('__file__')}"
        for name, contents in loaded.items()
        if contents
    }


def module_files(packages: Collection[str]) -> list[str]:
    """The file of every module that the installed packages among `packages` have loaded."""
    wanted = _installed(packages)
    modules = [it for name, it in sys.modules.copy().items() if package_of(name) in wanted]
    paths = (vars(it).get("__file__") for it in modules if issubclass(type(it), ModuleType))
    return [path for path in paths if isinstance(path, str) and os.path.isabs(path)]


def _installed(packages: Collection[str]) -> set[str]:
    return set(packages) - sys.stdlib_module_names - {"ferrow"}


def instructions(code: CodeType) -> str:
    """Tells `code` from other code, apart from its constants. Its file and lines are left out."""
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    names = code.co_names, code.co_varnames, code.co_freevars
    return repr((code.co_code, getattr(code, "co_exceptiontable", b""), signature, names))


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and all the code inside it."""
    yield code
    for inner in code.co_consts:
        yield from nested(inner) if isinstance(inner, CodeType) else ()


def mentions(code: CodeType) -> set[str]:
    """Every attribute, global and text in `code`."""
    words = (word for part in nested(code) for word in (*part.co_names, *part.co_consts))
    return {word for word in words if isinstance(word, str)}


def library_methods(kind: type) -> Iterator[CodeType]:
    """The code that `kind` has from libraries."""
    for base in filter(is_library_class, kind.__mro__):
        for member in vars(base).values():
            member = member.fget if isinstance(member, property) else member
            if isinstance(member, FunctionType):
                yield member.__code__
                yield getattr(inspect.unwrap(member), "__code__", member.__code__)


@functools.lru_cache(256)
def library_mentions(kind: type) -> frozenset[str]:
    """The attributes of a `kind` that its bases from libraries can read."""
    return frozenset().union(*map(mentions, set(library_methods(kind))))
