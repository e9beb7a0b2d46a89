"""Powers. Eager makes products and roots of some exponents, whose edge cases are not `pow`'s."""

import math
from typing import Any

import torch

from lowering.refusal import Refusal
from lowering.rules.arithmetic import promoted
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.scalars import held
from lowering.rules.shifts import shift
from lowering.sizes import product

MOST_IN_FLOAT64 = 1024  # elements


@rule(aten.pow.Tensor_Scalar)
def to_a_number(b: Builder, x: Operand, exponent: Any) -> Operand:
    if b.result.dtype == torch.bool:
        raise Refusal("eager has no powers of booleans")
    x = promoted(b, x)
    if not x.dtype.is_floating_point:
        if not (isinstance(exponent, int) and 0 <= exponent <= torch.iinfo(b.result.dtype).max):
            raise Refusal("integers are raised only to a constant that is not negative")
        return _by_squaring(b, x, exponent)
    square = x * x if b.result.dtype != torch.bfloat16 else (x * x).to(b.result.dtype).widened()
    if exponent in (0, 1, 2, 4):
        return _by_squaring(b, x, int(exponent))
    if exponent == 3:
        return square * x
    if exponent in (0.5, -0.5):
        if b.result.dtype == torch.float16 and b.device.type == "cpu":  # C's pow, not a root
            x = b.where(x.apply("eq", -math.inf), math.inf, x + 0.0)
        return x.apply("sqrt" if exponent > 0 else "rsqrt")
    if exponent in (-1, -2):
        return 1 / (x if exponent == -1 else square)
    return _general(b, x, held(b, exponent, b.result.dtype).widened())


def _general(b: Builder, x: Operand, exponent: Operand) -> Operand:
    is_slow = x.dtype == torch.float64 and b.device.type == "cpu"
    if is_slow and b.sizes.hint(product(b.result.shape)) > MOST_IN_FLOAT64:
        raise Refusal("only eager has vectors for a general power in float64")
    return x.apply("pow", exponent)


def _by_squaring(b: Builder, x: Operand, exponent: int) -> Operand:
    if exponent < 2:
        return x if exponent else b.expand(b.scalar(1, x.dtype), x.shape)
    even = _by_squaring(b, x * x, exponent // 2)
    return even * x if exponent % 2 else even


@rule(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def to_a_tensor(b: Builder, x: Any, exponent: Operand) -> Operand:
    if b.result.dtype.is_floating_point:
        return _general(b, promoted(b, x), promoted(b, exponent))
    if isinstance(x, int) and x == 2:
        return shift("shl", b, 1, exponent)
    raise Refusal("of the integers, only 2 is raised to a tensor")
