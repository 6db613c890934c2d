"""What the user asked `ferrow.cached` for."""

from dataclasses import dataclass

from ferrow._dataset.pipeline import Fingerprint


@dataclass(frozen=True)
class Request:
    name: str
    version: str | None
    #: Whether the name and the version alone say which rows these are.
    is_pinned: bool
    allow_random: bool

    def pinned_fingerprint(self, rows: int | None) -> Fingerprint:
        return Fingerprint(repr((self.version, rows)).encode())
