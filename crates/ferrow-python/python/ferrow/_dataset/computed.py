"""The rows of a map-style data set, in the cache of whatever the data set is at the moment."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from ferrow import _native, _rows
from ferrow._dataset import fingerprint
from ferrow._dataset.binding import Finder
from ferrow._dataset.copies import private_copy
from ferrow._dataset.filler import Filler
from ferrow._dataset.notices import ON_RANDOM, Notices
from ferrow._dataset.pipeline import Pipeline
from ferrow._dataset.pool import Agree, Pool, meeting
from ferrow._dataset.probes import Fault, Findings, Problem, probe, probe_ids
from ferrow._dataset.request import Request
from ferrow._dataset.run import next_run
from ferrow._dataset.split import Split
from ferrow._native import Cache, CacheError, CacheFull, PackedRow

#: Each change starts a cache. A data set that changes with every batch would never use one.
_MOST_CHANGES_IN_A_ROW = 16
#: Each round of probes finds one more kind of random step.
_MOST_SPLITS = 8

T = TypeVar("T")


class Computed:
    """Once it is made, nothing that happens to the server keeps it from giving rows."""

    def __init__(self, dataset: Any, request: Request, pool: Pool | None) -> None:
        self.dataset, self.request = dataset, request
        self._notices, self._run = Notices(request.name), next_run(request.name)
        self._filler: Filler | None = None
        self._explain: Callable[[], list[str]] = list
        #: The process that has checked all of the pipeline, and need only glance at it from now on.
        self._checked_in: int | None = os.getpid()
        self._changes_in_a_row = 0
        self._attach(pool)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getstate__(self) -> dict[str, Any]:
        filler, pipeline = self._current(thorough=True), self._pipeline
        state = {name: getattr(self, name) for name in ("dataset", "request", "_notices", "_run")}
        return state | {
            "learned": (pipeline.skipped, pipeline.buffers, pipeline.recorder, _rows.produced()),
            "cuts": pipeline.split and pipeline.split.cuts,
            "globals": {} if self.request.is_pinned else pipeline.globals(),
            "caches": filler and (filler.cache, filler.log),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a copy, in a spawned worker, which has run the imports anew, or in a later job."""
        (skipped, buffers, recorder, classes), cuts = state.pop("learned"), state.pop("cuts")
        digests, caches = state.pop("globals"), state.pop("caches")
        vars(self).update(state, _checked_in=None, _changes_in_a_row=0, _explain=list)
        _rows.adopt(classes)
        split = Split(self.dataset, cuts=cuts) if cuts else None
        pipeline = self._pipeline = Pipeline(self.dataset, skipped, split, buffers)
        pipeline.recorder = recorder
        pipeline.is_outdated = not self.request.is_pinned and pipeline.globals() != digests
        if not self._notices.job_is_running():
            self._notices, self._run = Notices(self.request.name), next_run(self.request.name)
            pipeline.is_outdated = True
        self._filler = caches and Filler(
            pipeline, caches[0], caches[1], self.request, self._notices
        )

    @property
    def cache(self) -> Cache | None:
        filler = self._current()
        return filler.cache if filler else None

    def explain(self) -> list[str]:
        self._current()
        return [*self._notices.said, *self._explain()]

    def rows(self, ids: Sequence[int]) -> list[Any] | None:
        """`None` if they are to be asked of the data set itself."""
        is_nested = _native.is_observed()
        # The cache of an outer data set must see what these rows read.
        if is_nested and not (self.request.is_pinned or self.request.allow_random):
            return None
        rows, split = self.stored_rows(ids), self._pipeline.split
        if is_nested and (cause := self._pipeline.recorder.uncheckable):
            _native.note_uncheckable(cause)
        return list(map(split.finish, rows)) if rows and split else rows

    def stored_rows(self, ids: Sequence[int]) -> list[Any] | None:
        return self._with_filler(Filler.rows, ids)

    def fill(self, ids: Sequence[int]) -> dict[int, PackedRow] | None:
        return self._with_filler(Filler.fill, ids)

    def filler(self) -> Filler | None:
        """After as close a look at the data set as a new worker would take."""
        return self._current(thorough=True)

    @property
    def split(self) -> Split | None:
        return self._pipeline.split

    def _with_filler(
        self, read: Callable[[Filler, Sequence[int]], T | None], ids: Sequence[int]
    ) -> T | None:
        rows, changes = None, self._changes_in_a_row
        try:
            while rows is None and (filler := self._current()):
                rows = read(filler, ids)
        except Exception:
            # The whole data set shows whether the error is its own, or comes of the split.
            if not self._pipeline.split:
                raise
        if self._changes_in_a_row == changes <= _MOST_CHANGES_IN_A_ROW:
            self._changes_in_a_row = 0
        return rows

    def uncached(self, compute: Callable[[], Any]) -> Any:
        """A private copy of what the data set itself gives."""
        if _native.is_observed() or self.request.is_pinned:
            return private_copy(compute())
        self._current()
        with self._pipeline.computing():
            return private_copy(compute())

    def _current(self, *, thorough: bool = False) -> Filler | None:
        """After moving to another cache, if the pipeline is not the one that filled this."""
        process, pipeline = os.getpid(), self._pipeline
        thorough, self._checked_in = thorough or self._checked_in != process, process
        is_watched = pipeline.split or not self.request.is_pinned
        has_changed = self._changes_in_a_row <= _MOST_CHANGES_IN_A_ROW and (
            pipeline.has_changed(thorough=thorough) if is_watched else pipeline.is_outdated
        )
        self._changes_in_a_row += has_changed
        if self._changes_in_a_row > _MOST_CHANGES_IN_A_ROW:
            self._filler = None
            self._notices.warn(
                "restless", "is not cached, because it changes from each read to the next"
            )
        elif has_changed:
            try:
                self._attach(None)
            except CacheError as problem:
                self._notices.warn("lost", f"goes on by computing its rows: {problem}")
        return None if self._filler is None or self._filler.has_given_up else self._filler

    def _attach(self, pool: Pool | None) -> None:
        """Finds or makes the cache of the pipeline as it is now, with the ranks of `pool`."""
        self._filler, self._explain = None, list
        try:
            with meeting(pool) as agree:
                length = len(self.dataset)
                if found := self._probe(length):
                    self._open(length, found, agree)
        except CacheFull as problem:
            self._notices.warn("full", f"goes on by computing the rows that do not fit: {problem}")

    def _open(self, length: int, found: Findings, agree: Agree) -> None:
        request, pipeline, log = self.request, self._pipeline, None
        if request.is_pinned:
            cache = request.caches().rows(fingerprint.pinned(request, length, pipeline))
        else:
            own = fingerprint.take(pipeline, request, length, found)
            finder = Finder(request, own, pipeline.recorder, length, self._run)
            binding = finder.find(agree)
            cache, log = finder.caches.rows(binding.fingerprint), binding.log
            self._explain = finder.announce(binding, self._notices)
        _native.describe(cache, length)
        self._filler = Filler(pipeline, cache, log, request, self._notices)
        self._notices.warn_of_room(cache, found.mean_row_bytes, length)

    def _probe(self, length: int) -> Findings | None:
        """Sets the pipeline, split if need be. `None` if its rows are not to be cached."""
        whole = pipeline = self._pipeline = Pipeline(self.dataset, self.request.ignore)
        ids, random_kinds = probe_ids(length), set[int]()
        problems: list[Problem] = []
        for _ in range(_MOST_SPLITS):
            trials = partial(_trials, pipeline, ids), partial(_trials, pipeline, ids[::-1])
            found = probe(pipeline, *trials, allow_random=self.request.allow_random)
            problem = found.problem
            if problem is None or (not pipeline.split and self._is_accepted(problem)):
                self._pipeline = pipeline
                for place in pipeline.split.places[:1] if pipeline.split else ():
                    self._notices.tell(
                        "split", f"is cached up to {place}, where its random steps begin"
                    )
                return found
            problems.append(problem)
            if problem.step is None or problem.step in random_kinds:
                break
            random_kinds.add(problem.step)
            pipeline = Pipeline(
                self.dataset, self.request.ignore, Split(self.dataset, random_kinds)
            )
        self._pipeline = whole
        self._warn_of(next((it for it in problems[::-1] if it.fault is Fault.RANDOM), problems[0]))
        return None

    def _is_accepted(self, problem: Problem) -> bool:
        is_doubt = problem.fault in (Fault.UNREPEATABLE, Fault.UNPROBEABLE)
        return is_doubt and self.request.accepts_unrepeatable

    def _warn_of(self, problem: Problem) -> None:
        fault, cause, _ = problem
        if fault is Fault.UNREPEATABLE:
            return self._notices.warn_of_unrepeatable(cause)
        reason = {
            Fault.RANDOM: f"its rows are random: {cause}. {ON_RANDOM}",
            Fault.UNPROBEABLE: f"it cannot be probed: {cause}. Pass name= and version=, or "
            "allow_random=True, to cache it all the same.",
            Fault.BATCHED: f"a row depends on its batch: {cause}. Pad or normalize in the "
            "DataLoader's collate_fn, or pass allow_random=True to keep each row as it first "
            "comes.",
            Fault.UNSTORABLE: f"ferrow {cause}",
        }.get(fault, cause)
        self._notices.warn(
            "random" if fault is Fault.RANDOM else fault.name, f"is not cached, because {reason}"
        )


def _trials(pipeline: Pipeline, ids: list[int]) -> Iterator[tuple[int, Callable[[], Any]]]:
    return ((id, partial(pipeline.row, id)) for id in ids)
