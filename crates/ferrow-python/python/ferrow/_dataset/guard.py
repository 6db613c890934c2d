"""Computes rows for the cache, and refuses those that must not be stored."""

from contextlib import nullcontext, suppress
from typing import Any

from ferrow._dataset.pipeline import Pipeline
from ferrow._dataset.randomness import RandomRow, State, refusing_unseeded
from ferrow._native import row_digest

UNREPEATABLE = "came out differently when it was computed twice"


class SomeRowDrew(Exception):
    """Computing the batch again finds the row, unless it is one of the `suspects`."""

    def __init__(self, generator: str, suspects: list[int]) -> None:
        self.generator, self.suspects = generator, suspects


class Guard:
    """Serves one batch. Nothing else may draw random numbers between its calls.

    Looking at the generators costs as much as a cheap row. So unless it is `wary`, it looks only in
    `check`, until that has found something.
    """

    def __init__(self, pipeline: Pipeline, allow_random: bool, *, wary: bool = True) -> None:
        self._pipeline, self._allow_random, self._wary = pipeline, allow_random, wary
        self._state: State | None = None
        self._unchecked: list[int] = []
        #: The digest of each probe row, or `None` if the data set cannot give it.
        self.probes: dict[int, bytes | None] = {}
        self.latest_id: int | None = None

    def __call__(self, id: int) -> Any:
        """The row, or `RandomRow` with the generators as they were before."""
        self.latest_id = id
        dataset, generators = self._pipeline.dataset, self._pipeline.generators
        if self._allow_random:
            return dataset[id]
        state = self._state = self._state or generators.state()
        self._unchecked.append(id)
        row = dataset[id]
        if self._wary and (generator := generators.moved_since(state)):
            generators.restore(state)
            user = generators.find_user(lambda: dataset[id]) or f"computing row {id}"
            raise RandomRow(f"{user} draws from {generator}")
        if id in self.probes and self.probes[id] != row_digest(row):
            raise RandomRow(f"row {id} {UNREPEATABLE}")
        return row

    def check(self) -> None:
        """Raises `SomeRowDrew` if the rows so far must not be stored."""
        dataset, generators = self._pipeline.dataset, self._pipeline.generators
        ids, self._unchecked, before = self._unchecked, [], self._state
        if self._wary or not before or not (generator := generators.moved_since(before)):
            return
        self._wary, self._state, after = True, None, generators.state()
        generators.restore(before)
        for id in ids:
            with suppress(Exception):
                dataset[id]
        # A data set that remembers what it drew does not draw again, and so hides the row.
        is_hidden = generators.moved_since(after)
        generators.restore(after if is_hidden else before)
        raise SomeRowDrew(generator, ids if is_hidden else [])

    def probe(self, id: int) -> None:
        """Notes what the row is, and expects the same if it is computed again."""
        try:
            with nullcontext() if self._allow_random else refusing_unseeded():
                row = self(id)
        except RandomRow:
            raise
        except Exception:
            self.probes[id] = None
        else:
            self.probes[id] = b"" if self._allow_random else row_digest(row)
        # The fingerprint may find more generators to watch.
        self._state = None
