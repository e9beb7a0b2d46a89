"""Whether part of a backward pass is linear in its tangent. A hook or a custom one need not be."""

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from accel_backend.torch_compat import aten, is_view

# The arguments in all of which together an operator is linear, if the others stay the same.
_LINEAR_IN = {
    **dict.fromkeys((aten.neg, aten.div, aten.sum, aten.mean, aten.clone, aten._to_copy), (0,)),
    **dict.fromkeys((aten.gather, aten.slice_backward, aten.select_backward), (0,)),
    **dict.fromkeys((aten._unsafe_view, aten.zeros_like, aten.new_zeros), (0,)),
    **dict.fromkeys((aten.add, aten.sub), (0, 1)),
    **dict.fromkeys((aten.scatter, aten.scatter_add), (0, 3)),
    aten.masked_fill: (0, 2),
    aten.where: (1, 2),
}
_PRODUCTS = (aten.mul, aten.mm, aten.bmm)
_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros)
_FILLED_WITH = {aten.scalar_tensor: 0, aten.full: 1, aten.full_like: 1}


def is_linear(node: Node, varying: Container[Node]) -> bool:
    """In those of its arguments that vary."""
    places = {i for i, x in enumerate(node.args) if isinstance(x, Node) and x in varying}
    result = node.meta.get("val")
    if not (isinstance(result, torch.Tensor) and result.is_floating_point()):
        return False
    if node.kwargs.get("rounding_mode") or node.kwargs.get("reduce"):
        return False
    if _operator(node) in _PRODUCTS:
        return len(places) == 1
    linear = (0,) if is_view(node) else _LINEAR_IN.get(_operator(node))
    if not linear or not places <= {*linear}:
        return False
    return all(i in places or _is_zero(node.args[i]) for i in linear)


def _is_zero(x: Any) -> bool:
    if not isinstance(x, Node):
        return x == 0
    if (place := _FILLED_WITH.get(_operator(x))) is not None:
        return _is_zero(x.args[place])
    return _operator(x) in _ZEROS


def _operator(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)
