"""Awaiting requests and news. An event loop sleeps on a descriptor, and the worker's own thread does the work."""

import asyncio
import contextlib
import itertools
import os
from typing import Any
from weakref import WeakKeyDictionary

from memferry._native import Inbox, Request, Worker

# Seconds that a cancelled task waits for its request to release the buffer. Only a stalled peer takes longer.
_CANCEL_TIMEOUT = 1.0


class _Waiters:
    """The tasks of one event loop that await requests."""

    def __init__(self) -> None:
        self.inbox = Inbox()
        self.futures: dict[int, asyncio.Future[None]] = {}
        self.tokens = itertools.count()

    def wake(self) -> None:
        for token in self.inbox.take():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_waiters: WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = WeakKeyDictionary()


async def _until_finished(request: Request[Any]) -> None:
    loop = asyncio.get_running_loop()
    waiters = _waiters.get(loop)
    if waiters is None:
        waiters = _waiters[loop] = _Waiters()
        loop.add_reader(waiters.inbox.fileno(), waiters.wake)
    token = next(waiters.tokens)
    if not request._notify(waiters.inbox, token):
        waiters.futures[token] = future = loop.create_future()
        try:
            await future
        finally:
            del waiters.futures[token]


async def await_request(request: Request[Any]) -> Any:
    try:
        await _until_finished(request)
    except asyncio.CancelledError:
        request.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_TIMEOUT):
                await _until_finished(request)
        raise
    return request.wait()


async def await_news(worker: Worker) -> None:
    loop = asyncio.get_running_loop()
    if worker.arm():
        # Duplicate the descriptor, so that it stays valid if the worker is closed meanwhile.
        descriptor, readable = os.dup(worker.fileno()), asyncio.Event()
        loop.add_reader(descriptor, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(descriptor)
            os.close(descriptor)
        worker.wait(0)
    else:
        await asyncio.sleep(0)
        worker.progress()
