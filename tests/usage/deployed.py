"""The programs that test_deployment.py runs, each in a new process: `deployed.py NAME FOLDER`.

Each prints what it saw as JSON.
"""

import contextlib
import json
import sys
import warnings
from pathlib import Path

import torch
from torch._dynamo.utils import counters

SCALE = 2


@torch.library.custom_op("deployed::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


scaled.register_fake(torch.empty_like)
scaled.register_autograd(lambda _, grad: grad * 2)


def search(queries, corpus):
    return scaled(queries @ corpus.T).topk(3).values + torch.tensor([1.0, 2.0, 3.0]).lgamma()


def inputs(rows, needs_gradient=False):
    return torch.randn(rows, 16, requires_grad=needs_gradient), torch.randn(40, 16)


def kernels_of(function, *args):
    """The names of those that ran. The result and its gradient must be eager's."""

    def outcome(fn):
        result = fn(*args)
        return result, result.requires_grad and torch.autograd.grad(result.sum(), args[0])

    with torch.profiler.profile() as profile:
        found = outcome(function)
    torch.testing.assert_close(found, outcome(search), rtol=1e-4, atol=1e-4)
    return [event.name for event in profile.events() if event.name.startswith("fused")]


@contextlib.contextmanager
def counting():
    """Yields the numbers of graphs that were traced and planned."""
    from accel_backend.frontend import supply

    counts, make_plan = {"planned": 0}, supply.make_plan
    before = counters["aot_autograd"].copy()

    def counted(*args):
        counts["planned"] += 1
        return make_plan(*args)

    supply.make_plan = counted
    yield counts
    supply.make_plan, since = make_plan, counters["aot_autograd"] - before
    counts["traced"] = since["total"] - since["autograd_cache_hit"]


def compiled(options=None):
    import accel_backend

    accel_backend.register_rule(scaled)(lambda x: x * SCALE)
    torch._dynamo.reset()
    return torch.compile(search, backend="accel", options=options, fullgraph=True)


def started(**settings):
    with counting() as counts:
        counts["kernels"] = kernels_of(compiled(**settings), *inputs(5, needs_gradient=True))
    return counts


def first(folder):
    import accel_backend

    seen = started()
    report = accel_backend.explain(search, *inputs(5), timed=True)
    seen["timed"] = [each.seconds > 0 for each in report.kernels + report.fallbacks]
    (folder / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    queries, corpus = inputs(5)
    torch._dynamo.config.enable_aot_compile = True
    torch._dynamo.mark_dynamic(queries, 0)
    compiled().aot_compile(((queries, corpus), {})).save_compiled_function(str(folder / "saved"))
    return seen


def warm(folder):
    seen = {"same": started()}
    torch.set_num_threads(3)
    seen["more threads"] = started()
    torch.set_num_threads(2)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        seen["kernels alone"] = started()
    return seen


def changed(folder):
    global SCALE
    seen = {"option": started(options={"strict": True})}
    torch.set_float32_matmul_precision("high")
    seen["precision"] = started()
    SCALE, (queries, corpus) = 3, inputs(5, needs_gradient=True)
    seen["rule"] = compiled()(queries, corpus).allclose(search(1.5 * queries, corpus), atol=1e-4)
    return seen


def shipped(folder):
    """With nothing but two files."""
    assert "accel_backend" not in sys.modules
    torch.compiler.load_cache_artifacts((folder / "artifacts").read_bytes())
    with counting() as seen, (folder / "saved").open("rb") as file:
        function, seen["kernels"] = torch.compiler.load_compiled_function(file), []
        for threads, rows in ((1, 2), (2, 5), (5, 37), (2, 3000), (3, 100_000)):
            torch.set_num_threads(threads)
            seen["kernels"].append(kernels_of(function, *inputs(rows)))
    return {"saved": seen, "frames": counters["frames"]["total"], "artifacts": started()}


def other_targets(folder):
    return {target: started(options={"target": target}) for target in ("triton", "nki")}


if __name__ == "__main__":
    warnings.filterwarnings("error", "accel")
    torch.set_num_threads(2)
    torch.manual_seed(0)
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
