"""The nki target's benchmarks. Only `run` measures; the rest are the cost model's estimates.

python -m benchmarks.neuron run [names]       check and time the workloads on a trn instance
python -m benchmarks.neuron estimate [names]  what their kernels need, fused and unfused
python -m benchmarks.neuron recorded          accel's kernels beside times recorded on a trn2
python -m benchmarks.neuron calibrate [--fit] the cost model's error on recorded times
python -m benchmarks.neuron compare SDK LIB   beside AWS's kernels, from checkouts of
                                              aws-neuron-sdk and nki-library
"""

import argparse
import functools
import importlib.util
import os
import runpy
import statistics
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import accel_backend
from accel_backend.nki import sdk, simulated
from accel_backend.nki.inspection import Inspection, TensorSpec, inspect
from benchmarks import neuron_recordings
from benchmarks.serving import SERVING
from benchmarks.timing import interleaved
from benchmarks.workloads import WORKLOADS as CORE_WORKLOADS
from lowering.targets.nki.chips import CORES

WORKLOADS = CORE_WORKLOADS | SERVING
OPTIONS = {"target": "nki", "strict": True}
NEAR_TIES = 0.002  # the share of results that a last-bit difference in a score may reorder
TOLERANCE = 1e-3  # the chip's activations are approximations
# Rows, their length and k.
TOPK_SIZES = [
    *((1, 151936, k) for k in (50, 256, 2048)),
    *((32, 128256, k) for k in (50, 256, 1024)),
    *((16, 65536, k) for k in (50, 128, 256, 1024)),
    *((8, 32768, k) for k in (64, 256, 512)),
    *((8, 4096, k) for k in (8, 64, 256)),
    *((128, 1024, k) for k in (8, 32, 128)),
    *((8192, 1024, 32), (64, 65536, 1024)),  # topk_rows and topk_large_k
]


def inspections(fn: Callable[..., Any], *inputs: Any, chip: str = "trn2") -> list[Inspection]:
    report = accel_backend.explain(fn, *inputs, options=OPTIONS)
    return [kernel.inspect(chip) for kernel in report.kernels]


def estimated_seconds(fn: Callable[..., Any], *inputs: Any, chip: str = "trn2") -> float:
    return sum(each.estimated_seconds for each in inspections(fn, *inputs, chip=chip))


def unfused_seconds(fn: Callable[..., Any], *inputs: Any, chip: str = "trn2") -> float:
    """With each ATen operator compiled by itself, so that every result goes through HBM.

    One that the target cannot lower alone counts nothing.
    """
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            calls.append((functools.partial(op, **kwargs or {}), args))
            return op(*args, **kwargs or {})

    def alone(op: Callable[..., Any], args: Sequence[Any]) -> float:
        torch._dynamo.reset()
        report = accel_backend.explain(lambda *a: op(*a), *args, options={"target": "nki"})
        return sum(kernel.inspect(chip).estimated_seconds for kernel in report.kernels)

    with Recorder():
        fn(*inputs)
    return sum(alone(op, args) for op, args in calls)


def estimate(args: argparse.Namespace) -> bool:
    print(f"The cost model's estimates for {args.chip}, on {sdk.cores(args.chip)} core(s).")
    print(_row("workload", "kernels", "SBUF MiB", "HBM MB", "instructions", "us", "unfused us"))
    for name in args.names or WORKLOADS:
        torch._dynamo.reset()
        fn, inputs = WORKLOADS[name].build(args.scale)
        found = inspections(fn, *inputs, chip=args.chip)
        figures = (
            f"{max(each.sbuf_bytes for each in found) / 2**20:.1f}",
            f"{sum(each.hbm_bytes for each in found) / 1e6:.0f}",
            sum(each.instructions for each in found),
            f"{sum(each.estimated_seconds for each in found) * 1e6:.0f}",
            f"{unfused_seconds(fn, *inputs, chip=args.chip) * 1e6:.0f}",
        )
        print(_row(name, len(found), *figures), flush=True)
    return True


def recorded(args: argparse.Namespace) -> bool:
    print("Microseconds on both cores of trn2. Only accel's are estimates.")
    print(_row("", "eager", "NKI by hand", "accel", width=32))
    for name, (fn, shapes, dtype, *times) in neuron_recordings.PROGRAMS.items():
        with FakeTensorMode():  # `explain` also runs it, which takes minutes in half precision
            inputs = [torch.zeros(shape, dtype=dtype) for shape in shapes]
        ours = estimated_seconds(fn, *inputs)
        print(_row(name, *(t or "" for t in times), f"{ours * 1e6:.0f}", width=32), flush=True)
    return True


def calibrate(args: argparse.Namespace) -> bool:
    groups = {"fitted": neuron_recordings.FITTED, "held out": neuron_recordings.HELD_OUT}
    for title, recordings in groups.items():
        print(_row(title, "recorded us", "estimated us", "error", width=32))
        errors = neuron_recordings.errors(recordings)
        for each, error in zip(recordings, errors, strict=True):
            estimated = f"{each.microseconds * (1 + error):.0f}"
            print(_row(str(each), each.microseconds, estimated, f"{error:+.0%}", width=32))
        print(f"mean size of the error: {statistics.fmean(map(abs, errors)):.0%}\n", flush=True)
    for name, value in neuron_recordings.fit().items() if args.fit else ():
        print(f"{name} = {value:.3g}")
    return True


def compare(args: argparse.Namespace) -> bool:
    # The library's own __init__ swaps packages, so its folders are registered bare.
    root = args.library / "src" / "nkilib_src"
    for package in ("nkilib", "nkilib.core"):
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(root.joinpath(*package.split(".")))]
    tutorial = args.sdk / "nki/examples/matrix_multiplication/matrix_multiplication_nki_kernels.py"

    def show(label: str, ours: float, theirs: Inspection | None) -> None:
        cells = ["refuses"]
        if theirs:
            cells = [
                f"{theirs.estimated_seconds * 1e6:.0f}",
                f"{ours / theirs.estimated_seconds:.2f}",
            ]
        print(_row(label, f"{ours * 1e6:.0f}", *cells, width=32), flush=True)

    print("The cost model's estimates for trn2: the product on one core, and topk on both.")
    print(_row("", "accel us", "AWS us", "ratio", width=32))
    with simulated("trn2"):
        with mock.patch.dict(os.environ, NEURON_LOGICAL_NC_CONFIG="1"):
            operands = [torch.ones(1024, n, dtype=torch.float16) for n in (4096, 2048)]
            ours = estimated_seconds(lambda a, b: a.T @ b, *operands)
        matmul = runpy.run_path(str(tutorial))["nki_matmul_fully_optimized_"]
        specs = (TensorSpec(tuple(x.shape), "float16") for x in operands)
        show("matmul", ours, inspect(matmul, *specs))
        for rows, width, k in TOPK_SIZES:
            torch._dynamo.reset()
            ours = estimated_seconds(lambda x, k=k: x.topk(k), torch.zeros(rows, width))
            show(f"top {k} of {rows} x {width}", ours, _rotational_topk(rows, width, k))
    return True


def _rotational_topk(rows: int, width: int, k: int) -> Inspection | None:
    """As the library's own `topk` configures and launches it, with sorted results."""
    library = importlib.import_module("nkilib.core.topk.rotational_topk")
    shape = (rows, width)
    plain = library.create_topk_config(shape, "float32", k, True, min(rows, CORES))
    try:
        config = library.create_rotational_topk_config(shape, plain)
    except AssertionError:  # a part and its candidates would be too long to search
        return None
    try:
        config = library.prepare_rotational_constants(config)
        return inspect(library.rotational_topk[config.n_prgs], TensorSpec(shape, "float32"), config)
    finally:
        library.cleanup_rotational_constants()


def run(args: argparse.Namespace) -> bool:
    device, wait = _open_device(args.device)
    print(
        f"On {device}." if device.type != "cpu" else "On the simulator: the times are the host's."
    )
    print(_row("workload", "result", "accel us", "estimated us", "eager us"))
    holds = True
    for name in args.names or WORKLOADS:
        torch.manual_seed(0)
        torch._dynamo.reset()
        try:
            right, *times = _check_and_time(*WORKLOADS[name].build(args.scale), device, wait)
            cells = ("fails" if t is None else f"{t * 1e6:.0f}" for t in times)
            print(_row(name, "right" if right else "WRONG", *cells))
        except Exception as error:  # the other workloads are still worth knowing about
            right = False
            print(_row(name, "FAILED"), f"{type(error).__name__}: {error}")
        holds &= right
    return holds


def _check_and_time(
    fn: Callable[..., Any],
    inputs: Sequence[torch.Tensor],
    device: torch.device,
    wait: Callable[[], None],
) -> tuple[bool, float, float, float | None]:
    compiled = torch.compile(fn, backend="accel", options=OPTIONS)
    moved = [x.to(device) for x in inputs]
    pairs = zip(tree_leaves(compiled(*moved)), tree_leaves(fn(*inputs)), strict=True)
    right = all(_agrees(got.cpu(), want) for got, want in pairs)

    def finished(function: Callable[..., Any]) -> Callable[[], object]:
        # A lazy device computes only results that are still alive when it is waited for.
        return lambda: (function(*moved), wait())

    contenders = {"accel": finished(compiled), "eager": finished(fn)}
    try:
        contenders["eager"]()
    except Exception as error:  # the device's compiler refuses some operators, such as a long topk
        print(f"eager fails: {type(error).__name__}: {error}".partition("\n")[0], file=sys.stderr)
        del contenders["eager"]
    times = interleaved(contenders, budget_seconds=10)
    estimated = estimated_seconds(fn, *inputs, chip=sdk.chip_name())
    return (
        right,
        times["accel"].median,
        estimated,
        times["eager"].median if "eager" in times else None,
    )


def _agrees(got: torch.Tensor, want: torch.Tensor) -> bool:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    tolerance = TOLERANCE if want.is_floating_point() else 0
    wrong = ~torch.isclose(got.double(), want.double(), tolerance, tolerance, equal_nan=True)
    return bool(wrong.double().mean() <= NEAR_TIES)


def _open_device(kind: str | None) -> tuple[torch.device, Callable[[], None]]:
    kind = kind or sdk.device_type()
    if kind == "cpu":
        return torch.device(kind), lambda: None
    if missing := sdk.what_to_install(kind):
        sys.exit(missing)
    if kind == "xla":
        xla = importlib.import_module("torch_xla")
        return xla.device(), lambda: xla.sync(wait=True)
    if not importlib.util.find_spec("torch_neuronx"):
        sys.exit("timing needs torch-neuronx, to wait for the device")
    wait = importlib.import_module("torch_neuronx").synchronize  # importing it adds the device
    return torch.device(kind), wait


def _row(label: str, *cells: object, width: int = 20) -> str:
    return f"{label:{width}}" + "".join(f"{cell!s:>14}" for cell in cells)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    commands = {action.__name__: action for action in (run, estimate, recorded, calibrate, compare)}
    subparsers = parser.add_subparsers(dest="command", required=True)
    parsers = (subparsers.add_parser(name, prog=name) for name in commands)
    running, estimating, _, calibrating, comparing = parsers
    for each in (running, estimating):
        each.add_argument("names", nargs="*")
        each.add_argument("--scale", type=float, default=1.0, help="shrinks the workloads")
    running.add_argument("--device", choices=("xla", "neuron", "cpu"))
    estimating.add_argument("--chip", choices=("trn1", "trn2", "trn3"), default="trn2")
    calibrating.add_argument("--fit", action="store_true", help="fit the constants again")
    comparing.add_argument("sdk", type=Path)
    comparing.add_argument("library", type=Path)
    args = parser.parse_args(arguments)
    if unknown := set(getattr(args, "names", ())) - WORKLOADS.keys():
        parser.error(f"unknown workloads {sorted(unknown)}; there are {', '.join(WORKLOADS)}")
    with torch.no_grad():
        return 0 if commands[args.command](args) else 1


if __name__ == "__main__":
    sys.exit(main())
