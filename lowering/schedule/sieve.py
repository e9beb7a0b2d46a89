"""A topk of long rows that costs each element a maximum, instead of a share of a sort: for GPUs.

The first kernel keeps the best value of each group of adjacent elements. The k best elements lie in
the k best groups, so the second kernel computes only those again, and selects among them. Ties and
NaN come out as they would from the whole row.
"""

import math
from dataclasses import dataclass, replace

import torch

from lowering.ir import (
    MAX,
    MIN,
    Axis,
    Cast,
    Const,
    Dot,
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
    without,
)
from lowering.ir.dtypes import HALVES, extremes
from lowering.ir.rewrite import Rewriter
from lowering.passes.broadcast import without_broadcasts
from lowering.passes.products import as_sum
from lowering.schedule.candidates import (
    at_positions,
    in_order_of_row,
    in_two_kernels,
    is_done_with_row,
    unflattened,
    with_size,
)
from lowering.schedule.split import store_densely
from lowering.sizes import Size, Sizes, ceil_div, exact_quotient, power_of_two

SHORTEST_GROUP = 8  # a sector of float32
SHORTEST_GROUP_FOR_LARGE_K = 4
SHORTEST_ROW, SHORTEST_ROW_OF_PRODUCT = 8193, 1024  # below these, a second launch is not repaid
SHORTEST_OF_MANY_ROWS, MUCH_WORK = 2048, 1 << 23  # unless there are so many elements
LEAST_WORK = 1 << 16
MOST_CANDIDATES, MOST_CANDIDATES_OF_PRODUCT = 8192, 2048  # which one program holds
MOST_GROUPS = 1 << 16  # which one program works through
# Elements of an operand for each score. More cost what writing the scores and selecting would.
MOST_READ_AGAIN, MOST_READ_AGAIN_FOR_CHEAP_SCORES = 4, 1.5


def sieve(kernel: Kernel, sizes: Sizes) -> list[Kernel] | None:
    """The two kernels, if this one has that form and they are the cheaper."""
    kernel = without_broadcasts(kernel)
    if not (topk := _recognise(kernel)) or not (width := _width(topk, kernel, sizes)):
        return None
    groups = _Groups(topk, width)
    summary = _summarise(groups, kernel)
    return in_two_kernels(kernel, topk, summary, *_select(groups, summary))


def shortest_row(topk: TopK, sizes: Sizes) -> int:
    """Of those for which a first pass over groups pays."""
    is_much = sizes.hint(volume(topk.value.axes)) >= MUCH_WORK
    return SHORTEST_OF_MANY_ROWS if is_much else SHORTEST_ROW


def _recognise(kernel: Kernel) -> TopK | None:
    """A topk of elementwise work or of a product, after which the rows are not needed again."""
    match kernel.stages:
        case [TopK() as topk, *later] if topk.rank:
            pass
        case [Dot(groups=None) as dot, TopK(over=(column,)) as topk, *later] if topk.rank:
            if column not in without(dot.axes, dot.batch_axes):
                return None
        case _:
            return None
    holds = (
        set(topk.value.axes) <= {*kernel.rows, *topk.over}
        and is_done_with_row(kernel, topk)
        and not any(isinstance(stage, Dot) for stage in later)
    )
    return topk if holds else None


def _width(topk: TopK, kernel: Kernel, sizes: Sizes) -> int | None:
    """The width at which the groups cost the second kernel about as much as the candidates do."""
    length, k, column = sizes.hint(volume(topk.over)), sizes.hint(topk.k), topk.over[-1].size
    widest, shortest = MOST_CANDIDATES // power_of_two(k), shortest_row(topk, sizes)
    narrowest, candidate_cost = max(SHORTEST_GROUP_FOR_LARGE_K, min(SHORTEST_GROUP, widest)), 1
    for dot in kernel.dots:
        depth = sizes.hint(volume(dot.over))
        are_cheap = dot.left.dtype in HALVES and length >= shortest  # to write, and then to sieve
        again = MOST_READ_AGAIN_FOR_CHEAP_SCORES if are_cheap else MOST_READ_AGAIN
        affordable = int(again * length) // (k * depth)
        widest = min(MOST_CANDIDATES_OF_PRODUCT // power_of_two(k), affordable)
        narrowest, shortest = SHORTEST_GROUP, SHORTEST_ROW_OF_PRODUCT
        candidate_cost += depth * dot.left.dtype.itemsize // 16
    balanced = max(SHORTEST_GROUP, math.isqrt(2 * length // (k * candidate_cost)))
    width = power_of_two(min(balanced, widest, sizes.hint(column) // 4) + 1) // 2
    pays = (
        width >= narrowest
        and max(shortest, 4 * k * width) <= length <= width * MOST_GROUPS
        and sizes.hint(volume(topk.value.axes)) >= LEAST_WORK
    )
    # There must be k groups, and k elements before the first padding, which then never wins a tie.
    needs = ((topk.k * width, volume(topk.over)), (topk.k + width, column))
    return width if pays and all(sizes.at_most(*pair) for pair in needs) else None


@dataclass(frozen=True)
class _Groups:
    """The groups of the innermost axis. The last ends where the row does, so that loads stay whole
    vectors, and what it then shares with the one before is padding."""

    topk: TopK
    width: int

    @property
    def length(self) -> Size:
        return self.topk.over[-1].size

    @property
    def count(self) -> Size:
        return ceil_div(self.length, self.width)

    @property
    def is_even(self) -> bool:
        return exact_quotient(self.length, self.width) is not None

    def start(self, group: Value) -> Value:
        start = with_size("mul", group, self.width)
        return start if self.is_even else with_size("minimum", start, self.length - self.width)

    def padded(self, scores: Value, group: Value, within: Axis) -> Value:
        if self.is_even:
            return scores
        shared = Map("sub", (with_size("mul", group, self.width), self.start(group)))
        is_own = Map("ge", tuple(Cast(x, torch.int32) for x in (Iota(Index.of(within)), shared)))
        last = (
            math.nan if _puts_nan_last(self.topk) else extremes(scores.dtype)[not self.topk.largest]
        )
        return Map("where", (is_own, scores, Const(last, scores.dtype)))


def _summarise(groups: _Groups, kernel: Kernel) -> Kernel:
    topk, (*outer, column) = groups.topk, groups.topk.over
    number, within = Axis(groups.count, "groups"), Axis(groups.width, "within")
    group = Iota(Index.of(number))
    start = Index({number: groups.width}) if groups.is_even else Index.of(groups.start(group))
    scores = groups.padded(
        at_positions(topk.value, {column: start + Index.of(within)}), group, within
    )
    layout = (*without(topk.value.axes, topk.over), *outer, number)
    return Kernel(
        (store_densely(_best(scores, within, topk), layout),), ordered(layout), kernel.origins
    )


def _best(scores: Value, within: Axis, topk: TopK) -> Value:
    reducer = MAX if topk.largest else MIN
    if not _puts_nan_last(topk):
        return Reduce((within,), scores, reducer)
    worst, nan = (Const(x, scores.dtype) for x in (reducer.identity(scores.dtype), math.nan))
    is_number = Map("eq", (scores, scores))
    best = Reduce((within,), Map("where", (is_number, scores, worst)), reducer)
    has_number = Cast(Reduce((within,), Cast(is_number, torch.int32), MAX), torch.bool)
    return Map("where", (has_number, best, nan))


def _select(groups: _Groups, summary: Kernel) -> tuple[Value, Value]:
    """What takes the place of the topk and of its positions."""
    topk, (*outer, column) = groups.topk, groups.topk.over
    number, ranked = Axis(groups.count, "groups"), Axis(topk.k, "ranked")
    place = Index.flat((*without(topk.value.axes, topk.over), *outer, number))
    best = replace(topk, over=(*outer, number), value=Load(summary.outputs[0], place), rank=ranked)
    chosen, within = Axis(topk.k, "chosen"), Axis(groups.width, "within")
    in_order = in_order_of_row(best, chosen)

    def locate(found: Value) -> tuple[Value, Value]:
        """The place along the outer axes, and the group there."""
        found = Cast(found, torch.int64)
        inner = with_size("mod", found, groups.count) if outer else found
        return with_size("floordiv", found, groups.count), inner

    row, group = locate(in_order)
    at = {column: Index.of(groups.start(group)) + Index.of(within)}
    at |= unflattened(row, tuple(outer))
    scores = groups.padded(_as_sums(at_positions(topk.value, at)), group, within)
    final = replace(topk, over=(chosen, within), value=scores)

    slot, offset = (with_size(op, Positions(final), groups.width) for op in ("floordiv", "mod"))
    row, group = locate(Gather(in_order, (chosen,), Index.of(slot)))
    position = Map("add", (groups.start(group), offset))
    return final, Map(
        "add", (with_size("mul", row, groups.length), position)
    ) if outer else position


def _as_sums(scores: Value) -> Value:
    """Each row has candidates of its own, so a product has no matrix left to tile."""
    return Rewriter(change=lambda _, x: as_sum(x) if isinstance(x, Dot) else x)(scores)


def _puts_nan_last(topk: TopK) -> bool:
    return topk.dtype.is_floating_point and not topk.nan_first
