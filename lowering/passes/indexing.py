"""Index propagation: from a schedule's constraints, the positions that each value covers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lowering.ir import Axis, Dot, Index, Stage, Value, walk
from lowering.schedules import Constraint, MatrixUnit
from lowering.sizes import Size, as_python, exact_quotient, is_static, least, normal, symbol


@dataclass(frozen=True)
class IndexSequence:
    """The positions `start + stride * i` for `i` in `range(size)`, of which `valid` exist."""

    start: Size
    size: Size
    stride: Size
    valid: Size

    @property
    def is_ragged(self) -> bool:
        """Whether it needs a mask."""
        return self.valid != self.size

    def __str__(self) -> str:
        text = ":".join(map(as_python, (self.start, self.size, self.stride)))
        return f"{text} valid {as_python(self.valid)}" if self.is_ragged else text


@dataclass(frozen=True)
class Level:
    """A constraint at work: `counter` runs through `range(0, span, constraint.size)`.

    Where one piece covers the span there is nothing to count, and `counter` is 0.
    """

    constraint: Constraint
    counter: Size
    span: Size
    valid: Size  # how much of the current piece exists


@dataclass(frozen=True)
class Access:
    """An index in terms of a schedule: `offset`, plus a step along each sequence, plus lookups."""

    offset: Size
    sequences: dict[Axis, IndexSequence]  # with the strides of the index; the starts are in offset
    lookups: dict[Value, Size]


@dataclass(frozen=True)
class DotIndexing:
    left: Indexing
    right: Indexing
    accumulator: Indexing


class Indexing:
    """The sequences of `roots` and of what they use, as far back as the results of stages.

    The constraints on an axis nest, so their starts add up and the last decides the size. An axis
    without any is covered whole.
    """

    def __init__(self, roots: Iterable[Value], constraints: Sequence[Constraint]) -> None:
        self.constraints = tuple(constraints)
        self._levels: dict[Axis, list[Level]] = {}
        self._sequences: dict[Axis, IndexSequence] = {}
        roots = list(roots)
        self.values = walk(roots, stop=lambda v: isinstance(v, Stage) and v not in roots)

    def __getitem__(self, value: Value) -> dict[Axis, IndexSequence]:
        return {axis: self.sequence(axis) for axis in value.axes}

    def sequence(self, axis: Axis) -> IndexSequence:
        if axis not in self._sequences:
            self._sequences[axis] = self._propagate(axis)
        return self._sequences[axis]

    def levels(self, axis: Axis) -> list[Level]:
        self.sequence(axis)
        return self._levels[axis]

    def access(self, index: Index) -> Access:
        sequences = {}
        for axis, stride in index.strides.items():
            plain = self.sequence(axis)
            sequences[axis] = IndexSequence(plain.start * stride, plain.size, stride, plain.valid)
        offset = index.constant + sum(sequence.start for sequence in sequences.values())
        return Access(offset, sequences, index.lookups)

    def of_dot(self, dot: Dot, unit: MatrixUnit) -> DotIndexing:
        """The matrix unit's pieces, within these constraints, for each of its three operands."""
        return DotIndexing(
            left=Indexing([dot.left], (*self.constraints, unit.rows, unit.depth)),
            right=Indexing([dot.right], (*self.constraints, unit.depth, unit.columns)),
            accumulator=Indexing([], (*self.constraints, unit.rows, unit.columns)),
        )

    def _propagate(self, axis: Axis) -> IndexSequence:
        start, size, valid = 0, axis.size, self._length(axis)
        self._levels[axis] = []
        for constraint in (c for c in self.constraints if c.axis is axis):
            span, counter = valid, 0
            spare = normal(constraint.size - size)
            if not is_static(spare) or spare < 0:
                counter = symbol(f"{axis.name}_{constraint.label}")
                is_even = constraint.size == 1 or exact_quotient(span, constraint.size) is not None
                valid = constraint.size if is_even else least(constraint.size, span - counter)
            start, size = start + counter, constraint.size
            self._levels[axis].append(Level(constraint, counter, span, valid))
        return IndexSequence(start, size, 1, valid)

    def _length(self, axis: Axis) -> Size:
        """A split axis is as long as the part that the program was given."""
        if axis.limit is None:
            return axis.size
        parts = (c.axis for c in self.constraints if c.axis.symbol in axis.limit.free_symbols)
        return axis.limit.xreplace({part.symbol: self.sequence(part).start for part in parts})
