"""The files behind what is open or mapped already, whose reads need no call that could be seen."""

import bisect
import io
import os
import re
from contextlib import suppress
from operator import attrgetter
from pathlib import PurePath
from types import BuiltinMethodType
from typing import Any, NamedTuple

#: The tables in which LMDB and SQLite note their readers. Every use changes them.
_LOCK_TABLES = re.compile(r"(/lock\.mdb|-lock|-shm)$")


class Mapping(NamedTuple):
    start: int
    end: int
    is_writable: bool
    is_executable: bool
    offset: int
    path: str


def mappings() -> list[Mapping]:
    """Those of this process that are of files with a name, in order."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        lines = [line.rstrip("\n").split(None, 5) for line in maps]
    return [
        Mapping(int(start, 16), int(end, 16), "w" in rights, "x" in rights, int(offset, 16), path)
        for span, rights, offset, _, _, path in (it for it in lines if len(it) == 6)
        for start, end in [span.split("-")]
        if path.startswith("/") and not path.endswith(" (deleted)")
    ]


def mapped_from(address: int, among: list[Mapping]) -> tuple[str, int] | None:
    """The file that is mapped at `address`, and the offset in it."""
    index = bisect.bisect(among, address, key=attrgetter("start")) - 1
    # What is written through a mapping does not reliably show in the file's times.
    if index < 0 or address >= among[index].end or among[index].is_writable:
        return None
    return among[index].path, among[index].offset + address - among[index].start


def is_output(value: object) -> bool:
    """Whether it is an open file that nothing can be read from, such as a log."""
    with suppress(Exception):
        return isinstance(value, io.IOBase) and (value.closed or not value.readable())
    return False


def locations(handle: Any) -> list[str]:
    """What an open file, archive or database says of where it is."""
    found = []
    for attribute in ("name", "filename", "path", "file.filename"):
        with suppress(Exception):
            part = attrgetter(attribute)(handle)
            # LMDB's is a method.
            part = part() if attribute == "path" and type(part) is BuiltinMethodType else part
            found += [os.fsdecode(part)] if isinstance(part, str | bytes | PurePath) else []
    return found


def files_at(location: str, among: list[Mapping]) -> list[str]:
    """The file at `location`, or those that are mapped from the folder there."""
    if not os.path.isdir(location):
        return [location] if os.path.isfile(location) else []
    folder = os.path.realpath(location)
    inside = [it for it in among if os.path.dirname(it.path) == folder]
    data = [it for it in inside if not _LOCK_TABLES.search(it.path)]
    return [] if any(it.is_writable for it in data) else sorted({it.path for it in data})
