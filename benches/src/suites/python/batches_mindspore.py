"""Reads shuffled batches from MindSpore's cache, which only its own pipeline can do."""

import gc
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from batches import BATCH, make_rows
from harness import hear, tell

#: Rows that a client fetches at once. Its default is 20.
PREFETCH = 256


@contextmanager
def session() -> Iterator[tuple[int, int]]:
    """Runs a server on a free port of loopback, and gives the port and a session's id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def admin(*arguments: str) -> str:
        line = [f"{Path(sys.executable).parent}/dataset-cache", *arguments, "--port", str(port)]
        # Not a pipe, which the server would keep open.
        with tempfile.TemporaryFile("w+") as said:
            subprocess.run(line, stdin=subprocess.DEVNULL, stdout=said, stderr=said, check=True)
            said.seek(0)
            return said.read()

    admin("--start", "--hostname", "127.0.0.1")
    try:
        yield port, int(re.findall(rf"port {port}: (\d+)", admin("--generate_session"))[0])
    finally:
        admin("--stop")


def epoch(iterator: Any) -> tuple[float, list[Any]]:
    start = time.perf_counter()
    batches = [batch for (batch,) in iterator]
    return time.perf_counter() - start, batches


def main() -> None:
    os.environ["GLOG_v"] = "3"  # noqa: SIM112
    import mindspore.dataset as ds
    from mindspore.mindrecord import FileWriter

    settings = hear()
    rows = make_rows(settings["count"], settings["row_bytes"])
    expected = sorted(map(bytes, rows))
    with tempfile.TemporaryDirectory() as folder, session() as (port, session_id):
        # It cannot cache what Python generates, so the rows come from a file of its own kind.
        writer = FileWriter(f"{folder}/rows")
        writer.add_schema({"row": {"type": "bytes"}})
        for part in np.array_split(rows, len(rows) // BATCH):
            writer.write_raw_data([{"row": row.tobytes()} for row in part])
        writer.commit()
        cache = ds.DatasetCache(session_id, port=port, prefetch_size=PREFETCH)
        source = ds.MindDataset(f"{folder}/rows", shuffle=True, cache=cache, num_parallel_workers=2)
        iterator = source.batch(BATCH).create_tuple_iterator(
            num_epochs=-1, output_numpy=True, do_copy=False
        )
        if sorted(bytes(row) for batch in epoch(iterator)[1] for row in batch) != expected:
            raise RuntimeError("MindSpore gave wrong bytes")
        epoch(iterator)
        if cache.get_stat().num_mem_cached != len(rows):
            raise RuntimeError("MindSpore's cache does not hold every row")
        tell("filled")
        while hear():
            tell(len(rows) / epoch(iterator)[0])
        # Its client says goodbye to the server when it is freed.
        iterator.stop()
        del iterator, source, cache
        gc.collect()


if __name__ == "__main__":
    main()
