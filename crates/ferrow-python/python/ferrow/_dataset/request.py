"""What the user asked `ferrow.cached` for."""

from dataclasses import dataclass
from typing import Any

from ferrow._dataset.pipeline import Fingerprint
from ferrow._dataset.pool import Pool


@dataclass(frozen=True)
class Request:
    name: str
    version: str | None
    #: Whether the name and the version alone say which rows these are.
    is_pinned: bool
    allow_random: bool
    pool: Pool | None

    def pinned_fingerprint(self, rows: int | None) -> Fingerprint:
        return Fingerprint(repr((self.version, rows)).encode())

    def location(self) -> dict[str, Any]:
        """The arguments with which `Cache` finds the servers."""
        if self.pool is None:
            return {}
        return {"server": ",".join(self.pool.members), "secret": self.pool.members}
