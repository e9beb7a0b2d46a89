"""Folds: reductions that carry a tuple of state, defined by formulas that any target can run."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowering.ir.dtypes import Number, held_by
from lowering.ir.formulas import Formula
from lowering.ir.index import Axes
from lowering.ir.ops import MAX, MIN, SUM, Reducer
from lowering.ir.values import Const, Map, Reduce, Value


@dataclass(frozen=True, eq=False)
class Term(Formula):
    """A number for each of the things being folded.

    Those are the places along `over`, or else the two states in `values` that are being merged.
    """

    values: tuple[Value, ...]
    over: Axes = ()

    @property
    def dtype(self) -> torch.dtype:
        return self.values[0].dtype

    def lifted(self, number: Number) -> Term:
        constant = Const(held_by(number, self.dtype), self.dtype)
        return replace(self, values=(constant,) * len(self.values))

    def apply(self, op: str, *others: Any) -> Term:
        typed = next(each for each in reversed((self, *others)) if isinstance(each, Term))
        terms = (each if isinstance(each, Term) else typed.lifted(each) for each in others)
        places = zip(self.values, *(term.values for term in terms), strict=True)
        return replace(self, values=tuple(Map(op, args) for args in places))

    def reduce(self, reducer: Reducer) -> Term:
        result = self.values[0]
        if len(self.values) > 1:
            result = Map(reducer.combine, self.values)
        elif self.over:
            result = Reduce(self.over, result, reducer)
        return replace(self, values=(result,) * len(self.values))

    def sum(self) -> Term:
        return self.reduce(SUM)

    def max(self) -> Term:
        return self.reduce(MAX)

    def min(self) -> Term:
        return self.reduce(MIN)


State = tuple[Term, ...]


class Folder(ABC):
    """The formulas of a fold. All of its state has the type of its elements.

    They reduce whole tiles, where every target is quick, rather than take one element at a time.
    """

    name: str

    @abstractmethod
    def init(self, dtype: torch.dtype) -> tuple[Number, ...]:
        """The state of no elements."""

    @abstractmethod
    def summarise(self, x: Term, count: Term) -> State:
        """The state of these elements alone."""

    @abstractmethod
    def merge(self, *states: Term) -> State:
        """The state of all that several states stand for."""

    def finish(self, *state: Any) -> Sequence[Any]:
        """What a rule gets of the last state."""
        return state

    def update(self, previous: Sequence[Value], x: Term, count: Term) -> tuple[Value, ...]:
        """The state after one more tile."""
        pairs = zip(previous, values_of(self.summarise(x, count)), strict=True)
        return values_of(self.merge(*map(Term, pairs)))


def values_of(state: State) -> tuple[Value, ...]:
    return tuple(term.values[0] for term in state)


@dataclass(frozen=True)
class Plain(Folder):
    """A sum, a maximum or a minimum: a fold whose state is its result."""

    reducer: Reducer

    def init(self, dtype: torch.dtype) -> tuple[Number, ...]:
        return (self.reducer.identity(dtype),)

    def summarise(self, x: Term, count: Term) -> State:
        return self.merge(x)

    def merge(self, *states: Term) -> State:
        return (states[0].reduce(self.reducer),)


class Softmax(Folder):
    """The peak, and the sum of the exponentials below it. Finished: the shift and that sum."""

    name = "softmax"

    def init(self, dtype: torch.dtype) -> tuple[Number, ...]:
        return -math.inf, 0.0

    def summarise(self, x: Term, count: Term) -> State:
        peak = x.max()
        return peak, (x - _shift(peak)).apply("exp").sum()

    def merge(self, *states: Term) -> State:
        peaks, totals = states
        peak = peaks.max()
        return peak, (totals * (peaks - _shift(peak)).apply("exp")).sum()

    def finish(self, *state: Any) -> Sequence[Any]:
        return _shift(state[0]), state[1]


def _shift(peak: Any) -> Any:
    """Finite where all is masked, so that those weights are 0 and not NaN."""
    return peak.apply("maximum", torch.finfo(peak.dtype).min)


class Moments(Folder):
    """The count, the mean in two parts, and the sum of squared deviations, merged as Chan does.

    Finished: the mean and that sum. Both are exact for equal elements, however large.
    """

    name = "moments"

    def init(self, dtype: torch.dtype) -> tuple[Number, ...]:
        return 0.0, torch.finfo(dtype).min, 0.0, 0.0

    def summarise(self, x: Term, count: Term) -> State:
        limits = torch.finfo(x.dtype)
        exponent = math.frexp(limits.max)[1]
        # Scaling by powers of two keeps the sums finite, and loses no digit.
        rough = (x * 2.0**-32).sum() / count * 2.0**32
        rough = rough.apply("minimum", limits.max).apply("maximum", limits.min)
        is_huge = rough.apply("abs") > 2.0 ** (0.4 * exponent)
        down = is_huge.apply("where", rough.lifted(2.0 ** (-exponent // 2)), 1)
        up = is_huge.apply("where", rough.lifted(2.0 ** (exponent // 2)), 1)
        deviation = (x - rough) * down
        drift, squares = deviation.sum(), (deviation * deviation).sum()
        error = drift / count  # of the rough mean, which the deviations all share
        spread = squares - drift * error
        spread = (spread < squares * (512 * limits.eps)).apply("where", 0, spread)
        return count, *_two_sum(rough, error * up), spread * up * up

    def merge(self, *states: Term) -> State:
        counts, means, rests, spreads = states
        count, pivot = counts.sum(), means.max()
        offsets = (counts > 0).apply("where", means - pivot + rests, 0)
        offset = (offsets * counts).sum() / count
        gaps = offsets - offset
        return count, *_two_sum(pivot, offset), (spreads + counts * gaps * gaps).sum()

    def finish(self, *state: Any) -> Sequence[Any]:
        return state[1], state[3]


def _two_sum(large: Term, small: Term) -> tuple[Term, Term]:
    """The rounded sum, and what rounding took from it."""
    total = large + small
    return total, large - total + small


SOFTMAX = Softmax()
MOMENTS = Moments()
