"""One run of one subplan."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from memferry._asyncio import until_finished
from memferry._errors import CancelledError, Error, WaitTimeoutError
from memferry._native import Done, Request
from memferry._weights import background
from memferry._weights.calls import new_tag
from memferry._weights.subplans import Subplan
from memferry._weights.versions import RunStatus, State

# After this many seconds the background thread also waits for a direct step, so that the last status is published even
# if the caller never waits. Usually the caller has seen a short step finish by then.
_WATCH_DELAY = 0.005


def _cancelled() -> CancelledError:
    return CancelledError("the run was cancelled")


class Step(ABC):
    def __init__(self, subplan: Subplan) -> None:
        self.subplan = subplan
        # These are final once the step has finished.
        self.length = 0
        self.error: BaseException | None = None

    @abstractmethod
    def wait(self, deadline: float) -> bool:
        """Whether the step has finished by this time of `time.monotonic`."""

    @abstractmethod
    async def finished(self) -> None:
        """Waits on any event loop."""

    @abstractmethod
    def cancel(self) -> None:
        """Unless the step has finished, its destination will not count as complete."""

    @abstractmethod
    def hold_stream(self, stream: Any, timeout: float) -> None:
        """As `Request.hold_stream`."""


def _timeout(deadline: float) -> float | None:
    if (remaining := deadline - time.monotonic()) > threading.TIMEOUT_MAX:
        return None
    return max(remaining, 0.0)


def _finishes(request: Request[Done], deadline: float) -> bool:
    try:
        request.wait(_timeout(deadline))
    except Error as error:
        return not isinstance(error, WaitTimeoutError)
    return True


class RefusedStep(Step):
    """A step that could not be submitted. It fails its own peer, and no other."""

    def __init__(self, subplan: Subplan, error: Error) -> None:
        super().__init__(subplan)
        self.error = error.with_traceback(None)

    def wait(self, deadline: float) -> bool:
        return True

    async def finished(self) -> None:
        """It has finished already."""

    def cancel(self) -> None:
        """It has finished already."""

    def hold_stream(self, stream: Any, timeout: float) -> None:
        """It has finished already."""


class DirectStep(Step):
    """One get or put, which the caller's thread submits. Whoever first sees it finish publishes the last status."""

    def __init__(self, subplan: Subplan, status: RunStatus, stream: Any) -> None:
        super().__init__(subplan)
        self._status, self._lock, self._is_cancelled = status, threading.Lock(), False
        # The transfer has finished, and its outcome has been recorded.
        self._has_concluded = False
        # The request that publishes the last status. A pull needs none.
        self._publication: Request[Done] | None = None
        # The last status has been published too, or that has failed.
        self._is_over = False
        first = subplan.publish(status._replace(state=State.WRITING))
        if first and not first.is_finished():
            subplan.peer.fence()
        try:
            self._request = subplan.submit(subplan.batch, stream)
        except BaseException:
            subplan.publish(status._replace(state=State.FAILED))
            raise
        background.soon(lambda: asyncio.get_running_loop().call_later(_WATCH_DELAY, self._watch))

    def _watch(self) -> None:
        if not self._has_concluded:
            background.spawn(self.finished())

    def _conclude(self) -> Request[Done] | None:
        """Records the outcome of the finished transfer and publishes the last status, once. Returns the publication."""
        with self._lock:
            if not self._has_concluded:
                try:
                    self.length = self._request.wait().length
                    self.error = _cancelled() if self._is_cancelled else None
                except Error as error:
                    self.error = error.with_traceback(None)
                self._has_concluded = True
                with contextlib.suppress(Error):
                    self._publication = self.subplan.publish(
                        self._status._replace(state=State.FAILED if self.error else State.DONE)
                    )
            return self._publication

    def wait(self, deadline: float) -> bool:
        if self._is_over:
            return True
        if not _finishes(self._request, deadline):
            return False
        if request := self._conclude():
            if not _finishes(request, deadline):
                return False
            try:
                request.wait()
            except Error as error:
                self.error = self.error or error.with_traceback(None)
        self._is_over = True
        return True

    async def finished(self) -> None:
        await until_finished(self._request)
        if request := self._conclude():
            await until_finished(request)

    def cancel(self) -> None:
        if not self._request.is_finished():
            self._is_cancelled = True
            self._request.cancel()

    def hold_stream(self, stream: Any, timeout: float) -> None:
        self._request.hold_stream(stream, timeout)


class BackgroundStep(Step):
    """A coroutine on the background thread, which returns the bytes that it moved. `on_failure` runs there too."""

    def __init__(
        self,
        subplan: Subplan,
        work: Callable[[], Coroutine[Any, Any, int]],
        on_failure: Callable[[], None] | None,
    ) -> None:
        super().__init__(subplan)
        self._on_failure = on_failure
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._ended.set_running_or_notify_cancel()
        self._task: asyncio.Task[int] | None = None
        # The receives that streams wait for.
        self._stream_receives: list[Request[Done]] = []
        background.soon(lambda: self._start(work))

    def _start(self, work: Callable[[], Coroutine[Any, Any, int]]) -> None:
        self._task = background.spawn(work())
        self._task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[int]) -> None:
        self._task, self.error = None, _cancelled() if task.cancelled() else task.exception()
        if self.error is None:
            self.length = task.result()
        elif self._on_failure:
            self._on_failure()
        self._on_failure = None
        self._ended.set_result(None)

    def wait(self, deadline: float) -> bool:
        if not concurrent.futures.wait([self._ended], _timeout(deadline)).done:
            return False
        for receive in self._stream_receives:
            try:
                receive.wait()
            except Error as error:
                self.error = self.error or error
        return True

    async def finished(self) -> None:
        await asyncio.wrap_future(self._ended)

    def cancel(self) -> None:
        background.soon(lambda: self._task and self._task.cancel())

    def hold_stream(self, stream: Any, timeout: float) -> None:
        # A stream can wait only for a request, so the worker sends itself a message at the end.
        worker, tag = self.subplan.local.worker, new_tag()
        itself, receive = worker.connect(worker.address()), worker.recv(bytearray(), tag)
        self._ended.add_done_callback(lambda _: itself.send(b"", tag))
        self._stream_receives.append(receive)
        receive.hold_stream(stream, timeout)
