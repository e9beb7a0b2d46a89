"""What `python -m benchmarks.gpu` checks. Each check raises if it does not hold."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch

from benchmarks.serving import SERVING
from benchmarks.workloads import WORKLOADS
from tests import cases  # noqa: F401  (registers them)
from tests.casekit import CASES, Case
from tests.harness import check
from tests.triton.regimes import REGIMES, whole

NEAR_TIES = 0.002  # the share of results that a last-bit difference in a score may reorder


def checks(device: str, scale: float) -> Iterator[tuple[str, Callable[[], object]]]:
    """The most important first. Each name is a kind and then one word."""
    if device == "cuda":
        yield "launch no_synchronisation", check_no_synchronisation
        for mode in ("reduce-overhead", "max-autotune"):
            yield f"launch {mode}", partial(check_mode, mode)
    for name in WORKLOADS | SERVING:
        yield f"workload {name}", partial(check_workload, name, device, scale)
    for name, regime in REGIMES.items():
        yield f"regime {name}", partial(regime.check, device)
    # A bad index is an assertion on the device, as in eager, and that ends the CUDA context.
    for name, case in CASES.items():
        if not case.raises:
            yield f"case {name}", partial(check_case, case, device)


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
