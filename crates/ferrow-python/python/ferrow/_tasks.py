"""Runs the native module's futures under asyncio."""

import asyncio
import itertools
from typing import Any
from weakref import WeakKeyDictionary

from ferrow._native import Task, Wakeups

_Waiting = dict[int, "asyncio.Future[None]"]
_loops = WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[Wakeups, _Waiting]]()
_numbers = itertools.count()


async def run(task: Task) -> Any:
    loop, number = asyncio.get_running_loop(), next(_numbers)
    if loop not in _loops:
        _loops[loop] = Wakeups(), {}
        loop.add_reader(_loops[loop][0], _wake, *_loops[loop])
    wakeups, waiting = _loops[loop]
    try:
        while (done := task.poll(wakeups, number)) is None:
            waiting[number] = woken = loop.create_future()
            await woken
        return done[0]
    finally:
        waiting.pop(number, None)
        task.close()


def _wake(wakeups: Wakeups, waiting: _Waiting) -> None:
    for number in wakeups.take():
        if (woken := waiting.pop(number, None)) and not woken.done():
            woken.set_result(None)
