"""Index propagation: from a schedule's constraints, the positions that each value covers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lowering.ir import Axis, Index, Value, without
from lowering.schedule.constraints import Constraint, Dealt, MatrixUnit, Runs, Whole
from lowering.sizes import (
    Size,
    as_python,
    ceil_div,
    exact_quotient,
    floor_div,
    is_static,
    least,
    normal,
    product,
    symbol,
)


@dataclass(frozen=True)
class IndexSequence:
    """The places `start + stride * i` for `i` in `range(size)`, of which `valid` exist."""

    start: Size
    size: Size
    stride: Size
    valid: Size

    @property
    def is_ragged(self) -> bool:
        """Whether it needs a mask."""
        return self.valid != self.size

    def __mul__(self, factor: Size) -> IndexSequence:
        return IndexSequence(self.start * factor, self.size, self.stride * factor, self.valid)

    def __str__(self) -> str:
        text = ":".join(map(as_python, (self.start, self.size, self.stride)))
        return f"{text} valid {as_python(self.valid)}" if self.is_ragged else text


Sequences = dict[Axis, IndexSequence]


@dataclass(frozen=True)
class Level:
    """A constraint at work: `counter` runs through `range(0, span, constraint.size)`.

    Where one piece covers the span there is nothing to count, and `counter` is 0.
    """

    constraint: Constraint
    counter: Size
    span: Size
    valid: Size  # how much of the current piece exists
    first: Size = 0  # where within the span that piece starts
    gap: Size = 1  # between its positions


@dataclass(frozen=True)
class Access:
    """An index in terms of a schedule: a constant, a sequence along each axis, and lookups."""

    constant: Size
    sequences: Sequences  # with the strides of the index
    lookups: dict[Value, Size]

    @property
    def offset(self) -> Size:
        """Of the first element, lookups aside."""
        return normal(self.constant + sum(each.start for each in self.sequences.values()))


@dataclass(frozen=True)
class ProductMapping:
    """What one step of the matrix unit covers of each of its three operands."""

    first: Sequences  # rows, then depth
    second: Sequences  # depth, then columns
    accumulator: Sequences  # rows, then columns

    @property
    def rows(self) -> tuple[Axis, ...]:
        return without(self.accumulator, self.second)

    @property
    def columns(self) -> tuple[Axis, ...]:
        return without(self.accumulator, self.first)

    @property
    def depth(self) -> tuple[Axis, ...]:
        return without(self.first, self.accumulator)


class Indexing:
    """The piece of the iteration space that some constraints leave.

    The constraints on an axis nest, so their starts add up and the last decides the size. An axis
    without any is covered whole.
    """

    def __init__(self, constraints: Iterable[Constraint] = ()) -> None:
        self.constraints = tuple(constraints)
        self._levels: dict[Axis, list[Level]] = {}
        self._sequences: Sequences = {}

    def within(self, constraints: Iterable[Constraint]) -> Indexing:
        return Indexing((*self.constraints, *constraints))

    def __getitem__(self, axis: Axis) -> IndexSequence:
        if axis not in self._sequences:
            self._sequences[axis] = self._propagate(axis)
        return self._sequences[axis]

    def along(self, axes: Iterable[Axis]) -> Sequences:
        return {axis: self[axis] for axis in axes}

    def levels(self, axis: Axis) -> list[Level]:
        self[axis]
        return self._levels[axis]

    def extent(self, axis: Axis) -> Size:
        """The most positions that the piece covers."""
        return self[axis].size

    def volume(self, axes: Iterable[Axis]) -> Size:
        return product(map(self.extent, axes))

    def access(self, index: Index) -> Access:
        sequences = {axis: self[axis] * stride for axis, stride in index.strides.items()}
        return Access(index.constant, sequences, index.lookups)

    def relative(self, axes: Sequence[Axis], strides: Sequence[Size]) -> Index:
        """An index that is 0 at the first position of the piece."""
        steps = dict(zip(axes, strides, strict=True))
        return Index(steps, -self.access(Index(steps)).offset)

    def of_product(self, unit: MatrixUnit) -> ProductMapping:
        def side(*steps: Constraint) -> Sequences:
            return self.within(steps).along(step.axis for step in steps)

        return ProductMapping(
            first=side(*unit.rows, *unit.depth),
            second=side(*unit.depth, *unit.columns),
            accumulator=side(*unit.rows, *unit.columns),
        )

    def _propagate(self, axis: Axis) -> IndexSequence:
        start, size, stride, valid = 0, axis.size, 1, self._length(axis)
        levels = self._levels[axis] = []
        measures: tuple[Size, ...] = (valid,)  # what divides all of these divides `valid`
        for constraint in self.constraints:
            if isinstance(constraint, Runs) and constraint.dot.groups is axis:
                start, size, valid = symbol(f"{axis.name}_{constraint.label}"), 1, 1
            elif constraint.axis is axis:
                levels.append(level := _level(constraint, size, valid, measures))
                is_regular = not isinstance(constraint, Runs | Dealt)
                measures = (*measures, constraint.size) if is_regular else (level.valid,)
                start, stride = start + stride * level.first, stride * level.gap
                size, valid = constraint.size, level.valid
        return IndexSequence(start, size, stride, valid)

    def _length(self, axis: Axis) -> Size:
        """A split axis is as long as the part that the program was given."""
        if axis.limit is None:
            return axis.size
        parts = (c.axis for c in self.constraints if c.axis.symbol in axis.limit.free_symbols)
        return axis.limit.xreplace({part.symbol: self[part].start for part in parts})


def _level(constraint: Constraint, size: Size, span: Size, measures: Sequence[Size]) -> Level:
    """`size` is the most that the constraint has to cut, and `span` how much of that exists."""
    name, step = constraint.axis.name, constraint.size
    if isinstance(constraint, Runs):
        counter = symbol(f"{name}_run")
        return Level(constraint, counter, span, symbol(f"{name}_count"), counter)
    spare = normal(step - size)
    if isinstance(constraint, Whole) or (is_static(spare) and spare >= 0):
        return Level(constraint, 0, span, span)
    counter = symbol(f"{name}_{constraint.label}")
    is_even = step == 1 or _divides(step, [span]) or _divides(step, measures)
    if isinstance(constraint, Dealt):
        first, gap = floor_div(counter, step), ceil_div(span, step)
        valid = step if is_even else ceil_div(span - first, gap)
        return Level(constraint, counter, span, valid, first, gap)
    valid = step if is_even else least(step, span - counter)
    return Level(constraint, counter, span, valid, counter)


def _divides(step: Size, sizes: Sequence[Size]) -> bool:
    return all(exact_quotient(size, step) is not None for size in sizes)
