"""Checks and times accel on this machine's GPU, within a budget. It needs only torch and Triton.

The results go to a folder: `checks.md`, and the benchmark's `results.md` with the card's name.
"""

import argparse
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config as inductor

from benchmarks import tables, workers
from benchmarks.__main__ import choose, measure, setup
from benchmarks.contest import Record, Settings
from benchmarks.gpu_checks import checks
from benchmarks.serving import SERVING
from benchmarks.workloads import WORKLOADS
from tests.standin_gpu import build, operators

FIRST_KINDS = ("launch", "workload")  # of the checks that come before the timing
BUILDING, TIMING = 0.45, 0.9  # the shares of the budget by which those stages end
MOST_WORKERS, BYTES_PER_WORKER = 8, 4 << 30
OUT_OF_TIME = "not run: see --minutes"


@dataclass(frozen=True)
class Work:
    """What a worker does for each task. Its builds stay in the caches on disk, for the timing."""

    settings: Settings

    def check(self, task: str) -> str:
        self._prepare()
        kind, name = task.split()
        if kind == "inductor":
            fn, inputs = (WORKLOADS | SERVING)[name].build(self.settings.scale)
            with torch.no_grad():
                self.settings.calls(fn, inputs)["inductor"]()
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "accel is running this graph in eager")
                dict(checks(self.settings.device, self.settings.scale))[task]()
        return "ok"

    def time(self, built_by_inductor: Collection[str], name: str) -> Record | workers.Failure:
        self._prepare()
        ((_, entry),) = choose([f"{_part_of(name)}/{name}"])
        record = measure(entry, replace(self.settings, inductor=name in built_by_inductor))
        if "error" in record:
            return workers.Failure(record["error"])
        return record | {"first_call_seconds": {}}  # which found the kernels built

    def _prepare(self) -> None:
        if build.is_preloaded():
            operators.install()
        # Inductor is to tune its kernels when they are timed, and not while workers share the GPU.
        inductor.autotune_local_cache, inductor.compile_threads = False, 1
        torch.set_num_threads(1)
        torch.compiler.reset()
        torch.manual_seed(0)


def run(chosen: Sequence[str], settings: Settings, seconds: float, out: Path) -> bool:
    """Whether all that ran holds. Building takes most of the time, so workers share that."""
    start, is_timed = time.monotonic(), settings.device == "cuda"
    workers.preload("benchmarks.__main__", "benchmarks.gpu_checks")
    work, count = Work(settings), _worker_count(settings.device)
    outcomes: dict[str, str] = {}

    def check(tasks: Iterable[str], share: float) -> None:
        for task, result in workers.outcomes(work.check, tasks, count, start + share * seconds):
            outcomes[task] = result.reason if isinstance(result, workers.Failure) else result
            print(f"{task:56}{outcomes[task]}", flush=True)

    names = [task.split()[1] for task in chosen if task.startswith("workload ") and is_timed]
    if names:
        first = [task for task in chosen if task.startswith(FIRST_KINDS)]
        check([*first, *(f"inductor {name}" for name in names)], BUILDING)
        built = {name for name in names if outcomes.get(f"inductor {name}") == "ok"}
        records = _timed(partial(work.time, built), names, start + TIMING * seconds)
        _write_timings(records, settings, out)
        outcomes |= {f"timing {name}": each.get("error", "ok") for name, each in records.items()}
    check([task for task in chosen if task not in outcomes], 1)
    listed = (*chosen, *(f"timing {name}" for name in names))
    return _write_checks({task: outcomes.get(task, OUT_OF_TIME) for task in listed}, is_timed, out)


def _timed(work: Callable[[str], Any], names: Sequence[str], deadline: float) -> dict[str, Record]:
    """One at a time, with the GPU to itself."""
    records = {}
    for name, result in workers.outcomes(work, names, 1, deadline):
        records[name] = {"error": result.reason} if isinstance(result, workers.Failure) else result
        print(f"{'timing ' + name:56}{records[name].get('error', 'ok')}", flush=True)
    return records


def _worker_count(device: str) -> int:
    if device == "cpu":
        return 1
    memory = torch.cuda.get_device_properties(device).total_memory
    return max(1, min(MOST_WORKERS, len(os.sched_getaffinity(0)), memory // BYTES_PER_WORKER))


def _part_of(name: str) -> str:
    return "workloads" if name in WORKLOADS else "serving"


def _write_timings(records: Mapping[str, Record], settings: Settings, out: Path) -> None:
    results: dict[str, Any] = {"setup": setup(settings), "parts": {}}
    for name, record in records.items():
        results["parts"].setdefault(_part_of(name), {})[name] = record
    (out / "results.json").write_text(json.dumps(results, indent=1))
    (out / "results.md").write_text(tables.markdown(results), encoding="utf-8")


def _write_checks(outcomes: Mapping[str, str], is_on_gpu: bool, out: Path) -> bool:
    held, skipped = ([*outcomes.values()].count(each) for each in ("ok", OUT_OF_TIME))
    card = torch.cuda.get_device_name() if is_on_gpu else "Triton's interpreter"
    summary = f"{held} of {len(outcomes) - skipped} checks hold on {card}"
    summary += f", and {skipped} more were not run" if skipped else ""
    rows = [f"| {name} | {each} |" for name, each in outcomes.items()]
    table = [f"# {summary}", "", "| Check | Outcome |", "|---|---|", *rows, ""]
    (out / "checks.md").write_text("\n".join(table), encoding="utf-8")
    print(f"{summary}\nThe results are in {out}")
    return held > 0 and held + skipped == len(outcomes)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help="cases, regimes or workloads (default: all)")
    parser.add_argument("--out", type=Path, default=Path("results"), metavar="FOLDER")
    parser.add_argument("--interpret", action="store_true", help="a rehearsal on small CPU tensors")
    parser.add_argument("--minutes", type=float, default=9.5, help="stop all work after so long")
    parser.add_argument("--scale", type=float, help="below 1: a trial on small inputs")
    args = parser.parse_args(argv)
    if not args.interpret and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --interpret rehearses the checks without one")
    device, scale = ("cpu", 0.01) if args.interpret else ("cuda", 1.0)
    settings = Settings(device, scale if args.scale is None else args.scale)
    if not 0 < settings.scale <= 1 or not args.minutes > 0:
        parser.error("--scale is above 0 and at most 1, and --minutes is above 0")
    tasks = [task for task, _ in checks(device, settings.scale)]
    chosen = [task for task in tasks if not args.names or task.split()[1] in args.names]
    if unknown := set(args.names) - {task.split()[1] for task in chosen}:
        parser.error(f"unknown names {sorted(unknown)}")
    args.out.mkdir(parents=True, exist_ok=True)
    return int(not run(chosen, settings, 60 * args.minutes, args.out))


if __name__ == "__main__":
    sys.exit(main())
