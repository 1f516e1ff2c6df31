"""Which version the shards are at, given what each of their writers last did.

Before and after each run, a writer publishes its status in one word. A peer that pushes swaps that into its slot in a
table of ours, so a plain push runs no Python in this process.
"""

import hashlib
import itertools
import json
import threading
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from memferry._errors import Error, InvalidArgumentError, PeerLostError
from memferry._native import SharedBuffer
from memferry._weights import boxes
from memferry._weights.boxes import Box
from memferry._weights.copies import Selection
from memferry._weights.manifest import Manifest

if TYPE_CHECKING:
    from typing_extensions import Self

MAX_VERSION = (1 << 48) - 1
SLOT_SIZE = 8
_SLOTS = 8192


class State(IntEnum):
    UNUSED = 0
    WRITING = 1
    DONE = 2
    FAILED = 3


class RunStatus(NamedTuple):
    version: int = 0
    # The number of the plan's run, so that a run is noticed even if it repeats a version.
    serial: int = 0
    state: State = State.UNUSED

    def word(self) -> int:
        return self.version << 16 | (self.serial & 0x3FFF) << 2 | self.state

    @classmethod
    def from_word(cls, word: int) -> "Self":
        return cls(word >> 16, word >> 2 & 0x3FFF, State(word & 3))


@dataclass(eq=False)
class Writer:
    """One peer's plan that pushes to us, or one source of a plan of ours that pulls."""

    # The ranges of our tensors that it writes.
    covers: list[Selection]
    slot: int | None = None
    status: RunStatus = RunStatus()  # noqa: RUF009 (it is immutable)
    # When we first saw the status, by the tracker's logical clock.
    seen: int = 0
    # Its sender went away in the middle of a run.
    is_lost: bool = False
    # `wait_version` has raised this writer's failure, or later runs have overwritten its partial data.
    is_reported: bool = False

    def __post_init__(self) -> None:
        # Every run looks for writers of the same ranges. Comparing hashes keeps that from taking time for each tensor.
        self.fingerprint = hashlib.sha256(json.dumps(self.covers).encode()).digest()


class VersionTracker:
    """Works out the version of the weights from their writers' statuses. Any thread may call it."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._lock = threading.Lock()
        self._writers: list[Writer] = []
        self._clock = 0
        self._words = memoryview(b"").cast("Q")
        # The latest argument of `_find_stale`, and its result.
        self._stale_cache: tuple[object, str | None] = (None, None)

    def make_table(self) -> SharedBuffer:
        table = SharedBuffer(_SLOTS * SLOT_SIZE)
        self._words = memoryview(table).cast("Q")
        return table

    def add_writer(self, writer: Writer) -> int:
        """Gives a peer's writer a slot."""
        with self._lock:
            self._poll_slots()
            used = {other.slot for other in self._writers}
            slot = next((slot for slot in range(_SLOTS) if slot not in used), None)
            if slot is None:
                raise InvalidArgumentError(f"{_SLOTS} plans already push to these weights; drop some")
            writer.slot, self._words[slot] = slot, 0
            self._writers.append(writer)
            return slot

    def remove_writer(self, writer: Writer) -> None:
        """Takes the slot back from a writer that has gone. What it wrote still counts."""
        with self._lock:
            self._poll_slots()
            writer.slot = None
            if writer.status.state == State.WRITING:
                writer.status, writer.is_lost = writer.status._replace(state=State.FAILED), True
            elif writer.status.state == State.UNUSED:
                self._writers.remove(writer)

    def record(self, writer: Writer, status: RunStatus) -> None:
        """Records the status of a writer in this process."""
        with self._lock:
            self._poll_slots()
            if writer not in self._writers:
                self._writers.append(writer)
            self._clock += 1
            self._update(writer, status)

    def latest_run(self) -> int:
        """The version of the run that last wrote to the weights, however it ended, or 0."""
        with self._lock:
            self._poll_slots()
            return max(((it.seen, it.status.version) for it in self._writers), default=(0, 0))[1]

    def version(self) -> int | str:
        """The version of every element, or else a sentence on why they are mixed."""
        with self._lock:
            self._poll_slots()
            used = [writer for writer in self._writers if writer.status.state != State.UNUSED]
            if not used:
                return 0
            for writer in used:
                if writer.status.state == State.WRITING:
                    return f"a run of version {writer.status.version} is under way"
            used.sort(key=lambda writer: (writer.seen, writer.status.version), reverse=True)
            newest = used[0].status.version
            # A writer is current if it completed the newest version. Neighbours that agree in that form a layer.
            grouped = itertools.groupby(
                used, lambda it: (it.status.version, it.status.state) == (newest, State.DONE)
            )
            layers = [(is_current, frozenset(writers)) for is_current, writers in grouped]
            if self._stale_cache[0] != layers:
                self._stale_cache = (layers, self._find_stale(layers))
            if stale := self._stale_cache[1]:
                return f"{stale} is not at version {newest}"
            # Later runs have overwritten whatever a failed one left.
            for writer in used:
                writer.is_reported = True
            return newest

    def take_failure(self, version: int) -> Error | None:
        """An error for runs that failed on their way to this version, unless they have been reported."""
        with self._lock:
            error = None
            for writer in self._writers:
                is_relevant = writer.is_lost or writer.status.version >= version
                if writer.status.state == State.FAILED and is_relevant and not writer.is_reported:
                    writer.is_reported = True
                    kind, cause = (PeerLostError, "lost its sender") if writer.is_lost else (Error, "failed")
                    error = kind(
                        f"the run of version {writer.status.version} {cause}, and left the weights mixed"
                    )
            return error

    def _poll_slots(self) -> None:
        self._clock += 1
        for writer in self._writers:
            if writer.slot is not None and (word := self._words[writer.slot]) != writer.status.word():
                self._update(writer, RunStatus.from_word(word))

    def _update(self, writer: Writer, status: RunStatus) -> None:
        writer.status, writer.seen, writer.is_reported = status, self._clock, False
        # Forgets idle writers of the same ranges, or each restarted trainer and each new plan would leave a writer behind.
        self._writers = [
            other
            for other in self._writers
            if other is writer
            or other.slot is not None
            or other.status.state == State.WRITING
            or other.fingerprint != writer.fingerprint
        ]

    def _find_stale(self, layers: list[tuple[bool, frozenset[Writer]]]) -> str | None:
        """Names a range that was never written, or not last by a current writer. The newest layer comes first."""
        written: defaultdict[int, list[tuple[bool, Box]]] = defaultdict(list)
        for is_current, writers in layers:
            for selection in itertools.chain.from_iterable(writer.covers for writer in writers):
                write = (is_current, selection.box)
                for part in selection.parts:
                    written[part].append(write)
        checked = set()
        for name, (sharding, first_part) in self._manifest.tensors.items():
            for part, piece in enumerate(self._manifest.shardings[sharding].pieces, first_part):
                if (case := (piece.box, *written[part])) not in checked:
                    checked.add(case)
                    if (stale := _stale_box(piece.box, written[part])) is not None:
                        return name + boxes.describe(stale)
        return None


def _stale_box(whole: Box, writes: list[tuple[bool, Box]]) -> Box | None:
    unwritten = [whole]
    for is_current, box in writes:
        written, unwritten = boxes.take(unwritten, box)
        if written and not is_current:
            return written[0]
    return unwritten[0] if unwritten else None
