"""One of two branches, chosen by a mask."""

from typing import Any

import torch

from lowering.refusal import Refusal
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.scalars import held


def _condition(mask: Operand) -> Operand:
    if mask.dtype != torch.bool:
        raise Refusal("the condition is not boolean")
    return mask


@rule(aten.where.self)
def where(b: Builder, condition: Operand, chosen: Operand, otherwise: Operand) -> Operand:
    return b.where(_condition(condition), chosen.to(b.result.dtype), otherwise.to(b.result.dtype))


@rule(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(b: Builder, x: Operand, mask: Operand, value: Any) -> Operand:
    if isinstance(value, Operand) and value.ndim:
        raise Refusal("the value is not a scalar")
    return b.where(_condition(mask), held(b, value, x.dtype), x)
