"""Launches and bytes moved by the Triton kernels of each workload, beside the least possible.

It needs no GPU. The kernels run at full size in the interpreter, which sees every address. Of each
launch it runs a sample of the programs, and scales their counts to the whole grid.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import accel_backend
from accel_backend.runtime.triton.compat.interpreter import Interpreter
from benchmarks.workloads import WORKLOADS

OPTIONS = {"target": "triton"}


@dataclass
class Traffic:
    """Bytes are those that programs ask for. A cache serves some that several ask for at once."""

    least: int  # each input read and each result written once
    library_calls: int
    launches: int = 0
    loaded: float = 0
    stored: float = 0
    # Of the largest input: the elements asked for, per element; and the same within one program.
    reads: float = 0
    passes: float = 0


@torch.no_grad()
def measure(fn: Callable[..., Any], inputs: Sequence[torch.Tensor], sampled: int) -> Traffic:
    least = sum(x.nbytes for x in (*inputs, *tree_leaves(fn(*inputs))))
    largest = max(inputs, key=lambda x: x.nbytes)
    library_calls = accel_backend.explain(fn, *inputs, options=OPTIONS).library_calls
    traffic, run = Traffic(least, len(library_calls)), Interpreter.run

    def run_sample(interpreter: Interpreter, programs: range, args: Sequence[Any]) -> None:
        sample = np.random.default_rng(0).permutation(programs)[:sampled].tolist()
        scale = len(programs) / len(sample)
        moved: Counter[str] = Counter()
        loads = defaultdict(list)

        def observe(kind: str, program: int, argument: int, offsets: np.ndarray) -> None:
            distinct = np.unique(offsets)
            moved["load" if kind == "load" else "store"] += distinct.size * args[argument].itemsize
            if args[argument].data_ptr() == largest.data_ptr():
                loads[program].append(distinct)

        with mock.patch.object(Interpreter, "observers", [observe]):
            run(interpreter, sample, args)
        traffic.launches += 1
        traffic.loaded += scale * moved["load"]
        traffic.stored += scale * moved["store"]
        if offsets := [np.concatenate(each) for each in loads.values()]:
            requested = scale * sum(map(len, offsets))
            covered = scale * sum(len(np.unique(each)) for each in offsets)
            traffic.reads += requested / largest.numel()
            traffic.passes += requested / max(covered, largest.numel())

    torch.compiler.reset()
    with mock.patch.object(Interpreter, "run", run_sample):
        torch.compile(fn, backend="accel", options=OPTIONS)(*inputs)
    return traffic


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads (default: all)")
    parser.add_argument("--programs", type=int, default=16, help="run so many of each launch")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - WORKLOADS.keys():
        parser.error(f"unknown workloads {sorted(unknown)}; the valid ones are {list(WORKLOADS)}")
    if args.programs < 1:
        parser.error("--programs is at least 1")
    print("| Workload | Launches | Loaded MB | Stored MB | Least MB | Reads | Passes |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in args.names or WORKLOADS:
        torch.manual_seed(0)
        fn, inputs = WORKLOADS[name].build(1.0)
        traffic = measure(fn, inputs, args.programs)
        cells = [
            f"`{name}`",
            f"{traffic.launches}" + " + library" * traffic.library_calls,
            *(f"{count / 1e6:.1f}" for count in (traffic.loaded, traffic.stored, traffic.least)),
            *(f"{count:.2f}" if count else "" for count in (traffic.reads, traffic.passes)),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
