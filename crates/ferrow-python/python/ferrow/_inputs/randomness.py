"""Notices that computing a row drew random numbers, and finds out where."""

import marshal
import random
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ferrow._inputs.code import is_library_code


class _Generator(NamedTuple):
    #: What a function does that moves it.
    use: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    #: Turns a state into something that `==` compares.
    mark: Callable[[Any], object]


def _adapt(name: str, it: Any) -> _Generator:
    use = f"draws from {name}"
    if hasattr(it, "getstate"):
        return _Generator(use, it.getstate, it.setstate, tuple)
    if hasattr(it, "initial_seed"):
        return _Generator(use, it.get_state, it.set_state, lambda state: state.numpy().tobytes())
    if hasattr(it, "get_state"):
        return _Generator(use, partial(it.get_state, legacy=False), it.set_state, _flattened)
    bits = getattr(it, "bit_generator", it)
    return _Generator(use, lambda: bits.state, partial(setattr, bits, "state"), _flattened)


def _flattened(state: dict[str, Any]) -> bytes:
    # Later versions of the format depend on reference counts.
    return marshal.dumps(state, 2)


#: How often the user's code has taken a seed from outside. A generator that it makes of one leaves
#: no other trace, and a rare augmentation comes out the same twice.
_seeds_taken = dict.fromkeys(("makes a generator without a seed", "reads its worker's seed"), 0)
UNSEEDED, WORKER_SEED = _seeds_taken


def note_seed(use: str, caller: FrameType) -> None:
    caller = _outside_random(caller)
    # NumPy starts a `RandomState` without its seed, and seeds it then.
    is_reseeded = use == UNSEEDED and "RandomState" in caller.f_code.co_names
    if not (is_reseeded or is_library_code(caller.f_code, caller.f_globals)):
        _seeds_taken[use] += 1


class State:
    """The global generators of Python, NumPy and torch and the `held` ones, at one moment."""

    def __init__(self, held: Collection[Any]) -> None:
        generators = [_adapt("Python's generator", random), _adapt("NumPy's generator", np.random)]
        if torch := sys.modules.get("torch"):
            # This is false in a forked process, which must not call CUDA.
            has_cuda = torch.cuda.is_initialized()
            own = [torch.default_generator, *(torch.cuda.default_generators if has_cuda else ())]
            generators += [_adapt("torch's generator", it) for it in own]
            held = [it for it in held if has_cuda or not _is_on_a_device(it)]
        generators += [_adapt(f"a {type(it).__name__} that the data set holds", it) for it in held]
        for use in _seeds_taken:
            read, write = partial(_seeds_taken.get, use), partial(_seeds_taken.__setitem__, use)
            generators.append(_Generator(use, read, write, int))
        self._saved = [(it, state := it.read(), it.mark(state)) for it in generators]

    def restore(self) -> None:
        for generator, state, _ in self._saved:
            generator.write(state)

    def draw(self) -> str | None:
        """What has been done to a generator since, as the end of a sentence."""
        return next((it.use for it, _, mark in self._saved if it.mark(it.read()) != mark), None)

    def first_to_draw(
        self, compute: Callable[[], object], counts: Callable[[FrameType], bool] = lambda _: True
    ) -> FrameType | None:
        """Runs `compute` from this state, and gives the first frame that `counts` and has drawn."""
        found: list[FrameType] = []

        def look(frame: FrameType, event: str, _: object) -> None:
            if event == "call" and frame.f_back:
                frame = frame.f_back
            if event in ("call", "return") and counts(frame) and self.draw():
                sys.setprofile(None)
                found.append(frame)

        self.restore()
        if sys.getprofile() is None:
            with suppress(Exception):
                sys.setprofile(look)
                compute()
            sys.setprofile(None)
        return found[0] if found else None


def _is_on_a_device(generator: object) -> bool:
    return str(getattr(generator, "device", "cpu")) != "cpu"


def _outside_random(frame: FrameType) -> FrameType:
    inside = ("random", "secrets", "ferrow._inputs.observer", __name__)
    while frame.f_back and frame.f_globals.get("__name__") in inside:
        frame = frame.f_back
    return frame


def describe(frame: FrameType) -> str:
    frame = _outside_random(frame)
    name = frame.f_code.co_name
    name = getattr(frame.f_code, "co_qualname", name).rpartition("<locals>.")[2]
    return f"{name} ({frame.f_code.co_filename}:{frame.f_code.co_firstlineno})"
