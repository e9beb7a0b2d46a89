"""Formulas over sorted rows, computed without the whole sort."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from lowering.cached import cached_property
from lowering.ir import (
    MAX,
    Axis,
    Cast,
    Component,
    Const,
    Fold,
    Index,
    InRange,
    Iota,
    Map,
    Positions,
    Read,
    Reduce,
    Scan,
    Stage,
    Value,
)
from lowering.ir.values import result_number
from lowering.patterns.sorted_rows import SortedRows, Sums, Threshold, size_of
from lowering.refusal import Refusal
from lowering.rules import Builder, Operand
from lowering.rules.builder import Position, replaced
from lowering.rules.scans import SOFTMAXES, comes_from
from lowering.rules.selection import best, comes_after, ties_with
from lowering.sizes import Size, normal

Element = tuple[Operand, Operand]  # of each row: its value and its position


class Rebuilding(ABC):
    """Makes tensors of a formula. Each broadcasts to the shape of the sort."""

    def __init__(self, b: Builder, rows: SortedRows) -> None:
        self.b, self.rows = b, rows
        self._built: dict[Value, Operand] = {}

    def __call__(self, value: Value) -> Operand:
        if value not in self._built:
            self._built[value] = self.special(value) or self._as_it_stands(value)
        return self._built[value]

    def whole(self, value: Value) -> Operand:
        return self.b.expand(self(value), self.rows.shape)

    @abstractmethod
    def special(self, value: Value) -> Operand | None:
        """What is not built as it stands."""

    def _as_it_stands(self, value: Value) -> Operand:
        match value:
            case Const(number, dtype):
                return self.b.scalar(number, dtype)
            case Map(op, args):
                return self.b.map(op, *map(self, args))
            case Cast(source, dtype):
                return self(source).to(dtype)
            case InRange(source, size):
                return self.b.in_range(self(source), size)
            case Read(tensor) if self.rows.follows(tensor):
                raise Refusal("it needs the sorted rows")
            case Read() | Iota():
                shape = [axis.size if axis in value.axes else 1 for axis in self.rows.axes]
                return self.b.define(shape, lambda position: self._leaf(value, position))
        raise Refusal(f"a {type(value).__name__} follows the sort")

    def _leaf(self, leaf: Value, position: Position) -> Value:
        def variable(name: Any) -> Index:
            if isinstance(name, Axis):
                return position[self.rows.axes.index(name)]
            return Index.of(self.b.at(self(name), position))

        return leaf.map_parts(lambda index: index.substitute(variable))


class Unsorted(Rebuilding):
    """What a formula gives at the rank of each element, in the order that they had before the sort.

    An element has passed a threshold if it comes after the one element of its row that did first.
    """

    def __init__(self, b: Builder, rows: SortedRows) -> None:
        super().__init__(b, rows)
        assert isinstance(rows.sort.value, Read)
        # The report should name the sort, unless it is folded once and the rest is not.
        self.sorter = b if rows.result.origin.is_frozen else replace(b, origin=rows.result.origin)
        self.keys = Operand(b, rows.sort.value.tensor)
        self._length = rows.rank.size
        self._at_rank: dict[Size, Element] = {}
        self._states: dict[Stage, Sequence[Operand]] = {}

    def special(self, value: Value) -> Operand | None:
        rows = self.rows
        if threshold := rows.threshold(value):
            return self._compared(threshold)
        match value:
            case Map("eq" | "ne" as op, args) if any(
                rows.lag_of_ranks(x) is not None for x in args
            ):
                is_equal = self(Map("ge", args)) & self(Map("le", args))
                return is_equal if op == "eq" else ~is_equal
            case Read(tensor) if tensor.stage is rows.sort:
                return self._of_sort(rows.rank_in(value))[isinstance(tensor.body, Positions)]
            case Read(tensor) if isinstance(tensor.stage, Reduce | Fold) and rows.follows(tensor):
                return self._reduced(value, tensor.stage)
            case Read() | Iota() if any(rows.rank in index.strides for index in value.indices):
                raise Refusal("it needs the rank of each element")
        return None

    def at(self, x: Operand, rank: Operand) -> Operand:
        """The element of each row of `x` at that row's rank."""
        rows = self.rows
        lookup: Value = self.b.at(rank, rows.here)
        self._built[lookup] = rank  # which may well follow from the sort, by a draw
        with contextlib.suppress(Refusal):
            self._built[lookup] = self(rows.formula(rank.tensor))
        found = self(rows.element(x.tensor, replaced(rows.here, rows.dim, Index.of(lookup))))
        return self.b.expand(found, rank.shape)

    def at_rank(self, rank: Operand | Size) -> Element:
        """The rank is not negative. Past the row's end there is a position, but no value."""
        b, dim, largest = self.sorter, self.rows.dim, self.rows.sort.largest
        if isinstance(rank, Operand):
            return b.cutoff(self.keys, dim, largest, rank.to(torch.int32))
        if rank not in self._at_rank:
            if rank == 0:
                self._at_rank[rank] = best(b, self.keys, 1, dim, largest)
            elif rank == self._length - 1:
                last = best(b, self.keys, 1, dim, not largest)[0]
                places = b.where(ties_with(self.keys, last), self._places, 0)
                self._at_rank[rank] = last, b.reduce(MAX, places, [dim], keepdim=True)
            else:
                self._at_rank[rank] = self.at_rank(b.scalar(rank, torch.int32))
        return self._at_rank[rank]

    def at_weight(self, weights: Value, budget: Operand) -> Element:
        """A negative budget counts as 0."""
        if weights.dtype != self.keys.dtype or not weights.dtype.is_floating_point:
            raise Refusal("the weights and the keys are not floats of one type")
        budget, rows = budget.apply("maximum", 0), self.rows
        return self.sorter.cutoff(
            self.keys, rows.dim, rows.sort.largest, budget, self.whole(weights)
        )

    def first_rank(self, threshold: Threshold) -> Operand | Size:
        """The first that is past a threshold on the ranks, or else the length."""
        step = threshold.lag + (not threshold.counts_equal)
        if (bound := size_of(threshold.bound)) is None:
            clamped = self(threshold.bound).apply("maximum", -step)
            return clamped.apply("minimum", self._length - step) + step
        rank, at_most = normal(bound + step), self.b.sizes.at_most
        return 0 if at_most(rank, 0) else self._length if at_most(self._length, rank) else rank

    @cached_property
    def _places(self) -> Operand:
        return self.b.places(self._length, self.keys.ndim - self.rows.dim - 1)

    def _of_sort(self, rank: Index) -> Element:
        if rank == Index.of(self.rows.rank):
            return self.keys, self._places.to(torch.int64)
        if self.rows.rank in rank.axes or rank.strides or len(rank.terms) > 1:
            raise Refusal("it reads other ranks than its own")
        moved = [self(lookup) * stride + rank.constant for lookup, stride in rank.lookups.items()]
        value, position = self.at_rank(moved[0] if moved else rank.constant)
        return value, position.to(torch.int64)

    def _reduced(self, read: Read, stage: Reduce | Fold) -> Operand:
        """A row's reduction does not depend on its order."""
        b, rows = self.b, self.rows
        own_row = [index for index in replaced(rows.here, rows.dim) if index.terms]
        is_own = (
            read.shape == read.tensor.shape and [i for i in read.index if i != Index()] == own_row
        )
        if not (is_own and rows.runs_along_ranks(read)):
            raise Refusal("it reduces across the sorted rows")
        if stage not in self._states:
            assert isinstance(stage.value, Read)
            x = self.whole(rows.formula(stage.value.tensor))
            self._states[stage] = (
                b.state_of_fold(stage.folder, x, [rows.dim])
                if isinstance(stage, Fold)
                else [b.reduce(stage.reducer, x, [rows.dim], keepdim=True)]
            )
        assert isinstance(read.tensor.body, Reduce | Component)
        return self._states[stage][result_number(read.tensor.body)]

    def _compared(self, threshold: Threshold) -> Operand:
        if threshold.sums:
            return self._compared_by_weight(threshold, threshold.sums)
        rank = self.first_rank(threshold)
        if isinstance(rank, Operand) or rank not in (0, self._length):
            is_second = not isinstance(rank, Operand) and rank == 1
            has_passed = self._after(self.at_rank(0 if is_second else rank), or_at=not is_second)
        else:
            has_passed = self.b.scalar(rank == 0, torch.bool)
        return ~has_passed if threshold.is_before else has_passed

    def _compared_by_weight(self, threshold: Threshold, sums: Sums) -> Operand:
        """A softmax is never negative, and a row of it is NaN either throughout or nowhere."""
        is_rounded = sums.rounded != sums.weights.dtype
        lags = sums.less is sums.weights and not is_rounded
        if not comes_from(sums.terms, SOFTMAXES) or (sums.less and not lags):
            raise Refusal("the running sum may not rise")
        bound, weights = self(threshold.bound), self(sums.weights)
        budget = (
            self.b.where(bound > 0, _just_below(bound), -1) if threshold.counts_equal else bound
        )
        if is_rounded:
            budget = self.b.where(budget < 0, budget, _last_rounding_within(budget, sums.rounded))
        first = self.at_weight(sums.weights, budget)
        has_passed = (budget < 0) | self._after(first, or_at=not threshold.lag)
        is_number = bound.apply("eq", bound) & weights.apply("eq", weights)
        return is_number & (~has_passed if threshold.is_before else has_passed)

    def _after(self, element: Element, or_at: bool) -> Operand:
        value, position = element
        position = position.to(self._places.dtype)
        rows = self.rows
        return comes_after(
            self.keys, rows.dim, rows.sort.largest, value, position - 1 if or_at else position
        )


class Leading(Rebuilding):
    """What a formula gives at the ranks down to a bar, from a sort in which all the rest tie."""

    def __init__(self, unsorted: Unsorted, bar: Operand) -> None:
        super().__init__(unsorted.b, unsorted.rows)
        self._unsorted = unsorted
        keys, rows = unsorted.keys, self.rows
        masked = self.b.where(keys < bar, -torch.inf, keys)
        self.sorted = best(unsorted.sorter, masked, rows.rank.size, rows.dim, largest=True)

    def special(self, value: Value) -> Operand | None:
        rows = self.rows
        if rows.rank not in value.axes:
            return self._unsorted(value)
        if not isinstance(value, Read) or not rows.follows(value.tensor):
            return None
        stage = value.tensor.stage
        if rows.rank_in(value) == Index.of(rows.rank):
            if stage is rows.sort:
                return self.sorted[isinstance(value.tensor.body, Positions)]
            if isinstance(stage, Scan) and rows.runs_along_ranks(value):
                assert isinstance(stage.value, Read)
                return self.b.scan(stage.op, self.whole(rows.formula(stage.value.tensor)), rows.dim)
        return None


def _just_below(x: Operand) -> Operand:
    """The float before a positive one."""
    return x * (1 - torch.finfo(x.dtype).eps / 2)


def _last_rounding_within(bound: Operand, half: torch.dtype) -> Operand:
    """The largest float that rounds to no more than `bound`, which is not negative."""
    b, limits = bound.builder, torch.finfo(half)
    least_step = limits.tiny * limits.eps

    def rounded(x: Operand) -> Operand:
        return x.to(half).to(x.dtype)

    near = rounded(bound)
    below = rounded(near * (1 - limits.eps / 2)).apply("minimum", near - least_step)
    above = rounded(near * (1 + 0.75 * limits.eps)).apply("maximum", near + least_step)
    middle = (near + b.where(near > bound, below, above)) * 0.5
    return b.where(rounded(middle) > bound, _just_below(middle), middle)
