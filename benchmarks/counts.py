"""Counts what the Triton kernels of each workload execute, beside the least memory they could move.

Run it on the stand-in GPU: python -m tests.standin_gpu -m benchmarks.counts
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import accel_backend
from benchmarks.serving import SERVING
from benchmarks.workloads import WORKLOADS, Built
from tests.standin_gpu import build, device

WARP = 32


def large_k(scale: float) -> Built:
    return partial(torch.topk, k=256), (torch.randn(round(256 * scale), 32768),)


def very_large_k(scale: float) -> Built:
    return partial(torch.topk, k=2048), (torch.randn(round(8 * scale), 151_936),)


def short_sampling(scale: float) -> Built:
    return (lambda x: (x / 0.8).softmax(-1).topk(50)), (torch.randn(round(64 * scale), 16_000),)


def search_in_bfloat16(scale: float) -> Built:
    return _search(round(256 * scale), 100_000, depth=64, k=100)


def deep_search(scale: float) -> Built:
    return _search(round(512 * scale), 20_000, depth=384, k=32)


def _search(*rows: int, depth: int, k: int) -> Built:
    queries, corpus = (torch.randn(count, depth).bfloat16() for count in rows)
    return (lambda queries, corpus: (queries @ corpus.T).topk(k)), (queries, corpus)


BUILDERS = {name: workload.build for name, workload in (WORKLOADS | SERVING).items()}
SELECTIONS = large_k, very_large_k, short_sampling, search_in_bfloat16, deep_search
BUILDERS |= {each.__name__: each for each in SELECTIONS}


@dataclass(frozen=True)
class Counts:
    launches: int
    library_calls: int
    instructions: float  # of a thread, for each element of the largest tensor that eager makes
    loaded: float  # bytes, as are the next two
    stored: float
    least: int


class _Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = (x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor))
        self.elements = max([self.elements, *(x.numel() for x in tensors if 0 not in x.stride())])
        return result


@torch.no_grad()
def measure(fn: Callable[..., Any], inputs: Sequence[torch.Tensor], programs: int) -> Counts:
    """With `programs` at -1 all run. A sample leaves later launches junk to select from."""
    with _Largest() as largest:
        least = sum(x.nbytes for x in (*inputs, *tree_leaves(fn(*inputs))))
    inputs = [x.cuda() for x in inputs]
    library_calls = len(accel_backend.explain(fn, *inputs).library_calls)
    torch.compiler.reset()
    device.launches()
    with device.sampling(programs):
        torch.compile(fn, backend="accel")(*inputs)
    launches = device.launches()

    def total(count: str) -> float:
        return sum(getattr(each, count) * each.programs / each.programs_run for each in launches)

    instructions = WARP * total("instructions") / largest.elements
    moved = total("loaded_bytes"), total("stored_bytes")
    return Counts(len(launches), library_calls, instructions, *moved, least)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counts", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads (default: all)")
    parser.add_argument("--programs", type=int, help="run about so many of each launch, not all")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - BUILDERS.keys():
        parser.error(f"unknown workloads {sorted(unknown)}; the valid ones are {list(BUILDERS)}")
    if args.programs is not None and args.programs < 1:
        parser.error("--programs is at least 1")
    if not build.is_preloaded():
        parser.error("run it as python -m tests.standin_gpu -m benchmarks.counts")
    print("| Workload | Launches | Instructions | Loaded MB | Stored MB | Least MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in args.names or BUILDERS:
        torch.manual_seed(0)
        counts = measure(*BUILDERS[name](1.0), args.programs or -1)
        cells = [
            f"`{name}`",
            f"{counts.launches}" + " + library" * counts.library_calls,
            f"{counts.instructions:.0f}",
            *(f"{count / 1e6:.1f}" for count in (counts.loaded, counts.stored, counts.least)),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
