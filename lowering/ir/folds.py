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
from lowering.ir.index import Axes, without
from lowering.ir.ops import MAX, MIN, SUM, Reducer
from lowering.ir.values import Const, Dot, Map, Reduce, Value, cast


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

    def dot(self, other: Term) -> Term:
        """The sum of the products, with this factor rounded to the type of the other."""
        (ours,), (theirs,) = self.values, other.values
        if without(ours.axes, theirs.axes) and without(theirs.axes, ours.axes):
            return replace(self, values=(Dot(self.over, cast(ours, theirs.dtype), theirs),))
        return (self * replace(other, values=(cast(theirs, self.dtype),))).sum()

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
    def summarise(self, x: Term, count: Term, *others: Term) -> State:
        """The state of these elements alone."""

    @abstractmethod
    def merge(self, *states: Term) -> State:
        """The state of all that several states stand for."""

    def finish(self, *state: Any) -> Sequence[Any]:
        """What a rule gets of the last state."""
        return state

    def read_by(self, number: int, others: Sequence[Value]) -> Sequence[Value]:
        """Those of a fold's other operands that one number of its state depends on."""
        return others

    def update(self, previous: Sequence[Value], *tile: Term) -> tuple[Value, ...]:
        """The state after one more tile, which is given as `summarise` takes it."""
        pairs = zip(previous, values_of(self.summarise(*tile)), strict=True)
        return values_of(self.merge(*map(Term, pairs)))


def values_of(state: State) -> tuple[Value, ...]:
    return tuple(term.values[0] for term in state)


@dataclass(frozen=True)
class Plain(Folder):
    """A sum, a maximum or a minimum: a fold whose state is its result."""

    reducer: Reducer

    def init(self, dtype: torch.dtype) -> tuple[Number, ...]:
        return (self.reducer.identity(dtype),)

    def summarise(self, x: Term, count: Term, *others: Term) -> State:
        return self.merge(x)

    def merge(self, *states: Term) -> State:
        return (states[0].reduce(self.reducer),)


@dataclass(frozen=True)
class Softmax(Folder):
    """The peak, the sum of the exponentials below it, and any further sums that those weigh.

    Each further sum has two other operands: a gain for each weight, and the values to weigh.
    Finished, the peak is the shift.
    """

    weighed: int = 0
    name = "softmax"

    def init(self, dtype: torch.dtype) -> tuple[Number, ...]:
        return -math.inf, *[0.0] * (1 + self.weighed)

    def summarise(self, x: Term, count: Term, *others: Term) -> State:
        peak = x.max()
        weights = (x - shift_of(peak)).apply("exp")
        pairs = zip(others[::2], others[1::2], strict=True)
        return peak, weights.sum(), *(_scaled(weights, gain).dot(y) for gain, y in pairs)

    def merge(self, *states: Term) -> State:
        peaks, *sums = states
        peak = peaks.max()
        decay = (peaks - shift_of(peak)).apply("exp")
        return peak, *((each * decay).sum() for each in sums)

    def finish(self, *state: Any) -> Sequence[Any]:
        return shift_of(state[0]), *state[1:]

    def read_by(self, number: int, others: Sequence[Value]) -> Sequence[Value]:
        return others[2 * number - 4 : 2 * number - 2] if number > 1 else ()


@dataclass(frozen=True)
class Entropy(Folder):
    """A softmax's state, and the sum of its weights times their logarithms.

    That sum counts from the peak, so a small entropy keeps its digits however large the scores.
    """

    is_floored: bool  # whether a score of -inf adds nothing, rather than NaN
    name = "entropy"

    def init(self, dtype: torch.dtype) -> tuple[Number, ...]:
        return -math.inf, 0.0, 0.0

    def summarise(self, x: Term, count: Term, *others: Term) -> State:
        peak = x.max()
        gaps = x - shift_of(peak)
        weights = gaps.apply("exp")
        return peak, weights.sum(), (weights * (shift_of(gaps) if self.is_floored else gaps)).sum()

    def merge(self, *states: Term) -> State:
        peaks, totals, moments = states
        peak = peaks.max()
        gaps = peaks - shift_of(peak)
        decay = gaps.apply("exp")
        totals = totals * decay
        return peak, totals.sum(), (moments * decay + totals * shift_of(gaps)).sum()


def shift_of(peak: Any) -> Any:
    """Finite where all is masked, so that those weights are 0 and not NaN."""
    return peak.apply("maximum", torch.finfo(peak.dtype).min)


def _scaled(weights: Term, gain: Term) -> Term:
    is_one = isinstance(factor := gain.values[0], Const) and factor.number == 1
    return weights if is_one else weights * gain


class Moments(Folder):
    """The count, the mean in two parts, and the sum of squared deviations, merged as Chan does.

    Finished: the mean and that sum. Both are exact for equal elements, however large.
    """

    name = "moments"

    def init(self, dtype: torch.dtype) -> tuple[Number, ...]:
        return 0.0, torch.finfo(dtype).min, 0.0, 0.0

    def summarise(self, x: Term, count: Term, *others: Term) -> State:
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
