"""The rows of an iterable data set: read once and whole, and from the cache after that."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

from ferrow import _native, _rows
from ferrow._dataset import fingerprint
from ferrow._dataset.binding import Binding, Finder
from ferrow._dataset.copies import private_copy
from ferrow._dataset.notices import Notices
from ferrow._dataset.pipeline import Pipeline
from ferrow._dataset.pool import Pool, meeting
from ferrow._dataset.probes import PROBES, Fault, Findings, probe
from ferrow._dataset.request import Request
from ferrow._dataset.run import next_run
from ferrow._inputs.watch import Variables
from ferrow._native import Cache, CacheError, InputLog

#: Under these names a data set keeps the number of shards that it splits itself into.
_SHARD_COUNTS = frozenset({"world_size", "num_replicas"})
#: The id under which a log notes that the whole data set has been read.
_WHOLE = 0


class Streamed:
    """If the cache is lost, each process reads the data set again and keeps the rows itself."""

    def __init__(self, dataset: Any, request: Request, pool: Pool | None) -> None:
        self.dataset, self.request = dataset, request
        self._notices, self._run = Notices(request.name), next_run(request.name)
        self._attach(pool)

    def __len__(self) -> int:
        self._follow_changes()
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        self._follow_changes()
        learned = self._pipeline.skipped, self._pipeline.buffers, _rows.produced()
        return vars(self) | {"_pipeline": learned, "_explain": list}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        skipped, buffers, classes = state["_pipeline"]
        _rows.adopt(classes)
        self._pipeline = Pipeline(self.dataset, skipped, buffers=buffers)
        if not self._notices.job_is_running():
            self._notices, self._run = Notices(self.request.name), next_run(self.request.name)
            self._pipeline.is_outdated = True

    @property
    def cache(self) -> Cache:
        self._follow_changes()
        return self._cache

    def explain(self) -> list[str]:
        self._follow_changes()
        return [*self._notices.said, *self._explain()]

    def rows(self, ids: Sequence[int]) -> list[Any]:
        self._follow_changes()
        if self._own_rows is None:
            try:
                rows, missing = _native.read_rows(self._cache, ids)
                for at in missing:
                    rows[at] = self._cache.get(ids[at])
                return rows
            except (CacheError, KeyError, _rows.UnknownClass) as problem:
                self._keep_own_rows(problem, self._length)
        return [private_copy((self._own_rows or [])[id]) for id in ids]

    def _follow_changes(self) -> None:
        # An iterator cannot be read again, whatever has changed.
        is_fixed = self.request.is_pinned or isinstance(self.dataset, Iterator)
        if not is_fixed and (self._pipeline.has_changed() or self._has_other_surroundings()):
            left = self._cache.fingerprint
            try:
                self._attach(None)
                if self._cache.fingerprint != left:
                    self.request.caches().drop_unused([left])
            except CacheError as problem:
                self._keep_own_rows(problem, None)
            except BaseException:
                self._pipeline.is_outdated = True
                raise

    def _has_other_surroundings(self) -> bool:
        """Whether a variable or the working directory has changed since the rows read it."""
        return self._log is not None and not self._log.admits([])

    def _attach(self, pool: Pool | None) -> None:
        request = self.request
        pipeline = self._pipeline = Pipeline(self.dataset, request.ignore)
        self._own_rows: list[Any] | None = None
        self._log: InputLog | None = None
        self._explain: Callable[[], list[str]] = list
        with meeting(pool) as agree:
            _refuse_shard(pipeline)
            found = self._probe()
            if not request.is_pinned:
                own = fingerprint.take(pipeline, request, None, found)
                finder = Finder(request, own, pipeline.recorder, None, self._run)
                binding = finder.find(agree)
        if request.is_pinned:
            key = fingerprint.pinned(request, None, pipeline)
            self._cache = request.caches().build(key, partial(self._read, None))
        else:
            self._cache = self._build(finder, binding)
        self._length = len(self._cache)
        _native.describe(self._cache, self._length)

    def _build(self, finder: Finder, binding: Binding) -> Cache:
        while True:
            self._explain, self._has_read = finder.announce(binding, self._notices), False
            cache = finder.caches.build(binding.fingerprint, partial(self._read, binding.log))
            # If another process has read it, that may have met inputs which are different here.
            if self._has_read or (binding.log.lists([_WHOLE]) and binding.log.admits([_WHOLE])):
                self._log = binding.log
                return cache
            finder.refused.add(binding.fingerprint)
            binding = finder.find()

    def _probe(self) -> Findings:
        def trials() -> Iterator[tuple[int, Callable[[], Any]]]:
            with _only_rank():
                rows = chain.from_iterable([self.dataset])
                yield from ((id, partial(next, rows)) for id in range(PROBES))

        with _outside_workers():
            found = probe(self._pipeline, trials, trials, allow_random=self.request.allow_random)
        fault, cause, _ = found.problem or (None, "", None)
        is_doubt = fault is Fault.UNREPEATABLE and not self.request.accepts_unrepeatable
        if fault is Fault.RANDOM or is_doubt:
            raise self._refusal(cause)
        if fault is Fault.UNPROBEABLE and not self.request.accepts_unrepeatable:
            with self._pipeline.recorder:
                _native.note_uncheckable(f"code that cannot be probed ({cause})")
        return found

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"cannot cache the iterable data set {self.request.name!r}: {cause}. Shuffle in the "
            "DataLoader and augment in transform=, or pass allow_random=True to keep one draw."
        )

    def _read(self, log: InputLog | None) -> Iterator[Any]:
        self._has_read, pipeline = True, self._pipeline
        before = pipeline.random_state()
        try:
            with _outside_workers(), pipeline.computing() if log else nullcontext(), _only_rank():
                yield from map(pipeline.storable, self.dataset)
            if not self.request.allow_random and (draw := before.draw()):
                raise self._refusal(f"it {draw}")
        finally:
            # Only a cold run reads the data set, and both must go on with the same draws.
            before.restore()
        if log and (cause := pipeline.recorder.uncheckable):
            self._notices.warn_of_confinement(cause)
        if log and not log.append(pipeline.recorder, [_WHOLE]):
            raise self._refusal("the environment changed while it was read")

    def _keep_own_rows(self, problem: Exception, length: int | None) -> None:
        self._notices.warn("lost", f"goes on with a copy in each process: {problem}")
        with self._pipeline.computing():
            rows = list(map(private_copy, self._read(None)))
        if length not in (None, len(rows)):
            raise CacheError(
                f"the data set {self.request.name!r} lost its cache, and now gives {len(rows)} "
                f"rows of {length}"
            ) from problem
        self._own_rows, self._length = rows, len(rows)


def _refuse_shard(pipeline: Pipeline) -> None:
    for _, held in pipeline.holders:
        entries = zip(held.names, held, strict=True) if isinstance(held, Variables) else ()
        for name, value in held.items() if isinstance(held, dict) else entries:
            if str(name).lower().strip("_") in _SHARD_COUNTS and type(value) is int and value > 1:
                raise ValueError(
                    f"this iterable data set has {name}={value}, so it gives one rank's share. "
                    "Give ferrow.cached the whole, and split the result with a DistributedSampler."
                )


@contextmanager
def _outside_workers() -> Iterator[None]:
    with ExitStack() as stack:
        if worker := sys.modules.get("torch.utils.data._utils.worker"):
            stack.callback(vars(worker).update, _worker_info=worker.get_worker_info())
            vars(worker).update(_worker_info=None)
        yield


@contextmanager
def _only_rank() -> Iterator[None]:
    """A variable that is set while rows are observed does not count as their input."""
    with ExitStack() as stack:
        for name, alone in (("RANK", "0"), ("WORLD_SIZE", "1")):
            if own := _native.unobserved(partial(os.environ.get, name)):
                stack.callback(os.environ.__setitem__, name, own)
                os.environ[name] = alone
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            stack.callback(setattr, distributed.group, "WORLD", distributed.group.WORLD)
            distributed.group.WORLD = distributed.ProcessGroup(distributed.HashStore(), 0, 1)
        yield
