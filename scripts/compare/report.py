"""Printing results as they come."""

import statistics
import textwrap
from collections.abc import Mapping, Sequence

from rows import Figure, Result

COLUMNS = "{:<38}{:>15}  {:<20}{:>6}{:>10}  {:<8}{}"


def size_name(size: int) -> str:
    scale, unit = next(pair for pair in [(20, "MiB"), (10, "KiB"), (0, "B")] if size % (1 << pair[0]) == 0)
    return f"{size >> scale} {unit}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def begin(machine: Mapping[str, str]) -> None:
    print(*(f"{name}: {value}" for name, value in machine.items()), sep="\n", end="\n\n")
    print(COLUMNS.format("", "median", "range", "ratio", "target", "", "path"), flush=True)


def add(result: Result) -> None:
    print(f"{result.name} ({result.note})" if result.note else result.name)
    print(*map(describe, result.figures), sep="\n", flush=True)
    for error in dict.fromkeys(figure.error for figure in result.figures if figure.error):
        print(textwrap.indent(error, "    | "), flush=True)


def describe(figure: Figure) -> str:
    if figure.error:
        return f"  {figure.label}: FAILED"
    values = [figure.unit.of(us) for us in figure.us]
    return COLUMNS.format(
        f"  {figure.label}",
        f"{number(statistics.median(values))} {figure.unit.name}",
        f"{number(min(values))} to {number(max(values))}" if len(values) > 1 else "",
        f"{figure.ratio:.2f}" if figure.ratio else "",
        figure.target,
        {True: "met", False: "MISSED", None: ""}[figure.met],
        figure.path,
    ).rstrip()


def end(results: Sequence[Result]) -> None:
    figures = [(result.name, figure) for result in results for figure in result.figures]
    verdicts = [figure.met for _, figure in figures if figure.target]
    print(f"\n{verdicts.count(True)} of {len(verdicts)} targets met")
    for name, figure in figures:
        if figure.error:
            print(f"failed: {name}, {figure.label}")
        elif figure.met is False:
            ratio = f"{figure.ratio:.2f}x, " if figure.target.endswith("x") else ""
            print(f"missed: {name}, {figure.label} ({ratio}target {figure.target})")
