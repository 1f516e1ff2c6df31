"""Scattered blocks for a benchmark to move, and timing it in turns with its reference."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

KIB, MIB = 1 << 10, 1 << 20
WORD = 8
POOL_BYTES = {"gpu": 1024 * MIB, "pinned": 1024 * MIB, "heap": 1024 * MIB, "numpy": 256 * MIB}
ROW_SECONDS, MIN_TURNS = 0.4, 3
TIMEOUT = 30

Work = Callable[[], object]


class Blocks(NamedTuple):
    """Block `sources[i]` of one pool goes to `destinations[i]` of another."""

    size: int
    sources: Any
    destinations: Any

    @classmethod
    def draw(cls, size: int, count: int | None = None, kind: str = "gpu") -> "Blocks":
        count = count or (168_000 if size < KIB else min(16384, 512 * MIB // size))
        random = numpy.random.default_rng(size)
        sources, destinations = (random.permutation(POOL_BYTES[kind] // size)[:count] for _ in range(2))
        return cls(size, sources, destinations)

    @property
    def total(self) -> int:
        return self.size * len(self.sources)

    def __str__(self) -> str:
        unit, name = next(pair for pair in [(MIB, "MiB"), (KIB, "KiB"), (1, "B")] if self.size % pair[0] == 0)
        return f"{len(self.sources)} x {self.size // unit} {name}"


def rows_of(words: Any, size: int) -> Any:
    width = size // WORD
    return words[: len(words) // width * width].reshape(-1, width)


def take_turns(*works: Work) -> list[float]:
    """The median time of each, after one turn that is not timed."""
    for work in works:
        work()
    times: list[list[float]] = [[] for _ in works]
    end = time.perf_counter() + ROW_SECONDS
    while len(times[0]) < MIN_TURNS or time.perf_counter() < end:
        for work, samples in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in times]
