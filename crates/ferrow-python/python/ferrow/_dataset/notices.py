"""What a job says once, whichever of its workers meets the cause first."""

import logging
import os
import sys
import tempfile
import uuid
import warnings
import weakref
from contextlib import suppress
from functools import partial
from types import FrameType

from ferrow._inputs.code import is_library_file
from ferrow._native import Cache, room_bytes, size_text, unobserved

ON_RANDOM = (
    "Move the random step to ferrow.cached(..., transform=), which runs after the cache, or pass "
    "allow_random=True to keep the first draw of each row."
)


class CacheWarning(UserWarning):
    """`ferrow.cached` computes rows that it would rather read. The rows are right all the same."""


class Notices:
    """The topics that have been warned of, by this process or any that was given this object.

    They are lines of a deleted file, which needs no server and leaves nothing behind. Other
    processes reach it through `/proc`; one that cannot remembers only its own.
    """

    def __init__(self, dataset_name: str) -> None:
        #: What this process has had to say, for `explain`.
        self.said: list[str] = []
        self._subject = f"data set {dataset_name!r}"
        self._given: set[str] = set()
        self._name = f"ferrow-{uuid.uuid4().hex}"
        descriptor, path = tempfile.mkstemp(prefix=self._name)
        os.unlink(path)
        self._path = f"/proc/{os.getpid()}/fd/{descriptor}"
        weakref.finalize(self, os.close, descriptor)

    def warn(self, topic: str, message: str) -> None:
        if self._is_new(topic, message):
            # Showing it reads the file of the user's code.
            unobserved(
                partial(
                    warnings.warn, f"the {self._subject} {message}", CacheWarning, _users_level()
                )
            )

    def tell(self, topic: str, message: str, *, keep: bool = True) -> None:
        """For what is as it should be. Unless logging is set up otherwise, it goes to stderr."""
        if self._is_new(topic, message if keep else None):
            logging.getLogger("ferrow").warning("ferrow: the %s %s", self._subject, message)

    def warn_of_confinement(self, cause: str) -> None:
        self.warn(
            "confined",
            f"reads what no later run can check ({cause}), so its rows are kept for this run only. "
            "If that data stays the same, pass name= and version= to reuse them.",
        )

    def warn_of_unrepeatable(self, cause: str) -> None:
        self.warn(
            "random",
            f"is not cached, because its rows are not exactly repeatable: {cause}. Pass name= and "
            "version=, or allow_random=True, to keep each row as it first comes.",
        )

    def warn_of_room(self, cache: Cache, mean_row_bytes: int, length: int) -> None:
        needed, (room, settings) = mean_row_bytes * length, room_bytes(cache)
        if needed > room and len(cache) < length:
            self.warn(
                "full",
                f"needs about {size_text(needed)} and has room for {size_text(room)}, so "
                f"about {100 * room // needed}% of its rows will be cached, and the rest "
                f"computed in every epoch. For more room, set a larger {settings}.",
            )

    def _is_new(self, topic: str, message: str | None) -> bool:
        if topic in self._given:
            return False
        self._given.add(topic)
        self.said += [f"The {self._subject} {message}"] if message else []
        return unobserved(partial(self._is_first, topic))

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
