"""The rows of an iterable data set: read once and whole, and from the cache after that."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain, islice
from typing import Any

from ferrow import _native
from ferrow._dataset.copies import private_copy
from ferrow._dataset.notices import Notices
from ferrow._dataset.pipeline import PROBES, Fingerprint, Pipeline
from ferrow._dataset.randomness import RandomRow, refusing_unseeded
from ferrow._dataset.request import Request
from ferrow._dataset.watch import Variables
from ferrow._native import Cache, CacheError

#: Under these names a data set keeps the number of shards that it splits itself into.
_SHARD_COUNTS = frozenset({"world_size", "num_replicas"})


class Streamed:
    """If the cache is lost, each process reads the data set again and keeps the rows itself."""

    def __init__(self, dataset: Any, request: Request) -> None:
        self._dataset, self._request, self._notices = dataset, request, Notices()
        self._own_rows: list[Any] | None = None
        pipeline = Pipeline(dataset)
        _refuse_shard(pipeline)
        with pipeline.trial():
            rows = self._read(pipeline)
            fingerprint = None
            try:
                fingerprint, head = self._identify(pipeline, rows)
            finally:
                # The other ranks wait for this one, even if it has failed.
                key = str(request.pool.agree(fingerprint) if request.pool else fingerprint)
            with _unsharded():
                self.cache: Cache = _native.build(
                    request.name, key, lambda: chain(head, rows), **request.location()
                )
        self._length = len(self.cache)

    def __len__(self) -> int:
        return self._length

    def _identify(self, pipeline: Pipeline, rows: Iterator[Any]) -> tuple[Fingerprint, list[Any]]:
        """With the first rows, which it takes from `rows`."""
        request = self._request
        if request.is_pinned:
            return request.pinned_fingerprint(None), []
        try:
            with _unsharded(), nullcontext() if request.allow_random else refusing_unseeded():
                head = [private_copy(row) for row in islice(rows, PROBES)]
        except RandomRow as cause:
            raise self._refusal(str(cause)) from None
        # Of an iterator that has ended, the rows are all that is left to know it by.
        is_spent = len(head) < PROBES and isinstance(self._dataset, Iterator)
        probes = [*map(_native.row_digest, head)] if is_spent or not request.allow_random else []
        return pipeline.fingerprint(0, (request.version, probes)), head

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"cannot cache the iterable data set {self._request.name!r}: {cause}. Shuffle in the "
            "DataLoader and augment in transform=, or pass allow_random=True to keep one draw."
        )

    def _read(self, pipeline: Pipeline) -> Iterator[Any]:
        generators, state = pipeline.generators, pipeline.generators.state()
        for count, row in enumerate(chain(self._dataset, [_END])):
            is_checked = not self._request.allow_random and (count < PROBES or row is _END)
            if is_checked and (generator := generators.moved_since(state)):
                raise self._refusal(f"it draws from {generator}")
            if row is not _END:
                yield row

    def rows(self, ids: Sequence[int]) -> list[Any]:
        if self._own_rows is None:
            try:
                found = _native.get_present(self.cache, ids)
                # A row that is asked for twice is given as two.
                return [found.pop(id) if id in found else self.cache.get(id) for id in ids]
            except (CacheError, KeyError) as problem:
                self._own_rows = self._read_again(problem)
        return [private_copy(self._own_rows[id]) for id in ids]

    def _read_again(self, problem: Exception) -> list[Any]:
        subject = f"the data set {self._request.name!r}"
        self._notices.warn("lost", f"{subject} goes on with a copy in each process: {problem}")
        with _unsharded(), Pipeline(self._dataset).trial():
            rows = [private_copy(row) for row in self._dataset]
        if len(rows) != self._length:
            message = f"{subject} lost its cache, and now gives {len(rows)} rows of {self._length}"
            raise CacheError(message) from problem
        return rows


_END = object()


def _refuse_shard(pipeline: Pipeline) -> None:
    for holder in pipeline.holders:
        entries = zip(holder.names, holder, strict=True) if isinstance(holder, Variables) else ()
        for name, value in holder.items() if isinstance(holder, dict) else entries:
            if str(name).lower().strip("_") in _SHARD_COUNTS and type(value) is int and value > 1:
                raise ValueError(
                    f"this iterable data set has {name}={value}, so it gives one rank's share. "
                    "Give ferrow.cached the whole, and split the result with a DistributedSampler."
                )


@contextmanager
def _unsharded() -> Iterator[None]:
    """Makes this process look like the only rank, and like no DataLoader's worker."""
    with ExitStack() as stack:
        for name, alone in (("RANK", "0"), ("WORLD_SIZE", "1")):
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ[name])
                os.environ[name] = alone
        if worker := sys.modules.get("torch.utils.data._utils.worker"):
            stack.callback(vars(worker).update, _worker_info=worker.get_worker_info())
            vars(worker).update(_worker_info=None)
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            stack.callback(setattr, distributed.group, "WORLD", distributed.group.WORLD)
            distributed.group.WORLD = distributed.ProcessGroup(distributed.HashStore(), 0, 1)
        yield
