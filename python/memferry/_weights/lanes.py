"""One peer's share of a plan. Lanes run side by side, and the runs of one lane follow each other."""

import asyncio
import contextlib
import json
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from memferry._errors import Error
from memferry._native import Batch, Done, Endpoint, Request, preview
from memferry._weights import background
from memferry._weights.background import finish
from memferry._weights.calls import Caller, new_tag
from memferry._weights.copies import Copy, batch_of
from memferry._weights.local import Local
from memferry._weights.manifest import Card
from memferry._weights.versions import SLOT_SIZE, Mark, State, Writer

_POLL_INTERVAL = 0.001


class Lane(ABC):
    is_put: bool

    def __init__(self, local: Local, index: int, peer: Endpoint, card: Card, copies: list[Copy]) -> None:
        self.local, self.index, self.peer, self.card, self.copies = local, index, peer, card, copies
        self.remote = peer.open(card.region_key)
        pairs = [(source, to) if self.is_put else (to, source) for source, to in copies]
        self.batch = batch_of(local.region, self.remote, pairs)
        # Held by the run that is under way on the background thread.
        self.turn = asyncio.Lock()

    def paths(self, deadline: float = 0.0) -> list[str] | None:
        """`None` if the peer has not described its memory by the deadline."""
        while (paths := preview(self.peer, self.batch, self.is_put)) is None and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)
        return paths

    def submit(self, batch: Batch, stream: Any) -> Request[Done]:
        return (self.peer.put if self.is_put else self.peer.get)(batch, stream=stream)

    @abstractmethod
    def mark(self, mark: Mark) -> Request[Done] | None:
        """Tells the destination's ledger. It has been told when the request, if there is one, has finished."""

    @abstractmethod
    async def prepare(self) -> None:
        """Does what must precede the first mark."""

    async def run(self, mark: Mark, move: Callable[[], Awaitable[int]]) -> int:
        """Calls `move` between the marks of a run, and returns its bytes."""
        await self.prepare()
        try:
            await self._tell(mark._replace(state=State.WRITING))
            length = await move()
        except BaseException:
            with contextlib.suppress(Error):
                await self._tell(mark._replace(state=State.FAILED))
            raise
        await self._tell(mark._replace(state=State.DONE))
        return length

    async def move_all(self) -> int:
        return (await finish(self.submit(self.batch, None))).length

    async def _tell(self, mark: Mark) -> None:
        if request := self.mark(mark):
            await background.complete(background.spawn(finish(request)))


class PullLane(Lane):
    is_put = False

    def __init__(self, local: Local, index: int, peer: Endpoint, card: Card, copies: list[Copy]) -> None:
        super().__init__(local, index, peer, card, copies)
        self._writer = Writer([copy.destination for copy in copies])

    def mark(self, mark: Mark) -> None:
        self.local.ledger.record(self._writer, mark)

    async def prepare(self) -> None:
        """Our own ledger needs no notice."""


class PushLane(Lane):
    is_put = True

    def __init__(self, local: Local, index: int, peer: Endpoint, card: Card, copies: list[Copy]) -> None:
        super().__init__(local, index, peer, card, copies)
        self.caller, self.session = Caller(local.worker, peer, card), new_tag()
        # The paths of the whole batch. It is `None` until the receiver has admitted us.
        self.known_paths: list[str] | None = None
        # The serial of the latest run that has begun to write, and of the latest delta run that has finished.
        self.begun, self.patched = 0, -1
        self._slot: int | None = None

    def mark(self, mark: Mark) -> Request[Done]:
        assert self._slot is not None
        self.begun = mark.serial
        return self.peer.atomic(self.caller.table.view(offset=self._slot * SLOT_SIZE), "swap", mark.word())

    async def prepare(self) -> None:
        if self.known_paths is None:
            await background.complete(background.spawn(self._greet()))

    async def _greet(self) -> None:
        if self._slot is None:
            covers = json.dumps([copy.destination for copy in self.copies]).encode()
            self._slot = await self.caller.call("hello", self.session, body=covers)
            weakref.finalize(self, _say_goodbye, self.peer, self.session).atexit = False
        while (paths := self.paths()) is None:
            await asyncio.sleep(_POLL_INTERVAL)
        self.known_paths = paths


def _say_goodbye(peer: Endpoint, session: int) -> None:
    def send() -> None:
        with contextlib.suppress(Error):
            peer.send(b"", session)

    background.soon(send)
