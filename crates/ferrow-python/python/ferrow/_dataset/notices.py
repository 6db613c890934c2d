"""Warnings that a job gives once, whichever of its workers meets the cause first."""

import os
import sys
import tempfile
import uuid
import warnings
import weakref
from contextlib import suppress
from types import FrameType

from ferrow._dataset.code import is_library_file


class CacheWarning(UserWarning):
    """`ferrow.cached` computes rows that it would rather read. The rows are right all the same."""


class Notices:
    """The topics that have been warned of, by this process or any that was given this object.

    They are lines of a deleted file, which needs no server and leaves nothing behind. Other
    processes reach it through `/proc`; one that cannot remembers only its own.
    """

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._name = f"ferrow-{uuid.uuid4().hex}"
        descriptor, path = tempfile.mkstemp(prefix=self._name)
        os.unlink(path)
        self._path = f"/proc/{os.getpid()}/fd/{descriptor}"
        weakref.finalize(self, os.close, descriptor)

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            if self._is_first(topic):
                warnings.warn(message, CacheWarning, stacklevel=_users_level())

    def job_is_running(self) -> bool:
        """Whether the process that made this object is on this machine, and still has it."""
        with suppress(OSError):
            return self._name in os.readlink(self._path)
        return False

    def _is_first(self, topic: str) -> bool:
        mine = f"{topic} {os.getpid()}\n"
        if self.job_is_running():
            with suppress(OSError), open(self._path, "a+") as file:
                file.write(mine)
                file.seek(0)
                return next(line for line in file if line.startswith(topic + " ")) == mine
        return True


def _users_level() -> int:
    """The `stacklevel` at which the caller's warning points at the user's own code."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame and frame.f_back and is_library_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    return level
