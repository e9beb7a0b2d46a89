"""The results as Markdown."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from benchmarks.contest import Record

LABELS = {"eager": "eager", "inductor": "Inductor", "faiss": "FAISS", "accel": "accel"}
Row = dict[str, str]


def markdown(results: Mapping[str, Any]) -> str:
    machine = ", ".join(f"{name} {value}" for name, value in results["setup"].items())
    sections = [f"Measured with: {machine}."]
    for part, records in results["parts"].items():
        for title, row in _TABLES[part].items():
            rows = [{"name": name} | row(record) for name, record in measured(records).items()]
            sections += [f"## {title}", _table(rows)] if rows else []
        sections += filter(None, [_means(part, measured(records))])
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
    speedup = {"speedup": f"{record['speedup']:.2f}x"}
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
    "sweep": {"Sweep": lambda r: {"shape": str(r["shape"]), "k": str(r["k"] or "")} | _times(r)},
    "scaling": {"Scaling": lambda record: _times(record) | _memory(record)},
    "overhead": {
        "Time of a call on a tiny graph": lambda r: _by_contender(r["seconds"], "µs", 1e6)
    },
    "startup": {"First call in a new process": _starts},
    "models": {"Models": _throughput, "Models: peak memory and first call": _costs},
    "generation": {"Generation": _throughput, "Generation: peak memory and first call": _costs},
    "training": {"Training step": _times, "Training: peak memory and first call": _costs},
}


def _means(part: str, records: Mapping[str, Record]) -> str:
    if part not in ("workloads", "models") or not records:
        return ""
    groups = defaultdict(list)
    for record in records.values():
        groups[record.get("group", part)].append(record["speedup"])
    means = (f"{name} {statistics.geometric_mean(each):.2f}x" for name, each in groups.items())
    return f"Speedup over the faster of eager and Inductor, in geometric mean: {', '.join(means)}."


def _table(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(c for row in sorted(rows, key=len, reverse=True) for c in row))

    def lines() -> Iterator[Sequence[str]]:
        yield columns
        yield [":--", *["--:"] * (len(columns) - 1)]
        yield from ([row.get(column, "") for column in columns] for row in rows)

    return "\n".join(f"| {' | '.join(line)} |" for line in lines())
