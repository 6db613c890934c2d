"""`ferrow.cached`, and the data set that it returns."""

import operator
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from ferrow._dataset.computed import Computed
from ferrow._dataset.parts import is_a
from ferrow._dataset.pool import join
from ferrow._dataset.prefetching import Prefetching
from ferrow._dataset.request import Request
from ferrow._dataset.streamed import Streamed
from ferrow._native import Cache, CacheError

Transform = Callable[[Any], Any]


def cached(
    dataset: Any,
    name: str | None = None,
    transform: Transform | None = None,
    row_transform: Transform | None = None,
    *,
    version: str | int | None = None,
    allow_random: bool = False,
    pool: bool = False,
) -> "CachedDataset":
    """`dataset`, with each row computed once for all the processes on this machine.

    Rows are found again by a fingerprint of the data set's code, state and files, and of eight
    probe rows, which this call computes. An iterable data set is read whole, and becomes map-style.

    Args:
        name: The cache's name in `ferrow cache list`. By default, that of the data set's class.
        transform: Runs after the cache on a tuple's or list's first element, or on any other row.
        row_transform: Runs after that, on the whole row. Both may be random and work in place.
        version: With a `name`, it takes the place of the fingerprint: rows are reused until you
            change it. Without one, it is added to the fingerprint.
        allow_random: Keeps the first draw of a random row, where otherwise the cache is bypassed.
        pool: Under `torch.distributed`, spreads the rows over a server on each node. Every rank
            must then make this call.

    Raises:
        UnsupportedRow: A row holds something that cannot be stored.
        CacheError: The server cannot be started, or an iterable data set does not fit.
    """
    for label, function in (("transform", transform), ("row_transform", row_transform)):
        if function is not None and not callable(function):
            raise TypeError(f"{label} must be callable, and is a {type(function).__name__}")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str, and is a {type(name).__name__}")
    source = Streamed if _is_iterable(dataset) else Computed
    request = Request(
        name=type(dataset).__name__ if name is None else name,
        version=None if version is None else str(version),
        is_pinned=name is not None and version is not None,
        allow_random=allow_random,
        pool=join() if pool else None,
    )
    return CachedDataset(dataset, source(dataset, request), transform, row_transform)


def _is_iterable(dataset: Any) -> bool:
    kind = type(dataset)
    is_loader = is_a(dataset, "torch.utils.data", "DataLoader")
    if is_loader or is_a(dataset, "datasets.dataset_dict", "DatasetDict"):
        raise TypeError(f"ferrow.cached takes one data set, not a {kind.__name__}")
    if isinstance(dataset, str | os.PathLike):
        raise TypeError("ferrow.cached takes a data set, such as ImageFolder(path), not a path")
    if is_a(dataset, "torch.utils.data", "IterableDataset"):
        return True
    if hasattr(kind, "__getitem__") and hasattr(kind, "__len__"):
        return False
    if hasattr(kind, "__iter__"):
        return True
    raise TypeError(
        f"a data set needs __getitem__ and __len__, or __iter__; {kind.__name__} lacks them"
    )


class CachedDataset:
    """What `cached` makes: a map-style data set, which forwards other attributes to `dataset`."""

    _OWN = ("dataset", "transform", "row_transform", "_source")

    def __init__(
        self,
        dataset: Any,
        source: Computed | Streamed,
        transform: Transform | None,
        row_transform: Transform | None,
    ) -> None:
        self.dataset, self._source = dataset, source
        self.transform, self.row_transform = transform, row_transform

    @property
    def cache(self) -> Cache | None:
        """Where the rows are, for `stats()` and `drop()`. `None` while the cache is bypassed."""
        return self._source.cache

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str) and isinstance(self._source, Computed):
            return self.dataset[index]  # A column, as Hugging Face has them.
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[Any]) -> list[Any]:
        """The rows of a batch, in one request. `DataLoader` calls it."""
        rows = self._source.rows(self._ids(indices))
        if self.transform is not None:
            rows = [_with_first(self.transform, row) for row in rows]
        if self.row_transform is not None:
            rows = [self.row_transform(row) for row in rows]
        return rows

    def prefetching(self, batch_sampler: Iterable[list[int]]) -> Prefetching:
        """`batch_sampler`, with each batch's remote rows fetched during the step before it.

        It is for a `DataLoader` without workers. Workers already read ahead.
        """
        return Prefetching(batch_sampler, self._prefetch)

    def _prefetch(self, indices: list[int]) -> None:
        # The read will meet the same problem, and knows what to do about it.
        with suppress(CacheError, IndexError):
            if (cache := self.cache) is not None:
                cache.prefetch(self._ids(indices))

    def _ids(self, indices: Iterable[Any]) -> list[int]:
        length = len(self._source)
        ids = [index if type(index) is int else _integer(index) for index in indices]
        if ids and not 0 <= min(ids) <= max(ids) < length:
            for id in ids:
                if not -length <= id < length:
                    raise IndexError(f"index {id} is out of range for {length} rows")
            ids = [id % length for id in ids]
        return ids

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "dataset" and name in vars(self):
            raise AttributeError("call ferrow.cached on the other data set instead")
        if name in self._OWN or name.startswith("__"):
            super().__setattr__(name, value)
        else:
            setattr(self.dataset, name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.dataset)})

    def __repr__(self) -> str:
        return f"ferrow.cached({self.dataset!r})"


def _integer(index: Any) -> int:
    if getattr(index, "ndim", 0) or not hasattr(index, "__index__"):
        raise TypeError(
            f"a cached data set is indexed by one integer, not by a {type(index).__name__}. For "
            "several rows use Subset, or the DataLoader's batch_size or batch_sampler."
        )
    return operator.index(index)


def _with_first(transform: Transform, row: Any) -> Any:
    if not isinstance(row, tuple | list):
        return transform(row)
    return getattr(row, "_make", type(row))([transform(row[0]), *row[1:]])
