"""Shows the native `Recorder` what Python reads without asking libc, and hides what is no input."""

import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ferrow._inputs import randomness
from ferrow._inputs.code import is_library_file
from ferrow._native import (
    Recorder,
    is_observed,
    note_file,
    note_uncheckable,
    note_variable,
    unobserved,
)

Original = Callable[..., Any]


def _variable(original: Original, environment: Any, name: Any) -> Any:
    if isinstance(name, str | bytes):
        note_variable(os.fsdecode(name))
    return original(environment, name)


def _all_variables(original: Original, environment: Any) -> Any:
    note_uncheckable("the whole environment")
    return original(environment)


def _find_module(original: Original, *arguments: Any) -> Any:
    """The search lists folders such as the script's, to which a run adds its results."""
    return unobserved(partial(original, *arguments))


def _load_module(original: Original, spec: Any) -> Any:
    """What a library reads in order to start is part of that library."""
    if spec.has_location:
        note_file(spec.origin)
    is_users = spec.has_location and not is_library_file(spec.origin)
    return original(spec) if is_users else unobserved(partial(original, spec))


def _import_by_name(original: Original, *arguments: Any) -> Any:
    """No walk can tell which module a computed name will mean."""
    module = original(*arguments)
    if isinstance(path := getattr(module, "__dict__", {}).get("__file__"), str):
        note_file(path)
    return module


def _seed(original: Original, generator: Any, a: Any = None, *rest: Any, **options: Any) -> Any:
    if a is None:
        _take(randomness.UNSEEDED)
    return original(generator, a, *rest, **options)


def _seed_source(use: str, original: Original, *arguments: Any) -> Any:
    _take(use)
    return original(*arguments)


def _take(use: str) -> None:
    if is_observed():
        randomness.note_seed(use, sys._getframe())


def _replacements() -> list[tuple[Any, str, Original]]:
    machinery, torch = sys.modules["importlib._bootstrap"], sys.modules.get("torch")
    return [
        (type(os.environ), "__getitem__", _variable),
        (type(os.environ), "__iter__", _all_variables),
        (machinery, "_find_spec", _find_module),
        (machinery, "_load_unlocked", _load_module),
        (machinery, "_gcd_import", _import_by_name),
        (random.Random, "seed", _seed),
        (random, "_urandom", partial(_seed_source, randomness.UNSEEDED)),
        (torch, "initial_seed", partial(_seed_source, randomness.WORKER_SEED)),
    ]


def _wrap(replacement: Original, original: Original) -> Original:
    return lambda *arguments, **options: replacement(original, *arguments, **options)


class _Patches:
    """In place for as long as any thread observes. For other threads they change nothing."""

    def __init__(self) -> None:
        self._users = 0
        self._originals: dict[tuple[Any, str], Original] = {}

    def __enter__(self) -> None:
        self._users += 1
        for owner, name, replacement in _replacements():
            original = getattr(owner, "__dict__", {}).get(name)
            if original and self._originals.setdefault((owner, name), original) is original:
                setattr(owner, name, _wrap(replacement, original))

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        while not self._users and self._originals:
            (owner, name), original = self._originals.popitem()
            setattr(owner, name, original)


_PATCHES = _Patches()


@contextmanager
def observing(*recorders: Recorder) -> Iterator[None]:
    """Has `recorders` note all that this thread reads, with the threads that it starts."""
    with ExitStack() as stack:
        stack.enter_context(_PATCHES)
        for recorder in recorders:
            stack.enter_context(recorder)
        yield
