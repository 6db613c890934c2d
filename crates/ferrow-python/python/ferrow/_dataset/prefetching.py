"""A batch sampler that looks one batch ahead."""

from collections.abc import Callable, Iterator
from typing import Any


class Prefetching:
    """Gives the batches of `batch_sampler`, each after calling `announce` with the next."""

    def __init__(self, batch_sampler: Any, announce: Callable[[list[int]], None]) -> None:
        self._batch_sampler, self._announce = batch_sampler, announce

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[list[int]]:
        batches = map(list, self._batch_sampler)
        if (current := next(batches, None)) is None:
            return
        for following in batches:
            self._announce(following)
            yield current
            current = following
        yield current
