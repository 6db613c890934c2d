"""One shared copy of a data set for all of a machine's processes, and messages between them."""

import atexit as _atexit

from ferrow import _native
from ferrow._dataset.notices import CacheWarning
from ferrow._dataset.wrapper import CachedDataset, cached
from ferrow._loader.loader import Loader
from ferrow._native import (
    Cache,
    CacheDropped,
    CacheError,
    CacheFull,
    Call,
    CallFailed,
    Connection,
    ConnectionEnded,
    Endpoint,
    Job,
    JobFailed,
    Message,
    Publisher,
    Region,
    RowConflict,
    ServerGone,
    Subscriber,
    UnsupportedRow,
    __version__,
)
from ferrow._stats import LoaderStats, ServerStats, Stats

_atexit.register(_native.close_endpoints)

__all__ = [
    "Cache",
    "CacheDropped",
    "CacheError",
    "CacheFull",
    "CacheWarning",
    "CachedDataset",
    "Call",
    "CallFailed",
    "Connection",
    "ConnectionEnded",
    "Endpoint",
    "Job",
    "JobFailed",
    "Loader",
    "LoaderStats",
    "Message",
    "Publisher",
    "Region",
    "RowConflict",
    "ServerGone",
    "ServerStats",
    "Stats",
    "Subscriber",
    "UnsupportedRow",
    "__version__",
    "cached",
]
