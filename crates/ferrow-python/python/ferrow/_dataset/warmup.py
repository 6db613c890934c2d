"""Computes the missing rows ahead of training, and shows how far it has got."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

_BAR_WIDTH = 30
#: A log file keeps every line, so it gets few.
_SECONDS_ON_A_TERMINAL, _SECONDS_IN_A_LOG = 0.1, 10


class Batches:
    """A worker sends back a count, and not the rows."""

    def __init__(self, dataset: Any, fetch: Callable[[Sequence[int]], object]) -> None:
        self.dataset, self._fetch = dataset, fetch

    def __getitem__(self, ids: range) -> int:
        self._fetch(list(ids))
        return len(ids)


def warm(name: str, batches: Batches, length: int, num_workers: int, batch_size: int) -> None:
    ranges = (range(at, min(at + batch_size, length)) for at in range(0, length, batch_size))
    counts: Iterable[int] = map(batches.__getitem__, ranges)
    if num_workers:
        import torch
        from torch.utils.data import DataLoader

        # With a generator of its own, the loader leaves the program's draws as they were.
        source: Any = batches
        counts = DataLoader(
            source, None, sampler=ranges, num_workers=num_workers, generator=torch.Generator()
        )
    interval = _SECONDS_ON_A_TERMINAL if sys.stderr.isatty() else _SECONDS_IN_A_LOG
    started = shown = time.monotonic()
    done = 0
    for count in counts:
        done += count
        if (now := time.monotonic()) >= shown + interval or done == length:
            shown, bar = now, "#" * (_BAR_WIDTH * done // length)
            left = timedelta(seconds=round((now - started) * (length - done) / done))
            counted = f"{done:,}/{length:,} rows, {left} left"
            line = f"\rferrow: warming {name!r} [{bar:{_BAR_WIDTH}}] {counted}"
            print(line, end="\n" if done == length else "", file=sys.stderr, flush=True)
