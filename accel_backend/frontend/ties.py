"""Keeps the gradient of a maximum right when the backward graph computes its input again.

That gradient goes to the elements that equal the maximum. Under activation checkpointing the
elements are recomputed, perhaps by another kernel that sums in another order, and then none might
equal the saved maximum. So the backward graph takes the maximum again, of its own elements.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

aten: Any = torch.ops.aten

_EXTREMES = {
    aten.amax.default: aten.amax.default,
    aten.max.default: aten.amax.default,
    aten.amin.default: aten.amin.default,
    aten.min.default: aten.amin.default,
}
_SAME_VALUES = (aten.alias.default, aten.detach.default, aten.unsqueeze.default, aten.view.default)

# For each comparison, by name: which operand is the extreme, and how to take it from the other.
Ties = dict[str, tuple[int, Any, Any]]


def find_ties(joint: Graph) -> Ties:
    ties: Ties = {}
    for comparison in joint.find_nodes(op="call_function", target=aten.eq.Tensor):
        for side in (0, 1):
            extreme, elements = _source(comparison.args[side]), comparison.args[1 - side]
            op = _EXTREMES.get(getattr(extreme, "target", None))
            if op and _unaliased(extreme.args[0]) is _unaliased(elements):
                dims = extreme.args[1] if len(extreme.args) > 1 else []
                again = op(elements.meta["val"], dims, True)
                if _stripped(again) == _stripped(comparison.args[side].meta["val"]):
                    ties[comparison.name] = side, op, dims
    return ties


def keep_ties_exact(backward: GraphModule, ties: Ties) -> None:
    graph = backward.graph
    for comparison in graph.find_nodes(op="call_function", target=aten.eq.Tensor):
        if comparison.name in ties:
            side, op, dims = ties[comparison.name]
            elements = comparison.args[1 - side]
            if _source(elements).op != "placeholder":
                with graph.inserting_before(comparison):
                    again = graph.call_function(op, (elements, dims, True))
                again.meta = comparison.meta | {"val": op(elements.meta["val"], dims, True)}
                comparison.update_arg(side, again)
    backward.recompile()


def _source(node: Any, through: Any = _SAME_VALUES) -> Any:
    while isinstance(node, Node) and node.target in through:
        node = node.args[0]
    return node


def _unaliased(node: Any) -> Any:
    return _source(node, (aten.alias.default, aten.detach.default))


def _stripped(example: torch.Tensor) -> str:
    """The shape, less the leading ones that broadcasting supplies. As text, to add no guard."""
    sizes = [str(size) for size in example.shape]
    while sizes[:1] == ["1"]:
        del sizes[0]
    return " ".join(sizes)
