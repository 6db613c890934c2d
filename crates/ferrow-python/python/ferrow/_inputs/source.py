"""Finds the source of a function, if it is still that of the code that runs."""

import ast
import functools
import importlib.util
import linecache
import sys
import warnings
from collections import defaultdict
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType
from typing import Any, TypeAlias

from ferrow._inputs.code import is_library_file, nested

Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.Module


def definitions(code: CodeType) -> list[Definition]:
    """Where `code` is defined. One line may have several lambdas, and then it is any of them."""
    path = code.co_filename
    text = "".join(linecache.getlines(path))
    if path == "<string>" and sys.argv[:1] == ["-c"]:
        text = sys.orig_argv[-len(sys.argv)]
    # The file may have been edited since it was imported.
    if not is_library_file(path) and _outline(code) not in _outlines(text):
        return []
    return _index(text).get((code.co_name, code.co_firstlineno), [])


def unimported(name: str) -> tuple[CodeType, str | None] | None:
    """The code that importing the module `name` would run, and its package. Nothing is run."""
    if (spec := _find(name)) is None or not (spec.origin or "").endswith(".py"):
        return None
    linecache.checkcache(spec.origin)
    tree = _parse("".join(linecache.getlines(str(spec.origin))))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compile(tree, str(spec.origin), "exec", dont_inherit=True), spec.parent


def _find(name: str) -> ModuleSpec | None:
    package = name.rpartition(".")[0]
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if not package:
        return importlib.util.find_spec(name)
    folders = getattr(_find(package), "submodule_search_locations", None)
    return PathFinder.find_spec(name, list(folders)) if folders else None


@functools.lru_cache(64)
def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


@functools.lru_cache(64)
def _index(text: str) -> dict[tuple[str, int], list[Definition]]:
    found = defaultdict[tuple[str, int], list[Definition]](list)
    found["<module>", 1] = [_parse(text)]
    for node in ast.walk(_parse(text)):
        if isinstance(node, ast.Lambda):
            found["<lambda>", node.lineno].append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found[node.name, min(it.lineno for it in (node, *node.decorator_list))].append(node)
    return found


@functools.lru_cache(64)
def _outlines(text: str) -> set[Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            module = compile(_parse(text), "", "exec", flags, dont_inherit=True)
    except (SyntaxError, RecursionError):
        return set()
    return set(map(_outline, nested(module)))


def _outline(code: CodeType) -> Any:
    """A notebook compiles each statement alone, which changes instructions but no names."""
    return code.co_firstlineno, tuple(
        (part.co_names, part.co_varnames, *(it for it in part.co_consts if isinstance(it, str)))
        for part in nested(code)
    )
