"""What a row is, and how its contenders take turns."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from processes import Failure

# One run of one contender. Its times are in microseconds.
Probe = Callable[[], Mapping[str, Any]]


@dataclass(frozen=True)
class Unit:
    name: str
    # For a rate: what it would be if the work took one microsecond.
    rate: float | None = None

    def of(self, us: float) -> float:
        return us if self.rate is None else self.rate / us


MICROSECONDS = Unit("us")
MESSAGE_RATE = Unit("M/s", 1)


def bandwidth(size: int) -> Unit:
    return Unit("GB/s", size / 1e3)


@dataclass(frozen=True)
class Line:
    """One figure. Lines that have the same probe share its runs."""

    label: str
    probe: Probe
    key: str = "median_us"
    unit: Unit | None = None
    least_ratio: float | None = None
    most_us: float | None = None
    once: bool = False


@dataclass(frozen=True)
class Row:
    name: str
    unit: Unit
    # The first two run next to the baseline, and each has a ratio to it.
    ours: Sequence[Line]
    baseline: Line | None = None
    references: Sequence[Line] = ()
    runs: int = 3
    note: str = ""
    # The plot that it is a point of, and its size there.
    point: tuple[str, int] | None = None


@dataclass
class Figure:
    label: str
    unit: Unit
    us: list[float] = field(default_factory=list)
    path: str = ""
    ratio: float | None = None
    target: str = ""
    met: bool | None = None
    error: str = ""


@dataclass(frozen=True)
class Result:
    name: str
    note: str
    point: tuple[str, int] | None
    figures: list[Figure]


def measure(row: Row, runs: int) -> Result:
    baseline = [row.baseline] if row.baseline else []
    figures = {
        line: Figure(line.label, line.unit or row.unit) for line in [*row.ours, *baseline, *row.references]
    }
    order = [*row.ours[::2][::-1], *baseline, *row.ours[1::2], *row.references]
    for turn in range(runs):
        lines = [line for line in order if not figures[line].error and not (line.once and turn)]
        # Back and forth, so that a drift favours nobody.
        for probe in dict.fromkeys(line.probe for line in (lines[::-1] if turn % 2 else lines)):
            take_turn(probe, {line.key: figures[line] for line in lines if line.probe is probe})
    for line in row.ours:
        judge(line, figures[line], figures[row.baseline] if row.baseline else None)
    return Result(row.name, row.note, row.point, list(figures.values()))


def take_turn(probe: Probe, figures: Mapping[str, Figure]) -> None:
    try:
        answer, error = probe(), ""
    except (Failure, OSError, ValueError) as failure:
        answer, error = {}, str(failure)
    for key, figure in figures.items():
        if answer.get(key) is None:
            figure.us, figure.error = [], error or f"it reports no {key}"
        else:
            figure.us.append(answer[key])
            figure.path = answer.get("path", "")


def judge(line: Line, figure: Figure, baseline: Figure | None) -> None:
    if figure.us and baseline and baseline.us:
        figure.ratio = statistics.median(
            theirs / ours for ours, theirs in zip(figure.us, baseline.us, strict=True)
        )
    if line.least_ratio:
        figure.target = f"{line.least_ratio:g}x"
        figure.met = figure.ratio >= line.least_ratio if figure.ratio else None
    elif line.most_us:
        figure.target = f"{figure.unit.of(line.most_us):g} {figure.unit.name}"
        figure.met = statistics.median(figure.us) <= line.most_us if figure.us else None
