"""Launches and bytes moved by the Triton kernels of each workload, beside the least possible.

It needs no GPU. The kernels run at full size in the interpreter, which sees every address. Of each
launch it runs a sample of the programs, and scales their counts to the whole grid.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import accel_backend
from accel_backend.triton_compat import Interpreter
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
    # By the address of a tensor: how often a program reads an element of it, over all launches.
    passes: dict[int, float] = field(default_factory=lambda: defaultdict(float))


@torch.no_grad()
def measure(fn: Callable[..., Any], inputs: Sequence[torch.Tensor], sampled: int) -> Traffic:
    least = sum(x.nbytes for x in (*inputs, *tree_leaves(fn(*inputs))))
    library_calls = accel_backend.explain(fn, *inputs, options=OPTIONS).library_calls
    traffic, run = Traffic(least, len(library_calls)), Interpreter.run

    def run_sample(interpreter: Interpreter, programs: range, args: Sequence[Any]) -> None:
        sample = np.random.default_rng(0).permutation(programs)[:sampled].tolist()
        scale = len(programs) / len(sample)
        moved: Counter[str] = Counter()
        loads = defaultdict(lambda: defaultdict(list))

        def observe(kind: str, program: int, argument: int, offsets: np.ndarray) -> None:
            distinct = np.unique(offsets)
            moved[kind] += distinct.size * args[argument].itemsize
            if kind == "load":
                loads[argument][program].append(distinct)

        with mock.patch.object(Interpreter, "observers", [observe]):
            run(interpreter, sample, args)
        traffic.launches += 1
        traffic.loaded += scale * moved["load"]
        traffic.stored += scale * moved["store"]
        for argument, by_program in loads.items():
            offsets = [np.concatenate(each) for each in by_program.values()]
            covered = scale * sum(len(np.unique(each)) for each in offsets)
            requested = scale * sum(map(len, offsets))
            traffic.passes[args[argument].data_ptr()] += requested / max(
                covered, args[argument].numel()
            )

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
    print("| Workload | Launches | Loaded MB | Stored MB | Least MB | Passes over largest input |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in args.names or WORKLOADS:
        torch.manual_seed(0)
        fn, inputs = WORKLOADS[name].build(1.0)
        traffic = measure(fn, inputs, args.programs)
        passes = traffic.passes.get(max(inputs, key=lambda x: x.nbytes).data_ptr())
        cells = [
            f"`{name}`",
            f"{traffic.launches}" + " + library" * traffic.library_calls,
            *(f"{count / 1e6:.1f}" for count in (traffic.loaded, traffic.stored, traffic.least)),
            f"{passes:.2f}" if passes else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
