"""Turns a plan into one straight-line Python function, which FX prints and frees tensors in."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from accel_backend.planning.plan import Launch, Plan
from accel_backend.runtime import Launcher
from accel_backend.torch_compat import aten
from lowering.ir import Buffer
from lowering.sizes import Size, as_python


def host_function(
    module: GraphModule, plan: Plan, launchers: Mapping[Launch, Launcher], trusts_inputs: bool
) -> Callable[..., Sequence[Any]]:
    """A function of the list of arguments, which it empties, and then the plan's symbols."""
    host = _Host(plan, trusts_inputs)
    for step in sorted(plan.steps, key=lambda step: getattr(step, "op", None) == "output"):
        if isinstance(step, Launch):
            host.launch(step, launchers[step])
        else:
            host.run_in_eager(step)
    return GraphModule(module, host.graph).forward


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Kernels rely on the strides that tracing predicted, and an operator may return others."""
    if tensor.stride() == strides:
        return tensor
    dims = list(zip(tensor.shape, tensor.stride(), strides, strict=True))
    if all(size == 1 or real == wanted for size, real, wanted in dims):
        return tensor
    distinct = tensor[tuple(slice(None if wanted else 1) for _, _, wanted in dims)]
    return distinct.new_empty_strided(distinct.shape, strides).copy_(distinct)


def ordered_topk(
    x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Sequence[torch.Tensor]:
    """A topk that is left to eager keeps the order that kernels promise, which eager's does not."""
    if x.ndim == 0 or x.dtype == torch.bool or x.is_complex() or not 0 < k <= x.shape[dim]:
        return torch.topk(x, k, dim, largest, sorted)  # nothing to order, or eager's error
    in_order = x.sort(dim=dim, descending=largest, stable=True)
    return [
        each.narrow(dim, 0, k).clone(memory_format=torch.contiguous_format) for each in in_order
    ]


class _Host:
    def __init__(self, plan: Plan, trusts_inputs: bool) -> None:
        self.plan = plan
        self.trusts_inputs = trusts_inputs  # Dynamo guards the strides of a forward graph's
        self.graph = Graph()
        arguments = self.graph.placeholder("arguments")
        self.sizes = {symbol: self.graph.placeholder(symbol.name) for symbol in plan.symbols.all}
        self.values: dict[Node, Any] = {}
        self.buffers: dict[Buffer, Node] = {}
        self.roots = {tensor.buffer: node for node, tensor in plan.demand.roots.items()}
        placeholders = plan.demand.eager[-1].graph.find_nodes(op="placeholder")
        used = set(plan.demand.eager)
        for number, node in enumerate(placeholders):
            if node in used:
                self.values[node] = self._call(operator.getitem, arguments, number, name=node.name)
        self.graph.call_method("clear", (arguments,))

    def run_in_eager(self, node: Node) -> None:
        if node in self.plan.demand.sizes:
            self.values[node] = self._size(self.plan.demand.sizes[node])
        elif node.op != "placeholder":
            self.values[node] = self.graph.node_copy(node, self.values.__getitem__)
            self.values[node].meta = {}
            if node.target is aten.topk.default:
                self.values[node].target = ordered_topk

    def launch(self, launch: Launch, launcher: Launcher) -> None:
        kernel = launch.program.kernel
        arguments = [*map(self._buffer, kernel.inputs), *map(self._size, kernel.symbols)]
        results = self._call(launcher, *arguments, name=launch.program.name)
        for number, buffer in enumerate(kernel.outputs):
            self.buffers[buffer] = self._call(operator.getitem, results, number, name="buffer")
            if buffer in self.roots:
                self.values[self.roots[buffer]] = self.buffers[buffer]

    def _buffer(self, buffer: Buffer) -> Node:
        if buffer not in self.buffers:
            source = self.plan.sources[buffer]
            value = self.values[source]
            if buffer.shape and not (source.op == "placeholder" and self.trusts_inputs):
                value = self._call(with_strides, value, tuple(map(self._size, buffer.strides)))
            self.buffers[buffer] = value
        return self.buffers[buffer]

    def _size(self, size: Size) -> int | Node:
        if isinstance(size, int):
            return size
        if size not in self.sizes:
            used = sorted(size.free_symbols, key=str)
            evaluate = eval(f"lambda {', '.join(map(str, used))}: {as_python(size)}")
            evaluate.__name__ = "size"  # FX cannot print a call to a lambda
            self.sizes[size] = self._call(evaluate, *map(self._size, used))
        return self.sizes[size]

    def _call(self, function: Callable[..., Any], *args: Any, name: str | None = None) -> Node:
        return self.graph.create_node("call_function", function, args, name=name)
