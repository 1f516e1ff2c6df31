"""The sender's side of a delta: what it last sent, and the patches from that to its weights."""

import asyncio

from memferry._native import make_patch
from memferry._weights.background import compute
from memferry._weights.copies import Copy
from memferry._weights.local import Local


class Baseline:
    """A host copy of what replicas of one layout were last sent, in their types.

    A replica may hold other bytes. So a patch carries the hash of its result, and a replica whose result has another
    hash gets the whole chunk.
    """

    def __init__(self, local: Local, copies: list[Copy]) -> None:
        self._packer = local.packer([copy.source for copy in copies], [copy.destination for copy in copies])
        self._chunks: dict[int, bytearray] = {}
        self._lock = asyncio.Lock()

    async def advance(self, chunk: int, replicas: int) -> bytes | None:
        """Brings a chunk up to date, and returns the patch, or `None` the first time or if the patch is too long."""
        async with self._lock:
            current = await self._packer.pack(chunk)
            if chunk not in self._chunks:
                self._chunks[chunk] = await compute(len(current), bytearray, current)
                return None
            # A patch goes to every replica, and a whole chunk only to the first. So the patches must add up to less
            # than the chunk, and each to less than half of it.
            limit = len(current) // max(replicas, 2)
            return await compute(len(current), make_patch, self._chunks[chunk], current, limit)
