"""Builds instructions, and from them the float operators as eager defines them."""

import math
from typing import TypeVar

import numpy as np
import torch

from lowering.ir import SUM, Axes, Const, Reducer, Value
from lowering.ir.rewrite import Interner
from lowering.targets.nki.instructions import (
    ARITHMETIC,
    COMPARISONS,
    LOGICAL,
    Accumulate,
    Instruction,
    stored_as,
)

V = TypeVar("V", bound=Value)
Operand = Value | float

_NO_FRACTION = 2.0**23  # a float32 from here up is whole
_SIGN_BIT = -(2**31)
_UPPER_HALF_OF_MANTISSA = -(2**12)


class Floats:
    def __init__(self) -> None:
        self.intern = Interner()
        self.bounds: dict[Value, tuple[float, float]] = {}  # of values that cannot be NaN

    def bounded(self, value: V, low: float, high: float) -> V:
        value = self.intern(value)
        known_low, known_high = self.bounds.get(value, (low, high))
        self.bounds[value] = max(low, known_low), min(high, known_high)
        return value

    def value(self, x: Operand) -> Value:
        if isinstance(x, Value):
            return x
        number = float(np.float32(x))
        constant = self.intern(Const(number, torch.float32))
        return constant if math.isnan(number) else self.bounded(constant, number, number)

    def apply(self, op: str, *operands: Operand, dtype: torch.dtype = torch.float32) -> Value:
        args = tuple(map(self.value, operands))
        numbers = [np.float32(arg.number) for arg in args if isinstance(arg, Const)]
        if op in ARITHMETIC and len(numbers) == len(args):
            with np.errstate(all="ignore"):
                return self.value(float(getattr(np, op)(*numbers)))
        if op in (*COMPARISONS, *LOGICAL):
            narrow = torch.uint8 if dtype == torch.float32 else dtype
            return self.bounded(Instruction(op, args, narrow), 0, 1)
        result = self.intern(Instruction(op, args, dtype))
        spans = [self.bounds.get(arg, (math.nan, math.nan)) for arg in args]
        if op in ARITHMETIC and np.isfinite(spans).all():
            corners = getattr(np, op).outer(*np.array(spans, np.float64))
            return self.bounded(result, float(corners.min()), float(corners.max()))
        return result

    def convert(self, x: Value, dtype: torch.dtype) -> Value:
        if stored_as(x.dtype) == stored_as(dtype):
            return x
        return self.intern(Instruction("copy", (x,), dtype))

    def where(
        self, test: Value, chosen: Operand, otherwise: Operand, dtype: torch.dtype = torch.float32
    ) -> Value:
        branches = self.value(chosen), self.value(otherwise)
        match test:
            case Instruction("equal", (flag, Const(0))) if stored_as(flag.dtype) == torch.uint8:
                test, branches = flag, branches[::-1]  # rather than a pass to negate it
            case Instruction("not_equal", (word, Const(0))) if word.dtype == torch.int32:
                test = self.apply("bits", word, dtype=torch.uint32)
        result = self.intern(Instruction("where", (test, *branches), dtype))
        if all(branch in self.bounds for branch in branches):
            ends = [end for branch in branches for end in self.bounds[branch]]
            return self.bounded(result, min(ends), max(ends))
        return result

    def negative(self, x: Value) -> Value:
        return self.apply("multiply", x, -1)

    def extreme(self, op: str, x: Value, y: Value) -> Value:
        """The chip's `maximum` and `minimum` are undefined on NaN, which has to win."""
        if x in self.bounds and y in self.bounds:
            return self.apply(op, x, y)
        x, y = (y, x) if x in self.bounds else (x, y)
        if op == "maximum" and self.bounds.get(y) == (0, 0):
            return self.apply("relu", x)
        beaten = self.apply("less" if op == "maximum" else "greater", x, y)
        if y not in self.bounds:
            beaten = self.apply("logical_or", beaten, self.apply("not_equal", y, y))
        return self.where(beaten, y, x)

    def reduce(self, reducer: Reducer, x: Value, over: Axes) -> Value:
        if reducer is SUM:
            return self.intern(Accumulate(over, x, SUM))
        if x in self.bounds:
            return self.bounded(Accumulate(over, x, reducer), *self.bounds[x])
        # The scalar engine sums as it goes, and 16-bit floats are compared four times as fast.
        magnitudes = self.apply("abs", x, dtype=torch.bfloat16)
        is_number = self.apply("less_equal", magnitudes, math.inf, dtype=torch.bfloat16)
        is_number = self.apply("bits", is_number, dtype=torch.uint16)
        best = self.intern(Accumulate(over, self.where(is_number, x, 0), reducer))
        total = self.reduce(SUM, magnitudes, over)
        return self.where(self.apply("less_equal", total, math.inf), best, math.nan)

    def divide(self, x: Value, y: Value, exactly: bool = False) -> Value:
        """The chip multiplies by the reciprocal. `exactly` corrects the last bit afterwards."""
        if isinstance(y, Const) and 2.0**-126 <= abs(y.number) <= 2.0**126:
            inverse = self.value(1 / y.number)
            quotient = self.apply("multiply", x, inverse)
            exactly &= abs(math.frexp(y.number)[0]) != 0.5
        elif isinstance(x, Const) and x.number == 1:
            return self.apply("reciprocal", y)
        else:  # the reciprocal of a subnormal overflows
            scale = self.where(self.apply("less", self.apply("abs", y), 2.0**-126), 2.0**24, 1)
            y = self.apply("multiply", y, scale)
            x = self.apply("multiply", x, scale)
            inverse = self.apply("reciprocal", y)
            quotient = self.apply("multiply", x, inverse)
        if not exactly:
            return quotient
        # Products of half mantissas are exact, so this is the true remainder (Dekker).
        remainder = x
        for q_part in self._halves(quotient):
            for y_part in self._halves(y):
                remainder = self.apply(
                    "subtract", remainder, self.apply("multiply", q_part, y_part)
                )
        step = self.apply("multiply", remainder, inverse)
        is_small = self.apply("less", self.apply("abs", step), self.apply("abs", quotient))
        return self.where(is_small, self.apply("add", quotient, step), quotient)

    def whole(self, op: str, x: Value) -> Value:
        """`round`, `floor`, `ceil` or `trunc`."""
        if op == "ceil":
            return self.negative(self.whole("floor", self.negative(x)))
        magnitude = self.apply("abs", x)
        nearest = self.apply("subtract", self.apply("add", magnitude, _NO_FRACTION), _NO_FRACTION)
        nearest = self.where(self.apply("less", magnitude, _NO_FRACTION), nearest, magnitude)
        if op == "trunc":
            nearest = self.apply("subtract", nearest, self.apply("greater", nearest, magnitude))
        result = self.with_sign_of(nearest, x)
        if op == "floor":
            return self.apply("subtract", result, self.apply("greater", result, x))
        return result

    def with_sign_of(self, magnitude: Value, x: Value) -> Value:
        sign = self._masked(x, _SIGN_BIT)
        signed = self.apply("bitwise_or", self._bits(magnitude), sign, dtype=torch.int32)
        return self.apply("bits", signed)

    def of_positive(self, op: str, x: Value) -> Value:
        """`log`, `sqrt` or `rsqrt`. The chip's are valid only well inside the positive floats."""
        is_tiny, is_huge = self.apply("less", x, 2.0**-32), self.apply("greater", x, 2.0**32)

        def by_size(tiny: float, huge: float, otherwise: float) -> Value:
            return self.where(is_tiny, tiny, self.where(is_huge, huge, otherwise))

        is_positive, is_finite = self.apply("greater", x, 0), self.apply("less", x, math.inf)
        is_ordinary = self.apply("logical_and", is_positive, is_finite)
        scaled = self.apply("multiply", x, by_size(2.0**88, 2.0**-88, 1))
        result = self.apply(op, self.where(is_ordinary, scaled, 1))
        special = self.where(self.apply("less", x, 0), math.nan, x)
        if op == "log":
            result = self.apply("add", result, by_size(-88 * math.log(2), 88 * math.log(2), 0))
            special = self.where(self.apply("equal", x, 0), -math.inf, special)
        elif op == "sqrt":
            result = self.apply("multiply", result, by_size(2.0**-44, 2.0**44, 1))
        else:
            result = self.apply("multiply", result, by_size(2.0**44, 2.0**-44, 1))
            special = self.apply("reciprocal", special)
        return self.where(is_ordinary, result, special)

    def _halves(self, x: Value) -> tuple[Value, Value]:
        if isinstance(x, Const):
            bits = np.float32(x.number).view(np.int32) & np.int32(_UPPER_HALF_OF_MANTISSA)
            upper = self.value(float(bits.view(np.float32)))
        else:
            upper = self.apply("bits", self._masked(x, _UPPER_HALF_OF_MANTISSA))
        return upper, self.apply("subtract", x, upper)

    def _masked(self, x: Value, mask: int) -> Value:
        bits = self.intern(Const(mask, torch.int32))
        return self.apply("bitwise_and", self._bits(x), bits, dtype=torch.int32)

    def _bits(self, x: Value) -> Value:
        return self.apply("bits", self.convert(x, torch.float32), dtype=torch.int32)
