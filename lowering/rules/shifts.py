"""Shifts. Eager takes a negative amount, or one past the type's width, to shift every bit out."""

from functools import partial
from typing import Any

import torch

from lowering.refusal import Refusal
from lowering.rules.arithmetic import promoted
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule


def shift(op: str, b: Builder, x: Any, places: Any) -> Operand:
    dtype = b.result.dtype
    if dtype.is_floating_point or dtype == torch.bool:
        raise Refusal("eager shifts only integers")
    x, width = promoted(b, x), torch.iinfo(dtype).bits
    if isinstance(places, int) and 0 <= places < width:
        return x.apply(op, places)
    places = promoted(b, places)
    fits = ~(places < 0) & (places < width)
    emptied = x.apply("shr", 8 * x.dtype.itemsize - 1) if op == "shr" else 0
    return b.where(fits, x.apply(op, places & (width - 1)), emptied)


for _op, _operator, _named in (
    ("shl", aten.__lshift__, aten.bitwise_left_shift),
    ("shr", aten.__rshift__, aten.bitwise_right_shift),
):
    _overloads = _named.Tensor, _named.Tensor_Scalar, _named.Scalar_Tensor
    rule(_operator.Scalar, _operator.Tensor, *_overloads)(partial(shift, _op))
