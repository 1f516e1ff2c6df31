"""An engine's registered buffers. Mooncake unregisters them by address alone, and lets none overlap."""

import bisect
from collections.abc import Iterable

# An address and a length.
Range = tuple[int, int]


class Ranges:
    """Disjoint ranges, in the order of their addresses."""

    def __init__(self) -> None:
        self._ranges: list[Range] = []

    def first_overlap(self, ranges: list[Range]) -> int | None:
        """The address of one of these sorted ranges that overlaps another of them, or a known one."""
        previous_end = 0
        for address, length in ranges:
            # Of the known ranges that start before its end, only the last can reach into it.
            index = bisect.bisect_left(self._ranges, (address + length, 0))
            known_address, known_length = self._ranges[index - 1] if index else (0, 0)
            if address < max(previous_end, known_address + known_length):
                return address
            previous_end = address + length
        return None

    def add(self, ranges: list[Range]) -> None:
        for new in ranges:
            bisect.insort(self._ranges, new)

    def remove(self, addresses: Iterable[int]) -> list[Range]:
        """Takes out and gives the ranges that start at any of these."""
        removed = []
        for address in addresses:
            index = bisect.bisect_left(self._ranges, (address, 0))
            if index < len(self._ranges) and self._ranges[index][0] == address:
                removed.append(self._ranges.pop(index))
        return removed
