"""Awaiting requests and news. An event loop sleeps on a descriptor, and the worker's own thread does the work."""

import asyncio
import contextlib
import contextvars
import os
import signal
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from memferry._native import Inbox, Request, Worker

_T = TypeVar("_T")
# Returns whether something has finished. If not, the inbox receives the token when it does.
_Notify: TypeAlias = Callable[[Inbox, int], bool]
_Callback: TypeAlias = Callable[[Any], object]

# Seconds that a cancelled task waits for its request to release the buffer. Only a stalled peer takes longer.
_CANCEL_TIMEOUT = 1.0
_CANCEL_TIMEOUT_AFTER_CTRL_C = 0.05


class _Watch(NamedTuple):
    """A request or a closing worker, and the callbacks that are called with it when it has finished."""

    subject: object
    notify: _Notify
    callbacks: list[tuple[_Callback, contextvars.Context]]


class _Watches:
    """What one event loop waits for. The token of each subject is its `id`."""

    def __init__(self) -> None:
        self.inbox = Inbox()
        self._watches: dict[int, _Watch] = {}
        asyncio.get_running_loop().add_reader(self.inbox.fileno(), self._wake)

    def add(
        self, subject: object, notify: _Notify, callback: _Callback, context: contextvars.Context
    ) -> None:
        """The caller must already have asked the subject to notify `inbox`, or else must `check` it."""
        watch = self._watches.setdefault(id(subject), _Watch(subject, notify, []))
        watch.callbacks.append((callback, context))

    def remove(self, subject: object, callback: _Callback) -> int:
        watch = self._watches.get(id(subject))
        if watch is None:
            return 0
        count = len(watch.callbacks)
        watch.callbacks[:] = [entry for entry in watch.callbacks if entry[0] != callback]
        if not watch.callbacks:
            del self._watches[id(subject)]
        return count - len(watch.callbacks)

    def _wake(self) -> None:
        for token in self.inbox.take():
            self.check(token)

    def check(self, token: int) -> None:
        # A token may be left over from an earlier object with the same `id`, so the subject is asked again.
        watch = self._watches.get(token)
        if watch is not None and watch.notify(self.inbox, token):
            del self._watches[token]
            for callback, context in watch.callbacks:
                asyncio.get_running_loop().call_soon(callback, watch.subject, context=context)


# A loop keeps its `_Watches` alive through `add_reader`. A strong reference here would keep a closed loop's tasks for ever.
_by_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_Watches]] = (
    weakref.WeakKeyDictionary()
)


def _watches() -> _Watches:
    loop = asyncio.get_running_loop()
    watches = _by_loop[loop]() if loop in _by_loop else None
    if watches is None:
        watches = _Watches()
        _by_loop[loop] = weakref.ref(watches)
    return watches


def add_done_callback(
    request: Request[Any], callback: _Callback, context: contextvars.Context | None
) -> None:
    if not callable(callback):
        raise TypeError(f"argument 'callback': it must be callable, and {type(callback).__name__} is not")
    watches = _watches()
    watches.add(
        request, request._notify, callback, contextvars.copy_context() if context is None else context
    )
    watches.check(id(request))


def remove_done_callback(request: Request[Any], callback: _Callback) -> int:
    return _watches().remove(request, callback)


async def _until(subject: object, notify: _Notify) -> None:
    watches = _watches()
    if notify(watches.inbox, id(subject)):
        return
    future: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def wake(_subject: object) -> None:
        if not future.done():
            future.set_result(None)

    watches.add(subject, notify, wake, contextvars.Context())
    try:
        await future
    finally:
        watches.remove(subject, wake)


async def until_finished(request: Request[Any]) -> None:
    """Waits for the request, and does not raise its error. Cancelling the wait leaves the request running."""
    await _until(request, request._notify)


def _is_due_to_ctrl_c(cancellation: asyncio.CancelledError) -> bool:
    """At Ctrl-C, `asyncio.run` cancels its main task, and then the others while it raises `KeyboardInterrupt`."""
    # Only the runner's private counter shows the first case. Its SIGINT handler is a partial of a bound method.
    runner = getattr(getattr(signal.getsignal(signal.SIGINT), "func", None), "__self__", None)
    return bool(getattr(runner, "_interrupt_count", 0)) or isinstance(
        cancellation.__context__, KeyboardInterrupt
    )


async def await_request(request: Request[Any]) -> Any:
    try:
        await until_finished(request)
    except asyncio.CancelledError as cancellation:
        request.cancel()
        timeout = _CANCEL_TIMEOUT_AFTER_CTRL_C if _is_due_to_ctrl_c(cancellation) else _CANCEL_TIMEOUT
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(until_finished(request), timeout)
        raise
    return request.wait()


async def ready(value: _T) -> _T:
    return value


async def await_close(worker: Worker) -> None:
    await _until(worker, worker._close_and_notify)
    worker.close()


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
    else:
        await asyncio.sleep(0)
    worker._handle_news()
