"""Pushing to the replicas of one layout over a network.

They form a chain. We put each chunk into the first, and tell each of the others to get it from its predecessor once that
has it. A replica that fails or falls silent is passed over, and one with no predecessor left gets its chunks from us.
"""

import asyncio
import functools
import logging
from collections import defaultdict
from collections.abc import Iterator

from memferry._native import Batch
from memferry._weights import calls, chunks
from memferry._weights.background import all_of, complete, finish, spawn
from memferry._weights.copies import Copy, batch_of
from memferry._weights.delta import Baseline
from memferry._weights.lanes import PushLane
from memferry._weights.local import Local

_NETWORK_PATHS = {"tcp", "rdma", "rdma-staged"}
# On any other path, comparing the weights takes longer than sending them.
_DELTA_PATHS = {"tcp"}
# Each replica has this many chunks under way. Fewer leave its link idle whenever a call waits in a busy queue.
_WINDOW = 32

_log = logging.getLogger("memferry")


class Replicas:
    """The lanes that make the same copies, and what they keep from run to run."""

    def __init__(self, local: Local, copies: list[Copy]) -> None:
        self.lanes: list[PushLane] = []
        self.copies, self._local = copies, local
        self._batches: dict[tuple[PushLane, int], Batch] = {}
        # The pairs of a replica and a relay whose card it has.
        self.introduced: set[tuple[PushLane, PushLane]] = set()

    @functools.cached_property
    def chunks(self) -> list[list[chunks.Cut]]:
        return chunks.cut([copy.destination for copy in self.copies])

    @functools.cached_property
    def baseline(self) -> Baseline:
        return Baseline(self._local, self.copies)

    def relays(self, paths: list[str]) -> bool:
        return len(self.lanes) > 1 and not _NETWORK_PATHS.isdisjoint(paths)

    def is_plain(self, lane: PushLane, delta: bool) -> bool:
        """Whether a run of the lane is known to be one put."""
        paths = lane.known_paths
        return paths is not None and not self.relays(paths) and not (delta and _patches(paths))

    def batch(self, lane: PushLane, chunk: int) -> Batch:
        if (lane, chunk) not in self._batches:
            pairs = []
            for cut in self.chunks[chunk]:
                source, destination = self.copies[cut.selection]
                pairs.append((cut.of(source), cut.of(destination)))
            self._batches[lane, chunk] = batch_of(self._local.region, lane.remote, pairs)
        return self._batches[lane, chunk]


def _patches(paths: list[str]) -> bool:
    return not _DELTA_PATHS.isdisjoint(paths)


class Chain:
    """One run to some replicas. All but its constructor runs on the background thread."""

    def __init__(self, replicas: Replicas, lanes: list[PushLane], serial: int, delta: bool) -> None:
        self._replicas, self._lanes, self._serial, self._delta = replicas, lanes, serial, delta
        # Set when a replica has a chunk, or has been withdrawn.
        self._settled: defaultdict[tuple[PushLane, int], asyncio.Event] = defaultdict(asyncio.Event)
        # The replicas that relay nothing, and the pairs of a replica and a relay that it cannot use.
        self._withdrawn: set[PushLane] = set()
        self._broken: set[tuple[PushLane, PushLane]] = set()
        self._patches: dict[int, asyncio.Task[bytes | None]] = {}

    def withdraw(self, lane: PushLane) -> None:
        self._withdrawn.add(lane)
        for (owner, _), event in self._settled.items():
            if owner is lane:
                event.set()

    async def feed(self, lane: PushLane) -> int:
        """Gives a replica everything, and returns the bytes that we sent it ourselves."""
        if self._replicas.is_plain(lane, self._delta):
            self.withdraw(lane)
            return await lane.move_all()
        keeps_baseline = self._delta and _patches(lane.known_paths or [])
        has_baseline, lengths = lane.patched == self._serial - 1, []

        async def deliver(indices: Iterator[int]) -> None:
            for chunk in indices:
                patch = await self._patch(chunk) if keeps_baseline else None
                if patch and has_baseline:
                    lengths.append(len(patch))
                if not (
                    patch
                    and has_baseline
                    and await lane.caller.call("patch", lane.session, chunk, body=patch)
                ):
                    lengths.append(await self._copy(lane, chunk))
                self._settled[lane, chunk].set()

        indices = iter(range(len(self._replicas.chunks)))
        await all_of(deliver(indices) for _ in range(_WINDOW))
        if keeps_baseline:
            lane.patched = self._serial
        return sum(lengths)

    async def _patch(self, chunk: int) -> bytes | None:
        if chunk not in self._patches:
            self._patches[chunk] = spawn(self._replicas.baseline.advance(chunk, len(self._lanes)))
        return await complete(self._patches[chunk])

    async def _copy(self, lane: PushLane, chunk: int) -> int:
        for relay in reversed(self._lanes[: self._lanes.index(lane)]):
            is_usable = (lane, relay) not in self._broken and await self._has(relay, chunk)
            if is_usable and await self._fetch(lane, relay, chunk):
                return 0
        return (await finish(lane.submit(self._replicas.batch(lane, chunk), None))).length

    async def _has(self, relay: PushLane, chunk: int) -> bool:
        """Waits until the relay has the chunk, or will not pass it on."""
        if relay not in self._withdrawn and not self._settled[relay, chunk].is_set():
            settled = spawn(self._settled[relay, chunk].wait())
            if not await relay.caller.answers_until(settled) and relay not in self._withdrawn:
                _log.warning(
                    f"peer {relay.index} has been silent for {calls.SILENCE} s, so the weights go around it"
                )
                self.withdraw(relay)
        return relay not in self._withdrawn and relay.begun == self._serial

    async def _fetch(self, lane: PushLane, relay: PushLane, chunk: int) -> bool:
        if (lane, relay) not in self._replicas.introduced:
            await lane.caller.call("meet", lane.session, relay.index, body=relay.card.encode())
            self._replicas.introduced.add((lane, relay))
        failure = await lane.caller.call("fetch", lane.session, relay.index, chunk)
        if failure and (lane, relay) not in self._broken:
            self._broken.add((lane, relay))
            _log.warning(
                f"peer {lane.index} cannot get weights from peer {relay.index}, and goes around it: {failure}"
            )
        # If the relay has begun a later run meanwhile, it may have given bytes of that.
        return not failure and relay.begun == self._serial
