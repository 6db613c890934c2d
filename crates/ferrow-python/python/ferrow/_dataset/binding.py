"""Finds the cache whose rows a pipeline may use, and says why if it must start another.

A fingerprint can have several caches, which are numbered: `<fingerprint>-0`, `<fingerprint>-1`.
They differ in the files and variables that their rows have read, which each keeps in its log.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ferrow._dataset.fingerprint import Fingerprint
from ferrow._dataset.notices import Notices
from ferrow._dataset.pool import Agree
from ferrow._dataset.request import Request
from ferrow._native import CacheError, InputLog, Recorder

#: So many caches of one fingerprint are tried, and so many of one name compared, from the newest.
_MOST_TRIED, _MOST_COMPARED = 64, 8
_MOST_CHANGED_INPUTS = 1000
#: Starts the fingerprint of a cache that is known from the start to serve one run.
_CONFINED = "run-"
_NUMBERED = re.compile(rf"(({_CONFINED})?[0-9a-f]{{32}}-)([0-9]{{1,9}})")


class Binding(NamedTuple):
    fingerprint: str
    log: InputLog
    is_new: bool


class Finder:
    """For a map-style data set of `length` rows, or with `None` for an iterable one."""

    def __init__(
        self, request: Request, own: Fingerprint, recorder: Recorder, length: int | None, run: str
    ) -> None:
        self.caches, self.refused = request.caches(), set[str]()
        self._own, self._recorder, self._length, self._run = own, recorder, length, run
        self._node = request.pool.node if request.pool else ""
        self._older = list(filter(_NUMBERED.fullmatch, self.caches.fingerprints()))
        self._prefix = f"{own.digest}-"
        if recorder.uncheckable:
            of_run = own._replace(entries=own.entries | {"run": run})
            self._prefix = f"{_CONFINED}{of_run.digest}-"

    def find(self, agree: Agree = lambda own: [own]) -> Binding:
        """`agree` gives the choices of all the ranks of a pool."""
        known = [it for it in self._older if it.startswith(self._prefix)]
        start = 1 + max(map(_number, known), default=-1)
        fresh = [f"{self._prefix}{start + step}" for step in range(_MOST_TRIED)]
        candidates = (it for it in known[:_MOST_TRIED] + fresh if it not in self.refused)
        if (binding := next(filter(None, map(self._join, candidates)), None)) is None:
            raise CacheError("what its rows read keeps changing")
        # A node whose copy of a file has changed takes the others along.
        alike = (it for it in agree(binding.fingerprint) if it and it.startswith(self._prefix))
        newest = max(alike, key=_number)
        return (newest != binding.fingerprint and self._join(newest)) or binding

    def announce(self, binding: Binding, notices: Notices) -> Callable[[], list[str]]:
        """Says in a line why the cache is cold, and gives what lists all the reasons."""
        if cause := self._recorder.uncheckable:
            notices.warn_of_confinement(cause)
            self.caches.drop_unused([it for it in self._older if _is_left_over(it, self._prefix)])
        elif binding.is_new and (differences := self._differences(binding, most=1)):
            notices.tell(
                f"cold {binding.fingerprint}", f"starts a new cache: {differences[0]}", keep=False
            )
        return partial(self._explain, binding)

    def _explain(self, binding: Binding) -> list[str]:
        differences = self._differences(binding, _MOST_CHANGED_INPUTS)
        heading = ["It differs from the most alike of the other caches of that name:"]
        return heading + [f"  {it}" for it in differences] if differences else []

    def _join(self, fingerprint: str) -> Binding | None:
        """That cache, if all that its rows have read is unchanged."""
        log = self._log(fingerprint)
        # Of the processes that find the log empty, one starts it and the others look again.
        for _ in range(2):
            if self._changes(fingerprint, log, most=1):
                break
            if log.description:
                return (
                    None
                    if self._own.differences(log.description)
                    else Binding(fingerprint, log, False)
                )
            if log.append(self._recorder, [], self._own.dumps()):
                return Binding(fingerprint, log, is_new=True)
        return None

    def _differences(self, binding: Binding, most: int) -> list[str]:
        """From the most alike of the caches that this name had before."""
        candidates: list[tuple[int, int, str, InputLog, list[str]]] = []
        for fingerprint in [it for it in self._older if it != binding.fingerprint][:_MOST_COMPARED]:
            with suppress(CacheError):
                if description := (log := self._log(fingerprint)).description:
                    unlike = self._own.differences(description)
                    candidates.append((len(unlike), len(candidates), fingerprint, log, unlike))
        if not candidates:
            return []
        *_, fingerprint, log, unlike = min(candidates)
        # A probe row that differs is an effect, and its cause says more.
        state = [it for it in unlike if not it.startswith("probe row")]
        changes = self._changes(fingerprint, log, most) if most > 1 or not state else []
        return list(dict.fromkeys(state + changes + unlike))

    def _log(self, fingerprint: str) -> InputLog:
        return InputLog(self.caches.inputs(fingerprint), self._length or 1, self._run, self._node)

    def _changes(self, fingerprint: str, log: InputLog, most: int) -> list[str]:
        if changes := log.changes(most):
            return changes
        has_rows = self._length is not None and fingerprint in self.caches.fingerprints()
        is_whole = not has_rows or log.covers(self.caches.rows(fingerprint))
        return [] if is_whole else ["a part of the record of its inputs was lost"]


def _number(fingerprint: str) -> int:
    return int(fingerprint.rpartition("-")[2])


def _is_left_over(fingerprint: str, own_prefix: str) -> bool:
    return fingerprint.startswith(_CONFINED) and not fingerprint.startswith(own_prefix)
