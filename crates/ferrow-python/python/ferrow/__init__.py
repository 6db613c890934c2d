"""One shared copy of a data set for every worker, rank and job on a machine."""

from ferrow._dataset.notices import CacheWarning
from ferrow._dataset.wrapper import CachedDataset, cached
from ferrow._loader.loader import Loader
from ferrow._native import (
    Cache,
    CacheDropped,
    CacheError,
    CacheFull,
    RowConflict,
    ServerGone,
    UnsupportedRow,
    __version__,
)
from ferrow._stats import LoaderStats, ServerStats, Stats

__all__ = [
    "Cache",
    "CacheDropped",
    "CacheError",
    "CacheFull",
    "CacheWarning",
    "CachedDataset",
    "Loader",
    "LoaderStats",
    "RowConflict",
    "ServerGone",
    "ServerStats",
    "Stats",
    "UnsupportedRow",
    "__version__",
    "cached",
]
