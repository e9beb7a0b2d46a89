"""Running sums and histograms. Each result takes a pass of its own, so these suit short rows."""

import math
from typing import Any

import torch

from lowering.ir import SUM
from lowering.refusal import Refusal
from lowering.rules.activations import floating
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule

LONGEST_RUNNING_SUM = 64  # in any number of rows
MOST_TERMS = 1 << 17  # over all results, for longer rows and for histograms


@rule(aten.cumsum.default)
def cumsum(b: Builder, x: Operand, dim: int, dtype: Any = None) -> Operand:
    if b.result.dtype == torch.bool:
        raise Refusal("eager has no running sum in booleans")
    x, dim = x.to(b.result.dtype).widened(), x.dim(dim)
    if x.ndim == 0:
        return x
    length, after = x.shape[dim], x.ndim - dim - 1
    is_short = b.sizes.at_most(length, LONGEST_RUNNING_SUM)
    if not (is_short or b.sizes.at_most(x.tensor.numel * length, MOST_TERMS)):
        raise Refusal("a running sum over long rows is faster in eager")
    ends, terms = (b.places(length, trailing) for trailing in (after + 1, after))
    return b.reduce(SUM, b.where(ends < terms, 0, b.unsqueeze(x, dim)), [dim + 1])


@rule(aten.histc.default)
def histc(b: Builder, x: Operand, bins: int = 100, min: Any = 0, max: Any = 0) -> Operand:
    if x.dtype != floating(x).dtype or not -math.inf < min < max < math.inf:
        raise Refusal("only full-precision floats, and a range that is given, are supported")
    if not b.sizes.at_most(x.tensor.numel * bins, MOST_TERMS):
        raise Refusal("a histogram of many values is faster in eager")
    x = b.reshape(x, (x.tensor.numel,))
    low, high = b.scalar(min, x.dtype), b.scalar(max, x.dtype)
    place = ((x - low) * bins / (high - low)).apply("floor").apply("minimum", bins - 1)
    counts = place.apply("eq", b.iota(bins, 1).to(x.dtype)) & ~((x < low) | (x > high))
    return b.reduce(SUM, counts.to(x.dtype), [1])
