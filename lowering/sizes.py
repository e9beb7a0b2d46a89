"""Sizes, which are integers or sympy expressions, and the assumptions made about them."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import sympy
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

# An int or a sympy expression. Static shapes stay plain ints, which keeps planning quick.
Size: TypeAlias = Any
BAND = 8  # how many times larger or smaller a size may become before it is planned afresh


class FloorDiv(sympy.Function):
    """Division of a non-negative size. sympy's floor(a / b) would print as float arithmetic."""

    is_integer = True

    @classmethod
    def eval(cls, dividend: Size, divisor: Size) -> Size:
        if divisor == 1:
            return dividend
        return dividend // divisor if dividend.is_Integer and divisor.is_Integer else None


class Least(sympy.Function):
    """The smaller of two sizes. sympy's Min spends milliseconds trying to order its arguments."""

    is_integer = True

    @classmethod
    def eval(cls, first: Size, second: Size) -> Size:
        difference = first - second
        return (first if difference <= 0 else second) if difference.is_Integer else None


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True)


_expanded = lru_cache(maxsize=4096)(sympy.expand)


def normal(size: Size) -> Size:
    """One spelling for each size, so that `==` compares them."""
    if isinstance(size, int):
        return size
    size = size if size.is_Atom else _expanded(size)
    return int(size) if size.is_Integer else size


def is_static(size: Size) -> bool:
    return isinstance(normal(size), int)


def product(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


def floor_div(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    return normal(FloorDiv(dividend, divisor))


def ceil_div(dividend: Size, divisor: Size) -> Size:
    return 1 if dividend == divisor else floor_div(dividend + divisor - 1, divisor)


def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


def power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


def least(first: Size, second: Size) -> Size:
    return normal(Least(first, second))


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """`dividend / divisor` if that is whole whatever the symbols stand for, else None."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    quotient = sympy.expand(sympy.sympify(dividend) / divisor)
    return normal(quotient) if quotient.is_integer else None


def symbols_in(sizes: Iterable[Size]) -> set[sympy.Symbol]:
    return {found for size in sizes if not isinstance(size, int) for found in size.free_symbols}


def contiguous_strides(shape: Iterable[Size]) -> tuple[Size, ...]:
    shape = tuple(shape)
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


class Sizes:
    """The values that symbols have in the call being planned, and what the plan relies on.

    `hint` is for choices that only affect speed. It keeps each symbol that it reads within a band
    around today's value, so that no choice is kept at a size where it could be ruinous. The other
    questions record a guard. A call that breaks a guard or leaves a band is planned afresh.
    """

    def __init__(self, hints: Mapping[sympy.Symbol, int] | None = None) -> None:
        self.hints = dict(hints or {})
        self.guards: set[Size] = set()  # each must stay non-negative for results to be right
        self._hinted: set[Size] = set()

    @property
    def bands(self) -> set[Size]:
        """Each must stay non-negative for the plan to be about as fast as a fresh one."""
        bands = set()
        for each in symbols_in(self._hinted):
            value = self.hints[each]
            bands.add(BAND * max(value, 1) - each)
            if value > BAND:
                bands.add(each - ceil_div(value, BAND))
        return bands

    def value(self, size: Size) -> int:
        """Today's value, for what decides nothing, such as a report."""
        return size if isinstance(size, int) else int(size.xreplace(self.hints))

    def hint(self, size: Size) -> int:
        if not isinstance(size, int):
            self._hinted.add(size)
        return self.value(size)

    def at_most(self, size: Size, bound: Size) -> bool:
        slack = normal(bound - size)
        holds = self.value(slack) >= 0
        if not isinstance(slack, int):
            self.guards.add(slack if holds else -slack - 1)
        return holds

    def equal(self, first: Size, second: Size) -> bool:
        if self.value(first) > self.value(second):
            first, second = second, first
        return self.at_most(second, first) and self.at_most(first, second)

    def fix(self, size: Size) -> int:
        """The size as a constant, for code that cannot take it as an argument."""
        value = self.value(size)
        self.equal(size, value)
        return value


class SizePrinter(StrPrinter):
    """Prints a size as Python. Subclasses change the spelling for other languages."""

    division = "//"
    minimum = "min"

    def __call__(self, size: Size) -> str:
        return str(size) if isinstance(size, int) else _printed(self, size)

    def _print_FloorDiv(self, size: Size) -> str:
        dividend, divisor = (self.parenthesize(arg, PRECEDENCE["Pow"]) for arg in size.args)
        return f"({dividend} {self.division} {divisor})"

    def _print_Least(self, size: Size) -> str:
        return f"{self.minimum}({self.stringify(size.args, ', ')})"

    def _print_Pow(self, size: Size, rational: bool = False) -> str:
        return f"({'*'.join([self.parenthesize(size.base, PRECEDENCE['Mul'])] * int(size.exp))})"


@lru_cache(maxsize=4096)
def _printed(printer: SizePrinter, size: Size) -> str:
    """sympy takes a third of a millisecond to order the terms of a sum."""
    return printer.doprint(size)


as_python = SizePrinter()
