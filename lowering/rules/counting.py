"""Histograms."""

import math
from typing import Any

import torch

from lowering.ir import SUM
from lowering.refusal import Refusal
from lowering.rules.budget import affords
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.scalars import held
from lowering.rules.scatters.places import Places, filled, write


@rule(aten.histc.default)
def histc(b: Builder, x: Operand, bins: int = 100, min: Any = 0, max: Any = 0) -> Operand:
    if x.dtype != x.widened().dtype or not -math.inf < min < max < math.inf:
        raise Refusal("only full-precision numbers, and a range that is given, are supported")
    x = b.reshape(x, (x.tensor.numel,))
    low, high = held(b, min, x.dtype), held(b, max, x.dtype)
    if x.dtype.is_floating_point:
        place = ((x - low) * bins / (high - low)).apply("floor")
    elif b.device.type != "cpu" and isinstance(span := max - min, int):
        place = ((x - low).to(torch.int64) * bins).apply("floordiv", span)
    else:
        raise Refusal("eager counts integers only on a GPU, between whole bounds")
    is_inside = x.apply("ge", low) & x.apply("le", high)
    place = b.where(is_inside, place.apply("minimum", bins - 1), 0).to(torch.int32)
    if affords(b, x.tensor.numel * bins, x.tensor.numel, None):
        return b.reduce(SUM, (place.apply("eq", b.places(bins, 1)) & is_inside).to(x.dtype), [1])
    counts = filled(b, 0, torch.int32, (bins,))
    ones = b.scalar(1, counts.dtype)
    return write(b, counts, Places.along(b, counts, 0, place), ones, "add", is_inside)
