"""`ferrow.Loader`, and where its run stands."""

import importlib.util
import logging
import multiprocessing
import operator
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache, partial
from time import perf_counter
from typing import Any

import numpy as np

from ferrow._loader.epoch import Epoch, Settings
from ferrow._loader.placement import LocalSchedules, Placement
from ferrow._loader.source import Collate, Source, numpy_collate
from ferrow._native import Buffers, Schedule, usable_cores
from ferrow._stats import LoaderStats

_STATE_VERSION = 1
_MOST_WORKERS, _MOST_DEFAULT_WORKERS = 1024, 16
_RANKS_ON_NODE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


@dataclass
class _Progress:
    """Of one epoch."""

    epoch: int = 0
    #: How many positions of the order all ranks together have been handed.
    position: int = 0
    #: Whether an iterator has taken this epoch, so that another takes the next.
    is_taken: bool = False
    #: The digest of the placement under which the local order has come so far, or else 0.
    placement: int = 0


class Loader:
    """Batches like a `DataLoader`'s, which native threads gather and augment ahead of the step.

    Args:
        rows: What `ferrow.cached` returns, a `Subset` of that, or a `ferrow.Cache`.
        batch_size: How many rows a batch has on each rank.
        shuffle: Whether each epoch has a random order of its own.
        drop_last: Leaves out a last batch that is not full.
        seed: With the epoch, it decides the order and the augmentations. By default it is drawn
            from PyTorch's generator, or is 0 if there are several ranks.
        device: Where the tensors go. Images travel there as bytes.
        collate_fn: Makes a batch of a list of rows. All batches are then made in Python.
        num_workers: How many threads and processes work ahead. By default, this rank's share of
            the cores, up to 16. With 0, the data set's own code runs in this process.
        rank: This process's, among `world_size`. Both come from `torch.distributed` by default.
        channels_last: Gives tensors of four dimensions in `torch.channels_last` memory format.
        local_order: In a pool, has each rank read mostly the rows that its own node holds.
    """

    def __init__(
        self,
        rows: Any,
        batch_size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
        device: Any = None,
        collate_fn: Collate | None = None,
        num_workers: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        channels_last: bool = False,
        local_order: bool = False,
    ) -> None:
        torch = _torch()
        if torch is None and (device not in (None, "cpu") or channels_last):
            raise ModuleNotFoundError("device and channels_last need PyTorch", name="torch")
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be callable, and is a {type(collate_fn).__name__}")
        if (rank is None) != (world_size is None):
            raise ValueError("give both rank and world_size, or neither")
        self.dataset, self.batch_size = rows, _number("batch_size", batch_size, 1, 2**32)
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._channels_last, self._local_order = bool(channels_last), bool(local_order)
        self._local: LocalSchedules | None = None
        self._seed = None if seed is None else _number("seed", seed, -(2**63), 2**64 - 1) % 2**64
        self._drawn_seed = _draw_seed() if seed is None else 0
        self._device = _device(device) if torch else None
        self._default_collate = torch.utils.data.default_collate if torch else numpy_collate
        self._collate = collate_fn or self._default_collate
        self._workers = (
            None if num_workers is None else _number("num_workers", num_workers, 0, _MOST_WORKERS)
        )
        self._ranks: tuple[int, int] | None = None
        if world_size is not None:
            count = _number("world_size", world_size, 1, 2**31)
            self._ranks = _number("rank", rank, 0, count - 1), count
        self._progress, self._told = _Progress(), set[str]()
        self._stats = _no_stats()
        self._buffers: Buffers | None = None
        Source(rows, self._collate)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffers": None}

    def __len__(self) -> int:
        """The batches of a whole epoch, on each rank."""
        return -(-self._turns(len(self.dataset), self._rank()[1]) // self.batch_size)

    @property
    def sampler(self) -> "Loader":
        """Itself, for the trainers that call `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Makes `epoch` the next. If a loaded state is in the middle of it, it goes on there."""
        epoch, progress = _number("epoch", epoch, 0, 2**63), self._progress
        if progress.is_taken or epoch != progress.epoch:
            self._progress = _Progress(epoch)

    def state_dict(self) -> dict[str, int]:
        """Where the run stands after the batches that were handed out. Every rank has the same."""
        return {
            "version": _STATE_VERSION,
            "rows": len(self.dataset),
            "shuffle": self._shuffle,
            "seed": self._own_seed(self._rank()[1]),
            "epoch": self._progress.epoch,
            "position": self._progress.position,
            "placement": self._progress.placement,
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Has the next loop go on there. The batch size and the number of ranks may differ."""
        own = self.state_dict()
        if not isinstance(state, Mapping) or state.get("version") != _STATE_VERSION:
            raise ValueError("this is no state of a Loader, or a newer version of ferrow saved it")
        for name in ("rows", "shuffle"):
            if state.get(name) != own[name]:
                raise ValueError(
                    f"the state has {name}={state.get(name)}, and this has {own[name]}"
                )
        self._seed, self._progress = (
            _number("seed", state.get("seed"), 0, 2**64 - 1),
            _Progress(
                _number("epoch", state.get("epoch"), 0, 2**63),
                _number("position", state.get("position"), 0, own["rows"]),
                placement=_number("placement", state.get("placement", 0), 0, 2**63),
            ),
        )

    def stats(self) -> LoaderStats:
        """The current epoch so far, or else the last one."""
        stats = self._stats.copy()
        stats["waiting_share"] = stats["seconds"] and stats["waiting_seconds"] / stats["seconds"]
        return stats

    def __iter__(self) -> Iterator[Any]:
        """Nothing starts before the first batch is asked for, so `set_epoch` may still follow."""
        return _Loop(self)

    def _take_epoch(self) -> _Progress:
        if self._progress.is_taken:
            self._progress = _Progress(self._progress.epoch + 1)
        self._progress.is_taken, self._stats = True, _no_stats()
        return self._progress

    def _batches(self, progress: _Progress, *, skips_one: bool) -> Iterator[Any]:
        asked, stats = perf_counter(), self._stats
        started, source = asked - stats["seconds"], Source(self.dataset, self._collate)
        rows, (rank, ranks) = source.length, self._rank()
        step = self.batch_size * ranks
        local = self._place(progress, source, ranks)
        progress.position = min(progress.position + step * skips_one, rows)
        order = self._shuffle, self._own_seed(ranks), progress.epoch, progress.position
        if turns := self._turns(rows - progress.position, ranks):
            settings = self._settings(source, rank, turns)
            usual = Schedule(rows, *order, rank, ranks)
            epoch = Epoch(source, local.of(source, usual) if local else usual, turns, settings)
            with closing(epoch), ExitStack() as cleanup:
                for batch in self._delivered(epoch, cleanup):
                    progress.position = min(progress.position + step, rows)
                    now = perf_counter()
                    stats["batches"] += 1
                    stats["python_batches"] = epoch.python_batches
                    stats["waiting_seconds"] += now - asked
                    stats["seconds"] = now - started
                    yield batch
                    del batch
                    asked = perf_counter()
            stats["seconds"] = asked - started
        if self._progress is progress:
            self._progress = _Progress(progress.epoch + 1)

    def _place(self, progress: _Progress, source: Source, ranks: int) -> LocalSchedules | None:
        """Fails if the epoch was begun in another order, as rows would be skipped."""
        if self._local_order and (not self._local or len(self._local.placement.homes) != ranks):
            self._local = LocalSchedules(Placement.agreed(source, ranks))
        digest = self._local.placement.digest() if self._local else 0
        if digest != progress.placement and 0 < progress.position < source.length:
            raise ValueError(
                "an epoch goes on only with the same local_order, and under that with the same "
                f"nodes and ranks; call set_epoch({progress.epoch + 1}) to start the next"
            )
        progress.placement = digest
        return self._local

    def _delivered(self, epoch: Epoch, cleanup: ExitStack) -> Iterator[Any]:
        batches = epoch.batches()
        if self._device is None and not self._channels_last:
            return batches
        from ferrow._loader import device

        if self._device is not None:
            batches = cleanup.enter_context(closing(device.moved(batches, self._device)))
        if epoch.conversion:
            place, table = epoch.conversion
            batches = device.converted(batches, place, table.to(self._device))
        return map(device.channels_last, batches) if self._channels_last else batches

    def _settings(self, source: Source, rank: int, turns: int) -> Settings:
        if self._buffers is None:
            allocate: Any = partial(np.empty, dtype=np.uint8)
            if self._device is not None and self._device.type == "cuda":
                from ferrow._loader.device import pinned

                allocate = partial(pinned, self._device)
            self._buffers = Buffers(allocate)

        def tell(topic: str, message: str) -> None:
            if topic not in self._told and (rank == 0 or topic != "all"):
                logging.getLogger("ferrow").warning(
                    "ferrow: the loader of %r %s", source.name, message
                )
            self._told.add(topic)

        threads = self._workers or _share_of_cores(os.getpid())
        may_start = not multiprocessing.current_process().daemon
        return Settings(
            batch_size=min(self.batch_size, turns),
            threads=threads,
            workers=threads * may_start if self._workers is None else self._workers,
            buffers=self._buffers,
            as_tensors=self._default_collate is not numpy_collate,
            channels_last=self._channels_last,
            keeps_bytes=self._device is not None,
            has_collate_fn=self._collate is not self._default_collate,
            tell=tell,
        )

    def _rank(self) -> tuple[int, int]:
        """It is looked up late, since trainers make loaders before they start their processes."""
        group = sys.modules.get("torch.distributed")
        if self._ranks is None and group and group.is_available() and group.is_initialized():
            return group.get_rank(), group.get_world_size()
        return self._ranks or (0, 1)

    def _own_seed(self, ranks: int) -> int:
        return (self._drawn_seed if ranks == 1 else 0) if self._seed is None else self._seed

    def _turns(self, rows: int, ranks: int) -> int:
        """How many of `rows` each rank reads, with the padding."""
        turns = -(-max(rows, 0) // ranks)
        return turns - turns % self.batch_size if self._drop_last else turns


class _Loop:
    """One epoch. As with a `DataLoader`, it goes on behind a batch that has raised an exception."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._has_failed = loader, False
        self._progress: _Progress | None = None
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "_Loop":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._batches is None:
            self._progress = self._progress or self._loader._take_epoch()
            self._batches = self._loader._batches(self._progress, skips_one=self._has_failed)
        try:
            return next(self._batches)
        except StopIteration:
            raise
        except BaseException as error:
            self._batches, self._has_failed = None, isinstance(error, Exception)
            raise


def _torch() -> Any:
    is_installed = sys.modules.get("torch") or importlib.util.find_spec("torch")
    return importlib.import_module("torch") if is_installed else None


def _device(given: Any) -> Any:
    torch = _torch()
    device = torch.device("cpu" if given is None else given)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"the device is {given!r}, and PyTorch finds no CUDA device here")
    return None if device.type == "cpu" else device


def _number(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, and is {value!r}")
    if not least <= operator.index(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, and is {value}")
    return operator.index(value)


def _draw_seed() -> int:
    torch = _torch()
    return int(torch.randint(2**62, (), device="cpu") if torch else np.random.randint(2**62))


@cache
def _share_of_cores(_process: int) -> int:
    """It reads several files, so each process does that once."""
    given = (os.environ.get(name, "") for name in _RANKS_ON_NODE)
    ranks = next((int(it) for it in given if it.isdecimal()), 1)
    share = (os.cpu_count() or 1) // max(ranks, 1)
    return max(min(usable_cores(), share, _MOST_DEFAULT_WORKERS), 1)


def _no_stats() -> LoaderStats:
    return LoaderStats(batches=0, python_batches=0, seconds=0, waiting_seconds=0, waiting_share=0)
