"""The process's one thread for weight sync, which runs an event loop, and helpers for its coroutines.

These helpers defer a cancellation until the awaited operation has ended, because until then it may touch the weights.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from memferry._asyncio import until_finished
from memferry._native import Done, Request

_T = TypeVar("_T")
_D = TypeVar("_D", bound=Done)

# Up to this many bytes, comparing or patching a chunk takes less than a millisecond, which is not worth a change of thread.
_MAX_INLINE = 1 << 20

_lock = threading.Lock()
# By process id, because a child of `fork` has none of its parent's threads.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
# An event loop does not keep its tasks alive.
_tasks: set[asyncio.Future[Any]] = set()


def start() -> None:
    with _lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="memferry-weights", daemon=True).start()
            atexit.register(_park)


def soon(callback: Callable[[], object]) -> None:
    """Schedules the callback on the background thread, if there is one. This takes no lock, so it is safe in a finalizer."""
    if loop := _loops.get(os.getpid()):
        loop.call_soon_threadsafe(callback)


def _park() -> None:
    """Keeps the thread out of the extension module while the interpreter shuts down."""
    parked = threading.Event()

    def park() -> None:
        parked.set()
        threading.Event().wait()

    if os.getpid() in _loops:
        soon(park)
        parked.wait(1.0)


def spawn(coroutine: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """Starts a task. Call this on the background thread. The task's error is not logged, only raised where it is awaited."""

    def forget(task: asyncio.Task[_T]) -> None:
        _tasks.discard(task)
        if not task.cancelled():
            task.exception()

    task = asyncio.create_task(coroutine)
    _tasks.add(task)
    task.add_done_callback(forget)
    return task


async def complete(task: asyncio.Task[_T]) -> _T:
    """The task's result. A cancellation is put off until the task has ended."""
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation
    return task.result()


async def finish(request: Request[_D]) -> _D:
    """The request's result. A cancellation cancels the request, and is put off until that has finished."""
    cancellation = None
    while True:
        try:
            await until_finished(request)
            break
        except asyncio.CancelledError as error:
            cancellation = error
            request.cancel()
    if cancellation:
        raise cancellation
    return request.wait()


async def compute(length: int, function: Callable[..., _T], *arguments: Any) -> _T:
    """Calls a function that works through `length` bytes: on another thread if it would hold up the event loop."""
    if length <= _MAX_INLINE:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)


async def all_of(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Runs them side by side. The first error cancels the others, and is raised when they have ended."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    pending = set(tasks)
    first_error: BaseException | None = None
    while pending:
        try:
            ended, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_EXCEPTION)
            errors = [task.exception() for task in tasks if task in ended and not task.cancelled()]
        except asyncio.CancelledError as cancellation:
            errors = [cancellation]
        if first_error is None and (first_error := next(filter(None, errors), None)):
            for task in pending:
                task.cancel()
    if first_error:
        raise first_error
