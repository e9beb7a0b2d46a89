"""What a program computes from sorted rows, as one formula over the axes of the sort."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lowering.ir import (
    Axis,
    Cast,
    Const,
    Index,
    Iota,
    Map,
    Patch,
    Read,
    Scan,
    Tensor,
    TopK,
    Value,
)
from lowering.ir.dtypes import HALVES
from lowering.ir.rewrite import Interner
from lowering.passes.simplify import simplify
from lowering.refusal import Refusal
from lowering.rules.builder import Position, replaced
from lowering.sizes import Size

MOST_STEPS = 200  # tensors of one formula, which also bounds the recursion
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


@dataclass(frozen=True)
class Sums:
    """The running sums of weights along the ranks."""

    weights: Value
    terms: Tensor  # that hold the weights
    rounded: torch.dtype  # the type that each sum passes through
    less: Value | None  # what is taken from each: if that is its own weight, it lags by one rank


@dataclass(frozen=True)
class Threshold:
    """Whether the rank, or else the running sum, had exceeded `bound` `lag` ranks earlier."""

    bound: Value
    counts_equal: bool
    is_before: bool  # so it is true until then, and not from then on
    lag: Size
    sums: Sums | None = None


class SortedRows:
    """The leaves of a formula read stages, memory, and what does not follow from the sort."""

    def __init__(self, result: Tensor) -> None:
        """`result` holds the values or the positions of a whole sort."""
        assert isinstance(result.stage, TopK) and result.stage.rank
        self.sort, self.rank, self.axes = result.stage, result.stage.rank, result.axes
        self.result = result
        self.dim, self.shape = result.axes.index(self.rank), result.shape
        self.here: Position = tuple(map(Index.of, self.axes))
        self.has_slices = False  # so a formula may name places that it never selects, nor exist
        self._intern = Interner()
        self._elements: dict[tuple[Tensor, Position], Value] = {}
        self._follows: dict[Tensor, bool] = {}
        self._steps = 0

    def formula(self, tensor: Tensor) -> Value:
        """Of a tensor that broadcasts to the shape of the sort."""
        own = self.here[len(self.here) - tensor.ndim :]
        if tensor.ndim > len(own) or any(
            size not in (1, whole) for size, whole in zip(tensor.shape[::-1], self.shape[::-1])
        ):
            raise Refusal("it has not the shape of the sort")
        return self.element(
            tensor, tuple(Index() if n == 1 else i for n, i in zip(tensor.shape, own))
        )

    def follows(self, tensor: Tensor) -> bool:
        """Whether it is computed from the sort."""
        if tensor not in self._follows:
            is_older = any(axis.serial < self.rank.serial for axis in tensor.axes)
            self._follows[tensor] = tensor.stage is self.sort or (
                not is_older and any(self.follows(read.tensor) for read in self._step(tensor).reads)
            )
        return self._follows[tensor]

    def rank_in(self, read: Read) -> Index:
        """The rank that a read of the sort, or of a scan of it, has in its own row."""
        is_aligned = read.shape == read.tensor.shape == self.shape
        if not is_aligned or replaced(read.index, self.dim) != replaced(self.here, self.dim):
            raise Refusal("it reads other rows of the sort")
        return read.index[self.dim]

    def threshold(self, value: Value) -> Threshold | None:
        """A comparison of the rank, or of a running sum, with a number for each row."""
        if not isinstance(value, Map) or value.op not in _MIRRORED:
            return None
        (rising, bound), op = value.args, value.op
        if self.rank in bound.axes:
            rising, bound, op = bound, rising, _MIRRORED[op]
        if self.rank in bound.axes or self.rank not in rising.axes:
            return None
        counts_equal, is_before = op in ("ge", "lt"), op in ("lt", "le")
        if (lag := self.lag_of_ranks(rising)) is not None:
            return Threshold(bound, counts_equal, is_before, lag)
        (rising, rounded), less = _before_rounding(rising), None
        if isinstance(rising, Map) and rising.op == "sub":
            minuend, less = rising.args
            rising, rounded = _before_rounding(minuend)
        sums = rising.value if isinstance(rising, Cast) else rising
        if not isinstance(sums, Read) or not self.runs_along_ranks(sums):
            return None
        match sums.tensor.body:
            case Scan(_, Read(terms), "add"):
                weights = self.formula(terms)
            case _:
                return None
        if isinstance(weights, Cast) and weights.value.dtype == rising.dtype:
            weights = weights.value
        lags = {Index.of(self.rank) + -lag: lag for lag in range(1 if less else 2)}
        if weights.dtype != rising.dtype or self.rank_in(sums) not in lags:
            return None
        lag = 1 if less else lags[self.rank_in(sums)]
        return Threshold(bound, counts_equal, is_before, lag, Sums(weights, terms, rounded, less))

    def lag_of_ranks(self, value: Value) -> Size | None:
        """By how much a value stays below the rank, if that is all it is."""
        match _integer(value):
            case Iota(index) if index.terms == {self.rank: 1}:
                return -index.constant
        return None

    def runs_along_ranks(self, read: Value) -> bool:
        """Whether it reads a scan or a reduction of a tensor like the sort, along its dimension."""
        stage = read.tensor.stage if isinstance(read, Read) else None
        source = stage.operands[0] if stage else None
        if not stage or not isinstance(source, Read) or source.shape != self.shape:
            return False
        return tuple(source.index[self.dim].terms) == stage.over

    def _step(self, tensor: Tensor) -> Tensor:
        self._steps += 1
        if self._steps > 2 * MOST_STEPS:
            raise Refusal("too much is computed from the sort")
        return tensor

    def element(self, tensor: Tensor, position: Position) -> Value:
        if (tensor, position) not in self._elements:
            self._elements[tensor, position] = self._unfold(self._step(tensor), position)
        return self._elements[tensor, position]

    def _unfold(self, tensor: Tensor, position: Position) -> Value:
        body, at = tensor.body, dict(zip(tensor.axes, position))
        if isinstance(body, Scan) and at[body.over[0]] == Index():
            return self._value(body.value, at)
        counts_ranks = any(self.rank in index.strides for index in position)
        is_wanted = counts_ranks or not tensor.ndim or isinstance(tensor.element, Const | Iota)
        if body is None or tensor.stage or not (is_wanted or self.follows(tensor)):
            return self._intern(Read(tensor, position, tensor.shape))
        return self._patched(body, position) if isinstance(body, Patch) else self._value(body, at)

    def _value(self, value: Value, at: Mapping[Axis, Index]) -> Value:
        if isinstance(value, Iota):
            index = self._index(value.index, at)
            if index.lookups:
                raise Refusal("it looks up a position")
            return self._intern(Iota(index))
        if not isinstance(value, Read):
            return self._intern(simplify(value.map_parts(lambda part: self._value(part, at))))
        seen, tensor = tuple(self._index(index, at) for index in value.index), value.tensor
        if [n for n in value.shape if n != 1] != [n for n in tensor.shape if n != 1]:
            return self._intern(Read(tensor, seen, value.shape))
        moving = (index for index, size in zip(seen, value.shape) if size != 1)
        return self.element(
            tensor, tuple(Index() if n == 1 else next(moving) for n in tensor.shape)
        )

    def _index(self, index: Index, at: Mapping[Axis, Index]) -> Index:
        def variable(name: Any) -> Index:
            found = at[name] if isinstance(name, Axis) else self._value(name, at)
            if isinstance(found, Value):
                return found.index if isinstance(found, Iota) else Index.of(found)
            return found

        return index.substitute(variable)

    def _patched(self, patch: Patch, position: Position) -> Value:
        """A write into one slice along the ranks, as a select."""
        own = {axis: Index.of(axis) for axis in patch.along}
        if patch.combine or patch.when or len(patch.along) != len(position):
            raise Refusal("it is scattered")
        written = [self._index(index, own) for index in patch.position]
        starts = [index.constant for index in written]
        cut = [d for d, index in enumerate(position) if self.rank in index.strides]
        if written != [i + start for i, start in zip(own.values(), starts)] or len(cut) != 1:
            raise Refusal("it is scattered")
        (dim,), self.has_slices = cut, True
        if replaced([a.size for a in patch.along], dim) != replaced(self.shape, self.dim):
            raise Refusal("only some of its rows are written")
        inside = replaced(position, dim, position[dim] + -starts[dim])
        base = patch.base
        old = self.element(base.tensor, position) if isinstance(base, Read) else base
        new = self._value(patch.value, dict(zip(patch.along, inside)))
        place = Iota(position[dim])
        start, end = (Iota(Index(constant=starts[dim] + n)) for n in (0, patch.along[dim].size))
        is_written = Map("and", (Map("ge", (place, start)), Map("lt", (place, end))))
        return Map("where", (is_written, new, old))


def size_of(value: Value) -> Size | None:
    """The integer that a value is known to be."""
    value = _integer(value)
    if isinstance(value, Const) and not value.dtype.is_floating_point:
        return int(value.number)
    return value.index.constant if isinstance(value, Iota) and not value.axes else None


def _integer(value: Value) -> Value:
    while isinstance(value, Cast) and value.dtype in (torch.int32, torch.int64):
        value = value.value
    return value


def _before_rounding(value: Value) -> tuple[Value, torch.dtype]:
    """What a value was before it went through a half type, and that type; or else its own."""
    match value:
        case Cast(Cast(source, half)) if half in HALVES and source.dtype == value.dtype:
            return source, half
    return value, value.dtype
