"""What `Cache.stats` and `Loader.stats` return."""

from typing import TypedDict


class ServerStats(TypedDict):
    """One server, at one moment. If it does not answer, `error` says why and the rest is 0."""

    address: str
    error: str | None
    pid: int
    memory_budget_bytes: int
    memory_bytes: int
    disk_budget_bytes: int
    disk_bytes: int


class Stats(TypedDict):
    """One cache, at one moment."""

    name: str
    fingerprint: str
    session: str
    state: str
    generation: int
    rows: int
    rows_in_memory: int
    rows_on_disk: int
    data_bytes: int
    memory_bytes: int
    disk_bytes: int
    clients: int
    hits: int
    misses: int
    declined_rows: int
    damaged_rows: int
    servers: list[ServerStats]


class LoaderStats(TypedDict):
    """One epoch of a loader, on this rank."""

    batches: int
    #: How many of them Python made, and not the native threads.
    python_batches: int
    seconds: float
    #: The part of those that the loop spent waiting for a batch, and that as a share from 0 to 1.
    waiting_seconds: float
    waiting_share: float
