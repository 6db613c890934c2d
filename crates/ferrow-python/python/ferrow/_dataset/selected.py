"""Some rows of a Hugging Face data set, read from the cache of the one that they came from."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrow._dataset.computed import Computed
from ferrow._dataset.request import Request
from ferrow._native import Cache

#: The methods that give the same rows in another order, or fewer of them.
SELECTIONS = frozenset({"select", "shuffle", "train_test_split", "shard", "sort", "take", "skip"})


def with_indices(table: Any) -> Any:
    """A copy whose selections keep its Arrow table, and so say where their rows came from."""
    import pyarrow
    from datasets.table import InMemoryTable

    table = copy.copy(table)
    if table._indices is None:
        numbers = pyarrow.array(np.arange(len(table), dtype=np.uint64))
        table._indices = InMemoryTable.from_arrays([numbers], names=["indices"])
    return table


def _table_rows(table: Any) -> NDArray[Any]:
    return np.asarray(with_indices(table)._indices.column(0).to_numpy(), np.int64)


class Selected:
    """If either data set is changed in place, as by `set_format`, it gets a cache of its own."""

    def __init__(self, dataset: Any, whole: Computed) -> None:
        self.dataset, self._source = dataset, whole
        self._fingerprints = dataset._fingerprint, whole.dataset._fingerprint
        positions = np.zeros(whole.dataset.data.num_rows, np.int64)
        positions[_table_rows(whole.dataset)] = np.arange(len(whole))
        #: Where each row is in the source. `None` once it has a cache of its own.
        self.positions: NDArray[Any] | None = positions[_table_rows(dataset)]

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def source(self) -> Computed:
        now = self.dataset._fingerprint, self._source.dataset._fingerprint
        if self.positions is not None and now != self._fingerprints:
            request = self._source.request.derived(self.dataset._fingerprint)
            self._source, self.positions = Computed(self.dataset, request, None), None
        return self._source

    @property
    def request(self) -> Request:
        return self.source.request

    @property
    def cache(self) -> Cache | None:
        return self.source.cache

    def explain(self) -> list[str]:
        return self.source.explain()

    def rows(self, ids: Sequence[int]) -> list[Any] | None:
        source = self.source
        return source.rows(self.ids_in_cache(ids))

    def stored_rows(self, ids: Sequence[int]) -> list[Any] | None:
        source = self.source
        return source.stored_rows(self.ids_in_cache(ids))

    def ids_in_cache(self, ids: Sequence[int]) -> Sequence[int]:
        return ids if self.positions is None else self.positions[list(ids)].tolist()

    def uncached(self, compute: Callable[[], Any]) -> Any:
        return self.source.uncached(compute)
