"""A user's data set under observation: its fingerprint, its use of randomness, its changes."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ferrow._dataset.files import Files
from ferrow._dataset.randomness import Generators
from ferrow._dataset.walk import SCALARS, Walk
from ferrow._dataset.watch import ABSENT, Change, Place, Variables, Watch

#: How many rows a job computes to see whether the pipeline still gives what it gave.
PROBES = 8
#: A folder that is searched for files may have this many entries, and more for a long data set.
_FOUND_FILES, _FOUND_FILES_PER_ROW = 100_000, 16
_CLOCK_REALTIME_COARSE = 5


class Fingerprint(NamedTuple):
    contents: bytes
    #: Apart, since they differ between two machines' copies of the same files.
    file_times: bytes = b""

    def __str__(self) -> str:
        return hashlib.sha256(self.contents + self.file_times).hexdigest()[:32]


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
        state = self.generators.state()
        self._trial_start_ns = _next_file_time()
        try:
            yield
        finally:
            self.generators.restore(state)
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
        files = Files(walk.texts, _FOUND_FILES + _FOUND_FILES_PER_ROW * rows)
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

    def constants(self) -> dict[tuple[str, str], str]:
        """The plain values of globals and class attributes, which pickling does not carry over."""
        return {
            (_label(holder.owner), name): repr(value)
            for holder in self.holders
            if isinstance(holder, Variables)
            for name, value in zip(holder.names, holder, strict=True)
            if _is_plain(value) and (id(holder.owner), name) not in self._scratch
            if _label(holder.owner)
        }


_PLAIN = SCALARS | {str}


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in _PLAIN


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
