"""One shared copy of a data set for every worker, rank and job on a machine."""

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
from ferrow._stats import ServerStats, Stats

__all__ = [
    "Cache",
    "CacheDropped",
    "CacheError",
    "CacheFull",
    "RowConflict",
    "ServerGone",
    "ServerStats",
    "Stats",
    "UnsupportedRow",
    "__version__",
]
