"""The processes that run a data set's own code. They start when they are first needed."""

import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from ferrow._inputs.randomness import State
from ferrow._loader.source import RowFailed, Source, name_rows

#: How long a worker gets to clean up before it is killed.
_GRACE_SECONDS = 2


class Call:
    """One call of a method of the source, for the rows that are its first argument."""

    def __init__(self, request: tuple[Any, ...], wait: Callable[["Call"], None]) -> None:
        self.request, self._wait = request, wait
        self.outcome: tuple[Any, BaseException | None] | None = None

    def is_done(self) -> bool:
        return self.outcome is not None

    def wait(self) -> None:
        """Until this or another call is done."""
        self._wait(self)

    def result(self) -> Any:
        assert self.outcome is not None
        value, error = self.outcome
        if error is not None:
            raise error
        return value


class _Worker(NamedTuple):
    process: BaseProcess
    connection: Connection
    #: Those that it has yet to answer, in order.
    calls: deque[Call]


class Workers:
    """With a `count` of 0, a call runs in this process when it is waited for."""

    def __init__(self, source: Source, count: int, seed: int) -> None:
        self.count, self._source, self._seed = count, source, seed
        self._workers: list[_Worker] = []
        self._owner = os.getpid()

    def call(self, *request: Any) -> Call:
        if not self.count:
            return Call(request, self._run_here)
        while len(self._workers) < self.count:
            self._start()
        worker = min(self._workers, key=lambda it: len(it.calls))
        worker.calls.append(call := Call(request, lambda _: self.receive(None)))
        # If it has died, that shows when its answer is due.
        with suppress(OSError):
            worker.connection.send(request)
        return call

    def receive(self, timeout: float | None = 0) -> None:
        """Takes the answers that have come."""
        busy = {it.connection: it for it in self._workers if it.calls}
        for ready in wait(list(busy), timeout) if busy else ():
            worker = next(it for it in busy.values() if it.connection is ready)
            try:
                value, failure = worker.connection.recv()
            except (EOFError, OSError) as error:
                raise _death_of(worker, error) from error
            worker.calls.popleft().outcome = value, failure and failure.restore()

    def close(self) -> None:
        workers, self._workers = self._workers if os.getpid() == self._owner else [], []
        for worker in workers:
            worker.process.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        for process, connection, _ in workers:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
            connection.close()

    def _start(self) -> None:
        ours, theirs = multiprocessing.Pipe()
        number = len(self._workers)
        arguments = theirs, self._source, number, self.count, (self._seed >> 1) + number
        process = multiprocessing.Process(target=_serve, args=arguments, daemon=True)
        with theirs:
            process.start()
        self._workers.append(_Worker(process, ours, deque()))

    def _run_here(self, call: Call) -> None:
        name, *arguments = call.request
        generators = State([])
        try:
            call.outcome = getattr(self._source, name)(*arguments), None
        except RowFailed as failed:
            call.outcome = None, _named(str(failed), failed.__cause__)
        finally:
            generators.restore()


def _death_of(worker: _Worker, error: Exception) -> RuntimeError:
    worker.process.join(_GRACE_SECONDS)
    code = worker.process.exitcode
    how = f"cannot be heard ({error})" if code is None else f"exited with status {code}"
    how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else how
    rows = name_rows([id for call in worker.calls for id in call.request[1]])
    return RuntimeError(f"a worker of the Loader {how}, while it had {rows}")


def _named(rows: str, error: Any) -> BaseException:
    """An error of the same type if that can be made, whose text starts with the rows."""
    named: BaseException = RuntimeError(f"{rows}: {type(error).__name__}: {error}")
    with suppress(Exception):
        text = error.args[0] if isinstance(error, KeyError) else error
        if rows in str(alike := type(error)(f"{rows}: {text}")):
            named = alike
    named.__cause__ = error
    return named


class _InWorker(Exception):
    """Shows the traceback that an error had in its worker."""


class _Failure(NamedTuple):
    rows: str
    pickled: bytes
    summary: str
    traceback: str

    @classmethod
    def of(cls, rows: str, error: Any) -> "_Failure":
        pickled = b""
        with suppress(Exception):
            pickled = pickle.dumps(error)
        summary = f"{type(error).__name__}: {error}"
        return cls(rows, pickled, summary, "".join(traceback.format_exception(error)))

    def restore(self) -> BaseException:
        error = RuntimeError(self.summary)
        with suppress(Exception):
            error = pickle.loads(self.pickled)
        error.__cause__ = _InWorker(f"\n{self.traceback}")
        return _named(self.rows, error)


def _serve(connection: Connection, source: Source, number: int, count: int, seed: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _exit)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        # Libraries ask `get_worker_info` whether they must seed their own generators anew.
        inner = torch.utils.data._utils.worker
        inner._worker_info = inner.WorkerInfo(
            id=number, num_workers=count, seed=seed, dataset=source.rows
        )
    requests = queue.SimpleQueue[Any]()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()
    while True:
        name, ids, seeds = requests.get()
        try:
            answer = ForkingPickler.dumps((getattr(source, name)(ids, seeds), None))
        except RowFailed as failed:
            answer = ForkingPickler.dumps((None, _Failure.of(str(failed), failed.__cause__)))
        except Exception as error:
            answer = ForkingPickler.dumps((None, _Failure.of(name_rows(ids), error)))
        connection.send_bytes(answer)


def _exit(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit()


def _listen(connection: Connection, requests: "queue.SimpleQueue[Any]") -> None:
    """Reads all requests at once, so the loader never waits to send. It ends an orphan."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    with suppress(EOFError, OSError):
        while parent.sentinel not in wait([connection, parent.sentinel]):
            requests.put(connection.recv())
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)
