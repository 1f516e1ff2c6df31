"""Rectangular ranges of a tensor's indices."""

import math
from typing import TypeAlias

# For each axis, the first index and the one after the last.
Box: TypeAlias = tuple[tuple[int, int], ...]


def sizes(box: Box) -> list[int]:
    return [stop - start for start, stop in box]


def volume(box: Box) -> int:
    return math.prod(sizes(box))


def describe(box: Box) -> str:
    return "[" + (", ".join(f"{start}:{stop}" for start, stop in box) or "()") + "]"


def intersect(one: Box, other: Box) -> Box | None:
    common = []
    for (start, stop), (other_start, other_stop) in zip(one, other, strict=True):
        if stop <= other_start or other_stop <= start:
            return None
        common.append((max(start, other_start), min(stop, other_stop)))
    return tuple(common)


def narrow(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], (start, stop), *box[axis + 1 :])


def take(boxes: list[Box], wanted: Box) -> tuple[list[Box], list[Box]]:
    """Cuts disjoint boxes into those that lie inside `wanted` and those that lie outside."""
    inside, outside = [], []
    for box in boxes:
        common = intersect(box, wanted)
        if common is None:
            outside.append(box)
            continue
        inside.append(common)
        for axis, (low, high) in enumerate(common):
            start, stop = box[axis]
            if start < low:
                outside.append(narrow(box, axis, start, low))
            if high < stop:
                outside.append(narrow(box, axis, high, stop))
            if (start, stop) != (low, high):
                box = narrow(box, axis, low, high)
    return inside, outside


def divide(box: Box, count: int) -> list[Box]:
    """At most `count` nearly equal boxes. It cuts the outermost axis that is long enough, or else the longest."""
    if not box:
        return [box]
    lengths = sizes(box)
    axis = next((axis for axis, size in enumerate(lengths) if size >= count), lengths.index(max(lengths)))
    count = min(count, lengths[axis])
    cuts = [box[axis][0] + lengths[axis] * index // count for index in range(count + 1)]
    return [narrow(box, axis, cuts[index], cuts[index + 1]) for index in range(count)]
