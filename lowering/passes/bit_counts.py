"""Finds population counts, however their shifts, masks and additions are spelled.

Each integer is followed as a weighted sum of the bits of one earlier value. A mask or a shift keeps
that form wherever no carry can cross its edge. If every weight comes out as 1, it is a count. This
is a proof for all inputs, so it serves 64-bit words as it does bytes.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace

import torch

from lowering.ir import Cast, Const, Kernel, Map, Value
from lowering.ir.dtypes import arithmetic_type, extremes
from lowering.ir.rewrite import Rewriter
from lowering.ir.values import cast

FEWEST_BITS = 8  # below which the shifts and masks are as cheap


@dataclass(frozen=True)
class _BitSum:
    source: Value
    weights: tuple[int, ...]  # of its bits, from the lowest
    known: float = math.inf  # how many of the value's low bits agree with the sum

    @staticmethod
    def of(value: Value) -> _BitSum:
        weights = [1 << place for place in range(8 * value.dtype.itemsize)]
        weights[-1] *= -1 if value.dtype.is_signed else 1
        return _BitSum(value, tuple(weights))

    def plus(self, other: _BitSum) -> _BitSum:
        weights = tuple(map(operator.add, self.weights, other.weights))
        return _BitSum(self.source, weights, min(self.known, other.known))

    def times(self, factor: int) -> _BitSum:
        return replace(self, weights=tuple(factor * each for each in self.weights))

    def below(self, place: int) -> _BitSum | None:
        """The bits below a place, unless they can carry into it."""
        weights = tuple(each % (1 << place) for each in self.weights)
        is_closed = place <= self.known and sum(weights) < 1 << place
        return _BitSum(self.source, weights) if is_closed else None

    def shifted_right(self, places: int) -> _BitSum | None:
        weights = tuple(each >> places for each in self.weights)
        return self.below(places) and _BitSum(self.source, weights, self.known - places)

    def masked(self, mask: int) -> _BitSum | None:
        """Each run of ones keeps what is below its end, less what is below its start."""
        kept, edges = self if mask < 0 else self.below(0), mask ^ mask << 1
        for place in (each for each in range(edges.bit_length()) if edges >> each & 1):
            if not (kept and (part := self.below(place))):
                return None
            kept = kept.plus(part.times(-1 if mask >> place & 1 else 1))
        return kept

    def wrapped(self, dtype: torch.dtype) -> _BitSum:
        (lowest, highest), width = extremes(dtype), 8 * dtype.itemsize
        least, most = (sum(pick(each, 0) for each in self.weights) for pick in (min, max))
        if self.known == math.inf and lowest <= least and most <= highest:
            return self
        exact = self.below(width)
        if exact and sum(exact.weights) <= highest:
            return exact
        return replace(self, known=min(self.known, width))

    @property
    def counted(self) -> int | None:
        """The mask of the bits that it counts, if that is all that it does."""
        is_count = self.known == math.inf and set(self.weights) <= {0, 1}
        if not is_count or sum(self.weights) < FEWEST_BITS:
            return None
        return sum(weight << place for place, weight in enumerate(self.weights))


def find_bit_counts(kernel: Kernel) -> Kernel:
    if not any(isinstance(x, Map) and x.op in ("and", "mod") for x in kernel.values):
        return kernel
    sums: dict[Value, _BitSum] = {}
    for value in kernel.values:
        if not value.dtype.is_floating_point and (found := _followed(value, sums)):
            sums[value] = found if value.dtype == torch.bool else found.wrapped(value.dtype)
    if not any(each.counted for each in sums.values()):
        return kernel

    def change(old: Value, new: Value) -> Value:
        if old not in sums or not (mask := sums[old].counted):
            return new
        word = rewrite(sums[old].source)
        word = cast(word, arithmetic_type(word.dtype))
        width = 8 * word.dtype.itemsize
        mask -= mask >> width - 1 << width  # as a signed number
        word = word if mask == -1 else Map("and", (word, Const(mask, word.dtype)))
        return cast(Map("popcount", (word,)), old.dtype)

    rewrite = Rewriter(change=change)
    return replace(kernel, stores=tuple(map(rewrite, kernel.stores)))


def _followed(value: Value, sums: dict[Value, _BitSum]) -> _BitSum | None:
    def bits(operand: Value) -> _BitSum:
        return sums.get(operand) or _BitSum.of(operand)

    if not all(x in sums or _is_integer(x) for x in value.operands):
        return None
    match value:
        case Cast(source, torch.bool):
            return _with_number("ne", bits(source), 0)
        case Cast(source):
            return bits(source)
        case Map(op, (x, Const(number))):
            return _with_number(op, bits(x), int(number))
        case Map("add" | "mul" | "and" as op, (Const(number), x)):
            return _with_number(op, bits(x), int(number))
        case Map("add" | "sub" as op, (x, y)) if bits(x).source is bits(y).source:
            return bits(x).plus(bits(y).times(1 if op == "add" else -1))
    return None


def _with_number(op: str, x: _BitSum, number: int) -> _BitSum | None:
    is_power = number > 0 and number.bit_count() == 1
    match op:
        case "add" if number == 0:
            return x
        case "mul":
            return x.times(number)
        case "shl":
            return x.times(1 << number)
        case "shr":
            return x.shifted_right(number)
        case "floordiv" if is_power:
            return x.shifted_right(number.bit_length() - 1)
        case "and":
            return x.masked(number)
        case "mod" if is_power:
            return x.masked(number - 1)
        case "ne" | "gt" if number == 0 and x.known == math.inf and sum(map(bool, x.weights)) == 1:
            weights = (each > 0 or (each < 0 and op == "ne") for each in x.weights)
            return _BitSum(x.source, tuple(map(int, weights)))
    return None


def _is_integer(value: Value) -> bool:
    return not value.dtype.is_floating_point and value.dtype != torch.bool
