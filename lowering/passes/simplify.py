"""Simplifications of one value that change no bit of any result."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from lowering.ir import Cast, Const, InRange, Map, Value
from lowering.ir.dtypes import HALVES, extremes, held_by
from lowering.passes.ranges import lies_within
from lowering.sizes import is_static

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def simplify(value: Value) -> Value:
    match value:
        case Cast(Const(number), dtype) if _converts_exactly(number, dtype):
            return Const(held_by(number, dtype), dtype)
        case Cast(Cast(source, wide), dtype) if source.dtype == dtype and _holds(wide, dtype):
            return source
        case Map(op, (Const(first), Const(second))) if op in _COMPARISONS:
            return Const(_COMPARISONS[op](first, second), torch.bool)
        case Map("lt", (number, Const(0))) if lies_within(number, 0, math.inf):
            return Const(False, torch.bool)
        case InRange(index, size) if is_static(size) and lies_within(index, 0, size - 1):
            return index
        case Map("where", (_, chosen, otherwise)) if chosen is otherwise:
            return chosen
    return value


def _converts_exactly(number: Any, dtype: torch.dtype) -> bool:
    lowest, highest = extremes(dtype)
    return lowest <= number <= highest and held_by(number, dtype) == number


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of the one type survives a trip through the other."""
    if narrow == torch.bool or (narrow in HALVES and wide == torch.float32):
        return True
    same_kind = wide.is_floating_point == narrow.is_floating_point
    return same_kind and torch.promote_types(wide, narrow) == wide
