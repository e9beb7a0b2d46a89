"""Scalars that eager converts with a check: fills, bounds and coefficients.

An operand of arithmetic overflows quietly. These raise, so one that does not fit is left to eager.
"""

import math
from typing import Any

import torch

from lowering.ir.dtypes import Number, extremes
from lowering.refusal import Refusal
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand


def held(b: Builder, scalar: Any, dtype: torch.dtype) -> Operand:
    """A number, a dynamic integer or a tensor of one element, in a type that must hold it."""
    if _may_overflow(b, scalar, dtype):
        named = f"every value of {scalar.dtype}" if isinstance(scalar, Operand) else scalar
        raise Refusal(f"{dtype} cannot hold {named}")
    return b.cast(scalar, dtype)


def coefficient(b: Builder, scalar: Any) -> Operand:
    """A factor such as `alpha`, which eager keeps in float32 beside half-precision tensors."""
    dtype = b.result.dtype
    kept = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return held(b, scalar, kept).widened()


def _may_overflow(b: Builder, scalar: Any, dtype: torch.dtype) -> bool:
    if isinstance(scalar, Operand):  # a float type takes any tensor, and at worst gives infinity
        if dtype.is_floating_point or dtype == torch.bool:
            return False
        (low, high), (lowest, highest) = extremes(scalar.dtype), extremes(dtype)
        return low < lowest or high > highest
    if not dtype.is_floating_point:
        return False  # the cast itself refuses
    largest = torch.finfo(dtype).max
    if isinstance(scalar, Number):
        return largest < abs(scalar) < math.inf
    if dtype != torch.float16 or not getattr(scalar, "is_integer", False):
        return False  # the wider types hold every int64
    return not (b.sizes.at_most(-int(largest), scalar) and b.sizes.at_most(scalar, int(largest)))
