"""A user's data set under observation: what it reads, what it draws, and when it changes."""

import sys
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

from ferrow._dataset.split import Split, unfinished
from ferrow._inputs import arrays, parts
from ferrow._inputs.observer import observing
from ferrow._inputs.randomness import State
from ferrow._inputs.walk import ROOT, Walk, is_same_plain
from ferrow._inputs.watch import Watch
from ferrow._native import Recorder

#: Checking all of the long lists and large arrays may take one part in so many of the time.
_AUDIT_RATIO = 100

_LIVE = weakref.WeakSet["Pipeline"]()


class Pipeline:
    """`original` as it is now, or the head of its `split`.

    What the data set changes in itself while it computes rows, such as a counter, a memo or a file
    that it opens, is no change of the pipeline.
    """

    def __init__(
        self,
        original: Any,
        skipped: Collection[str],
        split: Split | None = None,
        buffers: Collection[str] = (),
    ) -> None:
        self.original, self.split = original, split
        self.dataset = split.head if split else original
        self.has_batches = callable(getattr(type(original), "__getitems__", None))
        self.recorder = Recorder()
        self.skipped = list(skipped)
        #: The user's functions that ran in the probes, and that nothing names.
        self.callbacks: list[FunctionType] = []
        self.is_outdated = False
        self._large_arrays: list[tuple[str, Any, bytes]] = []
        self._next_audit = 0.0
        self.glance(buffers)
        _LIVE.add(self)

    def glance(self, buffers: Collection[str]) -> None:
        """Starts to watch all that rows can read, but for the arrays that they write."""
        walk = Walk(self.dataset, self.callbacks, skipped=self.skipped, glance=lambda _: True)
        self.watch = Watch(
            [*(self.split.originals if self.split else ()), *walk.holders], walk.arrays
        )
        self.watch.let_go(buffers)
        self.holders = walk.holders
        self.generators, self.covered, self.buffers = walk.generators, walk.covered, buffers

    def walk(self) -> Walk:
        started = time.monotonic()
        walk = Walk(self.dataset, self.callbacks, skipped=self.skipped)
        self._large_arrays = [it for it in walk.large_arrays if it[0] not in self.buffers]
        self._plan_audit(started)
        return walk

    def globals(self) -> dict[str, str]:
        """The digests of what a spawned process makes anew by importing, and is not sent."""

        def is_sent(path: str) -> bool:
            return path == ROOT or path.startswith((ROOT + ".", ROOT + "["))

        digests = Walk(self.dataset, skipped=self.skipped, glance=is_sent).digests
        return {path: digest for path, digest in digests.items() if not is_sent(path)}

    def random_state(self) -> State:
        return State(self.generators)

    def row(self, id: int) -> Any:
        """As it is stored."""
        return self.storable(self.dataset[id])

    def rows(self, ids: Sequence[int]) -> list[Any]:
        """As they are stored, computed the way that a DataLoader has them computed."""
        if not self.has_batches:
            return list(map(self.row, ids))
        rows = self.dataset.__getitems__(list(ids))
        if not isinstance(rows, list | tuple) or len(rows) != len(ids):
            raise NoListOfRows
        return list(map(self.storable, rows))

    def storable(self, row: Any) -> Any:
        row = unfinished(row) if self.split else row
        if monai := sys.modules.get("monai.transforms.utils"):
            # MONAI notes the address of each transform, which means nothing in another process.
            monai.reset_ops_id(row[0] if self.split else row)
        return row

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Every wrapper of this data set learns what is read, since a memo may keep it."""
        others = [it for it in list(_LIVE) if it.original is self.original and it is not self]
        for other in others:
            other.has_changed()
        try:
            with observing(self.recorder, *(it.recorder for it in others)):
                yield
        finally:
            for pipeline in (self, *others):
                if not pipeline.watch.looks_unchanged():
                    pipeline._accept()

    def has_changed(self, *, thorough: bool = False) -> bool:
        """Whether something else has changed the data set since it last computed a row."""
        if not self.is_outdated and (thorough or not self.watch.looks_unchanged()):
            self.is_outdated = bool(self.watch.changed_arrays()) or not all(
                is_same_plain(old, new) or (parts.is_generator(old) and parts.is_generator(new))
                for _, old, new in self.watch.changes()
            )
            if not self.is_outdated and not self.watch.looks_unchanged():
                self._accept()
        return self.is_outdated

    def _accept(self) -> None:
        changes = self.watch.changes()
        if any(type(change.new) is ModuleType for change in changes):
            # A row has imported a module, whose variables the user can change from now on.
            return self.glance(self.buffers)
        # Reseeding may replace a generator, and a row may make one.
        made = [change for change in changes if parts.is_generator(change.new)]
        gone = {id(change.old) for change in made}
        self.generators = [it for it in self.generators if id(it) not in gone]
        self.generators += [change.new for change in made]
        self.watch.accept()

    def fails_audit(self) -> bool:
        """Whether a few entries of bulk data have changed, at some time since the last audit."""
        if (started := time.monotonic()) < self._next_audit or self.is_outdated:
            return False
        self.is_outdated = self.has_changed(thorough=True) or any(
            arrays.digest(array) != digest for _, array, digest in self._large_arrays
        )
        self._plan_audit(started)
        return self.is_outdated

    def _plan_audit(self, started: float) -> None:
        self._next_audit = started + _AUDIT_RATIO * (time.monotonic() - started)


class NoListOfRows(Exception):
    """The data set's `__getitems__` gives a batch that is collated already."""


def is_iterable(dataset: object) -> bool:
    """Whether it is read from start to end, rather than by index."""
    has_indices = hasattr(type(dataset), "__getitem__") and hasattr(type(dataset), "__len__")
    return parts.is_a(dataset, "torch.utils.data", "IterableDataset") or not has_indices
