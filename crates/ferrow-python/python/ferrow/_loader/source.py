"""The rows that a loader reads, and how Python computes them and makes batches of them."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrow._dataset.computed import Computed
from ferrow._dataset.selected import Selected
from ferrow._dataset.split import Split, value_at, with_value
from ferrow._dataset.wrapper import CachedDataset
from ferrow._native import Cache, PackedRow

Collate = Callable[[list[Any]], Any]
_MOST_NAMED = 512


class RowFailed(Exception):
    """Its cause was raised for the rows that its text names."""


class Stored(NamedTuple):
    """Where a source's rows lie at the moment."""

    cache: Cache
    #: Whether this process may use the rows of these ids, which it has just read.
    admits: Callable[[Any], bool] | None = None
    #: The steps that are left to do on them.
    split: Split | None = None


class Source:
    """Its `rows` are a cache or a cached data set, of which `indices` may choose some."""

    def __init__(self, rows: Any, collate: Collate) -> None:
        self.indices: NDArray[Any] | None = None
        subset = getattr(sys.modules.get("torch.utils.data"), "Subset", None)
        while type(rows) is subset:
            chosen, rows = np.asarray(rows.indices, np.int64), rows.dataset
            length = len(rows)
            if len(chosen) and not -length <= chosen.min() <= chosen.max() < length:
                raise IndexError(f"the Subset has an index that is out of range for {length} rows")
            self.indices = (chosen if self.indices is None else chosen[self.indices]) % length
        if not isinstance(rows, Cache | CachedDataset):
            raise TypeError(
                "a Loader takes ferrow.cached(dataset), a Subset of that, or a ferrow.Cache, "
                f"and this is a {type(rows).__name__}"
            )
        self.rows, self._collate = rows, collate
        #: The place of a file, and steps that make of it what the native threads would.
        self.file_steps: tuple[tuple[Any, ...], list[Any]] | None = None
        self.length = len(rows if self.indices is None else self.indices)

    @property
    def name(self) -> str:
        return self.rows.name if isinstance(self.rows, Cache) else self._inner.request.name

    @property
    def _inner(self) -> Any:
        return vars(self.rows).get("__source__") if isinstance(self.rows, CachedDataset) else None

    @property
    def _computed(self) -> Computed | None:
        inner = self._inner.source if isinstance(self._inner, Selected) else self._inner
        return inner if isinstance(inner, Computed) else None

    def stored(self) -> Stored | None:
        """`None` while the cache is bypassed."""
        if (computed := self._computed) is None:
            return Stored(self.rows if isinstance(self.rows, Cache) else self._inner.cache)
        filler = computed.filler()
        return Stored(filler.cache, filler.admits, filler.pipeline.split) if filler else None

    def ids(self, positions: Sequence[int]) -> Sequence[int]:
        """What `rows` calls the rows at these positions."""
        return positions if self.indices is None else self.indices[list(positions)].tolist()

    def ids_in_cache(self) -> NDArray[Any] | None:
        """For each position. `None` if they are the same."""
        own = self._inner.positions if isinstance(self._inner, Selected) else None
        if own is None or self.indices is None:
            return self.indices if own is None else own
        return np.asarray(own[self.indices])

    def sample(self, position: int) -> Any:
        """The row as it is stored."""
        ids = self.ids([position])
        if isinstance(self.rows, Cache):
            return self.rows.get(ids[0])
        return (self._inner.stored_rows(ids) if self._computed else self._inner.rows(ids))[0]

    def fill(self, ids: Sequence[int], seed: int) -> dict[int, PackedRow] | None:
        """Computes the rows that the cache lacks, and returns those that it did not take."""
        if (computed := self._computed) is None:
            return None
        _seed(seed)
        with _blaming(ids, lambda id: computed.fill([id])):
            return computed.fill(ids)

    def batch(self, ids: Sequence[int], seeds: Sequence[int]) -> Any:
        """As a `DataLoader` makes it, but each row draws from a seed of its own."""
        _seed(seeds[0])
        rows = self.rows
        if isinstance(rows, Cache):
            made = [self._get(rows, id) for id in ids]
        else:
            with _blaming(ids, rows.__getitem__):
                stored, finish = self._read(rows, ids)
            made = stored if finish is None else []
            for id, seed, row in zip(ids, seeds, stored, strict=True) if finish else ():
                _seed(seed)
                with _blaming([id]):
                    made.append(finish and finish(row))
        with _blaming(ids):
            return self._collate(made)

    def _read(self, rows: CachedDataset, ids: Sequence[int]) -> tuple[Any, Any]:
        """Something for each row, and what makes the row of that, if anything is left to do."""
        computed = self._computed
        stored = self._inner.stored_rows(ids) if computed else self._inner.rows(ids)
        if stored is None:
            has_batches = hasattr(type(rows.dataset), "__getitems__")
            return (rows.__getitems__(ids), None) if has_batches else (ids, rows.__getitem__)
        split = computed and computed.split
        if self.file_steps:
            place, steps = self.file_steps

            def finish(row: Any) -> Any:
                row = row[0] if split else row
                image = reduce(lambda it, step: step(it), steps, value_at(row, place))
                return with_value(row, place, image)

            return stored, finish
        if split:
            return stored, lambda row: rows._transformed([split.finish(row)])[0]
        is_final = rows.transform is None and rows.row_transform is None
        return stored, None if is_final else lambda row: rows._transformed([row])[0]

    def _get(self, cache: Cache, id: int) -> Any:
        with _blaming([id]):
            if id not in cache:
                raise KeyError(f"{cache!r} lacks it, and a Loader reads the ids below its length")
            return cache.get(id)


@contextmanager
def _blaming(ids: Sequence[int], alone: Callable[[int], object] | None = None) -> Iterator[None]:
    """Names the row of an error, which it may have to find by trying each `alone`."""
    try:
        yield
    except Exception as error:
        for id in ids if alone and len(ids) > 1 else ():
            with _blaming([id]):
                alone and alone(id)
        raise RowFailed(name_rows(ids)) from error


def name_rows(ids: Sequence[int]) -> str:
    listed = ", ".join(map(str, ids[:_MOST_NAMED])) + (", ..." if len(ids) > _MOST_NAMED else "")
    return f"rows {listed}" if len(ids) > 1 else f"row {listed}"


def _seed(seed: int) -> None:
    """Python's and NumPy's generators are alike, and would draw alike from one number."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def numpy_collate(rows: Sequence[Any]) -> Any:
    """What PyTorch's `default_collate` gives, with NumPy's arrays."""
    first = rows[0]
    if isinstance(first, str | bytes):
        return rows
    if isinstance(first, np.ndarray | np.generic | int | float):
        return np.stack(rows)
    if isinstance(first, Mapping):
        kind: Any = type(first) if isinstance(first, dict) else dict
        return kind({key: numpy_collate([row[key] for row in rows]) for key in first})
    if isinstance(first, tuple | list):
        return getattr(first, "_make", list)(map(numpy_collate, zip(*rows, strict=True)))
    raise TypeError(f"a batch cannot be made of {type(first).__name__}; pass a collate_fn")
