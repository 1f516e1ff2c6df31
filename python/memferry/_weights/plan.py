"""Plans, and their runs."""

import asyncio
import functools
import threading
import time
from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import TYPE_CHECKING, Any

from memferry._asyncio import until_finished
from memferry._errors import Error, InvalidArgumentError, WaitTimeoutError
from memferry._futures import FutureMethods
from memferry._native import Done, Request
from memferry._weights import background
from memferry._weights.arguments import check_flag, check_stream_handle, checked_timeout, deadline_after
from memferry._weights.cast_once import CastOnce
from memferry._weights.fan_out import Chain, Replicas
from memferry._weights.local import Local
from memferry._weights.steps import BackgroundStep, DirectStep, RefusedStep, Step
from memferry._weights.subplans import PushSubplan, Subplan
from memferry._weights.versions import RunStatus

if TYPE_CHECKING:
    from typing_extensions import Self

# How many seconds printing a plan waits for peers to describe their memory.
_PREVIEW_TIMEOUT = 1.0


def _size(length: int) -> str:
    for unit, name in [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")]:
        if length >= unit:
            return f"{length / unit:.1f} {name}"
    return f"{length} B"


def _name_peers(indices: Sequence[int]) -> str:
    return ("peer " if len(indices) == 1 else "peers ") + ", ".join(map(str, indices))


class Run(FutureMethods):
    """One run of a plan. Wait for it, poll it or `await` it. It goes on to its end if it is dropped.

    A peer is named by its index in the list that the plan was made from.
    """

    def __init__(self, version: int, steps: list[Step]) -> None:
        self._version, self._steps = version, steps

    @property
    def version(self) -> int:
        """The version that the destinations are at once the run has succeeded."""
        return self._version

    @property
    def length(self) -> int:
        """The bytes of weights and patches that this process has sent to or got from the peers that have finished."""
        return sum(step.length for step in self._steps if step.wait(0.0))

    @property
    def failures(self) -> dict[int, BaseException]:
        """The error of each peer that has failed so far."""
        return {step.subplan.index: step.error for step in self._steps if step.wait(0.0) and step.error}

    def wait(self, timeout: float | None = None) -> "Self":
        """Waits until every peer has finished. If some failed, it then raises the first one's error, naming them all.

        After `timeout` seconds it raises `WaitTimeoutError`, which names the peers that are still pending.
        """
        deadline = deadline_after(timeout)
        if pending := [step.subplan.index for step in self._steps if not step.wait(deadline)]:
            raise WaitTimeoutError(f"after {timeout} s, the run is still pending for {_name_peers(pending)}")
        if failed := [step for step in self._steps if step.error]:
            error = failed[0].error
            kind = type(error) if isinstance(error, Error) else Error
            raise kind(
                f"the run failed for {_name_peers([step.subplan.index for step in failed])}: {error}"
            ) from error
        return self

    def is_finished(self) -> bool:
        """Whether `wait` would return at once."""
        return all(step.wait(0.0) for step in self._steps)

    def cancel(self) -> None:
        """Gives up on the peers that have not finished. Their destinations may be left mixed, with a `version` of `None`."""
        for step in self._steps:
            step.cancel()

    def hold_stream(self, stream: Any, timeout: float) -> None:
        """Makes a CUDA stream wait for the run, as `Request.hold_stream` does for a request."""
        check_stream_handle(stream)
        timeout = checked_timeout(timeout)
        for step in self._steps:
            step.hold_stream(stream, timeout)

    def __await__(self) -> Generator[Any, None, "Self"]:
        return self._await_result().__await__()

    def __repr__(self) -> str:
        pending = sum(not step.wait(0.0) for step in self._steps)
        return f"Run(version={self._version}, peers={len(self._steps)}, pending={pending}, failed={len(self.failures)})"

    async def _until_finished(self) -> None:
        for step in self._steps:
            await step.finished()

    async def _await_result(self) -> "Self":
        try:
            await self._until_finished()
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self.wait()


class Plan:
    """The copies between our weights and some peers', from `Weights.pull` or `Weights.push`. Keep it.

    Printing it shows what moves, with whom and by which path.
    """

    def __init__(
        self,
        local: Local,
        subplans: list[Subplan],
        take_version: Callable[[int | None], int],
        groups: list[Replicas] | None = None,
        remarks: Sequence[str] = (),
    ) -> None:
        # `groups` has the destinations of a push, by layout. It is `None` for a pull.
        self._local, self._subplans, self._groups = local, subplans, groups
        self._take_version, self._remarks = take_version, remarks
        self._lock = threading.Lock()
        self._serial = 0
        self._unfinished: dict[Subplan, list[Step]] = {subplan: [] for subplan in subplans}
        background.start()

    def run(self, *, version: int | None = None, delta: bool = False, stream: Any = "current") -> Run:
        """Starts moving the weights, after the work that is queued on `stream` and after this plan's earlier runs.

        The destinations are then at `version`, by default one more than our `Weights` last gave them. With `delta`, a
        push over TCP sends only what has changed, which on a fast link takes longer than sending everything.

        The sources must not change until the run has finished or has been cancelled. If this call raises, it has
        changed nothing. A peer's failure is raised by the run.
        """
        check_flag("delta", delta)
        check_stream_handle(stream)
        if delta and self._groups is None:
            raise InvalidArgumentError("only a push can send a delta, because the sender has to compare")
        # This refuses a bad stream or a closed worker, before any destination hears of the run.
        ready = self._local.after(stream)
        with self._lock:
            status = RunStatus(self._take_version(version), self._serial + 1)
            self._serial = status.serial
            for steps in self._unfinished.values():
                steps[:] = [step for step in steps if not step.wait(0.0)]
            if self._groups is None:
                started = [self._start_plain(subplan, status, ready, stream) for subplan in self._subplans]
            else:
                started = [
                    step
                    for group in self._groups
                    for step in self._start_push(group, status, delta, ready, stream)
                ]
            for step in started:
                self._unfinished[step.subplan].append(step)
        return Run(status.version, sorted(started, key=lambda step: step.subplan.index))

    def _start_plain(self, subplan: Subplan, status: RunStatus, ready: Request[Done], stream: Any) -> Step:
        if self._unfinished[subplan]:
            return self._queue(subplan, status, ready, subplan.move_all)
        try:
            return DirectStep(subplan, status, stream)
        except Error as error:
            return RefusedStep(subplan, error)

    def _start_push(
        self, group: Replicas, status: RunStatus, delta: bool, ready: Request[Done], stream: Any
    ) -> list[Step]:
        chained = [subplan for subplan in group.subplans if not group.is_plain(subplan, delta)]
        sharing = group.sharing_a_cast()
        senders: dict[Subplan, Chain | CastOnce] = {}
        if chained:
            senders |= dict.fromkeys(chained, Chain(group, chained, status.serial, delta))
        if sharing:
            senders |= dict.fromkeys(sharing, CastOnce(group.ring, sharing))
        steps: list[Step] = []
        for subplan in group.subplans:
            if sender := senders.get(subplan):
                send = functools.partial(sender.send_to, subplan)
                withdraw = functools.partial(sender.withdraw, subplan)
                steps.append(self._queue(subplan, status, ready, send, withdraw))
            else:
                steps.append(self._start_plain(subplan, status, ready, stream))
        return steps

    def _queue(
        self,
        subplan: Subplan,
        status: RunStatus,
        ready: Request[Done],
        move: Callable[[], Coroutine[Any, Any, int]],
        on_failure: Callable[[], None] | None = None,
    ) -> BackgroundStep:
        # `run_lock` orders this step after earlier background steps. A direct step takes no lock, so it is awaited.
        direct = [step for step in self._unfinished[subplan] if isinstance(step, DirectStep)]

        async def work() -> int:
            async with subplan.run_lock:
                for step in direct:
                    await step.finished()
                await until_finished(ready)
                ready.wait()
                return await subplan.run(status, move)

        return BackgroundStep(subplan, work, on_failure)

    def __repr__(self) -> str:
        return f"Plan({'pull' if self._groups is None else 'push'}, peers={len(self._subplans)})"

    def __str__(self) -> str:
        deadline = time.monotonic() + _PREVIEW_TIMEOUT
        verb, preposition = ("pull", "from") if self._groups is None else ("push", "to")
        lines, total = [], 0
        for subplan in self._subplans:
            length = sum(copy.wire_bytes() for copy in subplan.copies)
            count = sum(len(copy.source.parts) for copy in subplan.copies)
            casts = {
                f"{source.piece.dtype} to {to.piece.dtype}"
                for source, to in subplan.copies
                if source.piece.dtype != to.piece.dtype
            }
            route = self._describe_route(subplan, deadline)
            what = [f"{_size(length)} in {count} {'box' if count == 1 else 'boxes'}", *sorted(casts), route]
            lines.append(f"  {preposition} peer {subplan.index}: {', '.join(what)}")
            total += length
        return "\n".join([f"{verb} of {_size(total)}", *lines, *(f"  {it}" for it in self._remarks)])

    def _describe_route(self, subplan: Subplan, deadline: float) -> str:
        try:
            paths = subplan.paths(deadline)
        except Error as error:
            return f"which will fail: {error}"
        if not paths:
            return "by a path that is unknown until it answers"
        for group in self._groups or []:
            if isinstance(subplan, PushSubplan) and subplan in group.subplans:
                return group.describe_route(subplan, paths)
        return "by " + " and ".join(paths)
