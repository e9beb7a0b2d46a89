"""The results as pictures, one for each part that has enough to show."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.contest import Record
from benchmarks.tables import LABELS, measured

COLOURS = dict(
    zip(LABELS, ("#8b93a1", "#3468b7", "#8a4fb0", "#1a9bb0", "#b09a1a", "#c2611a", "#2c8a4b"))
)
MARKERS = dict(zip(LABELS, "s^vPXDo"))


def save(results: Mapping[str, Any], folder: Path) -> None:
    setup = results["setup"]
    threads = f", threads: {setup['threads']}" if "threads" in setup else ""
    for part, records in results["parts"].items():
        if part in _PLOTS and measured(records):
            figure = _PLOTS[part](measured(records))
            figure.suptitle(f"{part.capitalize()} on {setup['device']}{threads}", fontsize=11)
            figure.savefig(folder / f"{part}.png", dpi=130)


def _side_by_side(records: Mapping[str, Record]) -> Figure:
    """A row for each entry, with each contender's time."""
    figure = Figure(figsize=(8.5, 2 + 0.26 * len(records)), layout="constrained")
    axes = figure.subplots()
    for name, label in LABELS.items():
        rows = {n: r["seconds"] for n, r in enumerate(records.values()) if name in r["seconds"]}
        if rows:
            times = [1e3 * seconds[name] for seconds in rows.values()]
            axes.scatter(times, list(rows), c=COLOURS[name], marker=MARKERS[name], label=label)
    floors = [1e3 * r["roofline_seconds"] for r in records.values() if "roofline_seconds" in r]
    if floors:
        axes.scatter(floors, range(len(floors)), c="black", marker="|", s=120, label="roofline")
    axes.set(xscale="log", xlabel="milliseconds a call (less is better)", axisbelow=True)
    axes.set(ylim=(len(records) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(records)), list(records))
    axes.grid(color="#e6e8ec")
    speedups = axes.secondary_yaxis("right")
    axes.set_title("speedup over the best peer", loc="right", size=9)
    ratios = [f"{record['over_best_peer']:.1f}x" for record in records.values()]
    speedups.set_yticks(range(len(records)), ratios)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _by_series(records: Mapping[str, Record]) -> Figure:
    """A panel for each series, whose entries are named `series/point`."""
    series: dict[str, dict[str, Record]] = defaultdict(dict)
    for name, record in records.items():
        title, _, point = name.partition("/")
        series[title][point] = record
    columns = min(3, len(series))
    rows = math.ceil(len(series) / columns)
    figure = Figure(figsize=(3.8 * columns, 2.8 * rows), layout="constrained")
    for number, (title, points) in enumerate(series.items(), 1):
        axes = figure.add_subplot(rows, columns, number, yscale="log", ylabel="ms", title=title)
        line = "-" if all(map(str.isdigit, points)) else ""
        for name in ("eager", "accel"):
            times = [1e3 * record["seconds"][name] for record in points.values()]
            axes.plot(times, line + MARKERS[name], color=COLOURS[name], label=name)
        axes.set_xticks(range(len(points)), list(points), rotation=30, ha="right")
        axes.grid(color="#e6e8ec")
    figure.axes[0].legend(frameon=False)
    return figure


_PLOTS = {
    "workloads": _side_by_side,
    "serving": _side_by_side,
    "encoding": _side_by_side,
    "models": _side_by_side,
    "sweep": _by_series,
    "scaling": _by_series,
}
