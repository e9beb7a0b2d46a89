"""Takes the sums that a softmax weighs into its fold, so that one pass over the scores does all.

The sum of `exp(x - m) * v * r`, where `m` and `r` are the same all along the row, is that of
`exp(x - shift) * v` times `exp(shift - m) * r`. So the sum need not wait for the peak or the total,
however those are spelled.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import permutations

import torch

from lowering.ir import (
    MAX,
    SUM,
    Axes,
    Cast,
    Component,
    Const,
    Dot,
    Fold,
    Index,
    Kernel,
    Map,
    Reduce,
    Stage,
    Value,
    stages_used,
)
from lowering.ir.folds import Entropy, Folder, Softmax, Term, shift_of
from lowering.ir.rewrite import Rewriter
from lowering.ir.values import cast
from lowering.passes.picking import is_wide
from lowering.refusal import Refusal
from lowering.sizes import Sizes


def weigh_in_one_pass(kernel: Kernel, sizes: Sizes) -> Kernel:
    """For where a product waits for a reduction over its depth, or is too wide to read twice."""
    for dot in kernel.dots:
        for stage in stages_used(dot.operands):
            if set(stage.over) == set(dot.over):
                return _Weighing(kernel, dot.over).rewritten()
            if united := _with_depth_as(stage.over, dot, kernel):
                return _Weighing(united, stage.over).rewritten()
    for dot in (each for each in kernel.dots if is_wide(each, kernel, sizes)):
        readers = [stage for stage in kernel.stages if dot in stages_used(stage.operands)]
        if len(readers) > 1:
            with suppress(Refusal):
                return _Weighing(kernel, readers[0].over).rewritten()
    return kernel


def _with_depth_as(over: Axes, dot: Dot, kernel: Kernel) -> Kernel | None:
    """Where the scores are loaded, the product's depth is still an axis apart from their row."""
    elsewhere = {axis for each in (*kernel.stages, *kernel.stores) for axis in each.axes}
    is_alike = [axis.size for axis in over] == [axis.size for axis in dot.over]
    if not is_alike or not elsewhere.isdisjoint((*over, *dot.over)):
        return None
    rewrite = Rewriter(dict(zip(dot.over, map(Index.of, over), strict=True)))
    return replace(kernel, stores=tuple(map(rewrite, kernel.stores)))


@dataclass(frozen=True)
class _Reading:
    """What a stage makes of the scores: a peak or a sum of `exp`, after the offsets are taken."""

    scores: Value
    offsets: tuple[Value, ...]
    gains: tuple[Value, ...] = ()  # further factors of each weight
    values: Value | None = None  # that are weighed
    outer: tuple[tuple[str, Value], ...] = ()  # operators that can as well be applied to the sum
    logarithm: "_Reading | None" = None  # the scores themselves, less offsets, if those are weighed
    is_floored: bool = False  # they are clamped to be finite


class _Weighing:
    def __init__(self, kernel: Kernel, over: Axes) -> None:
        self._kernel = kernel
        self._over = over
        stages = [stage for stage in kernel.stages if set(stage.over) == set(over)]
        self._waiting: set[Value] = set(stages)  # for a whole pass
        for value in kernel.values:
            if not self._waiting.isdisjoint(value.operands):
                self._waiting.add(value)
        self._readings: dict[Value, _Reading] = {stage: self._read(stage) for stage in stages}
        self._rewrite = Rewriter(change=self._change)
        scores, *unlike = {reading.scores for reading in self._readings.values()}
        if unlike or scores in self._waiting or not set(over) <= set(scores.axes):
            raise Refusal("the reductions before a product are not one softmax")
        self._sums = [stage for stage, reading in self._readings.items() if reading.values]
        others = []
        for reading in map(self._readings.__getitem__, self._sums):
            assert reading.values
            others += [_product(reading.gains, scores), reading.values]
        self._fold = self._rewrite(Fold(over, scores, self._folder(), tuple(others)))

    def _folder(self) -> Folder:
        floors = {each.is_floored for each in self._readings.values() if each.logarithm}
        if len(floors) + bool(self._sums) > 1:
            raise Refusal("an entropy shares its fold with no other weighted sum")
        return Entropy(*floors) if floors else Softmax(len(self._sums))

    def rewritten(self) -> Kernel:
        return replace(self._kernel, stores=tuple(map(self._rewrite, self._kernel.stores)))

    def _read(self, stage: Stage) -> _Reading:
        match stage:
            case Fold(_, x, Softmax(weighed=0)):
                return self._shifted(x)
            case Reduce(_, x, reducer) if reducer is MAX and x.dtype.is_floating_point:
                return self._shifted(x)
            case Reduce(_, x, reducer) if reducer is SUM:
                if entropy := self._entropy(x):
                    return entropy
                weights = self._weights(x)
                values = _product(weights.gains, weights.scores) if weights.gains else None
                return replace(weights, gains=(), values=values)
            case Dot(_, left, right, None) if (left in self._waiting) != (right in self._waiting):
                waiting, values = (left, right) if left in self._waiting else (right, left)
                return replace(self._weights(waiting), values=values)
        raise Refusal("the operands of a product must be ready before it starts")

    def _entropy(self, value: Value) -> _Reading | None:
        product = _unrounded(value)
        if isinstance(product, Map) and product.op == "neg":
            entropy = self._entropy(*product.args)
            return entropy and _then(entropy, "mul", Const(-1.0, product.dtype))
        factors = product.args if isinstance(product, Map) and product.op == "mul" else ()
        for x, logarithm in permutations(factors, 2):
            with suppress(Refusal):
                weights, unfloored = self._weights(x), _unfloored(logarithm)
                scores = self._shifted(unfloored or logarithm)
                if scores.scores is weights.scores and not weights.gains:
                    return replace(weights, logarithm=scores, is_floored=bool(unfloored))
        return None

    def _weights(self, value: Value) -> _Reading:
        match _unrounded(value):
            case Map("neg", (x,)):
                return _then(self._weights(x), "mul", Const(-1.0, x.dtype))
            case Map("exp", (x,)) if x in self._waiting:
                return self._shifted(x)
            case Map("mul", (x, row)) | Map("div", (x, row)) as step if self._is_row(row):
                return _then(self._weights(x), step.op, row)
            case Map("mul", (row, x)) if self._is_row(row):
                return _then(self._weights(x), "mul", row)
            case Map("where", (row, Const(0), x)) if self._is_row(row):
                return _then(self._weights(x), "unless", row)
            case Map("where", (row, x, Const(0))) if self._is_row(row):
                return _then(self._weights(x), "unless", Map("not", (row,)))
            case Map("mul", factors) if not self._waiting.issuperset(factors):
                gain, x = sorted(factors, key=self._waiting.__contains__)
                weights = self._weights(x)
                return replace(weights, gains=(*weights.gains, gain))
        raise Refusal("the operands of a product must be ready before it starts")

    def _shifted(self, value: Value) -> _Reading:
        match _unrounded(value):
            case Map("sub", (x, offset)) if offset in self._waiting and self._is_row(offset):
                inner = self._shifted(x)
                return replace(inner, offsets=(*inner.offsets, offset))
        return _Reading(value, ())

    def _is_row(self, value: Value) -> bool:
        return set(self._over).isdisjoint(value.axes)

    def _change(self, old: Value, new: Value) -> Value:
        match old:
            case Component(Fold() as stage, number) if stage in self._readings:
                reading = self._readings[stage]
                peak = self._peak(reading)
                return self._shared(self._sum(1, reading, shift_of(peak)) if number else peak)
            case Reduce(reducer=reducer) if old in self._readings and reducer is MAX:
                return self._shared(self._peak(self._readings[old]))
            case Reduce() | Dot() if old in self._readings:
                number = 2 + self._sums.index(old) if old in self._sums else 1
                return cast(self._shared(self._sum(number, self._readings[old])), old.dtype)
        return new

    def _peak(self, reading: _Reading) -> Term:
        return reduce(Term.__sub__, map(self._term, reading.offsets), self._state(0))

    def _sum(self, number: int, reading: _Reading, *more_offsets: Term) -> Term:
        total, shift = self._state(number), shift_of(self._state(0))
        if reading.logarithm:
            gap = reduce(Term.__sub__, map(self._term, reading.logarithm.offsets), shift)
            total = self._state(2) + total * gap
        offsets = [*map(self._term, reading.offsets), *more_offsets]
        if [*map(self._shared, offsets)] != [self._shared(shift)]:
            total = total * reduce(Term.__sub__, offsets, shift).apply("exp")
        for op, row in reading.outer:
            if op == "unless":
                total = Term((self._rewrite(row),)).apply("where", 0, total)
            else:
                total = total.apply(op, self._term(row))
        return total

    def _state(self, number: int) -> Term:
        return Term((Component(self._fold, number),))

    def _term(self, old: Value) -> Term:
        return Term((cast(self._rewrite(old), self._fold.dtype),))

    def _shared(self, term: Term) -> Value:
        """The node that stands for all which are built like the term's."""
        return self._rewrite(term.values[0])


def _unrounded(value: Value) -> Value:
    """Weights are rounded only once, as they enter the product."""
    while isinstance(value, Cast) and value.value.dtype.is_floating_point:
        if not value.dtype.is_floating_point:
            break
        value = value.value
    return value


def _unfloored(value: Value) -> Value | None:
    match value:
        case Map("maximum", (x, Const(floor))) if floor == torch.finfo(x.dtype).min:
            return x
    return None


def _then(weights: _Reading, op: str, row: Value) -> _Reading:
    return replace(weights, outer=(*weights.outer, (op, row)))


def _product(factors: tuple[Value, ...], like: Value) -> Value:
    widened = [cast(each, like.dtype) for each in factors] or [Const(1.0, like.dtype)]
    return reduce(lambda first, second: Map("mul", (first, second)), widened)
