"""The parts that time single functions: both sets of workloads, the sweep and the scaling."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

from accel_backend.runtime.eager import ordered_topk
from benchmarks import roofline
from benchmarks.contest import Entry, Record, Settings, contest
from benchmarks.peers import peers_for
from benchmarks.serving import SERVING
from benchmarks.timing import Call
from benchmarks.workloads import WORKLOADS, Built, Workload, size

MEBIBYTE = 1 << 20
DTYPES = ("float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8")
ORDERS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "random": lambda x: x,
    "ascending": lambda x: x.sort().values,
    "descending": lambda x: x.sort(descending=True).values,
    "equal": torch.ones_like,
}


def workloads() -> Iterator[Entry]:
    return (Entry(name, partial(_workload, each)) for name, each in WORKLOADS.items())


def _workload(workload: Workload, settings: Settings) -> Record:
    fn, inputs = workload.build(settings.scale)
    calls = settings.calls(fn, inputs)
    moved, flops = roofline.least_work(calls["eager"], list(inputs))
    readers = roofline.readers(moved, settings.device)
    peers = peers_for(workload.name, fn, inputs)
    record = contest(calls, settings, peers=peers, yardsticks=readers)
    reading = min(min(record["samples"][name]) for name in readers)
    computing = flops / roofline.peak_flops(settings.device) if flops else 0.0
    return record | {
        "group": workload.group,
        "bytes": moved,
        "flops": flops,
        "roofline_seconds": max(reading, computing),
        "limit": "memory" if reading > computing else "compute",
    }


def serving() -> Iterator[Entry]:
    return (Entry(name, partial(_serving, each)) for name, each in SERVING.items())


def _serving(workload: Workload, settings: Settings) -> Record:
    """With no roofline: masks and narrow integers leave the least work unclear."""
    fn, inputs = workload.build(settings.scale)
    calls, peers = settings.calls(fn, inputs), peers_for(workload.name, fn, inputs)
    expected = partial(_with_ties_in_order, calls["eager"])
    return contest(calls, settings, expected=expected, peers=peers) | {"group": workload.group}


def _with_ties_in_order(call: Call) -> object:
    """As accel's topk has them. Integer scores tie often."""

    def topk(*args: Any, **kwargs: Any) -> object:
        return torch.return_types.topk(ordered_topk(*args, **kwargs))

    with mock.patch.object(torch.Tensor, "topk", topk):
        return call()


def sweep() -> Iterator[Entry]:
    """A bare topk or amax beside eager. Inductor is left out: it hands topk to eager."""

    def point(series: str, at: object, **choices: object) -> Entry:
        return Entry(f"{series}/{at}", partial(_point, **choices))

    for length in (16, 64, 256, 1024, 4096, 32768, 262144, 4194304):
        yield point("length", length, length=length)
    for length in (16, 1024, 262144):
        yield point("length_at_1MiB", length, length=length, count=MEBIBYTE)
    for k in (1, 4, 16, 64, 256, 1024, 4096, 16384):
        yield point("k", k, k=k, length=32768)
    for k in (1, 2, 8, 32, 64, 128):
        yield point("k_of_128", k, k=k, length=128)
    for dtype in DTYPES:
        yield point("dtype", dtype, dtype=dtype)
    for length, k in ((128, 8), (4096, 32), (131072, 50), (65536, 1024)):
        for order in ORDERS:
            yield point(f"top_{k}_of_{length}", order, order=order, length=length, k=k)
    for length in (4, 64, 4096, 4194304):
        yield point("amax_length", length, length=length, k=None)


def _point(
    settings: Settings,
    length: int = 4096,
    k: int | None = 8,
    dtype: str = "float32",
    order: str = "random",
    count: int = 16 * MEBIBYTE,
) -> Record:
    kind = getattr(torch, dtype)
    shape = (math.ceil(count * settings.scale / kind.itemsize / length), length)
    if kind.is_floating_point:
        x = torch.randn(shape, dtype=kind)
    else:
        x = torch.randint(torch.iinfo(kind).max, shape, dtype=kind)
    x = ORDERS[order](x).to(settings.device)

    def start_of_stable_sort() -> list[torch.Tensor]:
        return [each[:, :k] for each in x.sort(descending=True, stable=True)]

    calls = settings.calls(lambda x: x.topk(k) if k else x.amax(-1), [x], inductor=False)
    expected = start_of_stable_sort if k else None
    record = contest(calls, settings, expected=expected, agree=torch.equal, budget_seconds=0.5)
    return record | {"shape": list(shape), "k": k, "bytes": x.nbytes}


def scaling() -> Iterator[Entry]:
    """One size grows tenfold, twice."""

    def topk(rows: int, length: int) -> Built:
        return (lambda x: x.topk(32)), (torch.randn(rows, length),)

    def search(queries: int, database: int) -> Built:
        return (lambda q, d: (q @ d.T).topk(10)), (
            torch.randn(queries, 64),
            torch.randn(database, 64),
        )

    series: dict[str, tuple[int, Callable[[int], Built]]] = {
        "topk_rows": (500, lambda n: topk(n, 1024)),
        "topk_length": (500_000, lambda n: topk(1, n)),
        "amax": (500_000, lambda n: ((lambda x: x.amax()), (torch.randn(n),))),
        "search_database": (10_000, lambda n: search(64, n)),
        "search_queries": (32, lambda n: search(n, 20_000)),
    }
    for name, (smallest, build) in series.items():
        for n in (smallest, 10 * smallest, 100 * smallest):
            yield Entry(f"{name}/{n}", partial(_scaled, build, n))


def _scaled(build: Callable[[int], Built], n: int, settings: Settings) -> Record:
    calls = settings.calls(*build(size(n, settings.scale)), inductor=False)
    return contest(calls, settings, budget_seconds=0.5)
