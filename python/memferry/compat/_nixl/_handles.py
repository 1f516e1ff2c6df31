"""The handles of prepared lists and of transfers."""

import time

import memferry
from memferry._native import BlockList, Peer, Transfer
from memferry.compat._nixl._bindings import nixlXferTelemetry
from memferry.compat._nixl._errors import nixlInvalidParamError, nixlNotPostedError, nixlRepostActiveError

# How long releasing a transfer waits for it to stop, in seconds. Only a stalled peer takes longer.
_CANCEL_TIMEOUT = 1.0


class nixl_prepped_dlist_handle:
    """A prepared list. It is also released when it is garbage-collected."""

    __slots__ = ("_blocks", "peer")

    def __init__(self, blocks: BlockList, peer: Peer | None) -> None:
        self._blocks: BlockList | None = blocks
        # The owner of the blocks, or `None` if they are local.
        self.peer = peer

    def __repr__(self) -> str:
        return f"nixl_prepped_dlist_handle({self._blocks or 'released'})"

    def blocks(self) -> BlockList:
        if self._blocks is None:
            raise nixlInvalidParamError("the prepared list has been released")
        return self._blocks

    def release(self) -> None:
        self._blocks = None
        self.peer = None


class nixl_xfer_handle:
    """A transfer. One that is garbage-collected while it is in progress runs to its end."""

    __slots__ = (
        "_deadline",
        "_ended",
        "_posted",
        "_started",
        "_transfer",
        "notification",
        "peer",
        "writes",
    )

    def __init__(self, transfer: Transfer, peer: Peer, writes: bool, notification: bytes | None) -> None:
        self._transfer: Transfer | None = transfer
        self.peer = peer
        self.writes = writes
        self.notification = notification
        # In nanoseconds: when posting began and returned, and when the end was seen. Each is 0 until then.
        self._started = self._posted = self._ended = 0
        # When `release` stops waiting. Its first call sets this.
        self._deadline: float | None = None

    def __repr__(self) -> str:
        state = "done" if self._ended else "posted" if self._started else "not posted"
        details = f"{self._transfer}, {state}" if self._transfer else "released"
        return f"nixl_xfer_handle({'WRITE' if self.writes else 'READ'}, agent={self.peer.name!r}, {details})"

    def _live(self) -> Transfer:
        if self._transfer is None:
            raise nixlInvalidParamError("the transfer has been released")
        return self._transfer

    def post(self, notification: bytes | None) -> str:
        """A notification replaces the earlier one, for later posts too."""
        transfer = self._live()
        if self._started and not self._ended and not _has_stopped(transfer, 0):
            raise nixlRepostActiveError("the transfer is still in progress, and so cannot be posted again")
        self.notification = notification or self.notification
        self._deadline = None
        self._ended = 0
        self._started = time.monotonic_ns()
        is_done = transfer.post(self.writes, self.notification)
        self._posted = time.monotonic_ns()
        if is_done:
            self._ended = self._posted
        return "DONE" if is_done else "PROC"

    def state(self) -> str:
        transfer = self._live()
        if not self._started:
            raise nixlNotPostedError("the transfer has not been posted")
        if not self._ended and transfer.wait(0):
            self._ended = time.monotonic_ns()
        return "DONE" if self._ended else "PROC"

    def telemetry(self) -> nixlXferTelemetry:
        """All zero while it is in progress, as in NIXL."""
        if self.state() == "PROC":
            return nixlXferTelemetry()
        return nixlXferTelemetry(
            startTime=self._started // 1000,
            postDuration=_whole_microseconds(self._posted - self._started),
            xferDuration=_whole_microseconds(self._ended - self._started),
            totalBytes=self._live().length,
            descCount=self._live().descriptor_count,
        )

    def release(self) -> None:
        """Cancels it if it is in progress. Once this has returned, nothing of it touches memory on either side."""
        if self._transfer is not None and self._started and not self._ended:
            if self._deadline is None:
                self._transfer.cancel()
                self._deadline = time.monotonic() + _CANCEL_TIMEOUT
            # A caller that tries again, as vLLM does at each step, is not kept waiting again.
            if not _has_stopped(self._transfer, max(self._deadline - time.monotonic(), 0)):
                raise nixlRepostActiveError(
                    f"the transfer is cancelled, but agent {self.peer.name} has not let go of its memory; "
                    "keep that, and release the transfer again"
                )
        self._transfer = None


def _has_stopped(transfer: Transfer, timeout: float) -> bool:
    try:
        return transfer.wait(timeout)
    except memferry.Error:
        return True


def _whole_microseconds(nanoseconds: int) -> int:
    """Rounded up, because callers divide by it."""
    return nanoseconds // 1000 + 1
