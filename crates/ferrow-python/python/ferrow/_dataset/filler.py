"""Reads the rows of a batch from one cache, and computes and stores those that are missing."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

from ferrow import _native
from ferrow._dataset.copies import private_copy
from ferrow._dataset.notices import ON_RANDOM, Notices
from ferrow._dataset.pipeline import Pipeline
from ferrow._dataset.probes import PROBES
from ferrow._dataset.request import Request
from ferrow._inputs import randomness
from ferrow._native import (
    Cache,
    CacheError,
    CacheFull,
    InputLog,
    PackedRow,
    RowConflict,
    UnsupportedRow,
)

#: Rows are stored at least this often, which shows those who wait that they are coming.
_STORE_SECONDS = 0.2
#: After a failure the server is left alone for this many times as long as the failure took, so
#: one that has fallen silent costs a tenth of the time at most.
_REST_FACTOR = 10
#: How often a process that meets misses asks a pool's members whether they are all there.
_MEMBER_CHECK_SECONDS = 60

T = TypeVar("T")


class Filler:
    """Nothing that happens to the server keeps it from giving rows. A pinned cache has no `log`."""

    def __init__(
        self,
        pipeline: Pipeline,
        cache: Cache,
        log: InputLog | None,
        request: Request,
        notices: Notices,
    ) -> None:
        self.pipeline, self.cache, self.log = pipeline, cache, log
        self._request, self._notices = request, notices
        #: Whether its rows have turned out to be too random for a cache.
        self.has_given_up = False
        self._random_ids: set[int] = set()
        #: How many of those were only computed together with a random row.
        self._bystanders = 0
        self._rest_until = self._next_member_check = 0.0
        self._has_lost_member = False

    def rows(self, ids: Sequence[int]) -> list[Any] | None:
        """As they are stored. `None` if the pipeline must move to another cache."""
        rows, missing = self._read(ids)
        if not self.admits(ids):
            return None
        if not missing:
            return rows
        if self._fails_audit():
            return None
        last_places = {ids[at]: at for at in missing}
        made, _ = self._fill(list(last_places))
        given = set[int]()
        for at in missing:
            if (id := ids[at]) in given and id in self._random_ids:
                self._compute([id], made, stores=False)
            # Once a packed row is freed, the next one is unpacked into its pages.
            row = made.pop(id) if at == last_places[id] else made[id]
            is_packed = type(row) is PackedRow
            rows[at] = row.unpack() if is_packed else private_copy(row) if id in given else row
            given.add(id)
        return rows

    def fill(self, ids: Sequence[int]) -> dict[int, PackedRow] | None:
        """Computes missing rows for another reader, and returns those that were not stored."""
        if not self.admits([]) or self._fails_audit():
            return None
        made, held = self._fill(list(ids))
        return {id: row for id, row in made.items() if id not in held and type(row) is PackedRow}

    def _fails_audit(self) -> bool:
        if not (self.log and self.pipeline.fails_audit()):
            return False
        # Rows may have been stored since the change.
        with self.pipeline.recorder:
            _native.note_uncheckable("data that was changed in place")
        self._ask(self.log.append, self.pipeline.recorder, [])
        return True

    def _read(self, ids: Sequence[int]) -> tuple[list[Any], list[int]]:
        if found := self._ask(_native.read_rows, self.cache, ids):
            return found
        with suppress(CacheError):
            return _native.read_rows(self.cache, ids, without_server=True)
        return [None] * len(ids), list(range(len(ids)))

    def admits(self, ids: Sequence[int]) -> bool:
        """Whether this process may use the rows `ids`, which it has just read."""
        if self.log is None:
            return True
        admits = self._ask(self.log.admits, ids)
        if not (self.log.admits([]) if admits is None else admits):
            self.pipeline.is_outdated = True
        return not self.pipeline.is_outdated

    def _fill(self, ids: list[int]) -> tuple[dict[int, Any], set[int]]:
        """Gives the rows, and the ids of those that are in the cache now.

        It finishes its own rows before it waits for others', so no two wait on each other.
        """
        made, held = dict[int, Any](), set[int]()
        wanted = [id for id in ids if id not in self._random_ids] if self._random_ids else ids
        while wanted:
            claim = self._ask(_native.claim_rows, self.cache, wanted)
            mine, wanted, present = claim or (wanted, [], [])
            try:
                held.update(self._compute(mine, made, stores=claim is not None))
            except BaseException:
                self._ask(_native.release_rows, self.cache, mine)
                raise
            if present:
                rows, missing = self._read(present)
                unread = set(missing) if self.admits(present) else range(len(present))
                made.update((present[at], it) for at, it in enumerate(rows) if at not in unread)
                held.update(id for id in present if id in made)
        self._compute([id for id in ids if id not in made], made, stores=False)
        if time.monotonic() >= self._next_member_check:
            self._check_members()
        return made, held

    def _compute(self, ids: list[int], made: dict[int, Any], *, stores: bool) -> list[int]:
        """Adds the rows to `made`: packed, or else as copies. Returns the ids that were stored."""
        stored: list[int] = []
        pipeline, is_checked = self.pipeline, stores and not self._request.allow_random
        while ids:
            before = pipeline.random_state() if is_checked else None
            started, rows, error = time.monotonic(), list[Any](), None
            with pipeline.computing() if self.log else nullcontext():
                try:
                    self._compute_some(ids, rows, started + _STORE_SECONDS)
                except Exception as raised:
                    error = raised
                seconds = time.monotonic() - started
                done, ids = ids[: len(rows)], ids[len(rows) :]
                is_random = before and before.draw()
                if before and is_random and not error:
                    self._find_random(done, before)
            made.update(zip(done, rows, strict=True))
            if stores and not (is_random and error):
                stored += self._store(done, rows, seconds)
            if error:
                raise error
        return stored

    def _compute_some(self, ids: list[int], rows: list[Any], deadline: float) -> None:
        if self.pipeline.has_batches:
            return rows.extend(map(self._pack, self.pipeline.rows(ids)))
        for id in ids:
            rows.append(self._pack(self.pipeline.row(id)))
            if time.monotonic() > deadline:
                break

    def _pack(self, row: Any) -> Any:
        try:
            return PackedRow(row)
        except UnsupportedRow as cause:
            self._notices.warn("unstorable", f"has rows that are computed each time: {cause}")
            if self.pipeline.split:
                raise
        return private_copy(row)

    def _find_random(self, ids: list[int], before: randomness.State) -> None:
        """Computes the rows again, one by one, since a look at the generators costs a cheap row."""
        after, draw = self.pipeline.random_state(), before.draw()
        drew: dict[int, randomness.State] = {}
        before.restore()
        for id in ids:
            state = self.pipeline.random_state()
            with suppress(Exception):
                self.pipeline.row(id)
            drew |= {id: state} if state.draw() else {}
        # A data set that remembers what it drew does not draw again, and so hides the row.
        if after.draw() or not drew:
            self._bystanders += len(ids) - 1
            self._random_ids.update(ids)
            user = "one row of a batch"
        else:
            self._random_ids.update(drew)
            id, state = next(iter(drew.items()))
            frame = state.first_to_draw(lambda: self.pipeline.row(id))
            user = randomness.describe(frame) if frame else f"row {id}"
        after.restore()
        # A few are the usual answer to a broken file, which is to give another row at random.
        most = max(len(self.pipeline.original) // 100, PROBES)
        self.has_given_up = len(self._random_ids) - self._bystanders > most
        cause = f"{user} {draw}. {ON_RANDOM}"
        self._notices.warn("random", f"has random rows, which are not cached: {cause}")

    def _store(self, ids: list[int], rows: list[Any], seconds: float) -> list[int]:
        pairs = zip(ids, rows, strict=True)
        kept = {
            id: row for id, row in pairs if type(row) is PackedRow and id not in self._random_ids
        }
        if self.log and kept:
            if cause := self.pipeline.recorder.uncheckable:
                self._notices.warn_of_confinement(cause)
            is_logged = self._ask(self.log.append, self.pipeline.recorder, list(kept))
            self.pipeline.is_outdated |= is_logged is False
            kept = kept if is_logged else {}
        stored = None
        if kept:
            share = seconds * len(kept) / len(ids)
            stored = self._ask(
                _native.store_rows, self.cache, list(kept), list(kept.values()), share
            )
        if len(kept) < len(ids):
            self._ask(_native.release_rows, self.cache, [id for id in ids if id not in kept])
        return stored or []

    def _ask(self, call: Callable[..., T], *arguments: Any) -> T | None:
        """`None` if the server fails, or did a short while ago."""
        started = time.monotonic()
        try:
            return call(*arguments) if started >= self._rest_until else None
        except RowConflict:
            if not self._request.accepts_unrepeatable:
                self.has_given_up = True
                self._notices.warn_of_unrepeatable("a row came out differently in two processes")
        except CacheFull as problem:
            # The others fill up with the rows of a lost member, which has had its warning.
            topic = "lost" if self._has_lost_member else "full"
            self._notices.warn(topic, f"goes on by computing the rows that do not fit: {problem}")
        except CacheError as problem:
            now = time.monotonic()
            self._rest_until = now + (now - started) * _REST_FACTOR
            # A pool's lost member has a warning that says more.
            self._check_members()
            self._notices.warn("lost", f"goes on by computing its rows: {problem}")
        return None

    def _check_members(self) -> None:
        """To a reader, a pool's lost member is no error. Its rows are just missing."""
        is_due = time.monotonic() >= self._next_member_check
        is_pool = self._request.pool is not None or "," in os.environ.get("FERROW_SERVER", "")
        if is_due:
            self._next_member_check = (
                time.monotonic() + _MEMBER_CHECK_SECONDS if is_pool else math.inf
            )
        with suppress(CacheError):
            for member in self.cache.stats()["servers"] if is_due and is_pool else ():
                if member["error"]:
                    self._has_lost_member = True
                    cause = f"{member['address']}: {member['error']}"
                    self._notices.warn(
                        "lost", f"goes on by computing the rows of the server {cause}"
                    )
