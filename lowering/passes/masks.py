"""Finds the masks in a score: the conditions without which it is minus infinity.

Those that compare positions bound the loop over the tiles. The rest are tested tile by tile.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import torch

from lowering.ir import OPS, Axes, Cast, Const, Index, Iota, Load, Map, Value, stages_used

TRUE, FALSE = Const(True, torch.bool), Const(False, torch.bool)
_POSITIONS = (torch.int32, torch.int64)
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


@dataclass(frozen=True)
class Masks:
    within: tuple[Index, ...]  # each is at least 0 wherever the score counts
    rest: Value | None  # and this is true there


def masks_of(score: Value, over: Axes) -> Masks:
    """Only those that change along `over`. The score has no broadcasts yet."""
    within: list[Index] = []
    rest = []
    for condition in dict.fromkeys(_conjuncts(_counts(score), holds=True)):
        if set(over).isdisjoint(condition.axes) or stages_used([condition]):
            continue
        if bounds := _inequalities(condition):
            within += bounds
        else:
            rest.append(condition)
    return Masks(tuple(within), reduce(_both, rest) if rest else None)


def _counts(score: Value, is_term: bool = False) -> Value:
    """False only where the score is minus infinity, or would be if no other term were NaN."""
    match score:
        case Const(number) if number == -math.inf:
            return FALSE
        case Map("where", (condition, chosen, otherwise)):
            return _either(condition, _counts(chosen, is_term), _counts(otherwise, is_term))
        case Map("add", (first, second)):
            return _both(_counts(first, is_term=True), _counts(second, is_term=True))
        case Map("sub", (first, _)):
            return _counts(first, is_term)
        case Map("mul" | "div", (x, Const(factor))) | Map("mul", (Const(factor), x)) if factor > 0:
            return _counts(x, is_term)
        case Cast(Load()) | Load() if is_term and score.dtype.itemsize > 2:
            return Map("ne", (score, Const(-math.inf, score.dtype)))
        case Cast(x) if x.dtype.is_floating_point:
            return _counts(x, is_term)
    return TRUE


def _both(first: Value, second: Value) -> Value:
    if FALSE in (first, second):
        return FALSE
    return second if first is TRUE else first if second is TRUE else Map("and", (first, second))


def _either(condition: Value, chosen: Value, otherwise: Value) -> Value:
    """A `where` of booleans, as a conjunction if it is one."""
    if otherwise is FALSE:
        return _both(condition, chosen)
    if chosen is FALSE:
        return _both(Map("not", (condition,)), otherwise)
    return chosen if chosen is otherwise else Map("where", (condition, chosen, otherwise))


def _conjuncts(condition: Value, holds: bool) -> Iterator[Value]:
    """What must all be true for the condition to be as `holds` says."""
    match _plainer(condition):
        case Map("not", (x,)):
            yield from _conjuncts(x, not holds)
        case Map(op, args) if op == ("and" if holds else "or"):
            for each in args:
                yield from _conjuncts(each, holds)
        case Map(op, args) if not holds and op in _OPPOSITES and args[0].dtype in _POSITIONS:
            yield Map(_OPPOSITES[op], args)
        case plain:
            yield plain if holds else Map("not", (plain,))


def _plainer(condition: Value) -> Value:
    """A test of what `tril` leaves of ones, say, is the condition by which that was made."""
    match condition:
        case Map("where", (inner, Const(first), Const(second))) | Cast(
            Map("where", (inner, Const(first), Const(second)))
        ):
            outcomes = [bool(first), bool(second)]
        case Map(op, (Map("where", (inner, Const(first), Const(second))), Const(other, dtype))):
            outcomes = OPS[op].reference(torch.tensor([first, second], dtype=dtype), other).tolist()
        case _:
            return condition
    return _either(inner, *(TRUE if outcome else FALSE for outcome in outcomes))


def _inequalities(condition: Value) -> list[Index]:
    """Indices that are all at least 0 exactly where the condition holds, if there are such."""
    match condition:
        case Map("lt" | "le" as op, (low, high)) | Map("gt" | "ge" as op, (high, low)):
            lows = [_affine(low)]
            if isinstance(low, Map) and low.op == "abs" and (inside := _affine(low.args[0])):
                lows = [inside, inside * -1]
            if (top := _affine(high)) and all(lows):
                return [top + each * -1 + -(op in ("lt", "gt")) for each in lows if each]
    return []


def _affine(value: Value) -> Index | None:
    if value.dtype not in _POSITIONS:
        return None
    match value:
        case Const(number):
            return Index(constant=number)
        case Iota(index):
            return index
        case Cast(x):
            return _affine(x)
        case Map("neg", (x,)) if negated := _affine(x):
            return negated * -1
        case Map("add" | "sub" | "mul" as op, (x, y)) if (a := _affine(x)) and (b := _affine(y)):
            if op != "mul":
                return a + b * (1 if op == "add" else -1)
            if not (a.terms and b.terms):
                return a * b.constant if a.terms else b * a.constant
    return None
