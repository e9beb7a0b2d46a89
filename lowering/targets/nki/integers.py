"""Exact integers on engines that compute in float32.

Every integer has known bounds. One that stays within 2**24 is a single float. A wider one is a
tuple of limbs, lowest first: 16 unsigned bits each, and the signed rest in the last.
"""

from functools import reduce
from itertools import pairwise

import torch

from lowering.ir import MAX, SUM, Axes, Const, Reducer, Value, volume
from lowering.refusal import Refusal
from lowering.targets.nki.floats import Floats
from lowering.targets.nki.instructions import Limb

Limbs = tuple[Value, ...]
EXACT = 2**24
BASE = 2**16
NO_INT64 = "the chip has no int64, and these integers may need more than 32 bits"


class Integers:
    def __init__(self, floats: Floats) -> None:
        self.f = floats

    def span(self, x: Limbs) -> tuple[int, int]:
        low, high = map(int, self.f.bounds[x[-1]])
        unit = BASE ** (len(x) - 1)
        return low * unit, (high + 1) * unit - 1

    def fits(self, x: Limbs, dtype: torch.dtype) -> bool:
        low, high = self.span(x)
        return torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max

    def constant(self, number: int) -> Limbs:
        if abs(number) <= EXACT:
            return (self.f.value(number),)
        return (self.f.value(number % BASE), *self.constant(number // BASE))

    def unpack(self, x: Value, low: int, high: int) -> Limbs:
        """The integers that a tile holds."""
        if max(-low, high) <= EXACT and x.dtype != torch.int64:
            return (self.f.bounded(x, low, high),)
        top = x.dtype.itemsize // 2 - 1
        lower = (self.f.bounded(Limb(x, torch.uint16, n), 0, BASE - 1) for n in range(top))
        upper = Limb(x, torch.int16, top)
        return (*lower, self.f.bounded(upper, low // BASE**top, high // BASE**top))

    def pack(self, x: Limbs, dtype: torch.dtype) -> Value:
        if (
            isinstance(x[0], Limb)
            and x[0].value.dtype == dtype
            and self._are_limbs_of(x, x[0].value)
        ):
            return x[0].value
        if len(x) == 1 and dtype == torch.int32 and x[0].dtype == torch.uint32:
            return self.f.apply("bits", x[0], dtype=dtype)
        if len(x) == 1 and dtype != torch.int64:
            return self.f.convert(x[0], dtype)
        return self.f.apply("pack", *self.resized(x, dtype.itemsize // 2), dtype=dtype)

    def as_float(self, x: Limbs) -> Value:
        """Rounded if need be, which never changes the sign."""
        return reduce(
            lambda high, low: self.f.apply("add", self.f.apply("multiply", high, BASE), low),
            reversed(x),
        )

    def single(self, x: Limbs) -> Value:
        if len(x) > 1:
            raise Refusal("the chip computes this in float32, which is exact only up to 2**24")
        return x[0]

    def nearest(self, x: Value) -> Limbs:
        """A float as int32, rounded to even. What does not fit gives the lowest, as on x86."""
        fits = self.f.apply("less", self.f.apply("abs", x), 2.0**31)
        word = self.f.convert(self.f.where(fits, x, -(2.0**31)), torch.int32)
        return self.unpack(word, -(2**31), 2**31 - 1)

    def of_whole(self, x: Value) -> Limbs:
        """A whole float as int64. What does not fit gives the lowest, as on x86."""
        f = self.f
        x = f.where(f.apply("less", f.apply("abs", x), 2.0**63), x, -(2.0**63))
        limbs = []
        for _ in range(3):
            upper = f.whole("floor", f.apply("multiply", x, 1 / BASE))
            lower = f.apply("subtract", x, f.apply("multiply", upper, BASE))
            limbs.append(f.bounded(lower, 0, BASE - 1))
            x = upper
        return (*limbs, f.bounded(x, -BASE // 2, BASE // 2 - 1))

    def wrap(self, x: Limbs, dtype: torch.dtype) -> Limbs:
        count = max(1, dtype.itemsize // 2)
        if len(x) <= count and self.fits(x, dtype):
            return x
        *lower, top = self.resized(x, count)
        return (*lower, self._low_bits(top, dtype if count == 1 else torch.int16))

    def divide(self, x: Value, divisor: int) -> tuple[Value, Value]:
        """The quotient and the remainder, with Python's signs."""
        f = self.f
        low, high = self.span((x,))
        if divisor == 1:
            return x, f.value(0)
        if low // divisor == high // divisor:
            quotient = f.value(low // divisor)
            return quotient, f.apply("subtract", x, low - low % divisor) if low // divisor else x
        if max(-low, high) + 2 * divisor > EXACT // 2 and divisor & (divisor - 1):
            raise Refusal("the chip divides in float32, which is exact only up to 2**23")
        nearest = f.convert(f.apply("multiply", x, 1 / divisor), torch.int32)
        is_over = f.apply("greater", f.apply("multiply", nearest, divisor), x)
        quotient = f.bounded(f.apply("subtract", nearest, is_over), low // divisor, high // divisor)
        remainder = f.apply("subtract", x, f.apply("multiply", quotient, divisor))
        return quotient, f.bounded(remainder, 0, divisor - 1)

    def long_division(self, x: Limbs, divisor: int) -> tuple[Limbs, Limbs]:
        """As `divide`, of any integer. It takes as many bits at a time as float32 has room for."""
        f = self.f
        if len(x) == 1 and (self._within(x[0], EXACT // 4) or not divisor & (divisor - 1)):
            quotient, remainder = self.divide(x[0], divisor)
            return (quotient,), (remainder,)
        base = next((2**n for n in (16, 8, 4, 2) if divisor * (2**n + 2) <= EXACT // 2), 2)
        *lower, top = self.resized(x, max(2, len(x)))
        quotient, remainder = self.divide(top, divisor)
        limbs = [quotient]
        for rest in reversed(lower):
            quotient, unit = f.value(0), BASE
            while unit > 1:
                unit //= base
                digit, rest = self.divide(rest, unit) if unit > 1 else (rest, rest)
                part = f.apply("add", f.apply("multiply", remainder, base), digit)
                found, remainder = self.divide(part, divisor)
                quotient = f.apply("add", f.apply("multiply", quotient, base), found)
            limbs.insert(0, quotient)
        return tuple(limbs), (remainder,)

    def arithmetic(self, op: str, x: Limbs, y: Limbs) -> Limbs:
        """`add`, `subtract` or `multiply`, before wrapping."""
        if len(x) == len(y) == 1 and self._within(result := self.f.apply(op, *x, *y), EXACT):
            return (result,)
        count = max(2, len(x), len(y))
        if op != "multiply":
            pairs = zip(self.resized(x, count), self.resized(y, count), strict=True)
            return self.carry([self.f.apply(op, *pair) for pair in pairs])
        x, y = sorted((x, y), key=lambda limbs: -max(map(abs, self.span(limbs))))
        if not self.fits(x, torch.int32):
            raise Refusal(NO_INT64)
        return self.carry([self.f.apply(op, a, self.single(y)) for a in self.resized(x, count)])

    def compare(self, op: str, x: Limbs, y: Limbs) -> Value:
        if len(x) == len(y) == 1:
            return self.f.apply(op, *x, *y)
        differences = tuple(self.f.apply("subtract", *pair) for pair in self._pairs(x, y))
        return self.f.apply(op, self.as_float(differences), 0)

    def where(self, test: Value, x: Limbs, y: Limbs) -> Limbs:
        return tuple(self.f.where(test, *pair) for pair in self._pairs(x, y))

    def extreme(self, op: str, x: Limbs, y: Limbs) -> Limbs:
        if len(x) == len(y) == 1:
            return (self.f.apply(op, *x, *y),)
        return self.where(self.compare("greater" if op == "maximum" else "less", x, y), x, y)

    def word(self, limb: Value) -> Value:
        """As the bitwise instructions take it."""
        if isinstance(limb, Const):
            return self.f.intern(Const(int(limb.number), torch.int32))
        return self.f.convert(limb, torch.int32)

    def bitwise(self, op: str, x: Limbs, y: Limbs) -> Limbs:
        results = []
        for pair in self._pairs(x, y):
            ends = [end for limb in pair for end in self.span((limb,))]
            limit = 2 ** max(abs(end).bit_length() for end in ends)
            result = self.f.apply(op, *map(self.word, pair), dtype=torch.int32)
            masks = [high for low, high in (self.span((limb,)) for limb in pair) if low >= 0]
            if op == "bitwise_and" and masks:
                results.append(self.f.bounded(result, 0, min(masks)))
            else:
                results.append(self.f.bounded(result, -limit if min(ends) < 0 else 0, limit - 1))
        return self.carry(results)

    def reduce(self, reducer: Reducer, x: Limbs, over: Axes) -> Limbs:
        if reducer is SUM:
            return self._sum(x, over)
        f, loser = self.f, 0 if reducer is MAX else BASE - 1
        best = [f.reduce(reducer, x[-1], over)]
        is_level: Value | None = None  # with the best, in all the limbs above
        for above, limb in pairwise(reversed(x)):
            ties = f.apply("equal", above, best[0])
            is_level = f.apply("logical_and", is_level, ties) if is_level else ties
            best.insert(0, f.reduce(reducer, f.where(is_level, limb, loser), over))
        return tuple(best)

    def _sum(self, x: Limbs, over: Axes) -> Limbs:
        """Limb by limb, or byte by byte where those sums would be too large for float32."""
        f, count = self.f, volume(over)

        def total(limb: Value) -> Value:
            return f.bounded(f.reduce(SUM, limb, over), *(n * count for n in self.span((limb,))))

        if all(self._within(limb, (EXACT - BASE * (len(x) > 1)) // count + 1) for limb in x):
            return self.carry(list(map(total, x)))
        sums: list[Value] = [f.value(0)]
        for limb in x if self._within(x[-1], BASE) else self.resized(x, len(x) + 1):
            upper, lower = map(total, self.divide(limb, 256))
            carried, kept = self.divide(upper, 256)
            own = f.apply("add", lower, f.apply("multiply", kept, 256))
            sums[-1:] = f.apply("add", sums[-1], own), carried
        return self.carry(sums)

    def _are_limbs_of(self, x: Limbs, tile: Value) -> bool:
        return len(x) == tile.dtype.itemsize // 2 and all(
            isinstance(limb, Limb)
            and (limb.value, limb.read_as.itemsize, limb.number) == (tile, 2, n)
            for n, limb in enumerate(x)
        )

    def _pairs(self, x: Limbs, y: Limbs) -> list[tuple[Value, Value]]:
        count = max(len(x), len(y))
        return list(zip(self.resized(x, count), self.resized(y, count), strict=True))

    def resized(self, x: Limbs, count: int) -> Limbs:
        """With more limbs, or with the higher ones dropped."""
        while len(x) < count:
            x = (*x[:-1], *self._halves(x[-1]))
        return x[:count]

    def _halves(self, x: Value) -> tuple[Value, Value]:
        low, high = self.span((x,))
        if low // BASE == high // BASE:
            upper, lower = self.divide(x, BASE)
            return lower, upper
        upper = Limb(self.f.convert(x, torch.int32), torch.int16, 1)
        return self._low_bits(x, torch.uint16), self.f.bounded(upper, low // BASE, high // BASE)

    def _low_bits(self, x: Value, dtype: torch.dtype) -> Value:
        if isinstance(x, Limb) and x.read_as.itemsize >= dtype.itemsize:
            limb = Limb(x.value, dtype, x.number * x.read_as.itemsize // dtype.itemsize)
        else:
            limb = Limb(self.f.convert(x, torch.int32), dtype, 0)
        return self.f.bounded(limb, torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    def carry(self, raw: list[Value]) -> Limbs:
        for number, limb in enumerate(raw):
            if not self._within(limb, EXACT):
                raise Refusal("the chip computes this in float32, which is exact only up to 2**24")
            if number + 1 < len(raw):
                raw[number], carry = self._halves(limb)
                if self.f.bounds[carry] != (0, 0):
                    raw[number + 1] = self.f.apply("add", raw[number + 1], carry)
        return tuple(raw)

    def _within(self, x: Value, limit: int) -> bool:
        """Strictly, since the bounds of a constant are known only after it was rounded."""
        return max(map(abs, self.f.bounds[x])) < limit
