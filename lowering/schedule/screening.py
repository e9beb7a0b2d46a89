"""A topk of a softmax over long rows, in one pass over them instead of three.

The first kernel keeps three numbers for each group of a row: its extremes and its sum of
exponentials. They give the softmax's statistics, and since each score rises or falls with its
logit, each group's best score too. The k best scores lie in the k best groups, so the second kernel
reads only those again. Ties and NaN come out as they would from the whole row.
"""

import math
from dataclasses import dataclass, replace

import torch

from lowering.ir import (
    MIN,
    Axis,
    Cast,
    Component,
    Const,
    Fold,
    Gather,
    Index,
    Iota,
    Kernel,
    Load,
    Map,
    Positions,
    Reduce,
    TopK,
    Value,
    ordered,
    volume,
    walk,
)
from lowering.ir.folds import SOFTMAX, Term, values_of
from lowering.ir.rewrite import Rewriter
from lowering.passes.broadcast import without_broadcasts
from lowering.schedule.candidates import (
    after_topk,
    at_positions,
    in_order_of_row,
    in_two_kernels,
    is_done_with_row,
    unflattened,
    with_size,
)
from lowering.schedule.sieve import MOST_CANDIDATES, shortest_row
from lowering.schedule.split import store_densely
from lowering.sizes import Sizes, ceil_div, exact_quotient, least, power_of_two

SHORTEST_GROUP, USUAL_GROUP, LONGEST_GROUP = 8, 32, 1024
READ_AGAIN = 32  # one part in so many of a row, where the usual group allows


@dataclass(frozen=True)
class _Softmax:
    topk: TopK
    fold: Fold

    @property
    def logits(self) -> Value:
        return self.fold.value

    @property
    def column(self) -> Axis:
        return self.topk.over[-1]


def screen(kernel: Kernel, sizes: Sizes) -> list[Kernel] | None:
    """The two kernels, if this one has that form. The first is partial."""
    kernel = without_broadcasts(kernel)
    softmax = _recognise(kernel)
    if not softmax:
        return None
    length, k = volume(softmax.topk.over), softmax.topk.k
    if sizes.hint(length) < shortest_row(softmax.topk, sizes):
        return None
    width = _width(sizes.hint(length), sizes.hint(k))
    needs = ((2 * k * width, length), (2 * width, softmax.column.size), (k, softmax.column.size))
    if not all(sizes.at_most(*pair) for pair in needs):
        return None
    summary = _summarise(softmax, width, kernel)
    return in_two_kernels(kernel, softmax.topk, summary, *_select(softmax, width, summary))


def _width(length: int, k: int) -> int:
    """Groups are narrower than usual where the candidates would otherwise be too many."""
    fitting = min(MOST_CANDIDATES // power_of_two(k), length // (4 * k))
    widest = max(SHORTEST_GROUP, min(USUAL_GROUP, fitting), length // (k * READ_AGAIN))
    return min(LONGEST_GROUP, 1 << (widest.bit_length() - 1))


def _recognise(kernel: Kernel) -> _Softmax | None:
    match kernel.stages:
        case [Fold() as fold, TopK(largest=True) as topk, *_] if topk.rank:
            softmax = _Softmax(topk, fold)
        case _:
            return None
    holds = (
        (fold.folder, fold.over) == (SOFTMAX, (softmax.column,))
        and is_done_with_row(kernel, topk)
        and not any(value is fold for value in after_topk(kernel, topk))
        and not any(isinstance(value, Gather) for value in walk([topk]))
        and _is_monotonic(topk.value, softmax)
    )
    return softmax if holds else None


def _is_monotonic(value: Value, softmax: _Softmax) -> bool:
    """Whether it rises or falls with the logit, and is NaN at an extreme if it is anywhere."""
    while value is not softmax.logits:
        varying = [x for x in value.operands if softmax.column in x.axes]
        match value, varying:
            case (Map("add" | "sub" | "exp"), [_]) | (Map("mul"), [Map("exp")]):
                value = varying[0]
            case Cast(_, dtype), [source] if dtype.is_floating_point:
                value = source
            case _:
                return False
    return True


def _summarise(softmax: _Softmax, width: int, kernel: Kernel) -> Kernel:
    column = softmax.column
    part = Axis.of_parts(ceil_div(column.size, width))
    is_even = exact_quotient(column.size, width) is not None
    limit = None if is_even else least(width, column.size - width * part.symbol)
    within = Axis(width, column.name, limit, column.serial)
    logits = Rewriter({column: Index({part: width, within: 1})})(softmax.logits)
    x = Term((logits,), (within,))
    peak, total = values_of(SOFTMAX.summarise(x, x.lifted(1).sum()))
    layout = (*softmax.fold.axes, part)
    summary = (peak, Reduce((within,), logits, MIN), total)
    stores = tuple(store_densely(value, layout) for value in summary)
    return Kernel(stores, ordered(layout), kernel.origins)


def _select(softmax: _Softmax, width: int, summary: Kernel) -> tuple[Value, Value]:
    """What takes the place of the topk and of its positions."""
    topk, length = softmax.topk, softmax.column.size
    outer, groups = topk.over[:-1], Axis(ceil_div(length, width), "groups")
    place = Index.flat((*softmax.fold.axes, groups))
    highest, lowest, totals = (Load(buffer, place) for buffer in summary.outputs)
    state = values_of(SOFTMAX.merge(*(Term((each,), (groups,)) for each in (highest, totals))))
    components = (v for v in walk([topk.value]) if isinstance(v, Component))
    statistics: dict[Value, Value] = {each: state[each.number] for each in components}

    def score_of(logit: Value) -> Value:
        replaced = {softmax.logits: logit, **statistics}
        return Rewriter(change=replaced.get)(topk.value)

    bound = Map("maximum", (score_of(highest), score_of(lowest)))
    ranked = Axis(topk.k, "ranked")
    best = TopK((*outer, groups), bound, ranked, True, True)
    chosen, within = Axis(topk.k, "chosen"), Axis(width, "within")
    in_order = in_order_of_row(best, chosen)
    group = Cast(in_order, torch.int64)

    def locate(group: Value, offset: Value) -> tuple[Value, Value]:
        start = with_size("mul", with_size("mod", group, groups.size), width)
        return with_size("floordiv", group, groups.size), Map("add", (start, offset))

    row, column = locate(group, Iota(Index.of(within)))
    at = {softmax.column: Index.of(with_size("minimum", column, length - 1))}
    at |= unflattened(row, outer)
    scores = at_positions(topk.value, at, statistics)
    padded = Map("where", (with_size("lt", column, length), scores, Const(-math.inf, topk.dtype)))
    final = replace(topk, over=(chosen, within), value=padded)
    number, offset = (with_size(op, Positions(final), width) for op in ("floordiv", "mod"))
    row, column = locate(Cast(Gather(in_order, (chosen,), Index.of(number)), torch.int64), offset)
    position = Map("add", (with_size("mul", row, length), column)) if outer else column
    return final, position
