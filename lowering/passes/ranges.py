"""The numbers that an integer can be, as far as the few operations before it show."""

import torch

from lowering.ir import Broadcast, Cast, Const, InRange, Map, Value
from lowering.ir.dtypes import extremes
from lowering.sizes import is_static

MOST_STEPS = 8  # back from the value


def lies_within(value: Value, lowest: float, highest: float) -> bool:
    if value.dtype.is_floating_point:
        return False
    low, high = _range(value, MOST_STEPS)
    return lowest <= low and high <= highest


def is_held_by(value: Value, dtype: torch.dtype) -> bool:
    """Whether it is an integer that a cast to the type leaves as it is."""
    if not dtype.is_floating_point:
        return lies_within(value, *extremes(dtype))
    exact = 2 / torch.finfo(dtype).eps
    return lies_within(value, -exact, exact)


def _range(value: Value, steps: int) -> tuple[int, int]:
    lowest, highest = map(int, extremes(value.dtype))
    found = _unwrapped(value, steps - 1) if steps else None
    return found if found and lowest <= found[0] and found[1] <= highest else (lowest, highest)


def _unwrapped(value: Value, steps: int) -> tuple[int, int] | None:
    match value:
        case Const(number):
            return int(number), int(number)
        case Broadcast(source):
            return _range(source, steps + 1)
        case Cast(source) if not source.dtype.is_floating_point:
            return _range(source, steps)
        case InRange(_, size) if is_static(size):
            return 0, int(size) - 1
        case Map("where", (_, *branches)):
            lows, highs = zip(*(_range(each, steps) for each in branches))
            return min(lows), max(highs)
        case Map("and" | "shr" | "add" | "sub" as op, args):
            (low, high), (least, most) = (_range(each, steps) for each in args)
            if op == "and":
                masks = [top for bottom, top in ((low, high), (least, most)) if bottom >= 0]
                return (0, min(masks)) if masks else None
            if op == "shr":
                return (low >> least, high >> least) if least == most else None
            return (low + least, high + most) if op == "add" else (low - most, high - least)
    return None
