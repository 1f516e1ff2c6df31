"""Drawing saved results against size, as SVG with logarithmic axes."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

from processes import Failure
from report import size_name
from rows import MICROSECONDS, bandwidth
from suites import NATIVE, UCX, UNDER_PERFTEST

WIDTH, HEIGHT = 560, 340
LEFT, RIGHT, TOP, BOTTOM = 64, 528, 62, 308
# Each curve's colour and dashes, and where it starts in the legend.
STYLES = {
    NATIVE: ("#0072b2", "none", 0),
    UNDER_PERFTEST: ("#009e73", "6 3", 110),
    UCX: ("#d55e00", "2 2", 340),
}

# For each contender, its figure at each size.
Curves = Mapping[str, Mapping[int, float]]


def draw(files: Sequence[Path], directory: Path) -> None:
    plots: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    titles = {}
    for file in files:
        try:
            saved = json.loads(file.read_text())
            rows = [row for row in saved["rows"] if row["point"]]
        except (ValueError, KeyError, TypeError):
            raise Failure(f"{file} holds no saved results") from None
        for row in rows:
            name, size = row["point"]
            quantity = name.partition("-")[2]
            unit = MICROSECONDS if quantity == "latency" else bandwidth(size)
            hardware = saved["machine"].get("gpu", saved["machine"]["processor"])
            titles[name] = f"{quantity.capitalize()} in {unit.name.replace('us', 'µs')}: {hardware}"
            for figure in row["figures"]:
                if figure["label"] in STYLES and figure["us"]:
                    plots[name][figure["label"]][size] = statistics.median(map(unit.of, figure["us"]))
    if not plots:
        raise Failure("these results have no row that is plotted")
    directory.mkdir(parents=True, exist_ok=True)
    for name, curves in plots.items():
        path = directory / f"{name}.svg"
        path.write_text("\n".join(svg(titles[name], curves)) + "\n", encoding="utf-8")
        print(path)


def svg(title: str, curves: Curves) -> Iterator[str]:
    sizes = sorted({size for curve in curves.values() for size in curve})
    powers = [math.log10(value) for curve in curves.values() for value in curve.values()]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def x(size: int) -> int:
        return round(
            LEFT + (RIGHT - LEFT) * math.log(size / sizes[0]) / (math.log(sizes[-1] / sizes[0]) or 1)
        )

    def y(value: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * (math.log10(value) - low) / (high - low))

    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    yield ' font-family="sans-serif" font-size="12">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield f'<text x="{LEFT}" y="22" font-weight="bold">{escape(title)}</text>'
    for value in (10.0**power for power in range(low, high + 1)):
        yield f'<path d="M{LEFT} {y(value)}H{RIGHT}" stroke="#ddd"/>'
        yield f'<text x="{LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:,g}</text>'
    for size in sizes[:: math.ceil(len(sizes) / 8)]:
        yield f'<path d="M{x(size)} {TOP}V{BOTTOM}" stroke="#ddd"/>'
        yield f'<text x="{x(size)}" y="{BOTTOM + 18}" text-anchor="middle">{size_name(size)}</text>'
    for label, curve in curves.items():
        colour, dashes, legend = STYLES[label]
        points = [(x(size), y(value)) for size, value in sorted(curve.items())]
        path = f"M{LEFT + legend} 42h24M" + " ".join(f"{across},{down}" for across, down in points)
        yield f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>'
        dots = "".join(f"M{across} {down}h0" for across, down in points)
        yield f'<path d="{dots}" stroke="{colour}" stroke-width="5" stroke-linecap="round"/>'
        yield f'<text x="{LEFT + legend + 30}" y="46">{label}</text>'
    yield "</svg>"
