"""Samplers that sort a whole vocabulary, and need one element of each row, or its leading ones."""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from lowering.ir import MIN, Cast, Const, Map, Positions, Read, Tensor, TopK, Value
from lowering.ir.dtypes import HALVES
from lowering.patterns.registry import Match, pattern
from lowering.patterns.sorted_rows import SortedRows, Sums, Threshold
from lowering.patterns.unsorting import Leading, Unsorted
from lowering.rules import Builder, Operand, rule_for
from lowering.rules.builder import replaced
from lowering.rules.indexing import checked
from lowering.rules.registry import aten

SHORTEST_ROW = 256  # below which sorting costs no more than the passes that avoid it
MOST_STEPS_BACK = 24
_FILLS = (
    aten.masked_fill.Scalar,
    aten.masked_fill.Tensor,
    aten.where.self,
    aten.index_put.default,
)


@pattern(aten.scatter.src)
def scattered_back(
    b: Builder, match: Match, x: Operand, dim: int, order: Operand, source: Operand
) -> Operand | None:
    """Every place is written, each with what was computed at its element's rank."""
    is_whole = x.shape == order.shape == source.shape and x.dtype == source.dtype
    return _unsorted(b, match, source, dim, order) if is_whole else None


@pattern(aten.gather.default)
def gathered_back(
    b: Builder, match: Match, x: Operand, dim: int, ranks: Operand, **_: Any
) -> Operand | None:
    """The same, by the inverse of the order."""
    order = _inverted(b, match, ranks, ranks.dim(dim)) if x.shape == ranks.shape else None
    return order and _unsorted(b, match, x, dim, order)


@pattern(aten.gather.default)
def at_one_rank(
    b: Builder, match: Match, x: Operand, dim: int, rank: Operand, **_: Any
) -> Operand | None:
    """A k-th value with a k for each row, or the token that a draw among the ranks stands for."""
    rows = _sort_behind(b, match, x)
    if not rows or x.shape != rows.shape or x.dim(dim) != rows.dim:
        return None
    if rank.shape != replaced(x.shape, rows.dim, 1):
        return None
    return Unsorted(b, rows).at(x, checked(b, rank, x, rows.dim))


@pattern(*_FILLS)
def masked_tail(b: Builder, match: Match, *args: Any, **options: Any) -> Operand | None:
    """Sorted rows that are filled from some rank on. What lies past that need not be in order."""
    source = args[-1 if match.node.target is aten.where.self else 0]
    if not b.target.sorts_masked_rows_quickly or any(u.target in _FILLS for u in match.node.users):
        return None
    if not (rows := _sort_behind(b, match, source) or _sort_behind(b, match, args[1])):
        return None
    if (
        not rows.sort.largest
        or not rows.sort.dtype.is_floating_point
        or b.result.shape != rows.shape
    ):
        return None
    if any(map(_is_whole_order, match.node_of(rows.result).users)):
        return None
    filled = rows.formula(rule_for(match.node.target)(b, *args, **options).tensor)  # type: ignore[misc]
    unsorted = Unsorted(b, rows)
    fills = list(_fills(rows, filled))
    bars = [_bar(unsorted, threshold) for threshold, _ in fills if threshold]
    if not bars or rows.has_slices or len({repr(number) for _, number in fills}) != 1:
        return None
    bar = reduce(lambda first, second: first.apply("maximum", second), bars)
    leading = Leading(unsorted, bar)
    return b.where(leading.sorted[0] < bar, fills[0][1], leading(filled))


def _sort_behind(b: Builder, match: Match, x: Any) -> SortedRows | None:
    """The whole sort of long rows from which a few steps make `x`."""
    tensors: list[Tensor] = [x.tensor] if isinstance(x, Operand) else []
    for tensor in tensors:
        sort = tensor.stage
        if isinstance(sort, TopK) and sort.rank and sort.k == sort.over[0].size:
            is_long = b.sizes.hint(sort.k) >= SHORTEST_ROW
            return SortedRows(tensor) if is_long and match.bypasses(tensor) else None
        if not sort and len(tensors) < MOST_STEPS_BACK:
            tensors += {read.tensor: None for read in tensor.reads if read.tensor not in tensors}
    return None


def _unsorted(b: Builder, match: Match, x: Operand, dim: int, order: Operand) -> Operand | None:
    rows = _sort_behind(b, match, order)
    if not rows or order.shape != rows.shape or order.dim(dim) != rows.dim:
        return None
    match rows.formula(order.tensor):
        case Read(Tensor(body=Positions(sort)), index) if sort is rows.sort and index == rows.here:
            return Unsorted(b, rows).whole(rows.formula(x.tensor))
    return None


def _inverted(b: Builder, match: Match, ranks: Operand, dim: int) -> Operand | None:
    """The order of which these are the inverse: its argsort, or a count scattered by it."""
    match ranks.tensor.body:
        case Positions(TopK(_, Read(order), rank, largest=False)) if rank is ranks.tensor.axes[dim]:
            given = match.node_of(ranks.tensor).args[0]
            return match.lowered(given) if order.shape == ranks.shape else None
    maker = match.node.args[2]
    if not isinstance(maker, Node) or maker.target is not aten.scatter.src:
        return None
    _, along, order, counts = match.lowered(maker.args)
    rows = _sort_behind(b, match, order)
    if not rows or ranks.dim(along) != dim or not ranks.shape == order.shape == counts.shape:
        return None
    return order if rows.lag_of_ranks(rows.formula(counts.tensor)) == 0 else None


def _is_whole_order(pick: Node) -> bool:
    """Whether it takes the positions of a sort to put the rows back in their order."""
    is_order = pick.target is operator.getitem and pick.args[1:] == (1,)
    return is_order and any(user.target is aten.scatter.src for user in pick.users)


def _fills(rows: SortedRows, value: Value) -> Iterator[tuple[Threshold | None, Any]]:
    """Each number that nested selects fill in, and each threshold past which it is."""
    match value:
        case Map("where", (condition, Const(number), rest)):
            holds = True
        case Map("where", (condition, rest, Const(number))):
            holds = False
        case _:
            return
    yield None, number
    yield from ((threshold, number) for threshold in _sufficient(rows, condition, holds))
    yield from _fills(rows, rest)


def _sufficient(rows: SortedRows, condition: Value, holds: bool) -> Iterator[Threshold]:
    """The thresholds past any of which the condition holds, or fails."""
    match condition:
        case Map("not", (opposite,)):
            yield from _sufficient(rows, opposite, not holds)
        case Map(op, parts) if op == ("or" if holds else "and"):
            yield from (each for part in parts for each in _sufficient(rows, part, holds))
    threshold = rows.threshold(condition)
    is_sufficient = threshold and threshold.is_before != holds
    if (
        threshold
        and is_sufficient
        and (not threshold.sums or _takes_at_most_weight(threshold.sums))
    ):
        yield threshold


def _takes_at_most_weight(sums: Sums) -> bool:
    """What is taken from a sum may be a weight that an earlier mask has set to 0."""
    less, weight = sums.less and _narrow(sums.less), _narrow(sums.weights)
    while isinstance(less, Map) and less.op == "where" and less is not weight:
        kept = [x for x in less.args[1:] if not (isinstance(x, Const) and x.number == 0)]
        if len(kept) != 1:
            return False
        (less,) = kept
    return less in (None, weight)


def _narrow(value: Value) -> Value:
    return value.value if isinstance(value, Cast) and value.value.dtype in HALVES else value


def _bar(unsorted: Unsorted, threshold: Threshold) -> Operand:
    """A value, below which every element of the row is surely past the threshold."""
    b, sums = unsorted.b, threshold.sums
    if not sums:
        return unsorted.at_rank(unsorted.first_rank(threshold))[0]
    # The margin is for rounding, which is that small only among probabilities.
    eps = torch.finfo(sums.rounded).eps
    budget = unsorted(threshold.bound) * (1 + 1e-4 + eps) + (1e-6 + eps)
    weights = unsorted.whole(sums.weights)
    probabilities = b.where(weights.apply("le", 1), weights, -1)
    least = b.reduce(MIN, probabilities, [unsorted.rows.dim], keepdim=True)
    return b.where(least < 0, -torch.inf, unsorted.at_weight(sums.weights, budget)[0])
