"""Notices when a part of a pipeline is replaced, as by `dataset.transform = other`."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from operator import is_
from types import CellType
from typing import Any, NamedTuple

from ferrow._dataset.arrays import marker

#: A container of more entries holds data rather than settings, and is too long to check each time.
FEW = 256
#: How many containers are watched, nearest to the data set first.
MOST_HOLDERS = 2048

ABSENT: Any = object()

#: An entry of an object: the object's id, and a key or `None` for all of a list.
Place = tuple[int, Hashable]


class Variables(Collection[Any]):
    """A live view of some entries of a dict, or of some attributes of anything else."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self.owner, self.names = owner, tuple(names)

    @classmethod
    def of_cell(cls, cell: CellType) -> "Variables":
        return cls(cell, ["cell_contents"])

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, self.names)

    def __contains__(self, value: object) -> bool:
        return any(value is held for held in self)

    def _read(self, name: str) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(name, ABSENT)
        if isinstance(self.owner, type):
            return vars(self.owner).get(name, ABSENT)
        try:
            return object.__getattribute__(self.owner, name)
        except (AttributeError, ValueError):
            return ABSENT

    def write(self, name: str, value: Any) -> None:
        if not isinstance(self.owner, dict):
            delattr(self.owner, name) if value is ABSENT else setattr(self.owner, name, value)
        elif value is ABSENT:
            del self.owner[name]
        else:
            self.owner[name] = value


Holder = list[Any] | dict[Any, Any] | Variables


def owner_of(holder: Holder) -> object:
    return holder.owner if isinstance(holder, Variables) else holder


class Change(NamedTuple):
    place: Place
    old: Any
    new: Any


class _Snapshot:
    """What one container held."""

    def __init__(self, holder: Holder) -> None:
        self.holder = holder
        self.live: Collection[Any] = dict.values(holder) if isinstance(holder, dict) else holder
        self.keys = self._keys()
        self.values = list(self.live)

    def _keys(self) -> Collection[Any]:
        if isinstance(self.holder, list):
            return range(len(self.holder))
        return (
            self.holder.names
            if isinstance(self.holder, Variables)
            else list(dict.keys(self.holder))
        )

    def is_current(self) -> bool:
        if len(self.live) != len(self.values):
            return False
        if isinstance(self.live, list) and len(self.values) > FEW:
            # This writes no reference counts, so a forked worker goes on sharing the pages.
            with suppress(Exception):
                return list.__eq__(self.values, self.live)
        return all(map(is_, self.live, self.values))

    def changes(self) -> Iterator[Change]:
        owner = id(owner_of(self.holder))
        if isinstance(self.holder, list) and len(self.holder) != len(self.values):
            yield Change((owner, None), self.values, self.holder)
            return
        old = dict(zip(self.keys, self.values, strict=False))
        new = dict(zip(self._keys(), self.live, strict=False))
        for key in old | new:
            if old.get(key, ABSENT) is not new.get(key, ABSENT):
                yield Change((owner, key), old.get(key, ABSENT), new.get(key, ABSENT))

    def restore(self) -> None:
        if isinstance(self.holder, list):
            self.holder[:] = self.values
        elif isinstance(self.holder, Variables):
            for change in list(self.changes()):
                self.holder.write(str(change.place[1]), change.old)
        else:
            self.holder.clear()
            for key, value in zip(self.keys, self.values, strict=True):
                self.holder[key] = value


class Watch:
    """Remembers which objects some containers hold, and a little of what some arrays hold."""

    def __init__(self, holders: list[Holder], arrays: list[Any]) -> None:
        self._snapshots = [_Snapshot(holder) for holder in holders[:MOST_HOLDERS]]
        markers = enumerate(map(marker, arrays[:FEW]))
        self._markers = {index: (read, read()) for index, read in markers}
        #: Those of `arrays` that the data set itself writes to, and that are no longer watched.
        self.buffers: set[int] = set()
        self._flatten()

    def _flatten(self) -> None:
        short = [it for it in self._snapshots if len(it.values) <= FEW]
        self._short = [it.live for it in short]
        self._long = [it.live for it in self._snapshots if len(it.values) > FEW]
        self._sample = self._take_sample()

    def _take_sample(self) -> tuple[list[int], list[Any]]:
        lists = (it[:: len(it) // 16 + 1] for it in self._long if isinstance(it, list))
        return [*map(len, self._long)], [*chain.from_iterable(self._short), *chain(*lists)]

    def looks_unchanged(self) -> bool:
        """Takes microseconds, since it sees only a few entries of a long container."""
        (lengths, values), (old_lengths, old_values) = self._take_sample(), self._sample
        is_alike = lengths == old_lengths and len(values) == len(old_values)
        return is_alike and all(map(is_, values, old_values)) and not self.arrays_changed()

    def arrays_changed(self) -> bool:
        return any(read() != reading for read, reading in self._markers.values())

    def let_go(self, buffers: set[int]) -> None:
        self.buffers |= buffers
        self._markers = {at: it for at, it in self._markers.items() if at not in buffers}

    def changes(self) -> list[Change]:
        return [change for it in self._snapshots if not it.is_current() for change in it.changes()]

    def accept(self, *, thorough: bool = False) -> None:
        """Takes what the containers hold now for what they should hold.

        An array or a long container that has changed is a memo or a buffer, and is let go of.
        """
        if not thorough and self.looks_unchanged():
            return
        self.let_go({at for at, (read, reading) in self._markers.items() if read() != reading})
        self._snapshots = [
            it if it.is_current() else _Snapshot(it.holder)
            for it in self._snapshots
            if len(it.live) <= FEW or it.is_current()
        ]
        self._flatten()

    def restore(self) -> None:
        """Puts back what the containers held."""
        for snapshot in self._snapshots:
            if not snapshot.is_current():
                snapshot.restore()
