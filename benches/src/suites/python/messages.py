"""Sends bytes or an array to a forked process, which reads each page of it and answers."""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import hear, tell

#: One side's way to send a value, and to receive one.
Ends = tuple[Callable[[Any], object], Callable[[], Any]]


def with_ferrow(is_small: bool, folder: str, pipe: Any, listens: bool) -> Ends:
    import ferrow

    endpoint = ferrow.Endpoint()
    if listens:
        pipe.send(endpoint.listen("tcp://127.0.0.1:0" if is_small else f"shm://{folder}/socket"))
    connection = endpoint.incoming()[1] if listens else endpoint.connect(pipe.recv())
    return connection.send, lambda: connection.recv().value


def with_pyzmq(is_small: bool, folder: str, pipe: Any, listens: bool) -> Ends:
    import zmq

    socket = zmq.Context().socket(zmq.PAIR)
    if listens:
        socket.bind("tcp://127.0.0.1:*" if is_small else f"ipc://{folder}/socket")
        pipe.send(socket.getsockopt_string(zmq.LAST_ENDPOINT))
    else:
        socket.connect(pipe.recv())
    if is_small:
        return socket.send, socket.recv
    return lambda it: socket.send(it, copy=False), lambda: np.frombuffer(
        socket.recv(copy=False).buffer, np.uint8
    )


def with_queues() -> Callable[[bool, str, Any, bool], Ends]:
    import torch

    torch.set_num_threads(1)
    there: Any = torch.multiprocessing.Queue()
    back: Any = torch.multiprocessing.Queue()

    def ends(_: bool, __: str, ___: Any, listens: bool) -> Ends:
        if listens:
            return back.put, lambda: there.get().numpy()
        return lambda it: there.put(torch.from_numpy(it)), back.get

    return ends


def main() -> None:
    contender, size, seconds = hear()
    ends = {"Ferrow": with_ferrow, "pyzmq": with_pyzmq}.get(contender) or with_queues()
    is_small, (ours, theirs) = size == 64, multiprocessing.Pipe()
    sent = bytes(range(size)) if is_small else np.ones(size, np.uint8)
    due = sent if is_small else bytes([1])

    def answer(folder: str) -> None:
        send, receive = ends(is_small, folder, theirs, True)
        while True:
            send(receive() if is_small else bytes([receive()[::4096].min()]))

    with tempfile.TemporaryDirectory(prefix="ferrow-") as folder:
        server = multiprocessing.get_context("fork").Process(target=answer, args=[folder])
        server.start()
        try:
            send, receive = ends(is_small, folder, ours, False)
            for length in (seconds / 4, seconds):
                times, last = list[float](), time.perf_counter()
                end = last + length
                while last < end:
                    send(sent)
                    assert bytes(receive()) == due, "the answer is wrong"
                    times.append(-last + (last := time.perf_counter()))
        finally:
            server.kill()
    tell(statistics.median(times) * 1e6 if is_small else size / statistics.mean(times))


if __name__ == "__main__":
    main()
