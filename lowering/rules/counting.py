"""Histograms."""

import math
from typing import Any

from lowering.ir import SUM
from lowering.refusal import Refusal
from lowering.rules.activations import floating
from lowering.rules.budget import affords
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.scalars import held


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
