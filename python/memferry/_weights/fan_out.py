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
from memferry._weights import calls, cast_once, chunks
from memferry._weights.background import all_of, complete, finish, spawn
from memferry._weights.copies import Copy, batch_of
from memferry._weights.delta import Baseline
from memferry._weights.local import Local
from memferry._weights.subplans import PushSubplan

_NETWORK_PATHS = {"tcp", "rdma", "rdma-staged"}
# On any other path, comparing the weights takes longer than sending them.
_DELTA_PATHS = {"tcp"}
# Each replica is asked for this many chunks at a time. Fewer leave its link idle whenever a call waits in a busy queue.
_WINDOW = 32

_log = logging.getLogger("memferry")


class Replicas:
    """The subplans that make the same copies, and what they keep from run to run."""

    def __init__(self, local: Local, copies: list[Copy]) -> None:
        self.subplans: list[PushSubplan] = []
        self.copies, self._local = copies, local
        self._batches: dict[tuple[PushSubplan, int], Batch] = {}
        # The pairs of a replica and a relay whose connection info we have sent it.
        self.known_relays: set[tuple[PushSubplan, PushSubplan]] = set()

    @functools.cached_property
    def chunks(self) -> list[list[chunks.Cut]]:
        return chunks.cut([copy.destination for copy in self.copies])

    @functools.cached_property
    def most_in_flight(self) -> int:
        return chunks.most_in_flight([copy.destination for copy in self.copies])

    @functools.cached_property
    def baseline(self) -> Baseline:
        return Baseline(self._local, self.copies)

    @functools.cached_property
    def ring(self) -> cast_once.Ring:
        return cast_once.Ring(self._local, self.copies)

    @functools.cached_property
    def _is_worth_casting_once(self) -> bool:
        return not self._local.is_on_gpu and cast_once.is_worthwhile(self.copies)

    def sharing_a_cast(self) -> list[PushSubplan]:
        """The replicas that should go through `CastOnce`: those on the staged path, if there are several and it pays."""
        staged = [subplan for subplan in self.subplans if "staged" in (subplan.known_paths or [])]
        return staged if len(staged) > 1 and self._is_worth_casting_once else []

    def uses_relays(self, paths: list[str]) -> bool:
        return len(self.subplans) > 1 and not _NETWORK_PATHS.isdisjoint(paths)

    def describe_route(self, subplan: PushSubplan, paths: list[str]) -> str:
        if self.uses_relays(paths) and (position := self.subplans.index(subplan)):
            return f"relayed by peer {self.subplans[position - 1].index}"
        return "by " + " and ".join(paths)

    def is_plain(self, subplan: PushSubplan, delta: bool) -> bool:
        """Whether a run of the subplan is known to be one put."""
        paths = subplan.known_paths
        return paths is not None and not self.uses_relays(paths) and not (delta and _uses_deltas(paths))

    def batch(self, subplan: PushSubplan, chunk: int) -> Batch:
        if (subplan, chunk) not in self._batches:
            pairs = []
            for cut in self.chunks[chunk]:
                source, destination = self.copies[cut.selection]
                pairs.append((cut.of(source), cut.of(destination)))
            self._batches[subplan, chunk] = batch_of(self._local.region, subplan.remote, pairs)
        return self._batches[subplan, chunk]


def _uses_deltas(paths: list[str]) -> bool:
    return not _DELTA_PATHS.isdisjoint(paths)


class Chain:
    """One run to some replicas. All but its constructor runs on the background thread."""

    def __init__(self, replicas: Replicas, subplans: list[PushSubplan], serial: int, delta: bool) -> None:
        self._replicas, self._subplans, self._serial, self._delta = replicas, subplans, serial, delta
        # Set when a replica has a chunk, or has been withdrawn.
        self._settled: defaultdict[tuple[PushSubplan, int], asyncio.Event] = defaultdict(asyncio.Event)
        # The replicas that relay nothing in this run, because they failed, fell silent or get a plain put.
        self._withdrawn: set[PushSubplan] = set()
        # The pairs of a replica and a relay that it has failed to read from.
        self._broken: set[tuple[PushSubplan, PushSubplan]] = set()
        self._in_flight = {subplan: asyncio.Semaphore(replicas.most_in_flight) for subplan in subplans}
        self._patches: dict[int, asyncio.Task[bytes | None]] = {}

    def withdraw(self, subplan: PushSubplan) -> None:
        self._withdrawn.add(subplan)
        for (owner, _), event in self._settled.items():
            if owner is subplan:
                event.set()

    async def send_to(self, subplan: PushSubplan) -> int:
        """Gives a replica everything, and returns the bytes that we sent it ourselves."""
        if self._replicas.is_plain(subplan, self._delta):
            self.withdraw(subplan)
            return await subplan.move_all()
        is_delta = self._delta and _uses_deltas(subplan.known_paths or [])
        # The replica holds our baseline only if the plan's previous run was a delta, and reached it in full.
        has_baseline = subplan.last_delta_serial == self._serial - 1
        lengths = []

        async def deliver(indices: Iterator[int]) -> None:
            for chunk in indices:
                # Making the patch also updates the baseline, so it is made even if this replica cannot use it.
                patch = await self._patch(chunk) if is_delta else None
                is_patched = False
                if patch and has_baseline:
                    lengths.append(len(patch))
                    is_patched = await subplan.rpc.call("patch", subplan.sender_id, chunk, body=patch)
                if not is_patched:
                    lengths.append(await self._copy(subplan, chunk))
                self._settled[subplan, chunk].set()

        indices = iter(range(len(self._replicas.chunks)))
        await all_of(deliver(indices) for _ in range(_WINDOW))
        if is_delta:
            subplan.last_delta_serial = self._serial
        return sum(lengths)

    async def _patch(self, chunk: int) -> bytes | None:
        if chunk not in self._patches:
            self._patches[chunk] = spawn(self._replicas.baseline.advance(chunk, len(self._subplans)))
        return await complete(self._patches[chunk])

    async def _copy(self, subplan: PushSubplan, chunk: int) -> int:
        """Gives a replica a whole chunk, from its nearest usable predecessor or else from us. Returns the bytes that we sent."""
        for relay in reversed(self._subplans[: self._subplans.index(subplan)]):
            is_usable = (subplan, relay) not in self._broken and await self._has(relay, chunk)
            if is_usable and await self._fetch(subplan, relay, chunk):
                return 0
        async with self._in_flight[subplan]:
            return (await finish(subplan.submit(self._replicas.batch(subplan, chunk), None))).length

    async def _has(self, relay: PushSubplan, chunk: int) -> bool:
        """Waits until the relay has the chunk or is withdrawn, and returns whether the chunk can be fetched from it."""
        if relay not in self._withdrawn and not self._settled[relay, chunk].is_set():
            settled = spawn(self._settled[relay, chunk].wait())
            if not await relay.rpc.stays_responsive_until(settled) and relay not in self._withdrawn:
                _log.warning(
                    f"peer {relay.index} has been silent for {calls.PING_TIMEOUT} s, so the weights go around it"
                )
                self.withdraw(relay)
        return relay not in self._withdrawn and relay.started_serial == self._serial

    async def _fetch(self, subplan: PushSubplan, relay: PushSubplan, chunk: int) -> bool:
        if (subplan, relay) not in self._replicas.known_relays:
            await subplan.rpc.call("add_relay", subplan.sender_id, relay.index, body=relay.info.encode())
            self._replicas.known_relays.add((subplan, relay))
        failure = await subplan.rpc.call("fetch", subplan.sender_id, relay.index, chunk)
        if failure and (subplan, relay) not in self._broken:
            self._broken.add((subplan, relay))
            _log.warning(
                f"peer {subplan.index} cannot get weights from peer {relay.index}, and goes around it: {failure}"
            )
        # If the relay has begun a later run meanwhile, the bytes that it gave may belong to that run.
        return not failure and relay.started_serial == self._serial
