"""Messages, calls, topics and remote memory from Python."""

import array
import asyncio
import gc
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import ferrow

AMPLE = 100


@pytest.fixture(params=["tcp", "shm"])
def address(request, own_server):
    return "tcp://127.0.0.1:0" if request.param == "tcp" else f"shm://{own_server}/messages"


@pytest.fixture
def pair(address):
    server = ferrow.Endpoint()
    return server, ferrow.Endpoint().connect(server.listen(address))


def test_a_reply_is_a_view_that_outlives_everything(address):
    server = ferrow.Endpoint()
    connection = ferrow.Endpoint().connect(server.listen(address))
    connection.send(b"hello", tag=7)
    caller, message = server.recv(timeout=AMPLE)
    assert (message.tag, bytes(message.payload), message.value) == (7, b"hello", b"hello")
    sent = np.arange(1 << 20, dtype=np.float32).reshape(1024, -1)
    caller.send(sent)
    sent += 1
    reply = connection.recv(timeout=AMPLE)
    value = reply.value
    assert np.shares_memory(value, np.asarray(reply.payload)) and not value.flags.writeable
    del server, connection, caller, message, reply
    gc.collect()
    assert value.dtype == sent.dtype and np.array_equal(value + 1, sent)


def test_arrays_that_are_kept_never_change(pair):
    server, connection = pair
    kept = []
    for number in range(80):  # More than there are shared buffers.
        connection.send(np.full(1 << 18, number, np.uint8))
        kept.append(server.recv(AMPLE)[1].value)
    assert [(it.min(), it.max()) for it in kept] == [(it, it) for it in range(80)]


def test_any_buffer_and_any_row_arrives(pair):
    server, connection = pair

    def echo(value):
        connection.send(value)
        caller, message = server.recv(AMPLE)
        caller.send(message)
        return connection.recv(AMPLE).value

    for buffer in (b"", bytearray(b"ab"), memoryview(b"abcd")[::2], array.array("i", [1, 2])):
        assert echo(buffer) == bytes(buffer)
    for plain in ("", "é", "\udc80", None, 2**70, {"a": [1.5, (b"x", True)]}, np.float32(3)):
        assert (type(echo(plain)), echo(plain)) == (type(plain), plain)
    for elements in (np.eye(3).T[:, :2], np.array(5), np.zeros((0, 2)), np.array(["a", "bc"])):
        assert type(echo(elements)) is np.ndarray and np.array_equal(echo(elements), elements)
    ramp, image = torch.arange(4).to(torch.bfloat16), Image.new("L", (2, 2), 9)
    assert torch.equal(echo(ramp), ramp) and torch.equal(echo({"w": ramp})["w"], ramp)
    assert echo((image, 1))[0].tobytes() == image.tobytes()
    with pytest.raises(ferrow.UnsupportedRow):
        connection.send(threading.Lock())


def test_tags_urgency_and_the_end(pair):
    server, connection = pair
    kind, client, _ = server.incoming(AMPLE)
    for tag in (1, 2, 3):
        connection.send("plain", tag)
    connection.send("stop", 4, urgent=True)
    connection.close()
    assert kind == "connected" and client.recv(AMPLE, tag=2).tag == 2
    events = [server.incoming(AMPLE) for _ in range(4)]
    assert [it.tag for _, _, it in events[:3]] == [4, 1, 3] and {it[1] for it in events} == {client}
    assert events[3][0] == "ended" and events[3][2].is_closed
    with pytest.raises(ferrow.ConnectionEnded) as ended:
        connection.send("more")
    assert ended.value.outcomes == (4, 0, 0)
    with pytest.raises(TimeoutError):
        server.recv(timeout=0.01)


def test_calls_from_threads_get_replies_and_failures(pair):
    server, connection = pair
    with ThreadPoolExecutor(8) as threads:
        replies = [threads.submit(connection.call, it, timeout=AMPLE) for it in range(8)]
        for call in [server.recv_call(AMPLE) for _ in replies]:
            call.reply(call.request.value**2) if call.request.value else call.fail("no zeros")
    assert [it.result().value for it in replies[1:]] == [it**2 for it in range(1, 8)]
    assert "no zeros" in str(replies[0].exception()) and replies[0].exception().may_have_run
    with pytest.raises(ferrow.CallFailed) as failed:
        connection.call("anyone?", timeout=0.15)
    assert isinstance(failed.value.__cause__, TimeoutError)


def test_asyncio_serves_calls_and_a_cancelled_task_loses_nothing(address):
    async def main():
        server = ferrow.Endpoint()
        connection = await ferrow.Endpoint().connect_async(server.listen(address))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(server.recv_async(), 0.01)
        await connection.send_async([1, 2])
        assert (await server.recv_async())[1].value == [1, 2]

        replies = asyncio.gather(*(connection.call_async(it, timeout=AMPLE) for it in range(200)))
        for _ in range(200):
            call = await server.recv_call_async()
            await call.reply_async(-call.request.value)
        assert [it.value for it in await replies] == [-it for it in range(200)]

        calling = asyncio.create_task(connection.call_async("slow", timeout=AMPLE))
        call = await server.recv_call_async()
        assert not call.is_cancelled
        calling.cancel()
        await asyncio.wait([calling])
        await connection.flush_async()
        assert call.is_cancelled
        await server.close_async()
        with pytest.raises(ferrow.ConnectionEnded):
            await connection.recv_async()

    for _ in range(1 if "shm" in address else 2):
        asyncio.run(asyncio.wait_for(main(), AMPLE))


def test_subscribers_choose_topics_and_queues(address):
    camera = ferrow.Endpoint()
    publisher, bound = camera.publisher(), camera.listen(address)
    every = ferrow.Endpoint().subscribe(bound, "frames/", queue=10)
    newest = ferrow.Endpoint().subscribe(bound, queue=1, keep_newest=True)
    assert publisher.wait_for_subscribers(2, AMPLE) == 2
    for number in range(10):
        publisher.publish("frames/left", np.full(50_000, number), number)
    with pytest.raises(TimeoutError):
        publisher.publish("frames/left", "one too many", timeout=0.01)
    asyncio.run(publisher.publish_async("log", "done"))
    publisher.close()
    assert [(it.topic, it.value[-1]) for it in every] == [("frames/left", it) for it in range(10)]
    camera.close()
    assert [it.value for it in newest] == ["done"] and newest.dropped == 10


def test_remote_memory(pair):
    server, connection = pair
    weights, frozen = server.register(16, writable=True), server.register(4)
    numbers = weights.array.view(np.float32)
    numbers[:] = 1, 2, 3, 4
    connection.write(weights.handle, 4, np.float32([9]))
    assert np.frombuffer(connection.read(weights.handle, 0, 12), np.float32).tolist() == [1, 9, 3]
    asyncio.run(connection.write_async(weights.handle, 0, bytes(4)))
    assert bytes(asyncio.run(connection.read_async(weights.handle, 0, 4))) == bytes(4)
    with pytest.raises(ValueError):
        connection.write(frozen.handle, 0, b"x")
    weights.close()
    with pytest.raises(ValueError):
        connection.read(weights.handle, 0, 4)
    assert numbers.tolist() == [0, 9, 3, 4]


def test_mistakes_are_named():
    endpoint, secret = ferrow.Endpoint(), ferrow._native.random_secret()
    for call, text in [
        (lambda: endpoint.listen("shm://frames"), "as in shm:///"),
        (lambda: endpoint.listen("tcp://0.0.0.0:0"), "`ferrow secret` makes"),
        (lambda: endpoint.recv(timeout=-1), "seconds from 0"),
        (lambda: endpoint.subscribe("tcp://127.0.0.1:1", queue=0), "at least one"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
    server = ferrow.Endpoint(secret=secret)
    address = server.listen("tcp://127.0.0.1:0")
    with pytest.raises(ferrow.ConnectionEnded, match="secret"):
        endpoint.connect(address)
    ferrow.Endpoint(secret=secret).connect(address).close()


CLIENT = """
import ctypes, sys, ferrow
connection = ferrow.Endpoint().connect(sys.argv[1])
ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))  # It is never freed.
for number in range(2000):
    connection.send(bytes(10_000), number)
if sys.argv[2] == "SIGINT":
    connection.recv()
"""


@pytest.mark.parametrize("end", ["exit", "SIGINT"])
def test_a_program_that_ends_delivers_what_it_has_queued(address, end):
    server = ferrow.Endpoint()
    line = [sys.executable, "-c", CLIENT, server.listen(address), end]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as client:
        received = [server.recv(AMPLE) for _ in range(2000)]
        if end == "SIGINT":
            client.send_signal(signal.SIGINT)
        assert ("KeyboardInterrupt" in client.communicate(timeout=AMPLE)[1]) == (end == "SIGINT")
    assert [it.tag for _, it in received] == list(range(2000))
    with pytest.raises(ferrow.ConnectionEnded) as ended:
        received[0][0].recv(AMPLE)
    assert ended.value.is_closed
