"""Division, plain and with rounding."""

import math
from typing import Any

import torch

from lowering.ir.dtypes import HALVES, extremes
from lowering.refusal import Refusal
from lowering.rules.arithmetic import is_number, promoted, second_operand
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule


@rule(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(b: Builder, x: Any, y: Any, rounding_mode: str | None = None) -> Operand:
    if rounding_mode == "floor":
        return floor_divide(b, x, y)
    if rounding_mode == "trunc":
        return _truncated(b, x, y)
    divisor = second_operand(b, y, scales=True)
    if b.device.type == "cuda" and is_number(y):
        return promoted(b, x) * (1 / divisor)  # as eager does there
    return promoted(b, x) / divisor


def _truncated(b: Builder, x: Any, y: Any) -> Operand:
    if b.result.dtype in HALVES:
        raise Refusal("whether eager rounds a half-precision quotient first depends on its kernel")
    if b.result.dtype.is_floating_point:
        return div(b, x, y).apply("trunc")
    below, inexact = _of_integers("floordiv", b, x, y), _of_integers("mod", b, x, y) > 0
    return b.where((below < 0) & inexact, below + 1, below)


@rule(aten.floor_divide.default)
def floor_divide(b: Builder, x: Any, y: Any) -> Operand:
    if not b.result.dtype.is_floating_point:
        return _of_integers("floordiv", b, x, y)
    x, divisor = promoted(b, x), second_operand(b, y, scales=True)
    rest = _fmod(b, x, divisor, y)
    exact = (x - rest) / divisor  # a whole number, but for the rounding of the division
    exact = b.where(_has_other_sign(rest, divisor), exact - 1, exact)
    whole, plain = exact.apply("floor"), x / divisor
    whole = b.where(exact - whole > 0.5, whole + 1, whole)
    return b.where(divisor.apply("eq", 0), plain, b.where(exact.apply("eq", 0), plain * 0, whole))


@rule(aten.remainder.Scalar, aten.remainder.Tensor, aten.remainder.Scalar_Tensor)
def remainder(b: Builder, x: Any, y: Any) -> Operand:
    if not b.result.dtype.is_floating_point:
        return _of_integers("mod", b, x, y)
    divisor = promoted(b, y)
    rest = _fmod(b, promoted(b, x), divisor, y)
    return b.where(_has_other_sign(rest, divisor), rest + divisor, rest)


@rule(aten.fmod.Scalar, aten.fmod.Tensor)
def fmod(b: Builder, x: Operand, y: Any) -> Operand:
    if b.result.dtype.is_floating_point:
        return _fmod(b, promoted(b, x), promoted(b, y), y)
    rest = _of_integers("mod", b, x, y)
    return b.where((promoted(b, x) < 0) & (rest > 0), rest - y, rest)


def _of_integers(op: str, b: Builder, x: Any, y: Any) -> Operand:
    if isinstance(y, Operand) or not b.sizes.at_most(1, y):
        raise Refusal("integers are divided with rounding only by a positive number")
    x, divisor = promoted(b, x), promoted(b, y)
    if isinstance(y, int) and y.bit_count() == 1 and y <= extremes(b.result.dtype)[1]:
        return x.apply("shr", y.bit_length() - 1) if op == "floordiv" else x & y - 1
    return x.apply(op, divisor)


def _fmod(b: Builder, x: Operand, divisor: Operand, y: Any) -> Operand:
    """`y` is the divisor as it was given. For 1, 2, 4 and so on, plain arithmetic is exact."""
    fits = isinstance(y, int | float) and 1 <= y <= torch.finfo(b.result.dtype).max
    if not (fits and math.frexp(y)[0] == 0.5):
        return x.apply("fmod", divisor)
    rest = x - (x * (1 / y)).apply("trunc") * divisor
    return b.where(rest.apply("eq", 0), x * 0, rest)  # a zero keeps the dividend's sign


def _has_other_sign(rest: Operand, divisor: Operand) -> Operand:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))
