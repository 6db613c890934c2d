"""Makes one rank's batches of one epoch, in order, with several under way.

Each job is a generator. It yields what it waits for, which is the native threads or a worker, and
returns its batches. So one thread drives them all, and only while the caller asks for a batch.
"""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from ferrow._loader.plan import start_ring
from ferrow._loader.recognise import Augmentation, NotNative
from ferrow._loader.source import Source, Stored
from ferrow._loader.workers import Call, Workers
from ferrow._native import Buffers, Gathering, PackedRow, Ring, Schedule

#: How many jobs the native threads have under way, and how many each worker has.
_JOBS, _JOBS_PER_WORKER = 3, 2
#: Small batches share a job, until each thread has a task or there are so many.
_MOST_BATCHES_PER_JOB = 64

Awaited = Gathering | Call


@dataclass(frozen=True)
class Settings:
    batch_size: int
    threads: int
    workers: int
    buffers: Buffers
    as_tensors: bool
    channels_last: bool
    #: Whether images stay bytes, to be converted on a device.
    keeps_bytes: bool
    has_collate_fn: bool
    #: Gets a topic, and why batches are made in Python.
    tell: Callable[[str, str], None]


class _Job:
    def __init__(self, turns: range, steps: Generator[Awaited, None, list[Any] | None]) -> None:
        self.turns, self._steps = turns, steps
        self.awaited: Awaited | None = None
        self.is_done = False
        #: If it is done without these or an error, its batches must each have a job.
        self.batches: list[Any] | None = None
        self.error: Exception | None = None

    def advance(self) -> None:
        while not self.is_done and (self.awaited is None or self.awaited.is_done()):
            try:
                self.awaited = next(self._steps)
            except StopIteration as end:
                self.is_done, self.awaited, self.batches = True, None, end.value
            except Exception as error:
                self.is_done, self.awaited, self.error = True, None, error


class Epoch:
    """The first `turns` rows of `schedule`."""

    def __init__(self, source: Source, schedule: Schedule, turns: int, settings: Settings) -> None:
        self._source, self._schedule, self._turns, self._settings = (
            source,
            schedule,
            turns,
            settings,
        )
        self._workers = Workers(source, settings.workers, schedule.seeds(0, 1)[0])
        self._stored: Stored | None = None
        self._ring: Ring | None = None
        #: The place of an image that is left as bytes, and the table that converts it.
        self.conversion: tuple[tuple[Any, ...], Any] | None = None
        self.python_batches = 0
        try:
            self._plan()
        except NotNative as cause:
            settings.tell("all", f"makes its batches in Python, because {cause}")

    def close(self) -> None:
        try:
            self._workers.close()
        finally:
            if self._ring:
                self._ring.close()

    def _plan(self) -> None:
        source, settings = self._source, self._settings
        if settings.has_collate_fn:
            raise NotNative("it has a collate_fn")
        if (stored := source.stored()) is None:
            raise NotNative("the data set is not cached")

        def start(sample: PackedRow, image: Augmentation | None) -> Ring:
            table = image.table if image and settings.keeps_bytes else None
            conversion = None
            if image and table is not None and table.is_floating_point():
                conversion, image.table = (image.place, table), None
            ring = Ring(
                stored.cache,
                self._schedule,
                ids=source.ids_in_cache(),
                sample=sample,
                is_split=stored.split is not None,
                image=image,
                batch_size=settings.batch_size,
                threads=settings.threads,
                buffers=settings.buffers,
                as_tensors=settings.as_tensors,
            )
            self.conversion = conversion
            source.file_steps = (image.place, image.in_python) if image and image.is_file else None
            return ring

        self._stored = stored
        self._ring = start_ring(source, stored, start, channels_last=settings.channels_last)

    def batches(self) -> Iterator[Any]:
        size, ring, workers = self._settings.batch_size, self._ring, self._workers
        together = ring.task_rows * self._settings.threads // size if ring else 1
        due = self._jobs(range(self._turns), min(max(together, 1), _MOST_BATCHES_PER_JOB) * size)
        window = _JOBS if ring else max(_JOBS_PER_WORKER * workers.count, 1)
        jobs = deque[_Job]()
        while True:
            jobs.extend(itertools.islice(due, max(window - len(jobs), 0)))
            if not jobs:
                return
            workers.receive()
            for job in itertools.islice(jobs, window):
                job.advance()
            if not jobs[0].is_done:
                # The threads are soon done, and may have found work for the workers.
                awaited = [job.awaited for job in itertools.islice(jobs, window) if job.awaited]
                next((it for it in awaited if isinstance(it, Gathering)), awaited[0]).wait()
                continue
            job = jobs.popleft()
            if job.error:
                raise job.error
            if job.batches is None:
                jobs.extendleft(reversed(list(self._jobs(job.turns, size))))
                continue
            # Each is let go of as it is handed out, so that its memory can be used again.
            job.batches.reverse()
            while job.batches:
                yield job.batches.pop()

    def _jobs(self, turns: range, size: int) -> Iterator[_Job]:
        parts = (turns[at : at + size] for at in range(0, len(turns), size))
        return (_Job(part, self._make(part)) for part in parts)

    def _make(self, turns: range) -> Generator[Awaited, None, list[Any] | None]:
        schedule, ends = self._schedule, (turns.start, turns.stop)
        if self._ring and self._stored:
            is_one_batch, admits = len(turns) <= self._settings.batch_size, self._stored.admits
            yield (gathering := self._ring.submit(*ends, {}))
            if (
                is_one_batch
                and not gathering.problem
                and (missing := gathering.missing) is not None
            ):
                del gathering
                supplied = yield from self._fill(missing, schedule.seeds(*ends)[0])
                yield (gathering := self._ring.submit(*ends, supplied))
            if gathering.is_whole and (admits is None or admits(gathering.ids())):
                return gathering.batches()
            if not is_one_batch:
                return None
            if gathering.problem:
                self._report(*gathering.problem)
            del gathering
        ids = self._source.ids(schedule.rows(*ends))
        yield (call := self._workers.call("batch", ids, schedule.seeds(*ends)))
        self.python_batches += 1
        return [call.result()]

    def _fill(self, ids: list[int], seed: int) -> Generator[Awaited, None, dict[int, PackedRow]]:
        """Has all workers compute a share of the rows. Returns those that were not stored."""
        ids, count = list(dict.fromkeys(ids)), max(self._workers.count, 1)
        shares = [ids[at::count] for at in range(min(count, len(ids)))]
        calls = [
            self._workers.call("fill", share, seed ^ at << 32) for at, share in enumerate(shares)
        ]
        supplied: dict[int, PackedRow] = {}
        for call in calls:
            yield call
            supplied |= call.result() or {}
        return supplied

    def _report(self, turn: int, cause: str, is_broken: bool) -> None:
        (id,) = self._source.ids(self._schedule.rows(turn, turn + 1))
        if is_broken:
            raise ValueError(f"row {id}: {cause}")
        self._settings.tell("some", f"makes some batches in Python, because row {id} {cause}")
