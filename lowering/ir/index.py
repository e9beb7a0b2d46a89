"""Named axes, and the affine indices that are built from them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import sympy

from lowering.sizes import Size, contiguous_strides, normal, product, symbol

if TYPE_CHECKING:
    from lowering.ir.values import Value

_serials = itertools.count()
_SERIAL = attrgetter("serial")


@dataclass(frozen=True, eq=False)
class Axis:
    """A range of positions. Two axes are the same only by identity, never by size."""

    size: Size
    name: str = "a"
    # Only the axis that `split` cuts has a limit: its true length, which depends on the `symbol`
    # of the row axis that numbers the parts. `size` is then the longest.
    limit: Size | None = None
    serial: int = field(default_factory=_serials.__next__, repr=False)
    is_part: bool = False  # it numbers the parts of a split, which differ in length

    @staticmethod
    def of_parts(count: Size) -> Axis:
        """It comes before all others."""
        return Axis(count, "part", serial=-1, is_part=True)

    @property
    def symbol(self) -> sympy.Symbol:
        return symbol(self.name)

    @property
    def length(self) -> Size:
        return self.size if self.limit is None else self.limit


Axes = tuple[Axis, ...]


def ordered(axes: Iterable[Axis]) -> Axes:
    """Each axis once, in the order of their creation, which all values of a kernel share."""
    return tuple(sorted(set(axes), key=_SERIAL))


def without(axes: Iterable[Axis], removed: Iterable[Axis]) -> Axes:
    gone = set(removed)
    return tuple(axis for axis in axes if axis not in gone)


def volume(axes: Iterable[Axis]) -> Size:
    return product(axis.size for axis in axes)


class Index:
    """`constant + sum(stride * variable)`, where a variable is an axis or an int64 value.

    A value in an index is a lookup. Whatever is not affine, such as a gather or a reshape that
    splits no axis evenly, is computed as a value and enters that way.
    """

    __slots__ = ("constant", "terms")

    def __init__(self, terms: Mapping[Any, Size] | None = None, constant: Size = 0) -> None:
        self.terms: dict[Any, Size] = {}
        for variable, stride in terms.items() if terms else ():
            if (stride := normal(stride)) != 0:
                self.terms[variable] = stride
        self.constant = normal(constant)

    @staticmethod
    def of(variable: Axis | Value) -> Index:
        return Index({} if isinstance(variable, Axis) and variable.size == 1 else {variable: 1})

    @staticmethod
    def offset(positions: Iterable[Index], strides: Iterable[Size]) -> Index:
        terms: dict[Any, Size] = {}
        constant = 0
        for position, stride in zip(positions, strides, strict=True):
            constant += position.constant * stride
            for variable, step in position.terms.items():
                terms[variable] = terms.get(variable, 0) + step * stride
        return Index(terms, constant)

    @staticmethod
    def flat(axes: Sequence[Axis]) -> Index:
        """The position in row-major order over the axes."""
        return Index.offset(map(Index.of, axes), contiguous_strides(axis.size for axis in axes))

    @property
    def strides(self) -> dict[Axis, Size]:
        return {v: stride for v, stride in self.terms.items() if isinstance(v, Axis)}

    @property
    def lookups(self) -> dict[Value, Size]:
        return {v: stride for v, stride in self.terms.items() if not isinstance(v, Axis)}

    @property
    def axes(self) -> Axes:
        return ordered([*self.strides, *(axis for value in self.lookups for axis in value.axes)])

    def stride(self, axis: Axis) -> Size:
        return self.terms.get(axis, 0)

    def digits(self) -> Axes | None:
        """The axes of which this is `Index.flat`, if there are any."""
        by_stride = {stride: axis for axis, stride in self.strides.items()}
        found: list[Axis] = []
        while axis := by_stride.pop(volume(found), None):
            found.insert(0, axis)
        return tuple(found) if self.constant == 0 and len(found) == len(self.terms) else None

    def substitute(self, replace: Callable[[Any], Index]) -> Index:
        total = Index.offset(map(replace, self.terms), self.terms.values())
        return total + self.constant if self.constant != 0 else total

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other)
        terms = dict(self.terms)
        for variable, stride in other.terms.items():
            terms[variable] = terms.get(variable, 0) + stride
        return Index(terms, self.constant + other.constant)

    def __mul__(self, factor: Size) -> Index:
        if factor == 1:
            return self
        return Index({v: s * factor for v, s in self.terms.items()}, self.constant * factor)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Index):
            return NotImplemented
        return self.terms == other.terms and self.constant == other.constant

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))
