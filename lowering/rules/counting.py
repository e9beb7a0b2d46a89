"""Running sums and histograms. Each result takes a pass of its own, so these suit short rows."""

import math
from typing import Any

import torch

from lowering.ir import SUM, Cast, Read, Tensor, TopK
from lowering.refusal import Refusal
from lowering.rules.activations import floating
from lowering.rules.budget import affords
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.scalars import held

_NEVER_NEGATIVE = {f"aten.{op}" for op in ("_softmax", "_safe_softmax", "exp", "sigmoid", "abs")}


@rule(aten.cumsum.default)
def cumsum(b: Builder, x: Operand, dim: int, dtype: Any = None) -> Operand:
    if b.result.dtype == torch.bool:
        raise Refusal("eager has no running sum in booleans")
    x, dim = x.to(b.result.dtype).widened(), x.dim(dim)
    if x.ndim == 0:
        return x
    length, after = x.shape[dim], x.ndim - dim - 1
    if not affords(b, x.tensor.numel * length, x.tensor.numel, x):
        raise Refusal("a running sum over long rows, or many, is faster in eager")
    if b.result.dtype == torch.float32 and b.device.type == "cpu":
        x = _as_eager_accumulates(x)
    ends, terms = (b.places(length, trailing) for trailing in (after + 1, after))
    return b.reduce(SUM, b.where(ends < terms, 0, b.unsqueeze(x, dim)), [dim + 1])


def _as_eager_accumulates(x: Operand) -> Operand:
    """In float64. A target without it will do for terms that cannot cancel."""
    try:
        return x.to(torch.float64)
    except Refusal:
        if _is_never_negative(x.tensor):
            return x
        raise Refusal("eager adds these terms, which may cancel, in float64") from None


def _is_never_negative(tensor: Tensor) -> bool:
    while tensor.dtype != torch.bool and tensor.origin.op not in _NEVER_NEGATIVE:
        if not isinstance(tensor.body, Read | Cast | TopK):
            return False
        tensor = tensor.reads[-1].tensor  # any others are its indices
    return True


@rule(aten.histc.default)
def histc(b: Builder, x: Operand, bins: int = 100, min: Any = 0, max: Any = 0) -> Operand:
    if x.dtype != floating(x).dtype or not -math.inf < min < max < math.inf:
        raise Refusal("only full-precision floats, and a range that is given, are supported")
    if not affords(b, x.tensor.numel * bins, x.tensor.numel, x):
        raise Refusal("a histogram of many values is faster in eager")
    x = b.reshape(x, (x.tensor.numel,))
    low, high = held(b, min, x.dtype), held(b, max, x.dtype)
    place = ((x - low) * bins / (high - low)).apply("floor").apply("minimum", bins - 1)
    counts = place.apply("eq", b.iota(bins, 1).to(x.dtype)) & ~((x < low) | (x > high))
    return b.reduce(SUM, counts.to(x.dtype), [1])
