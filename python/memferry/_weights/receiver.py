"""The part of a push that runs at its destination: adding senders, fetching chunks from relays, and patching."""

import asyncio
import contextlib
import functools
import json
from typing import Any

from memferry._errors import Error, ProtocolError
from memferry._native import Batch, Endpoint, apply_patch
from memferry._weights import background, calls, chunks
from memferry._weights.background import compute, finish, spawn
from memferry._weights.calls import RpcClient
from memferry._weights.copies import Selection, batch_of
from memferry._weights.local import Local
from memferry._weights.manifest import ConnectionInfo
from memferry._weights.versions import Writer

# How many seconds a cancelled get has to finish before we close its connection.
_CANCEL_TIMEOUT = 0.25


class _Upstream:
    """A replica of our layout, from which we fetch chunks."""

    def __init__(self, local: Local, info: ConnectionInfo, most_in_flight: int) -> None:
        peer = local.worker.connect(info.address)
        self.rpc, self.region = RpcClient(local.worker, peer, info), peer.open(info.region_key)
        self.batches: dict[int, Batch] = {}
        self.in_flight = asyncio.Semaphore(most_in_flight)


class _Sender:
    """What we keep for one plan that pushes to us. Its public methods are the sender's calls."""

    def __init__(self, local: Local, covers: list[Selection]) -> None:
        self.writer = Writer(covers)
        # The calls that are under way.
        self.tasks: set[asyncio.Task[Any]] = set()
        self._local = local
        self._relay_infos: dict[int, ConnectionInfo] = {}
        self._upstreams: dict[int, _Upstream] = {}
        self._packing = asyncio.Lock()

    @functools.cached_property
    def _chunks(self) -> list[list[chunks.Cut]]:
        return chunks.cut(self.writer.covers)

    @functools.cached_property
    def _packer(self) -> chunks.Packer:
        return self._local.packer(self.writer.covers, self.writer.covers)

    async def add_relay(self, body: bytes, relay: int) -> None:
        self._relay_infos[relay] = ConnectionInfo.decode(body)

    async def fetch(self, _body: bytes, relay: int, chunk: int) -> str | None:
        """Gets a chunk from a relay, or says why it could not. Either way the relay writes nothing afterwards."""
        try:
            if relay not in self._upstreams:
                in_flight = chunks.most_in_flight(self.writer.covers)
                self._upstreams[relay] = _Upstream(self._local, self._relay_infos[relay], in_flight)
            upstream = self._upstreams[relay]
            async with upstream.in_flight:
                if await self._get(upstream, chunk):
                    return None
            reason = f"it has been silent for {calls.PING_TIMEOUT} s"
        except Error as error:
            reason = str(error)[: calls.MAX_ERROR_LENGTH]
        self._upstreams.pop(relay, None)
        return reason

    async def _get(self, upstream: _Upstream, chunk: int) -> bool:
        if chunk not in upstream.batches:
            selections = [cut.of(self.writer.covers[cut.selection]) for cut in self._chunks[chunk]]
            pairs = zip(selections, selections, strict=True)
            upstream.batches[chunk] = batch_of(self._local.region, upstream.region, pairs)
        peer = upstream.rpc.peer
        request = peer.get(upstream.batches[chunk], stream=None)
        get = spawn(finish(request))
        if await upstream.rpc.stays_responsive_until(get):
            get.result()
            return True
        # The get must end now: if the relay resumed later, its bytes could overwrite a newer version.
        request.cancel()
        if not (await asyncio.wait([get], timeout=_CANCEL_TIMEOUT))[0]:
            peer.close()
            await asyncio.wait([get])
        return False

    async def patch(self, body: bytes, chunk: int) -> bool:
        """Applies a patch, unless that would not give the sender's bytes."""
        async with self._packing:
            packed = await self._packer.pack(chunk)
            is_right = await compute(len(packed), apply_patch, packed, body)
            if is_right:
                await self._packer.unpack(chunk)
            return is_right


class Receiver:
    """Answers the calls of all who push to one `Weights`, on the background thread, until it is stopped."""

    def __init__(self, local: Local) -> None:
        self._local = local
        self.tag = calls.new_tag()
        self.table = local.worker.register(local.tracker.make_table())
        # By the sender's id, which is also the tag of the message that says its plan was dropped.
        self._senders: dict[int, _Sender] = {}
        # The unfinished calls of senders that have gone.
        self._abandoned_calls: set[asyncio.Task[Any]] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        background.start()
        background.soon(lambda: self._keep(spawn(calls.serve(local.worker, self.tag, self._handle))))

    def stop(self) -> None:
        background.soon(self._stop)

    def _stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        # The tasks' tracebacks keep this object alive until a garbage collection, so it releases the weights now.
        self._senders.clear()
        del self._local
        # Callers learn from the revoked table that nobody will answer them.
        with contextlib.suppress(Error):
            self.table.revoke()

    def _keep(self, task: asyncio.Task[Any]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _handle(self, peer: Endpoint, method: str, body: bytes, arguments: list[Any]) -> Any:
        if method == "ping":
            return None
        tag, *arguments = arguments
        if method == "add_sender":
            return await self._add_sender(peer, tag, body)
        if method not in ("add_relay", "fetch", "patch") or tag not in self._senders:
            raise ProtocolError(f"the receiver did not expect the call {method!r}")
        sender = self._senders[tag]
        task = spawn(getattr(sender, method)(body, *arguments))
        sender.tasks.add(task)
        task.add_done_callback(sender.tasks.discard)
        return await task

    async def _add_sender(self, peer: Endpoint, tag: int, body: bytes) -> tuple[int, int]:
        """Returns the sender's slot, and the version of the latest run so far."""
        if self._abandoned_calls:
            await asyncio.wait(self._abandoned_calls)
        sender = _Sender(self._local, [Selection.from_json(fields) for fields in json.loads(body)])
        slot = self._local.tracker.add_writer(sender.writer)
        self._senders[tag] = sender
        self._keep(spawn(self._remove_when_gone(peer, tag)))
        return slot, self._local.tracker.latest_run()

    async def _remove_when_gone(self, peer: Endpoint, tag: int) -> None:
        with contextlib.suppress(Error):
            await finish(self._local.worker.recv(bytearray(), tag, peer=peer))
        sender = self._senders.pop(tag)
        if tasks := set(sender.tasks):
            self._abandoned_calls |= tasks
            await asyncio.wait(tasks)
            self._abandoned_calls -= tasks
        self._local.tracker.remove_writer(sender.writer)
