"""What the ranks must agree on for the local order: the pool's members, and where each rank is."""

import hashlib
import sys
from contextlib import suppress
from typing import NamedTuple

from ferrow._dataset.pool import gather
from ferrow._loader.source import Source
from ferrow._native import CacheError, LocalOrder, Schedule, pool_members


class Placement(NamedTuple):
    #: Each member's identity and weight. There are none if the rows are in no pool.
    members: list[tuple[int, int]]
    #: For each rank, the identity of the member on its node.
    homes: list[int | None]

    @classmethod
    def agreed(cls, source: Source, ranks: int) -> "Placement":
        """Every rank must call this. All take rank 0's members, whichever they reach themselves."""
        if ranks == 1:
            return cls([], [None])
        group = sys.modules.get("torch.distributed")
        if not (group and group.is_initialized() and group.get_world_size() == ranks):
            raise RuntimeError("local_order needs the ranks of torch.distributed's default group")
        own: list[tuple[int, int, bool]] = []
        with suppress(CacheError):
            own = pool_members(stored.cache) if (stored := source.stored()) else []
        homes = gather(next((identity for identity, _, is_local in own if is_local), None))
        members = gather([it[:2] for it in own] if group.get_rank() == 0 else [])[0]
        return cls(members, homes) if len(members) > 1 else cls([], [None] * ranks)

    def digest(self) -> int:
        """A checkpoint's position means the same under placements with the same digest."""
        if not self.members:
            return 0
        return int(hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:15], 16)


class LocalSchedules:
    """Makes each epoch's schedule, and finds the rows' owners again only if the rows change."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._known: tuple[tuple[int, bytes], LocalOrder] | None = None

    def __reduce__(self) -> tuple[type, tuple[Placement]]:
        return type(self), (self.placement,)

    def of(self, source: Source, usual: Schedule) -> Schedule:
        if not self.placement.members:
            return usual
        ids = source.ids_in_cache()
        rows = source.length, b"" if ids is None else hashlib.sha256(ids.tobytes()).digest()
        if self._known is None or self._known[0] != rows:
            self._known = rows, LocalOrder(source.length, ids, *self.placement)
        return self._known[1].apply(usual)
