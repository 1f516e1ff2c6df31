"""Which version the shards are at, given what each of their writers last did.

Before and after each run, a writer *marks* its state in one word. A peer that pushes has a slot for that in a table of
ours, so a plain push needs nothing of this process's Python.
"""

import itertools
import threading
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

from memferry._errors import Error, InvalidArgumentError, PeerLostError
from memferry._native import SharedBuffer
from memferry._weights import boxes
from memferry._weights.boxes import Box
from memferry._weights.copies import Selection
from memferry._weights.manifest import Manifest

MAX_VERSION = (1 << 48) - 1
SLOT_SIZE = 8
_SLOTS = 8192


class State(IntEnum):
    UNUSED = 0
    WRITING = 1
    DONE = 2
    FAILED = 3


class Mark(NamedTuple):
    version: int = 0
    # The number of the plan's run, so that a run is noticed even if it repeats a version.
    serial: int = 0
    state: State = State.UNUSED

    def word(self) -> int:
        return self.version << 16 | (self.serial & 0x3FFF) << 2 | self.state

    @classmethod
    def from_word(cls, word: int) -> Self:
        return cls(word >> 16, word >> 2 & 0x3FFF, State(word & 3))


@dataclass(eq=False)
class Writer:
    """One peer's plan that pushes to us, or one source of a plan of ours that pulls."""

    covers: list[Selection]
    slot: int | None = None
    mark: Mark = Mark()  # noqa: RUF009 (it is immutable)
    # When we first saw the mark, by the ledger's clock.
    seen: int = 0
    is_lost: bool = False
    is_reported: bool = False


class Ledger:
    """Any thread may call it."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._lock = threading.Lock()
        self._writers: list[Writer] = []
        self._clock = 0
        self._words = memoryview(b"").cast("Q")
        # The latest question to `_find_stale`, and its answer.
        self._painted: tuple[object, str | None] = (None, None)

    def make_table(self) -> SharedBuffer:
        table = SharedBuffer(_SLOTS * SLOT_SIZE)
        self._words = memoryview(table).cast("Q")
        return table

    def admit(self, writer: Writer) -> int:
        """Gives a peer's writer a slot."""
        with self._lock:
            self._look()
            used = {other.slot for other in self._writers}
            slot = next((slot for slot in range(_SLOTS) if slot not in used), None)
            if slot is None:
                raise InvalidArgumentError(f"{_SLOTS} plans already push to these weights; drop some")
            writer.slot, self._words[slot] = slot, 0
            self._writers.append(writer)
            return slot

    def retire(self, writer: Writer) -> None:
        """Takes the slot back from a writer that has gone. What it wrote still counts."""
        with self._lock:
            self._look()
            writer.slot = None
            if writer.mark.state == State.WRITING:
                writer.mark, writer.is_lost = writer.mark._replace(state=State.FAILED), True
            elif writer.mark.state == State.UNUSED:
                self._writers.remove(writer)

    def record(self, writer: Writer, mark: Mark) -> None:
        """Takes the mark of a writer in this process."""
        with self._lock:
            self._look()
            if writer not in self._writers:
                self._writers.append(writer)
            self._clock += 1
            self._update(writer, mark)

    def version(self) -> int | str:
        """The version of every element, or else a sentence on why they are mixed."""
        with self._lock:
            self._look()
            used = [writer for writer in self._writers if writer.mark.state != State.UNUSED]
            if not used:
                return 0
            for writer in used:
                if writer.mark.state == State.WRITING:
                    return f"a run of version {writer.mark.version} is under way"
            used.sort(key=lambda writer: (writer.seen, writer.mark.version), reverse=True)
            newest = used[0].mark.version
            runs = itertools.groupby(
                used, lambda it: (it.mark.version, it.mark.state) == (newest, State.DONE)
            )
            layers = [(is_current, frozenset(writers)) for is_current, writers in runs]
            if self._painted[0] != layers:
                self._painted = (layers, self._find_stale(layers))
            if stale := self._painted[1]:
                return f"{stale} is not at version {newest}"
            # Later runs have made any failure good.
            for writer in used:
                writer.is_reported = True
            return newest

    def take_failure(self, version: int) -> Error | None:
        """An error for runs that failed on their way to this version, unless they have been reported."""
        with self._lock:
            error = None
            for writer in self._writers:
                is_relevant = writer.is_lost or writer.mark.version >= version
                if writer.mark.state == State.FAILED and is_relevant and not writer.is_reported:
                    writer.is_reported = True
                    kind, cause = (PeerLostError, "lost its sender") if writer.is_lost else (Error, "failed")
                    error = kind(
                        f"the run of version {writer.mark.version} {cause}, and left the weights mixed"
                    )
            return error

    def _look(self) -> None:
        self._clock += 1
        for writer in self._writers:
            if writer.slot is not None and (word := self._words[writer.slot]) != writer.mark.word():
                self._update(writer, Mark.from_word(word))

    def _update(self, writer: Writer, mark: Mark) -> None:
        writer.mark, writer.seen, writer.is_reported = mark, self._clock, False
        # Otherwise each restarted trainer and each new plan would leave a writer behind.
        self._writers = [
            other
            for other in self._writers
            if other is writer
            or other.slot is not None
            or other.mark.state == State.WRITING
            or other.covers != writer.covers
        ]

    def _find_stale(self, layers: list[tuple[bool, frozenset[Writer]]]) -> str | None:
        """A range whose latest writer is not a current one. The layers are the newest first."""
        written: defaultdict[int, list[tuple[bool, Box]]] = defaultdict(list)
        for is_current, writers in layers:
            for selection in itertools.chain.from_iterable(writer.covers for writer in writers):
                write = (is_current, selection.box)
                for part in selection.parts:
                    written[part].append(write)
        checked = set()
        for name, (form, first_part) in self._manifest.tensors.items():
            for part, piece in enumerate(self._manifest.forms[form].pieces, first_part):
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
