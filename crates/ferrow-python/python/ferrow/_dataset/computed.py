"""The rows of a map-style data set: read from the cache, or computed and stored."""

import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ferrow import _native
from ferrow._dataset.copies import private_copy
from ferrow._dataset.guard import UNREPEATABLE, Guard, SomeRowDrew
from ferrow._dataset.notices import Notices
from ferrow._dataset.pipeline import PROBES, Fingerprint, Handover, Pipeline
from ferrow._dataset.pool import Pool
from ferrow._dataset.randomness import RandomRow
from ferrow._dataset.request import Request
from ferrow._native import Cache, CacheError, CacheFull, RowConflict, UnsupportedRow

#: Each change starts a cache. A data set that changes with every batch would never use one.
_MOST_CHANGES_IN_A_ROW = 16
#: How often a process that meets misses asks a pool's members whether they are all there.
_ROLL_CALL_SECONDS = 60
_ON_RANDOM = (
    "Move the random step to ferrow.cached(..., transform=), which runs after the cache, or pass "
    "allow_random=True to keep the first draw of each row."
)


class Computed:
    """Once it is made, nothing that happens to the server keeps it from giving rows."""

    def __init__(self, dataset: Any, request: Request) -> None:
        self._dataset, self._request, self._notices = dataset, request, Notices()
        self._cache: Cache | None = None
        #: The process that has checked all of the pipeline, and need only glance at it from now on.
        self._checked_in: int | None = None
        self._changes_in_a_row, self._is_restless = 0, False
        self._next_roll_call, self._has_lost_member = 0.0, False
        self._is_outdated = False
        self._attach(request.pool)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getstate__(self) -> tuple[dict[str, Any], Handover]:
        handover = self._current(thorough=True).handover()
        return {name: it for name, it in vars(self).items() if name != "_pipeline"}, handover

    def __setstate__(self, state: tuple[dict[str, Any], Handover]) -> None:
        """In a copy, in a spawned worker, which has run the imports anew, or in a later job."""
        vars(self).update(state[0])
        self._pipeline, self._checked_in = Pipeline(self._dataset), None
        self._is_outdated = not self._pipeline.take_over(state[1]) and not self._request.is_pinned
        if not self._notices.job_is_running():
            self._notices, self._is_outdated = Notices(), True

    @property
    def cache(self) -> Cache | None:
        self._current()
        return self._cache

    def rows(self, ids: Sequence[int]) -> list[Any]:
        pipeline = self._current()
        compute = Guard(pipeline, self._request.allow_random, wary=bool(self._random_ids))
        stored = None
        try:
            while stored is None and self._cache is not None:
                stored = self._fetch(self._cache, ids, compute)
            if stored is not None and len(stored) == len(ids):
                return stored
            rest = iter(stored or ())
            return [
                private_copy(self._dataset[id])
                if stored is None or id in self._random_ids
                else next(rest)
                for id in ids
            ]
        finally:
            if compute.latest_id is not None or len(stored or ()) < len(ids):
                pipeline.watch.accept()

    def _fetch(self, cache: Cache, ids: Sequence[int], compute: Guard) -> list[Any] | None:
        """The rows that are not known to be random, or `None` if more have turned out to be."""
        if self._random_ids:
            ids = [id for id in ids if id not in self._random_ids]
        try:
            rows, problem = _native.get_or_compute(cache, ids, compute, compute.check)
        except SomeRowDrew as drawn:
            if drawn.suspects:
                self._random_ids.update(drawn.suspects)
                self._bystanders += len(drawn.suspects) - 1
                self._warn_of_rows(f"one row of a batch drew from {drawn.generator}")
            return None
        except RandomRow as cause:
            # A few are the usual answer to a broken file, which is to give another row at random.
            self._random_ids.add(compute.latest_id)
            if len(self._random_ids) - self._bystanders > max(len(self) // 100, PROBES):
                self._cache = None
            self._warn_of_rows(str(cause))
            return None
        if compute.latest_id is not None and time.monotonic() >= self._next_roll_call:
            self._call_roll(cache)
        if problem is not None:
            self._report(problem)
        return rows

    def _current(self, *, thorough: bool = False) -> Pipeline:
        """The pipeline, after moving to another cache if it is not the one that filled this."""
        process = os.getpid()
        changed, self._is_outdated = self._is_outdated, False
        if not (changed or self._request.is_pinned or self._is_restless):
            changed = self._pipeline.has_changed(thorough=thorough or self._checked_in != process)
        self._checked_in = process
        self._changes_in_a_row = self._changes_in_a_row + 1 if changed else 0
        if self._changes_in_a_row > _MOST_CHANGES_IN_A_ROW:
            self._cache, self._is_restless = None, True
            self._warn("restless", "is not cached, because it changes from each read to the next")
        elif changed:
            try:
                self._attach()
            except CacheError as problem:
                self._report(problem)
        return self._pipeline

    def _attach(self, pool: Pool | None = None) -> None:
        """Finds or makes the cache of the pipeline as it is now, with the ranks of `pool`."""
        length = len(self._dataset)
        self._cache, self._pipeline = None, Pipeline(self._dataset)
        self._random_ids: set[int | None] = set()
        #: How many of those were only computed together with a random row.
        self._bystanders = 0
        ids = sorted({(length - 1) * step // (PROBES - 1) for step in range(PROBES) if length})
        compute = Guard(self._pipeline, self._request.allow_random)
        with self._pipeline.trial():
            fingerprint = None
            try:
                fingerprint = self._identify(self._pipeline, ids, compute)
            finally:
                # The other ranks wait for this one, even if it has failed.
                fingerprint = pool.agree(fingerprint) if pool else fingerprint
            try:
                if fingerprint is not None:
                    self._open(fingerprint, ids, compute)
            except RandomRow as cause:
                self._bypass(str(cause))
            except CacheFull as problem:
                self._report(problem)

    def _identify(self, pipeline: Pipeline, ids: list[int], compute: Guard) -> Fingerprint | None:
        """`None` if the rows are random."""
        request = self._request
        if request.is_pinned:
            return request.pinned_fingerprint(len(self))
        try:
            for id in ids:
                compute.probe(id)
        except RandomRow as cause:
            self._bypass(str(cause))
            return None
        return pipeline.fingerprint(len(self), (request.version, compute.probes))

    def _open(self, fingerprint: Fingerprint, ids: list[int], compute: Guard) -> None:
        """Has the cache hold the probe rows, which shows their size and that they repeat."""
        name, location = self._request.name, self._request.location()
        cache = Cache(name, fingerprint=str(fingerprint), recomputable=True, **location)
        sizes: list[int] = []
        for id in ids:
            try:
                if compute.probes.get(id, b"") is not None:
                    sizes += map(_native.row_bytes, _native.get_or_compute(cache, [id], compute)[0])
            except RandomRow:
                if not self._request.is_pinned:
                    cache.drop()
                raise
            except UnsupportedRow:
                raise
            except Exception:
                continue  # The user meets it on asking for that row.
        self._cache = cache
        needed, room = sum(sizes) * len(self) // max(len(sizes), 1), _native.room_bytes(cache)
        if needed > room and len(cache) < len(self):
            self._warn(
                "full",
                f"needs about {_size(needed)} and has room for {_size(room)}, so about "
                f"{100 * room // needed}% of its rows will be cached, and the rest computed in "
                "every epoch. For more room, stop the server and set FERROW_MEMORY or "
                "FERROW_SPILL_DIR.",
            )

    def _call_roll(self, cache: Cache) -> None:
        """To a reader, a pool's lost member is no error. Its rows are just missing."""
        self._next_roll_call = time.monotonic() + _ROLL_CALL_SECONDS
        if self._request.pool is None and "," not in os.environ.get("FERROW_SERVER", ""):
            self._next_roll_call = math.inf
            return
        with suppress(CacheError):
            for member in cache.stats()["servers"]:
                if member["error"]:
                    self._has_lost_member = True
                    cause = f"{member['address']}: {member['error']}"
                    self._warn("lost", f"goes on by computing the rows of the server {cause}")

    def _warn_of_rows(self, cause: str) -> None:
        self._warn("random", f"has random rows, which are not cached: {cause}. {_ON_RANDOM}")

    def _bypass(self, cause: str) -> None:
        self._cache = None
        self._warn("random", f"is not cached, because its rows are random: {cause}. {_ON_RANDOM}")

    def _report(self, problem: CacheError) -> None:
        if isinstance(problem, CacheFull):
            # The others fill up with the rows of a lost member, which has had its warning.
            topic = "lost" if self._has_lost_member else "full"
            self._warn(topic, f"goes on by computing the rows that do not fit: {problem}")
        elif not isinstance(problem, RowConflict):
            self._warn("lost", f"goes on by computing its rows: {problem}")
        elif not self._request.allow_random:
            self._bypass(f"a row {UNREPEATABLE}")

    def _warn(self, topic: str, message: str) -> None:
        self._notices.warn(topic, f"the data set {self._request.name!r} {message}")


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} TiB"
