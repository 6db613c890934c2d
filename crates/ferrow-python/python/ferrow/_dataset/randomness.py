"""Notices that computing a row drew random numbers, and finds out where."""

import marshal
import random
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np


class RandomRow(Exception):
    """A row would differ the next time. Its text is the cause."""


class _Generator(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    #: Turns a state into something that `==` compares.
    mark: Callable[[Any], object]


def _adapt(name: str, it: Any) -> _Generator:
    if hasattr(it, "getstate"):
        return _Generator(name, it.getstate, it.setstate, tuple)
    if hasattr(it, "initial_seed"):
        return _Generator(name, it.get_state, it.set_state, lambda state: state.numpy().tobytes())
    if hasattr(it, "get_state"):
        return _Generator(name, partial(it.get_state, legacy=False), it.set_state, _flattened)
    bits = getattr(it, "bit_generator", it)
    return _Generator(name, lambda: bits.state, partial(setattr, bits, "state"), _flattened)


def _flattened(state: dict[str, Any]) -> bytes:
    # Later versions of the format depend on reference counts.
    return marshal.dumps(state, 2)


#: Each generator's state, and its mark.
State = list[tuple[Any, object]]


class Generators:
    """The global generators of Python, NumPy and torch, and those that a data set holds."""

    def __init__(self, held: Iterable[Any]) -> None:
        self._all = [_adapt("Python's generator", random), _adapt("NumPy's generator", np.random)]
        if torch := sys.modules.get("torch"):
            of_torch = torch.default_generator, *torch.cuda.default_generators
            self._all += [_adapt("torch's generator", it) for it in of_torch]
        self._all += [_adapt(f"a {type(it).__name__} that the data set holds", it) for it in held]

    def state(self) -> State:
        return [(state := it.read(), it.mark(state)) for it in self._all]

    def restore(self, state: State) -> None:
        for generator, (saved, _) in zip(self._all, state, strict=True):
            generator.write(saved)

    def moved_since(self, state: State) -> str | None:
        """The name of a generator that has been drawn from."""
        for generator, (_, mark) in zip(self._all, state, strict=True):
            if generator.mark(generator.read()) != mark:
                return generator.name
        return None

    def find_user(self, compute: Callable[[], object]) -> str | None:
        """Runs `compute`, and says which function was the first to draw a number."""
        state, found = self.state(), []

        def look(frame: FrameType, event: str, _: object) -> None:
            if event in ("call", "return") and self.moved_since(state):
                sys.setprofile(None)
                found.append(_describe(frame.f_back or frame if event == "call" else frame))

        if sys.getprofile() is None:
            with suppress(Exception):
                sys.setprofile(look)
                compute()
            sys.setprofile(None)
        self.restore(state)
        return found[0] if found else None


def _describe(frame: FrameType) -> str:
    while frame.f_back and frame.f_globals.get("__name__") == "random":
        frame = frame.f_back
    name = frame.f_code.co_name
    name = getattr(frame.f_code, "co_qualname", name).rpartition("<locals>.")[2]
    return f"{name} ({frame.f_code.co_filename}:{frame.f_lineno})"
