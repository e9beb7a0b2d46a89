"""Times accel on this machine's GPU, and then checks it. It needs only torch and Triton.

The results go to a folder: `checks.md`, and the benchmark's `results.md` with the card's name.
"""

import argparse
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks.__main__ import main as benchmark
from benchmarks.serving import SERVING
from benchmarks.workloads import WORKLOADS
from tests import cases  # noqa: F401  (registers them)
from tests.casekit import CASES, Case
from tests.harness import check
from tests.triton.regimes import REGIMES, whole

PARTS = {"workloads": WORKLOADS, "serving": SERVING}
OUT_OF_TIME = "not run: see --minutes"
NEAR_TIES = 0.002  # the share of results that a last-bit difference in a score may reorder


def checks(device: str, scale: float) -> Iterator[tuple[str, Callable[[], object]]]:
    """The workloads come last, since timing them checks their results too."""
    if device == "cuda":
        yield "no synchronisation", check_no_synchronisation
        for mode in ("reduce-overhead", "max-autotune"):
            yield f"mode {mode}", partial(check_mode, mode)
    for name, regime in REGIMES.items():
        yield f"regime {name}", partial(regime.check, device)
    # A bad index is an assertion on the device, as in eager, and that ends the CUDA context.
    for name, case in CASES.items():
        if not case.raises:
            yield f"case {name}", partial(check_case, case, device)
    for name in WORKLOADS | SERVING:
        yield f"workload {name}", partial(check_workload, name, device, scale)


def check_case(case: Case, device: str) -> None:
    fn, calls = case.build()
    settings = {"exact": case.exact, "grad": case.grad, "dynamic": case.dynamic}
    trace = check(fn, *calls, target="triton", device=device, eager=None, **settings)
    assert trace.ran or not case.native, "no kernel ran"


def check_workload(name: str, device: str, scale: float) -> None:
    fn, inputs = (WORKLOADS | SERVING)[name].build(scale)
    trace = check(fn, inputs, target="triton", device=device, slack=NEAR_TIES, eager=None)
    assert not trace.fallbacks and (trace.ran or trace.report.library_calls), str(trace.report)


def _chain(x: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Four launches or more: a split, a lookup, and a product that cannot join them."""
    return table[x.argmax(1) % len(table)] @ table.T @ table


def check_no_synchronisation() -> None:
    torch.compiler.reset()
    x, table = whole(4, 70000).cuda(), whole(20, 20).cuda()
    compiled, stream = torch.compile(_chain, backend="accel"), torch.cuda.Stream()
    compiled(x, table)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):  # fails if a launch waits, or leaves the stream
        result = compiled(x, table)
    x.copy_(whole(*x.shape))
    graph.replay()
    assert torch.equal(result, _chain(x, table))


def check_mode(mode: str) -> None:
    torch.compiler.reset()
    x, table = whole(4, 70000).cuda(), whole(20, 20).cuda()
    compiled = torch.compile(_chain, backend="accel", mode=mode)
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as spy:
        pairs = [(compiled(x.copy_(whole(*x.shape)), table), _chain(x, table)) for _ in range(4)]
    assert spy.call_count == 3, "the calls were not replayed"
    assert all(torch.equal(got, want) for got, want in pairs)


def outcome(run: Callable[[], object]) -> str:
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "accel is running this graph in eager")
            run()
    except Exception as error:  # one failure should not cost the rest of the run
        traceback.print_exc(limit=-3)
        return f"{type(error).__name__}: {error}".partition("\n")[0]
    return "ok"


def time_workloads(chosen: Collection[str], out: Path) -> int:
    paths = [
        f"{p}/{name}"
        for p, names in PARTS.items()
        for name in names
        if f"workload {name}" in chosen
    ]
    with mock.patch.dict(os.environ):  # the benchmark points the caches at a folder that it removes
        return benchmark([*paths, "--device", "cuda", "--out", str(out)]) if paths else 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help="cases, regimes or workloads (default: all)")
    parser.add_argument("--out", type=Path, default=Path("results"), metavar="FOLDER")
    parser.add_argument("--interpret", action="store_true", help="a rehearsal on small CPU tensors")
    parser.add_argument("--minutes", type=float, default=9.5, help="start no check after so long")
    args = parser.parse_args(argv)
    deadline = time.monotonic() + 60 * args.minutes
    if not args.interpret and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --interpret rehearses the checks without one")
    device, scale = ("cpu", 0.01) if args.interpret else ("cuda", 1.0)
    chosen = {
        n: run for n, run in checks(device, scale) if not args.names or n.split()[1] in args.names
    }
    if unknown := set(args.names) - {name.split()[1] for name in chosen}:
        parser.error(f"unknown names {sorted(unknown)}")
    failures = 0 if args.interpret else time_workloads(chosen, args.out)
    outcomes = {}
    for name, run in chosen.items():
        outcomes[name] = outcome(run) if time.monotonic() < deadline else OUT_OF_TIME
        print(f"{name:56}{outcomes[name]}", flush=True)
    held, skipped = ([*outcomes.values()].count(each) for each in ("ok", OUT_OF_TIME))
    card = "Triton's interpreter" if args.interpret else torch.cuda.get_device_name()
    summary = f"{held} of {len(outcomes) - skipped} checks hold on {card}"
    summary += f", and {skipped} more were not run" if skipped else ""
    rows = [f"| {name} | {each} |" for name, each in outcomes.items()]
    args.out.mkdir(parents=True, exist_ok=True)
    table = [f"# {summary}", "", "| Check | Outcome |", "|---|---|", *rows, ""]
    (args.out / "checks.md").write_text("\n".join(table), encoding="utf-8")
    print(summary)
    return int(failures > 0 or held + skipped < len(outcomes))


if __name__ == "__main__":
    sys.exit(main())
