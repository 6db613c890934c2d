"""Reads shuffled batches from one source. Each gives a batch as one array that the caller owns."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from harness import hear, private_server, tell
from numpy.typing import NDArray

BATCH = 256

Rows = NDArray[np.uint8]
Read = Callable[[NDArray[np.int64]], Rows]


def make_rows(count: int, row_bytes: int) -> Rows:
    return np.random.default_rng(0).integers(0, 256, (count, row_bytes), np.uint8)


def from_numpy(rows: Rows, out: Rows | None) -> Read:
    private = rows.copy()
    if out is None:
        return lambda ids: private.take(ids, 0)
    return lambda ids: private.take(ids, 0, out, "clip")


def from_ferrow(rows: Rows, out: Rows | None, cleanup: ExitStack) -> Read:
    import ferrow

    cleanup.enter_context(private_server())
    cache = ferrow.Cache("rows")
    cache.put_batch(range(len(rows)), rows)
    return lambda ids: cache.get_batch(ids, out)


def joined(values: list[bytes]) -> Rows:
    return np.frombuffer(bytearray().join(values), np.uint8).reshape(len(values), -1)


def keys(ids: NDArray[np.int64]) -> list[bytes]:
    each: list[bytes] = ids.view("V8").tolist()
    return each


def from_lmdb(rows: Rows, cleanup: ExitStack) -> Read:
    import lmdb

    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    store = lmdb.open(folder, map_size=4 * rows.nbytes, max_dbs=1, sync=False, lock=False)
    table = store.open_db(b"rows", integerkey=True)
    with store.begin(table, write=True) as writing:
        for key, row in zip(keys(np.arange(len(rows))), rows, strict=True):
            writing.put(key, row.tobytes(), append=True)
    get: Callable[..., Any] = store.begin(table, buffers=True).get
    return lambda ids: joined(list(map(get, keys(ids))))


def from_redis(rows: Rows, socket: str) -> Read:
    import redis

    client: Any = redis.Redis(unix_socket_path=socket)
    for ids in np.array_split(np.arange(len(rows)), len(rows) // BATCH):
        client.mset(dict(zip(keys(ids), map(bytes, rows[ids]), strict=True)))
    return lambda ids: joined(client.mget(keys(ids)))


def rate(read: Read, batches: list[NDArray[np.int64]], seconds: float) -> float:
    """Rows a second, over whole epochs."""
    start, epochs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        for ids in batches:
            read(ids)
        epochs += 1
    return epochs * len(batches) * BATCH / elapsed


def main() -> None:
    source, settings, socket = hear()
    rows = make_rows(settings["count"], settings["row_bytes"])
    out = np.ones((BATCH, rows.shape[1]), np.uint8) if source.endswith("_into") else None
    with ExitStack() as cleanup:
        sources: dict[str, Callable[[], Read]] = {
            "ferrow": lambda: from_ferrow(rows, out, cleanup),
            "take": lambda: from_numpy(rows, out),
            "lmdb": lambda: from_lmdb(rows, cleanup),
            "redis": lambda: from_redis(rows, socket),
        }
        read, generator = sources[source.removesuffix("_into")](), np.random.default_rng(1)
        tell("filled")
        while hear():
            order = generator.permutation(len(rows))[: len(rows) // BATCH * BATCH]
            batches = list(order.reshape(-1, BATCH))
            if not all(np.array_equal(read(ids), rows[ids]) for ids in batches):
                raise RuntimeError(f"{source} gave wrong bytes")
            tell(rate(read, batches, settings["seconds"]))


if __name__ == "__main__":
    main()
