"""Notices that computing a row drew random numbers, and finds out where."""

import marshal
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ferrow._dataset.code import is_library_file

#: Each costs microseconds for every miss.
_MOST_HELD = 16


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

    def __init__(self, held: list[Any]) -> None:
        self._all = [_adapt("Python's generator", random), _adapt("NumPy's generator", np.random)]
        if torch := sys.modules.get("torch"):
            of_torch = torch.default_generator, *torch.cuda.default_generators
            self._all += [_adapt("torch's generator", it) for it in of_torch]
        self._all += [
            _adapt(f"a {type(it).__name__} that the data set holds", it) for it in held[:_MOST_HELD]
        ]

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


@contextmanager
def refusing_unseeded() -> Iterator[None]:
    """Raises `RandomRow` at its end if the user's code has made a generator without a seed.

    Such a one leaves no other trace, and a rare augmentation comes out the same twice.
    """
    makers: list[str] = []

    def noting(function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*arguments: Any, **options: Any) -> Any:
            caller = _outside_random(sys._getframe(1))
            is_seeded = any(it is not None for it in (*arguments[1:2], options.get("a")))
            if not is_seeded and not is_library_file(caller.f_code.co_filename):
                makers.append(_describe(caller))
            return function(*arguments, **options)

        return noted

    with ExitStack() as stack:
        for owner, name in ((np.random.bit_generator, "randbits"), (random.Random, "seed")):
            if original := vars(owner).get(name):
                stack.callback(setattr, owner, name, original)
                setattr(owner, name, noting(original))
        yield
    if makers:
        raise RandomRow(f"{makers[0]} makes a generator without a seed")


def _outside_random(frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_globals.get("__name__") == "random":
        frame = frame.f_back
    return frame


def _describe(frame: FrameType) -> str:
    frame = _outside_random(frame)
    name = frame.f_code.co_name
    name = getattr(frame.f_code, "co_qualname", name).rpartition("<locals>.")[2]
    return f"{name} ({frame.f_code.co_filename}:{frame.f_lineno})"
