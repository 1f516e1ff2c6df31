"""Remote procedure calls to a peer's receiver, as tagged messages.

A call is a short message at the receiver's tag: JSON with the method, its arguments, a tag for the reply and the length of
a body. The body, if there is one, follows at the reply's tag plus one. The reply is JSON with an error and a result.
"""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from memferry import _errors
from memferry._errors import ClosedError, Error, PeerLostError, RevokedError, TruncatedError
from memferry._native import Endpoint, Received, Worker
from memferry._weights.background import complete, finish, spawn
from memferry._weights.manifest import ConnectionInfo

_TAG_PREFIX = 0x6D66 << 48
_MAX_MESSAGE = 8192
# An error's message is cut to this many characters, so that its reply fits `_MAX_MESSAGE`.
MAX_ERROR_LENGTH = 500
# After waiting this many seconds for a peer, we check that it is still there.
_CHECK_INTERVAL = 0.25
# A peer that leaves a ping unanswered for this many seconds is passed over as a relay.
PING_TIMEOUT = 1.5

# A handler takes the calling peer, the method, the body and the arguments.
Handler: TypeAlias = Callable[[Endpoint, str, bytes, list[Any]], Awaitable[Any]]


def new_tag() -> int:
    """A random even tag, so that the next one is free for a call's body."""
    return _TAG_PREFIX | secrets.randbits(47) << 1


def _parse(message: Received) -> Any:
    return json.loads(message.buffer[: message.length])


class RpcClient:
    """Makes calls to one peer's receiver."""

    def __init__(self, worker: Worker, peer: Endpoint, info: ConnectionInfo) -> None:
        self.peer, self.table = peer, peer.open(info.table_key)
        self._worker, self._tag = worker, info.tag
        self._ping: asyncio.Task[Any] | None = None
        self._pinged_at = 0.0

    async def call(self, method: str, *arguments: Any, body: bytes = b"") -> Any:
        """Returns the peer's result. A cancellation is put off until the peer has answered or gone."""
        return await complete(spawn(self._call(method, arguments, body)))

    async def _call(self, method: str, arguments: tuple[Any, ...], body: bytes) -> Any:
        tag = new_tag()
        receive = self._worker.recv(bytearray(_MAX_MESSAGE), tag, peer=self.peer)
        self.peer.send(json.dumps([method, arguments, tag, len(body)]).encode(), self._tag)
        sends = [self.peer.send(body, tag + 1)] if body else []
        reply = spawn(finish(receive))
        try:
            while not (await asyncio.wait([reply], timeout=_CHECK_INTERVAL))[0]:
                # Weights that were dropped answer no call, but their table has been revoked.
                await finish(self.peer.atomic(self.table, "or", 0))
        except RevokedError:
            raise RevokedError("the peer has dropped the Weights of this key") from None
        finally:
            for request in [receive, *sends]:
                request.cancel()
        error, result = _parse(reply.result())
        if error:
            raise getattr(_errors, error, Error)(result)
        return result

    async def stays_responsive_until(self, task: asyncio.Task[Any]) -> bool:
        """Waits for a task that depends on the peer, and pings the peer meanwhile. Returns false if a ping times out."""
        while not task.done():
            if self._ping and not self._ping.done() and time.monotonic() - self._pinged_at > PING_TIMEOUT:
                return False
            await asyncio.wait([task], timeout=_CHECK_INTERVAL)
            if not task.done() and (self._ping is None or self._ping.done()):
                self._ping, self._pinged_at = spawn(self._call("ping", (), b"")), time.monotonic()
        return True


async def serve(worker: Worker, tag: int, handler: Handler) -> None:
    """Answers calls, each in a task of its own, until it is cancelled or the worker is closed."""
    while True:
        try:
            message = await finish(worker.recv(bytearray(_MAX_MESSAGE), tag))
        except (ClosedError, PeerLostError, TruncatedError):
            # One caller's failure must not end the service for all. This raises if the worker has been closed.
            worker.address()
            await asyncio.sleep(0)
            continue
        spawn(_answer(worker, message, handler))


async def _answer(worker: Worker, message: Received, handler: Handler) -> None:
    method, arguments, tag, length = _parse(message)
    try:
        body = bytearray(length)
        if length:
            await finish(worker.recv(body, tag + 1, peer=message.peer))
        reply = [None, await handler(message.peer, method, bytes(body), arguments)]
    except Exception as error:  # noqa: BLE001 (the caller would otherwise wait for ever)
        reply = [
            type(error).__name__,
            (str(error) if isinstance(error, Error) else repr(error))[:MAX_ERROR_LENGTH],
        ]
    message.peer.send(json.dumps(reply).encode(), tag)
