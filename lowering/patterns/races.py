"""A draw in a kernel from the softmax of a product, which needs no softmax.

The largest of softmax(z) / noise is where z - log(noise) is largest, and that can be found as the
product is made. The difference rounds the noise away once z is huge, so other draws do not use it.
"""

import math
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from lowering.ir import Dot, Tensor
from lowering.patterns.registry import RESHAPING, Match, before, pattern
from lowering.rules import Builder, Operand
from lowering.rules.draws import accel
from lowering.rules.registry import aten


@pattern(accel.multinomial.default)
def multinomial(b: Builder, match: Match, weights: Operand, noise: Operand, count: int) -> Any:
    return _race(b, match, match.node.args[0], noise, count)


@pattern(aten.argmax.default)
def argmax(b: Builder, match: Match, x: Operand, dim: Any = None, keepdim: bool = False) -> Any:
    """As servers spell a draw. The noise of `exponential_` is known to be positive by its floor."""
    ratio: Any = match.node.args[0]
    if dim is None or x.dim(dim) != x.ndim - 1 or ratio.target is not aten.div.Tensor:
        return None
    weights, noise = ratio.args
    floored = before(noise, *RESHAPING, aten._to_copy.default)
    if getattr(floored, "target", None) is not aten.clamp_min.default or not _is_positive(floored):
        return None
    if not (found := _race(b, match, weights, match.lowered(noise), 1)):
        return None
    places, is_valid = (b.reshape(each, b.result.shape) for each in found)
    return b.where(is_valid, places, 0)  # a softmax that is not valid is NaN throughout


def _is_positive(floored: Node) -> bool:
    return isinstance(floor := floored.args[1], float) and floor > 0


def _race(b: Builder, match: Match, weights: Any, noise: Operand, count: int) -> Any:
    is_fused = any(each.origin.op == "accel.random_bits" for each in _sources(noise.tensor))
    if not (is_fused and noise.ndim and (source := _logits(weights))):
        return None
    logits = match.lowered(source)
    is_alike = match.lowered(weights).shape == noise.shape and logits.shape[-1:] == noise.shape[-1:]
    if not (is_alike and any(isinstance(each.stage, Dot) for each in _sources(logits.tensor))):
        return None
    noise, last = noise.widened(), noise.ndim - 1
    scores = b.reshape(logits, noise.shape).to(noise.dtype) - noise.apply("log")
    values, places = b.topk(scores, count, last, True, True)
    best = b.reshape(b.narrow(values, last, 0, 1), noise.shape[:-1])
    return places, best.apply("abs") < math.inf


def _logits(weights: Any) -> Node | None:
    """Those whose softmax along the last dimension the weights are."""
    weights = before(weights, *RESHAPING)
    if not isinstance(weights, Node):
        return None
    if weights.target is aten.exp.default:
        return _normalised(weights.args[0])
    if weights.target is aten._softmax.default and _is_last(weights, weights.args[1]):
        return _normalised(weights.args[0]) or weights.all_input_nodes[0]
    return None


def _normalised(logarithms: Any) -> Node | None:
    """The logits, if these are their log-softmax. `Categorical` subtracts their logsumexp."""
    if logarithms.target is aten._log_softmax.default and _is_last(logarithms, logarithms.args[1]):
        return logarithms.args[0]
    if logarithms.target is not aten.sub.Tensor or logarithms.kwargs:
        return None
    logits, total = logarithms.args
    is_total = getattr(total, "target", None) is aten.logsumexp.default
    return logits if is_total and total.args == (logits, [-1], True) else None


def _is_last(node: Node, dim: Any) -> bool:
    return dim in (-1, node.meta["val"].ndim - 1)


def _sources(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and what it is made from by elementwise work."""
    seen, pending = {tensor}, [tensor]
    while pending:
        yield (tensor := pending.pop())
        fresh = set() if tensor.stage else {read.tensor for read in tensor.reads} - seen
        seen |= fresh
        pending += fresh
