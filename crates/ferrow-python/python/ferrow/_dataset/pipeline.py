"""A user's data set under observation: its fingerprint, its use of randomness, its changes."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ferrow._dataset.files import Files
from ferrow._dataset.randomness import Generators
from ferrow._dataset.walk import NAMESPACES, SCALARS, Walk
from ferrow._dataset.watch import ABSENT, Change, Place, Variables, Watch, owner_of

#: How many rows a job computes to see whether the pipeline still gives what it gave.
PROBES = 8
#: A global array of more elements is compared between processes only by its shape.
_SMALL_ARRAY = 1 << 16
_CLOCK_REALTIME_COARSE = 5


class Fingerprint(NamedTuple):
    contents: bytes
    #: Apart, since they differ between two machines' copies of the same files.
    file_times: bytes = b""

    def __str__(self) -> str:
        return hashlib.sha256(self.contents + self.file_times).hexdigest()[:32]


class Handover(NamedTuple):
    """Containers and arrays are known by their places in the walk, which a copy has too."""

    #: Digests of globals and class attributes. A spawned process makes its own by importing.
    globals: dict[tuple[str, str], bytes]
    scratch: list[tuple[int, str | int | None]]
    buffers: set[int]


class Pipeline:
    """`dataset` as it is now.

    What the data set changes in itself while it computes rows, such as a counter, a log or a file
    that it opens, is no change of the pipeline.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        glance = Walk(dataset, glance=True)
        self.holders = glance.holders
        self.watch = Watch(glance.holders, glance.arrays)
        self.generators = Generators(glance.generators)
        self._empty_memos = [memo for memo in glance.memos if not memo.cache_info().currsize]
        self._scratch: set[Place] = set()
        self._set_lazily: set[Place] = set()
        self._trial_start_ns = 0

    @contextmanager
    def trial(self) -> Iterator[None]:
        """For computing rows that the user did not ask for, without a trace that matters.

        The random generators are put back. So is the data set if it opened a file, which forked
        workers would otherwise share with their parent, and spawned ones could not be sent.
        """
        generators, state = self.generators, self.generators.state()
        self._trial_start_ns = _next_file_time()
        try:
            yield
        finally:
            generators.restore(state)
            changes = self.watch.changes()
            self._set_lazily = {change.place for change in changes if _fills_blank(change)}
            if any(map(_opens_handle, changes)):
                self.watch.restore()
            for memo in self._empty_memos:
                memo.cache_clear()
            self.watch.accept(thorough=True)

    def fingerprint(self, rows: int, observed: object) -> Fingerprint:
        """Within a trial and after the probes, so that it covers what is loaded at first use.

        `observed` is hashed with it, by its `repr`.
        """
        self._scratch = {change.place for change in self.watch.changes() if _is_tally(change)}
        walk = Walk(self.dataset, scratch=self._scratch)
        self.generators = Generators(walk.generators)
        files = Files(walk.texts, rows)
        sizes, times = files.digests(written=range(self._trial_start_ns, time.time_ns()))
        contents = hashlib.sha256(walk.digest + sizes + repr((rows, observed)).encode())
        return Fingerprint(contents.digest(), times)

    def has_changed(self, *, thorough: bool) -> bool:
        """Whether something else has changed the data set since it last computed a row."""
        if not thorough and self.watch.looks_unchanged():
            return False
        for change in self.watch.changes():
            is_same = type(change.old) is type(change.new) in _PLAIN and change.old == change.new
            is_lazy = change.place in self._set_lazily and _fills_blank(change)
            if not (is_same or is_lazy or change.place in self._scratch):
                return True
        if self.watch.arrays_changed():
            return True
        self.watch.accept()
        return False

    def handover(self) -> Handover:
        """What a copy of the data set needs to know, in a process of its own or not."""
        positions = {id(owner_of(holder)): index for index, holder in enumerate(self.holders)}
        scratch = [
            (positions[owner], key)
            for owner, key in self._scratch
            if owner in positions and isinstance(key, str | int | None)
        ]
        return Handover(self._globals(), scratch, self.watch.buffers)

    def take_over(self, original: Handover) -> bool:
        """Learns what the original's probes showed, and says whether the two are alike."""
        owners = [id(owner_of(holder)) for holder in self.holders]
        self._scratch = {(owners[at], key) for at, key in original.scratch if at < len(owners)}
        self.watch.let_go(original.buffers)
        own = self._globals()
        return all(own.get(name, digest) == digest for name, digest in original.globals.items())

    def _globals(self) -> dict[tuple[str, str], bytes]:
        digests = {}
        skipped = self._scratch | self._set_lazily
        for holder in self.holders:
            if isinstance(holder, Variables) and (label := _label(holder.owner)):
                for name, value in zip(holder.names, holder, strict=True):
                    # A definition has globals of its own among the holders.
                    is_definition = isinstance(value, _DEFINITIONS) and value.__name__ == name
                    if not is_definition and (id(holder.owner), name) not in skipped:
                        digests[label, name] = self._glance_digest(value)
        return digests

    def _glance_digest(self, value: object) -> bytes:
        glance = Walk(
            vars(value) if type(value) in NAMESPACES else value, glance=True, scratch=self._scratch
        )
        small = [it for it in glance.arrays if prod(getattr(it, "shape", ())) <= _SMALL_ARRAY]
        return glance.digest + Walk(small).digest


_PLAIN = SCALARS | {str}
_DEFINITIONS = (type, FunctionType, ModuleType)


def _label(owner: Any) -> str:
    if isinstance(owner, dict):
        return str(owner.get("__name__", "")).replace("__mp_main__", "__main__")
    return owner.__qualname__ if isinstance(owner, type) else ""


def _is_tally(change: Change) -> bool:
    """Whether it is a count or a record of the rows that were computed."""
    if change.place[1] is None:
        return 0 < len(change.new) - len(change.old) <= 4 * PROBES
    return {type(change.old), type(change.new)} <= {int, float} and change.new > change.old


def _opens_handle(change: Change) -> bool:
    if change.place[1] is None:
        return Walk(change.new[len(change.old) :]).met_handle
    return _fills_blank(change) and Walk(change.new).met_handle


def _fills_blank(change: Change) -> bool:
    return change.old is None or change.old is ABSENT


def _next_file_time() -> int:
    """A time after that of every file written so far, and not after that of any written later."""
    now = time.time_ns()
    # The kernel stamps files by a clock that ticks every few milliseconds.
    for _ in range(20):
        if time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) > now:
            break
        time.sleep(0.001)
    return now + 1
