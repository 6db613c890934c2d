"""What the user asked `ferrow.cached` for."""

import re
from dataclasses import dataclass, replace

from ferrow._dataset.pool import Pool
from ferrow._native import Caches


@dataclass(frozen=True)
class Request:
    name: str
    version: str | None
    #: Whether the name and the version alone say which rows these are.
    is_pinned: bool
    allow_random: bool
    ignore: tuple[str, ...]
    pool: Pool | None

    @property
    def accepts_unrepeatable(self) -> bool:
        return self.version is not None or self.allow_random

    def derived(self, identity: str) -> "Request":
        """For a data set that is made of this one, whose rows the same version must not name."""
        return replace(self, version=f"{self.version} {identity}") if self.is_pinned else self

    def caches(self) -> Caches:
        if self.pool is None:
            return Caches(self.name)
        return Caches(self.name, server=",".join(self.pool.members), secret=self.pool.members)


def ignored_path(text: object) -> str:
    """`self.cfg["run_id"]` as the fingerprint spells it, which is `cfg.run_id`."""
    if not isinstance(text, str):
        raise TypeError(f"ignore takes names such as 'cfg.run_id', not a {type(text).__name__}")
    path = re.sub(r"""\[\s*["'](\w+)["']\s*\]""", r".\1", text.strip()).removeprefix("self.")
    if not re.fullmatch(r"\w+(\.\w+|\[\d+\])*", path):
        raise ValueError(f"ignore takes one name in each entry, such as 'cfg.run_id', not {text!r}")
    return path
