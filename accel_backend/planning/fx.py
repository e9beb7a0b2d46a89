"""Between FX graphs, which tracing makes and the planner walks, and graphs as plain data."""

from typing import Any, NamedTuple

import torch
from torch import fx

from accel_backend.planning.graph import (
    Graph,
    Operation,
    OtherType,
    Ref,
    TensorType,
    counting,
    substituted,
)
from accel_backend.torch_compat import expression, finds_sizes, traced_range, user_line
from lowering.patterns.bit_tables import is_byte_table

_KINDS = {
    "placeholder": "input",
    "get_attr": "constant",
    "call_function": "call",
    "output": "output",
}


def from_fx(module: fx.GraphModule) -> Graph:
    return Graph(tuple(_operation(node, module) for node in module.graph.nodes))


class TracedRange(NamedTuple):
    """What tracing knew of one of a graph's size arguments."""

    example: int
    least: float
    most: float


def traced_sizes(module: fx.GraphModule, graph: Graph) -> list[TracedRange]:
    symbolic = {}
    for node in module.graph.find_nodes(op="placeholder"):
        x = node.meta.get("val")
        is_strided = isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested
        for size in (*x.shape, *x.stride()) if is_strided else [x]:
            if isinstance(size, torch.SymInt):
                symbolic[expression(size)] = size
    facts = {counting(x): TracedRange(1, 0, 1) for x in graph.inputs if x.is_byte_table}
    return [facts.get(n) or TracedRange(*traced_range(symbolic[n])) for n in graph.size_arguments]


def to_fx(graph: Graph) -> fx.Graph:
    """Each node's `meta` has its "operation", that operation's type as "val", and "is_view"."""
    made, ops = fx.Graph(), {kind: op for op, kind in _KINDS.items()}
    nodes: dict[str, fx.Node] = {}
    for each in graph:
        if each.kind == "constant":  # `get_attr` would want a module to own it
            node = made.create_node("get_attr", each.name, name=each.name)
        else:
            args, kwargs = substituted((each.args, each.kwargs), nodes.__getitem__)
            target = each.target if each.kind == "call" else each.name
            node = made.create_node(ops[each.kind], target, args, kwargs, name=each.name)
        node.meta.update(operation=each, val=each.type, is_view=graph.is_view(each))
        nodes[each.name] = node
    return made


def to_module(graph: Graph) -> fx.GraphModule:
    """For the branches and bodies that operators such as `torch.cond` take."""
    constants = {each.name: each.args[0] for each in graph if each.kind == "constant"}
    return fx.GraphModule(constants, to_fx(graph))


def _operation(node: fx.Node, module: fx.GraphModule) -> Operation:
    args: tuple[Any, ...]
    kind, args, kwargs = _KINDS[node.op], (), {}
    if "subgraph" in node.meta:
        kind, args = "input", (node.meta["subgraph"],)
    elif kind == "constant":
        owner, _, name = str(node.target).rpartition(".")
        args = (getattr(module.get_submodule(owner), name),)
    elif kind != "input":
        args, kwargs = _plain(node.args), _plain(node.kwargs)
    target = node.target if kind == "call" else None
    predicted = _type(node.meta.get("val"))
    traits = finds_sizes(node), kind == "input" and node.meta.get("is_frozen", False)
    details = *user_line(node), *traits, node.meta.get("copied_to", "")
    is_table = kind == "input" and is_byte_table(node)
    return Operation(node.name, kind, target, args, kwargs, predicted, *details, is_table)


def _plain(argument: Any) -> Any:
    if isinstance(argument, fx.Node):
        return Ref(argument.name)
    if isinstance(argument, list):
        return [*map(_plain, argument)]
    if isinstance(argument, tuple):
        return tuple(map(_plain, argument))
    if isinstance(argument, dict):
        return {key: _plain(each) for key, each in argument.items()}
    if isinstance(argument, slice):
        return slice(*_plain((argument.start, argument.stop, argument.step)))
    return argument


def _type(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        if example.layout != torch.strided or example.is_nested:
            return TensorType(example.dtype, example.device, is_plain=False)
        shape, strides, offset = _type((example.shape, example.stride(), example.storage_offset()))
        return TensorType(
            example.dtype, example.device, shape, strides, offset, not example.is_neg()
        )
    if isinstance(example, list | tuple):
        return tuple(map(_type, example))
    if isinstance(example, torch.SymInt):
        size = expression(example)
        return int(size) if size.is_Integer else size
    return example if isinstance(example, int) else OtherType(type(example).__name__)
