"""Notices when a part of a pipeline is replaced, as by `dataset.transform = other`."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, repeat
from operator import is_
from typing import Any, NamedTuple

from ferrow._inputs.arrays import marker

#: A container of more entries holds data rather than settings, and is too long to check each time.
FEW = 256
#: How many containers are checked before every read, nearest to the data set first.
_MOST_HOLDERS = 2048

ABSENT: Any = object()


def entry(owner: Any, name: str) -> Any:
    """What a dict or a class has under `name`."""
    if isinstance(owner, dict):
        return dict.get(owner, name, ABSENT)
    return vars(owner).get(name, ABSENT)


def attempt(read: Callable[[Any, str], Any], owner: Any, name: str) -> Any:
    try:
        return read(owner, name)
    except Exception:
        return ABSENT


def slot(owner: Any, name: str) -> Any:
    return attempt(object.__getattribute__, owner, name)


class Variables(Collection[Any]):
    """A live view of some entries or attributes of an object."""

    def __init__(
        self, owner: Any, names: Iterable[str], read: Callable[[Any, str], Any] = entry
    ) -> None:
        self.owner, self.names, self._read = owner, tuple(names), read

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, repeat(self.owner), self.names)

    def __contains__(self, value: object) -> bool:
        return any(value is held for held in self)


class Holder(NamedTuple):
    path: str
    container: list[Any] | dict[Any, Any] | Variables


def path_to(path: str, key: Hashable, position: int) -> str:
    """A key that is no name is data, and perhaps a secret, so its position stands for it."""
    if type(key) is str and key.isidentifier():
        return f"{path}.{key}" if path else key
    return f"{path}[{position}]"


class Change(NamedTuple):
    path: str
    old: Any
    new: Any


class _Snapshot:
    """What one container held."""

    def __init__(self, holder: Holder) -> None:
        self.holder, container = holder, holder.container
        self.live: Collection[Any] = (
            dict.values(container) if isinstance(container, dict) else container
        )
        self.keys = self._keys()
        self.values = list(self.live)

    def _keys(self) -> Collection[Any]:
        container = self.holder.container
        if isinstance(container, list):
            return range(len(container))
        return container.names if isinstance(container, Variables) else list(dict.keys(container))

    def is_current(self) -> bool:
        if len(self.live) != len(self.values):
            return False
        if isinstance(self.live, list) and len(self.values) > FEW:
            # This writes no reference counts, so a forked worker goes on sharing the pages.
            with suppress(Exception):
                return list.__eq__(self.values, self.live)
        return all(map(is_, self.live, self.values)) and self.keys == self._keys()

    def changes(self) -> Iterator[Change]:
        path, container = self.holder
        if isinstance(container, list) and len(container) != len(self.values):
            yield Change(path, self.values, container)
            return
        old = dict(zip(self.keys, self.values, strict=False))
        new = dict(zip(self._keys(), self.live, strict=False))
        for position, key in enumerate(old | new):
            before, after = old.get(key, ABSENT), new.get(key, ABSENT)
            if before is not after:
                yield Change(path_to(path, key, position), before, after)


class Watch:
    """Remembers which objects some containers hold, and something of what some arrays hold."""

    def __init__(self, holders: list[Holder], arrays: list[tuple[str, Any]]) -> None:
        self._snapshots = list(map(_Snapshot, holders))
        self._markers = [(path, read, read()) for path, it in arrays for read in [marker(it)]]
        self._flatten()

    def _flatten(self) -> None:
        nearest = self._snapshots[:_MOST_HOLDERS]
        self._short = [it.live for it in nearest if len(it.values) <= FEW]
        self._long = [it.live for it in nearest if len(it.values) > FEW]
        self._sample = self._take_sample()

    def _take_sample(self) -> tuple[list[int], list[Any]]:
        lists = (it[:: len(it) // 16 + 1] for it in self._long if isinstance(it, list))
        return [*map(len, self._long)], [*chain.from_iterable(self._short), *chain(*lists)]

    def looks_unchanged(self) -> bool:
        """Takes microseconds, since it sees only a few entries of a long container."""
        (lengths, values), (old_lengths, old_values) = self._take_sample(), self._sample
        is_alike = lengths == old_lengths and len(values) == len(old_values)
        return is_alike and all(map(is_, values, old_values)) and not self.changed_arrays(FEW)

    def changed_arrays(self, among_first: int | None = None) -> list[str]:
        return [path for path, read, reading in self._markers[:among_first] if read() != reading]

    def changes(self) -> list[Change]:
        return [change for it in self._snapshots if not it.is_current() for change in it.changes()]

    def accept(self) -> None:
        """Takes what the containers hold now for what they should hold.

        A long container that has changed is a memo, and is let go of.
        """
        self._markers = [(path, read, read()) for path, read, _ in self._markers]
        self._snapshots = [
            it if is_current else _Snapshot(it.holder)
            for it in self._snapshots
            if (is_current := it.is_current()) or len(it.live) <= FEW
        ]
        self._flatten()

    def let_go(self, arrays: Collection[str]) -> None:
        self._markers = [it for it in self._markers if it[0] not in arrays]
