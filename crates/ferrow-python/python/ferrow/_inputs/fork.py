"""Runs code in a copy of this process that is thrown away, so that it leaves no trace here."""

import fcntl
import gc
import os
import signal
import socket
import stat
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing import Pipe, util
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

#: How long one step may take.
DEADLINE_SECONDS = 30

T = TypeVar("T")


class ForkFailed(Exception):
    """Its text says what became of the copy."""


def in_fork(steps: Callable[[], Iterator[T | None]]) -> T:
    """The first thing other than `None` that `steps` yields. Each `None` renews the deadline."""
    ours, theirs = Pipe()
    with ours:
        with theirs, warnings.catch_warnings():
            # Python warns that a lock of another thread may stay taken. The deadline covers that.
            warnings.simplefilter("ignore", DeprecationWarning)
            try:
                child = os.fork()
            except OSError as error:
                raise ForkFailed(f"the process cannot be forked ({error.strerror})") from None
            if child == 0:
                _serve(steps, theirs)
        try:
            with suppress(OSError):
                os.setpgid(child, child)
            return _await(ours)  # type: ignore[no-any-return]
        finally:
            with suppress(OSError):
                os.killpg(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _await(connection: Connection) -> Any:
    while connection.poll(DEADLINE_SECONDS):
        try:
            result = connection.recv()
        except (EOFError, OSError):
            raise ForkFailed("the forked process died") from None
        if isinstance(result, ForkFailed):
            raise result
        if result is not None:
            return result
    raise ForkFailed(f"a row took over {DEADLINE_SECONDS} seconds in a forked process")


def _serve(steps: Callable[[], Iterator[object]], connection: Connection) -> NoReturn:
    try:
        try:
            os.setpgid(0, 0)
            # The parent's garbage may have finalizers, such as one that removes a folder.
            gc.freeze()
            _isolate(keep=connection.fileno())
            # The alarm ends a copy whose parent was killed.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(2 * DEADLINE_SECONDS)
            for step in steps():
                signal.alarm(2 * DEADLINE_SECONDS)
                connection.send(step)
        except BaseException as error:
            connection.send(ForkFailed(f"the forked process raised {error!r}"))
        # It is killed together with what it has started, so none of that cleans up after it.
        connection.poll(None)
    finally:
        os._exit(0)


def _isolate(keep: int) -> None:
    """Gives this process file positions of its own, and cuts it off from its parent's peers."""
    tracker = getattr(
        sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None
    )
    inherited = set(map(int, os.listdir("/proc/self/fd"))) - {keep, getattr(tracker, "_fd", None)}
    for descriptor in inherited:
        with suppress(OSError):
            if (own := _own_copy(descriptor)) is not None:
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)
    # A notebook's go to its page, and not to a descriptor.
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    util._run_after_forkers()  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        # OpenMP's threads did not come along. A DataLoader's worker does the same.
        torch.set_num_threads(1)


def _own_copy(descriptor: int) -> int | None:
    mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if descriptor in (1, 2) or flags & os.O_ACCMODE == os.O_WRONLY:
        return os.open(os.devnull, os.O_WRONLY)
    if stat.S_ISREG(mode):
        own = os.open(f"/proc/self/fd/{descriptor}", flags & (os.O_ACCMODE | os.O_APPEND))
        os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        return own
    if descriptor and (stat.S_ISDIR(mode) or stat.S_ISCHR(mode) or stat.S_ISBLK(mode)):
        return None
    # To a client this looks like a server that has hung up, so it connects again.
    near, far = socket.socketpair()
    far.close()
    return near.detach()
