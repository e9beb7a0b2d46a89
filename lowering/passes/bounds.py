"""Finds the int64 values that fit in 32 bits."""

import torch

from lowering.ir import (
    Broadcast,
    Cast,
    Const,
    Gather,
    Index,
    InRange,
    Iota,
    Kernel,
    Map,
    Positions,
    Scan,
    Value,
    volume,
)
from lowering.ir.dtypes import SMALL_INTEGERS
from lowering.sizes import Size, Sizes, is_static

INT32_MAX = 2**31 - 1
ROOMY = 2**26  # assumed of a dynamic size, which leaves room for sums of several


def narrow_values(kernel: Kernel, sizes: Sizes) -> frozenset[Value]:
    bounds: dict[Value, float] = {}  # on the magnitude
    for value in kernel.values:
        if value.dtype == torch.int64 and (bound := _bound(value, bounds, sizes)) <= INT32_MAX:
            bounds[value] = bound
    return frozenset(bounds)


def _bound(value: Value, bounds: dict[Value, float], sizes: Sizes) -> float:
    unknown = float("inf")
    match value:
        case Const(number):
            return abs(number)
        case Iota(index):
            return _reach(index, sizes)
        case Positions(topk):  # a target that asks finds them as int32
            count = volume(topk.over)
            return count if is_static(count) else INT32_MAX
        case InRange(_, size):
            return _magnitude(size, sizes)
        case Broadcast(operand) | Gather(operand):
            return bounds.get(operand, unknown)
        case Scan(over, operand, "add") if bounds.get(operand, unknown) <= 32:
            return bounds[operand] * _magnitude(over[0].size, sizes)
        case Cast(operand) if operand.dtype == torch.bool:
            return 1
        case Cast(operand) if operand.dtype in SMALL_INTEGERS:
            return 1 << 8 * operand.dtype.itemsize
        case Map(op, args):
            found = [bounds.get(arg, unknown) for arg in args if arg.dtype == torch.int64]
            if op in ("add", "sub"):
                return sum(found)
            if op == "mul" and unknown not in found:
                return found[0] * found[1]
            if op in ("shl", "shr") and found[1] < 32:
                return found[0] * 2 ** found[1] if op == "shl" else found[0]
            if op in ("neg", "abs", "maximum", "minimum", "where", "floordiv", "mod"):
                return max(found)
    return unknown


def _reach(index: Index, sizes: Sizes) -> float:
    terms = [index.constant, *(stride * axis.size for axis, stride in index.strides.items())]
    return sum(_magnitude(term, sizes) for term in terms)


def _magnitude(size: Size, sizes: Sizes) -> float:
    if is_static(size):
        return abs(int(size))
    return ROOMY if sizes.at_most(size, ROOMY) and sizes.at_most(-size, ROOMY) else float("inf")
