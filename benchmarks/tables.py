"""The results as Markdown."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from benchmarks.contest import Record

LABELS = {
    "eager": "eager",
    "inductor": "Inductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "numpy": "NumPy",
    "faiss": "FAISS",
    "accel": "accel",
}
_SUMMARISED = ("workloads", "serving", "models", "encoding")
Row = dict[str, str]


def markdown(results: Mapping[str, Any]) -> str:
    machine = ", ".join(f"{name} {value}" for name, value in results["setup"].items())
    sections = [f"Measured with: {machine}.", *_summary(results["parts"])]
    for part, records in results["parts"].items():
        for title, row in _TABLES[part].items():
            rows = [{"name": name} | row(record) for name, record in measured(records).items()]
            sections += [f"## {title}", _table(rows)] if rows else []
        for name, record in measured(records).items():
            reasons = record.get("left_out", {}).items()
            sections += [f"{LABELS[peer]} is left out of `{name}`: {why}" for peer, why in reasons]
        failed = (f"`{name}`: {each['error']}" for name, each in records.items() if "error" in each)
        sections += [f"**Failed** in {part}, {line}" for line in failed]
    return "\n\n".join(sections) + "\n"


def measured(records: Mapping[str, Record]) -> dict[str, Record]:
    return {name: record for name, record in records.items() if "error" not in record}


def _by_contender(values: Mapping[str, float | None], unit: str, factor: float) -> Row:
    known = {name: value for name, value in values.items() if value is not None}
    return {f"{LABELS[n]} {unit}": _number(known[n] * factor) for n in LABELS if n in known}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.01 else f"{value:.4f}"


def _times(record: Record) -> Row:
    speedup = {"over the best": f"{record['over_best_peer']:.2f}x"}
    return _by_contender(record["seconds"], "ms", 1e3) | speedup


def _against_roofline(record: Record) -> Row:
    floor = record["roofline_seconds"]
    reached = f"{floor / record['seconds']['accel']:.0%} ({record['limit']})"
    return _times(record) | {"roofline ms": _number(floor * 1e3), "of roofline": reached}


def _memory(record: Record) -> Row:
    return _by_contender(record["peak_bytes"], "MB", 1e-6)


def _costs(record: Record) -> Row:
    compiled = {name: t for name, t in record["first_call_seconds"].items() if name != "eager"}
    return _memory(record) | _by_contender(compiled, "s", 1)


def _throughput(record: Record) -> Row:
    rates = {
        name: record["tokens"] / t for name, t in record["seconds"].items() if "tokens" in record
    }
    return _times(record) | _by_contender(rates, "tokens/s", 1)


def _starts(record: Record) -> Row:
    cold = _by_contender(record["cold_seconds"], "cold s", 1)
    return cold | _by_contender(record["cached_seconds"], "cached s", 1)


_TABLES: dict[str, dict[str, Callable[[Record], Row]]] = {
    "workloads": {
        "Workloads": _against_roofline,
        "Workloads: peak memory and first call": _costs,
    },
    "serving": {"Serving": _times, "Serving: peak memory and first call": _costs},
    "sweep": {"Sweep": lambda r: {"shape": str(r["shape"]), "k": str(r["k"] or "")} | _times(r)},
    "scaling": {"Scaling": lambda record: _times(record) | _memory(record)},
    "overhead": {
        "Time of a call on a tiny graph": lambda r: _by_contender(r["seconds"], "µs", 1e6)
    },
    "startup": {"First call in a new process": _starts},
    "models": {"Models": _throughput, "Models: peak memory and first call": _costs},
    "encoding": {"Encoding": _times, "Encoding: peak memory and first call": _costs},
    "decoding": {"Decoding, for each token": _against_roofline},
    "generation": {"Generation": _throughput, "Generation: peak memory and first call": _costs},
    "training": {"Training step": _times, "Training: peak memory and first call": _costs},
}


def _summary(parts: Mapping[str, Mapping[str, Record]]) -> list[str]:
    """The headline, and every entry that it might hide."""
    groups: dict[str, dict[str, Record]] = defaultdict(dict)
    for part in (each for each in _SUMMARISED if each in parts):
        for name, record in measured(parts[part]).items():
            groups[record.get("group", part)][name] = record
    if not groups:
        return []
    rows = [{"group": group} | _means(records) for group, records in groups.items()]
    losses = [
        f"`{name}` {each['over_best_peer']:.2f}x {LABELS[each['best_peer']]}"
        for records in groups.values()
        for name, each in records.items()
        if each["over_best_peer"] < 1
    ]
    verdict = f"accel loses on {', '.join(losses)}." if losses else "accel loses on none."
    return ["## Speedups, in geometric mean", _table(rows), verdict]


def _means(records: Mapping[str, Record]) -> Row:
    over_best = [each["over_best_peer"] for each in records.values()]
    over_torch = statistics.geometric_mean(each["speedup"] for each in records.values())
    return {
        "over the best peer": f"{statistics.geometric_mean(over_best):.2f}x",
        "at worst": f"{min(over_best):.2f}x",
        "over eager and Inductor": f"{over_torch:.2f}x",
    }


def _table(rows: Sequence[Row]) -> str:
    columns: list[str] = []
    for row in rows:  # a column that earlier rows lack goes after its neighbour in this one
        for before, column in pairwise([None, *row]):
            if column not in columns:
                columns.insert(columns.index(before) + 1 if before else 0, column)

    def lines() -> Iterator[Sequence[str]]:
        yield columns
        yield [":--", *["--:"] * (len(columns) - 1)]
        yield from ([row.get(column, "") for column in columns] for row in rows)

    return "\n".join(f"| {' | '.join(line)} |" for line in lines())
