"""Computes a few rows in throwaway forks, to see whether rows may be cached and what they run."""

import gc
import random
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from ferrow import _rows
from ferrow._dataset.pipeline import NoListOfRows, Pipeline, is_iterable
from ferrow._dataset.split import Split
from ferrow._inputs import code, randomness
from ferrow._inputs.fork import ForkFailed, in_fork
from ferrow._inputs.observer import observing
from ferrow._inputs.watch import Change
from ferrow._native import Recorder, UnsupportedRow, is_observed, row_bytes, row_digest

#: How many rows are probed.
PROBES = 8
#: The clock of the second probe is ahead by this much. A server would refuse a much later one.
_LATER_SECONDS = 61


class Fault(Enum):
    RANDOM = auto()
    UNREPEATABLE = auto()
    UNPROBEABLE = auto()
    BATCHED = auto()
    COLLATED = auto()
    UNSTORABLE = auto()


class Problem(NamedTuple):
    fault: Fault
    cause: str
    #: The kind of the step of a `Compose` that drew, if one did.
    step: int | None = None


@dataclass
class Findings:
    """What a fork reports."""

    problem: Problem | None = None
    #: Of each row that could be computed and stored.
    digests: dict[int, bytes] = field(default_factory=dict)
    mean_row_bytes: int = 0
    #: The paths of the counts and records that rows keep, and of the arrays that they write.
    tallies: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    #: The user's code that ran, by its id and its place.
    callbacks: set[tuple[int, str, int]] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)
    #: The constants of libraries that their code named, such as Pillow's `LOAD_TRUNCATED_IMAGES`.
    constants: dict[str, str] = field(default_factory=dict)
    recorder: Recorder | None = None
    classes: object = None


#: Each id with a function that computes its row, in the order in which they are to be called.
Trials = Callable[[], Iterator[tuple[int, Callable[[], Any]]]]
#: Yields after each step, which renews the deadline, and returns what it has found.
_Check = Generator[None, None, Problem | None]


def probe_ids(length: int) -> list[int]:
    return sorted({(length - 1) * step // (PROBES - 1) for step in range(PROBES) if length})


def probe(pipeline: Pipeline, first: Trials, second: Trials, *, allow_random: bool) -> Findings:
    """Computes the `first` rows as this process would, and the `second` as another worker would.

    The pipeline learns what they read, write and run.
    """
    try:
        found = in_fork(partial(_observe, pipeline, first, allow_random))
        if not (allow_random or found.problem):
            other = in_fork(partial(_elsewhere, pipeline, second))
            found.problem = other.problem or _disagreement(pipeline, first, found, other)
    except ForkFailed as failure:
        return Findings(Problem(Fault.UNPROBEABLE, str(failure)))
    if found.recorder:
        pipeline.recorder = found.recorder
        _rows.adopt(found.classes)
    pipeline.skipped += found.tallies
    pipeline.callbacks = _functions(found.callbacks)
    if found.tallies or found.buffers or pipeline.callbacks:
        pipeline.glance(found.buffers)
    return found


def _observe(pipeline: Pipeline, trials: Trials, allow_random: bool) -> Iterator[Findings | None]:
    found, ran = Findings(), dict[CodeType, dict[str, Any]]()

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and is_observed():
            ran[frame.f_code] = frame.f_globals

    with observing(pipeline.recorder):
        threading.setprofile(note)
        sys.setprofile(note)
        yield from _compute(pipeline, trials, found, allow_random)
        sys.setprofile(None)
        if found.digests and not found.problem and pipeline.has_batches and not allow_random:
            found.problem = yield from _batch_problem(pipeline, found)
    found.tallies = [change.path for change in pipeline.watch.changes() if _is_tally(change)]
    found.buffers = pipeline.watch.changed_arrays()
    if pipeline.split and not found.problem:
        found.problem = yield from _split_problem(pipeline, pipeline.split, list(found.digests))
    for body, scope in ran.items():
        _note_code(found, body, scope, pipeline)
    found.recorder, found.classes = pipeline.recorder, _rows.produced()
    yield found


def _compute(
    pipeline: Pipeline, trials: Trials, found: Findings, allow_random: bool
) -> Iterator[None]:
    """A row that fails is left out. The user meets its error on asking for it."""
    sizes, failure = [], None
    for id, compute in trials():
        before = pipeline.random_state()
        try:
            row = compute()
            found.digests[id] = row_digest(row)
            sizes.append(row_bytes(row))
        except StopIteration:
            break
        except UnsupportedRow as error:
            failure = Problem(Fault.UNSTORABLE, str(error))
        except Exception as error:
            failure = failure or Problem(
                Fault.UNPROBEABLE, f"its rows raised {type(error).__name__} in a forked process"
            )
        finally:
            draw = None if allow_random else before.draw()
        yield None
        if draw:
            sys.setprofile(None)
            found.problem = _random_problem(pipeline, before, compute, draw)
            return
    found.mean_row_bytes = sum(sizes) // max(len(sizes), 1)
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        found.problem = Problem(Fault.UNPROBEABLE, "it uses CUDA")
    elif not found.digests:
        found.problem = failure


def _random_problem(
    pipeline: Pipeline, before: randomness.State, compute: Callable[[], Any], draw: str
) -> Problem:
    steps = Split(pipeline.original)
    frame = before.first_to_draw(compute, lambda it: steps.step_running_in(it) is not None)
    step = frame and steps.step_running_in(frame)
    frame = frame or before.first_to_draw(compute)
    return Problem(Fault.RANDOM, f"{randomness.describe(frame) if frame else 'it'} {draw}", step)


def _batch_problem(pipeline: Pipeline, found: Findings) -> _Check:
    ids = list(found.digests)
    # A DataLoader without batches, and the user, index it one row at a time.
    for batch in (ids, ids[:1], ids[-1:], ids[::2]):
        try:
            digests = list(map(row_digest, pipeline.rows(batch)))
        except NoListOfRows:
            return Problem(Fault.COLLATED, "its __getitems__ does not give a list of rows")
        for id, digest in zip(batch, digests, strict=True):
            if digest != found.digests[id]:
                if row_digest(pipeline.row(id)) != found.digests[id]:
                    return None
                return Problem(
                    Fault.BATCHED, f"__getitems__ gives another row {id} than __getitem__"
                )
        yield None
    return None


def _split_problem(pipeline: Pipeline, split: Split, ids: Sequence[int]) -> _Check:
    """The two halves together must give what the whole gives from the same draws."""
    whole = Pipeline(pipeline.original, ())
    for id in ids:
        before = whole.random_state()
        expected = row_digest(whole.row(id))
        before.restore()
        if row_digest(whole.storable(split.finish(pipeline.row(id)))) != expected:
            return Problem(Fault.UNREPEATABLE, "its halves give other rows than the whole")
        yield None
    return None


def _elsewhere(pipeline: Pipeline, trials: Trials) -> Iterator[Findings | None]:
    """With other seeds, in another worker and at a later time."""
    random.seed()
    np.random.seed()
    clock, clock_ns = time.time, time.time_ns
    time.time = lambda: clock() + _LATER_SECONDS
    time.time_ns = lambda: clock_ns() + _LATER_SECONDS * 10**9
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed := random.getrandbits(63))
        # An iterable data set would split itself among several workers.
        count = 1 if is_iterable(pipeline.original) else 2
        worker = _Worker(pipeline.original, seed, id=count - 1, num_workers=count)
        vars(torch.utils.data._utils.worker).update(_worker_info=worker)
    found = Findings()
    with observing(Recorder()):
        yield from _compute(pipeline, trials, found, allow_random=False)
    yield found if not found.problem or found.problem.fault is Fault.RANDOM else Findings()


@dataclass
class _Worker:
    """What `get_worker_info` gives."""

    dataset: Any
    _seed: int
    id: int
    num_workers: int

    @property
    def seed(self) -> int:
        randomness.note_seed(randomness.WORKER_SEED, sys._getframe(1))
        return self._seed


def _disagreement(
    pipeline: Pipeline, trials: Trials, one: Findings, two: Findings
) -> Problem | None:
    ids = [id for id, digest in one.digests.items() if two.digests.get(id, digest) != digest]
    if not ids:
        return None

    def repeat() -> Iterator[bool | None]:
        rounds = Findings(), Findings()
        with observing(Recorder()):
            for found in rounds:
                yield from _compute(pipeline, trials, found, allow_random=True)
        yield rounds[0].digests == rounds[1].digests

    if in_fork(repeat):
        cause = f"row {ids[0]} depends on a seed, the worker, the process or the time"
        return Problem(Fault.RANDOM, cause)
    return Problem(
        Fault.UNREPEATABLE, f"row {ids[0]} came out differently when it was computed twice"
    )


def _is_tally(change: Change) -> bool:
    """Whether it is a count or a record of the rows that were computed."""
    if type(change.old) is type(change.new) is list:
        added = change.new[len(change.old) :]
        return 0 < len(added) <= 8 * PROBES and set(map(type, added)) <= {int, float, str}
    return {type(change.old), type(change.new)} <= {int, float} and change.new > change.old


def _note_code(found: Findings, body: CodeType, scope: dict[str, Any], pipeline: Pipeline) -> None:
    module = scope.get("__name__")
    if code.is_library_code(body, scope):
        found.packages.add(code.package_of(module))
        for name in body.co_names:
            if name.isupper() and type(scope.get(name, "")) in (bool, int, float, type(None)):
                found.constants[f"{module}.{name}"] = repr(scope[name])
    elif body.co_flags & CO_OPTIMIZED and id(body) not in pipeline.covered:
        found.callbacks.add(_place(body))


def _place(body: CodeType) -> tuple[int, str, int]:
    return id(body), body.co_filename, body.co_firstlineno


def _functions(places: set[tuple[int, str, int]]) -> list[FunctionType]:
    """Those that exist here. The rest came from modules that the probes imported."""
    everything = (it for it in gc.get_objects() if type(it) is FunctionType) if places else ()
    functions = [it for it in everything if _place(it.__code__) in places]
    return sorted(functions, key=lambda it: it.__qualname__)
