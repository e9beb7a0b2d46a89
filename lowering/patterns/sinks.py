"""Attention sinks: logits that join a softmax by `cat`, and whose weights are then sliced off."""

import operator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from lowering.ir.folds import SOFTMAX
from lowering.patterns.registry import Match, pattern
from lowering.rules import Builder, Operand
from lowering.rules.activations import floating
from lowering.rules.registry import aten
from lowering.rules.views import slice_bounds
from lowering.sizes import Size


@pattern(aten.slice.Tensor)
def weights_of_one_piece(
    b: Builder,
    match: Match,
    weights: Operand,
    dim: int = 0,
    start: Size = None,
    end: Size = None,
    step: Size = 1,
) -> Any:
    """Each piece gets a fold of its own, so nothing is joined, and the scores can stream."""
    softmax: Any = match.node.args[0]
    if softmax.target is not aten._softmax.default or len(softmax.users) > 1 or step != 1:
        return None
    dim, cat = weights.dim(dim), _unshifted(softmax.args[0], softmax.args[1])
    if cat.target is not aten.cat.default or weights.tensor.body is None:
        return None
    pieces, along = match.lowered(cat.args[0]), (*cat.args, 0)[1]
    if {weights.dim(along), weights.dim(softmax.args[1])} != {dim} or len(pieces) != 2:
        return None
    start, length = slice_bounds(b, weights.shape[dim], start, end, step)
    first, second = (x.shape[dim] for x in pieces)
    if (start, length) not in ((0, first), (first, second)):
        return None
    b = replace(b, origin=weights.tensor.origin)  # a view computes nothing
    logits = [floating(Operand(b, x.tensor).to(weights.dtype)) for x in pieces]
    own, other = logits if start == 0 else logits[::-1]
    (shift, total), (rival, rest) = (_folded(b, x, dim) for x in (own, other))
    peak = shift.apply("maximum", rival)
    share = (shift - peak).apply("exp")
    scale = share / (total * share + rest * (rival - peak).apply("exp"))
    return ((own - shift).apply("exp") * scale).to(weights.dtype)


def _folded(b: Builder, x: Operand, dim: int) -> Any:
    return (x, b.scalar(1, x.dtype)) if x.shape[dim] == 1 else b.fold(SOFTMAX, x, [dim])


def _unshifted(node: Any, dim: int) -> Any:
    """The logits, from which their own maximum may have been taken."""
    if node.target is not aten.sub.Tensor or node.kwargs or not isinstance(node.args[1], Node):
        return node
    logits, peak = node.args
    if peak.target is operator.getitem and peak.args[1] == 0:
        peak = peak.args[0]
    is_peak = peak.target in (aten.max.dim, aten.amax.default)
    return logits if is_peak and peak.args in ((logits, dim, True), (logits, [dim], True)) else node
