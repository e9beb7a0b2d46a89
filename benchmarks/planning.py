"""How long planning takes as graphs grow: `python -m benchmarks.planning`.

Only accel's own work is timed, from the ATen graph to kernel sources. Nothing is built or run.
"""

import argparse
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from accel_backend.options import Options
from accel_backend.planning.planner import captured, make_plan
from accel_backend.runtime import Runtimes

Step = Callable[[Tensor, Tensor, int], Tensor]


def layers(x: Tensor, w: Tensor, _: int) -> Tensor:
    """Equal layers, each with a norm, products and a router."""
    h = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    top, experts = (h @ w).softmax(-1).topk(4)
    gate = (top * h.gather(1, experts)).sum(-1, keepdim=True)
    return x + (F.silu(h @ w.T) * gate) @ w


def unlike_layers(x: Tensor, w: Tensor, number: int) -> Tensor:
    """No two have the same shapes, so no work can be shared among them."""
    return layers(x[1:], w, number)


def chain(x: Tensor, w: Tensor, number: int) -> Tensor:
    """Nothing but the limit on a kernel's size ends a kernel."""
    return torch.where(x > number, x * 0.5, x + w[0])


def fan(x: Tensor, w: Tensor, number: int) -> Tensor:
    """One tensor that the whole graph reads."""
    return x + (w * number).amax(0)


def traced(step: Step, nodes: int) -> GraphModule:
    def graph_of(count: int) -> GraphModule:
        def repeated(x: Tensor, w: Tensor) -> Tensor:
            for number in range(count):
                x = step(x, w, number)
            return x

        return make_fx(repeated, tracing_mode="fake")(torch.empty(512, 64), torch.empty(64, 64))

    return graph_of(nodes // (len(graph_of(2).graph.nodes) - len(graph_of(1).graph.nodes)))


def planning_seconds(module: GraphModule, target: str) -> tuple[float, int]:
    runtimes = Runtimes(Options.parse({"target": target}))
    start = time.process_time()
    plan = make_plan(captured(module), (), runtimes)
    return time.process_time() - start, len(plan.launches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu", choices=("cpu", "triton", "nki"))
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 5000])
    args = parser.parse_args()
    planning_seconds(traced(layers, 50), args.target)  # imports the target
    print(f"{'graph':16}{'nodes':>8}{'launches':>10}{'seconds':>10}{'ms a node':>11}")
    for step in (layers, unlike_layers, chain, fan):
        for nodes in args.nodes:
            module = traced(step, nodes)
            count, (seconds, launches) = (
                len(module.graph.nodes),
                planning_seconds(module, args.target),
            )
            each = 1e3 * seconds / count
            print(f"{step.__name__:16}{count:8}{launches:10}{seconds:10.2f}{each:11.2f}")


if __name__ == "__main__":
    main()
