"""`ferrow.cached`, and the data set that it returns."""

import operator
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial, wraps
from types import MethodType
from typing import Any

from ferrow._dataset import transforms, warmup
from ferrow._dataset.computed import Computed
from ferrow._dataset.pipeline import is_iterable
from ferrow._dataset.pool import join
from ferrow._dataset.prefetching import Prefetching
from ferrow._dataset.request import Request, ignored_path
from ferrow._dataset.selected import SELECTIONS, Selected, with_indices
from ferrow._dataset.streamed import Streamed
from ferrow._dataset.transforms import Transform
from ferrow._inputs.parts import is_a
from ferrow._native import Cache, CacheError

Source = Computed | Selected | Streamed


def cached(
    dataset: Any,
    name: str | None = None,
    transform: Transform | None = None,
    row_transform: Transform | None = None,
    *,
    version: str | int | None = None,
    allow_random: bool = False,
    ignore: Iterable[str] = (),
    pool: bool = False,
) -> "CachedDataset":
    """`dataset`, with each row computed once for all the processes on this machine.

    A later run reuses a row only if the code, the state, the files and the variables that
    computing it read are unchanged. An iterable data set is read whole, and becomes map-style.

    Args:
        name: The cache's name in `ferrow cache list`. By default, that of the data set's class.
        transform: Runs after the cache on a tuple's or list's first element, or on any other row.
        row_transform: Runs after that, on the whole row. Both may be random and work in place.
        version: With a `name`, it takes the place of all checks: rows are reused until you change
            it. Without one, it is added to them.
        allow_random: Keeps the first draw of a random row, where otherwise the cache is bypassed.
        ignore: State that makes no difference to the rows, such as `["cfg.run_id"]`.
        pool: Under `torch.distributed`, spreads the rows over a server on each node. Every rank
            must then make this call.

    Raises:
        UnsupportedRow: A row of an iterable data set holds something that cannot be stored.
        CacheError: The server cannot be started, or an iterable data set does not fit.
    """
    for label, function in (("transform", transform), ("row_transform", row_transform)):
        if function is not None and not callable(function):
            raise TypeError(f"{label} must be callable, and is a {type(function).__name__}")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str, and is a {type(name).__name__}")
    _check(dataset)
    kind = Streamed if is_iterable(dataset) else Computed
    request = Request(
        name=type(dataset).__name__ if name is None else name,
        version=None if version is None else str(version),
        is_pinned=name is not None and version is not None,
        allow_random=allow_random,
        ignore=tuple(map(ignored_path, [ignore] if isinstance(ignore, str) else ignore)),
        pool=join() if pool else None,
    )
    return _wrap(kind(dataset, request, request.pool), transform, row_transform)


def _wrap(
    source: Source, transform: Transform | None, row_transform: Transform | None
) -> "CachedDataset":
    if not sys.modules.get("torch"):
        return CachedDataset(source, transform, row_transform)
    from ferrow._dataset import in_torch

    return in_torch.CachedDataset(source, transform, row_transform)


def _check(dataset: Any) -> None:
    kind = type(dataset)
    is_loader = is_a(dataset, "torch.utils.data", "DataLoader")
    if is_loader or is_a(dataset, "datasets.dataset_dict", "DatasetDict"):
        raise TypeError(f"ferrow.cached takes one data set, not a {kind.__name__}")
    if isinstance(dataset, str | os.PathLike):
        raise TypeError("ferrow.cached takes a data set, such as ImageFolder(path), not a path")
    if is_iterable(dataset) and not hasattr(kind, "__iter__"):
        raise TypeError(
            f"a data set needs __getitem__ and __len__, or __iter__; {kind.__name__} lacks them"
        )


class CachedDataset:
    """What `cached` makes: a map-style data set, which forwards other attributes to `dataset`."""

    __ferrow_settings__ = ("dataset", "transform", "row_transform")

    def __init__(
        self, source: Source, transform: Transform | None, row_transform: Transform | None
    ) -> None:
        # MONAI's loader searches a data set's attributes for generators, and skips such names.
        self.__source__ = source
        self.dataset, self.transform, self.row_transform = source.dataset, transform, row_transform

    @property
    def cache(self) -> Cache | None:
        """Where the rows are, for `stats()` and `drop()`. `None` while the cache is bypassed."""
        return self.__source__.cache

    def explain(self) -> str:
        """Why the rows are cached as they are, with every difference from an older cache."""
        lines, cache = self.__source__.explain(), self.cache
        if cache is not None:
            counts = f"has {len(cache):,} rows, and the data set {len(self):,}"
            lines.insert(0, f"The cache {cache.name!r} {counts}.")
        return "\n".join(lines)

    def warm(self, num_workers: int = 0, batch_size: int = 64) -> None:
        """Computes the rows that are missing, with a progress bar. It runs no random transform."""
        if num_workers < 0 or batch_size < 1:
            raise ValueError("warm takes a num_workers from 0, and a batch_size from 1")
        source = self.__source__
        if not isinstance(source, Streamed) and source.cache is not None:
            batches = warmup.Batches(self.dataset, source.stored_rows)
            warmup.warm(source.request.name, batches, len(self), num_workers, batch_size)

    def __len__(self) -> int:
        return len(self.__source__)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str) and is_a(self.dataset, "datasets.arrow_dataset", "Dataset"):
            return self.dataset[index]  # A column.
        source, ids = self.__source__, self._ids([index])
        rows = None if ids is None else source.rows(ids)
        if rows is None:
            rows = [
                self._uncached(partial(operator.getitem, self.dataset, ids[0] if ids else index))
            ]
        return self._transformed(rows)[0]

    def __getitems__(self, indices: Iterable[Any]) -> Any:
        """The rows of a batch, in one request. `DataLoader` calls it."""
        indices = indices if type(indices) is list else list(indices)
        ids = self._ids(indices)
        rows = None if ids is None else self.__source__.rows(ids)
        if rows is None:
            rows = self._uncached(partial(_fetch, self.dataset, indices if ids is None else ids))
        return self._transformed(rows)

    def _uncached(self, compute: "partial[Any]") -> Any:
        assert not isinstance(self.__source__, Streamed)
        return self.__source__.uncached(compute)

    def _transformed(self, rows: Any) -> Any:
        if self.transform is None and self.row_transform is None:
            return rows
        if type(rows) is not list:
            raise TypeError("transform and row_transform take rows, and __getitems__ gave no list")
        if self.transform is not None:
            rows = transforms.apply(self.transform, rows)
        return rows if self.row_transform is None else list(map(self.row_transform, rows))

    def prefetching(self, batch_sampler: Iterable[list[int]]) -> Prefetching:
        """`batch_sampler`, with each batch's remote rows fetched during the step before it.

        It is for a `DataLoader` without workers. Workers already read ahead.
        """
        return Prefetching(batch_sampler, self._prefetch)

    def _prefetch(self, indices: list[int]) -> None:
        # The read will meet the same problem, and knows what to do about it.
        with suppress(CacheError, IndexError):
            source = self.__source__
            if (cache := source.cache) is not None and (ids := self._ids(indices)):
                cache.prefetch(source.ids_in_cache(ids) if isinstance(source, Selected) else ids)

    def _ids(self, indices: list[Any]) -> Sequence[int] | None:
        """`None` if one of them is no position, and only the data set knows what it means."""
        length = len(self.__source__)
        ids = [index if type(index) is int else _position(index) for index in indices]
        if None not in ids and (not ids or -length <= min(ids) <= max(ids) < length):
            return [id % length for id in ids] if ids and min(ids) < 0 else ids
        if not isinstance(self.__source__, Streamed):
            return None
        if None in ids:
            raise TypeError("a cached iterable data set is indexed by one integer")
        raise IndexError(f"index {max(ids, key=abs)} is out of range for {length} rows")

    def __ferrow_identity__(self) -> object:
        """For an outer data set, what tells these rows from others that the same code gives."""
        source = self.__source__
        is_frozen = (
            isinstance(source, Streamed) or source.request.is_pinned or source.request.allow_random
        )
        cache = source.cache if is_frozen else None
        return cache is not None and (cache.fingerprint, cache.stats()["generation"])

    def __getattr__(self, name: str) -> Any:
        if name in self.__ferrow_settings__ or name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.dataset, name)
        is_table = is_a(self.dataset, "datasets.arrow_dataset", "Dataset")
        if not (is_table and isinstance(found, MethodType)):
            return found

        @wraps(found)
        def method(*arguments: Any, **options: Any) -> Any:
            call = getattr(with_indices(self.dataset), name) if name in SELECTIONS else found
            return self._around(call(*arguments, **options), is_selection=name in SELECTIONS)

        return method

    def _around(self, result: Any, *, is_selection: bool) -> Any:
        """A data set that Hugging Face has derived from this one, with the same arguments."""
        if is_a(result, "datasets.dataset_dict", "DatasetDict"):
            parts = {key: self._around(it, is_selection=is_selection) for key, it in result.items()}
            return type(result)(parts)
        source = self.__source__
        if type(result) is not type(self.dataset) or isinstance(source, Streamed):
            return result
        whole = source.source if isinstance(source, Selected) else source
        if is_selection and result.data.num_rows == whole.dataset.data.num_rows:
            return _wrap(Selected(result, whole), self.transform, self.row_transform)
        derived = Computed(result, whole.request.derived(result._fingerprint), None)
        return _wrap(derived, self.transform, self.row_transform)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "dataset" and name in vars(self):
            raise AttributeError("call ferrow.cached on the other data set instead")
        if name in self.__ferrow_settings__ or name.startswith("__"):
            super().__setattr__(name, value)
        else:
            setattr(self.dataset, name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.dataset)})

    def __repr__(self) -> str:
        return f"ferrow.cached({self.dataset!r})"


def _position(index: Any) -> Any:
    with suppress(TypeError):
        return None if getattr(index, "ndim", 0) else operator.index(index)


def _fetch(dataset: Any, indices: Sequence[Any]) -> Any:
    """As a DataLoader does."""
    if getitems := getattr(type(dataset), "__getitems__", None):
        return getitems(dataset, indices)
    return [dataset[index] for index in indices]
