"""Keys of any kind: sort each run of a row, and then merge several runs in each launch.

An element finds by bisection how many precede it in each of the other runs, and goes to its place.
"""

import math
from dataclasses import dataclass, replace

import torch

from lowering.ir import (
    SUM,
    Axis,
    Buffer,
    Cast,
    Index,
    Iota,
    Kernel,
    Positions,
    Reduce,
    TopK,
    Value,
    volume,
)
from lowering.ir.dtypes import extremes
from lowering.refusal import Refusal
from lowering.schedule.sorting.long_sort import LongSort, apply, counter, lookup
from lowering.schedule.split import store_densely
from lowering.sizes import Sizes, ceil_div, exact_quotient, is_static, power_of_two

RUN = 4096
LONGEST_ROW = 1 << 20  # the work grows with the square of the logarithm, and eager's does not
WIDEST_MERGE, WIDEST_MERGE_OF_MANY = 8, 4  # runs
MANY = 1 << 20  # elements, for which three searches fewer outweigh another launch
FEW_SEARCHES = 1 << 22  # which take less time than another launch


def by_merging(sort: LongSort, sizes: Sizes) -> list[Kernel]:
    if not sizes.at_most(sort.length, LONGEST_ROW):
        raise Refusal(f"a sort of more than {LONGEST_ROW:,} values is faster in eager")
    kernels, run = [_first_kernel(sort)], RUN
    *earlier, last = _fans(sort, sizes)
    for fan in earlier:
        kernels.append(_Merge(sort, kernels[-1].outputs, run).into_longer_runs(fan))
        run *= fan
    return [*kernels, _Merge(sort, kernels[-1].outputs, run).into_results(last)]


def is_small(sort: LongSort, sizes: Sizes) -> bool:
    """Whether one launch may merge all the runs."""
    return sizes.hint(volume(sort.topk.axes) * ceil_div(sort.length, RUN)) <= FEW_SEARCHES


def sorted_runs(sort: LongSort) -> tuple[Axis, TopK, Value]:
    """The axis of the runs, their values, and those values' positions in the row.

    The last run is filled up with what comes after every element.
    """
    topk, number = sort.topk, Axis(ceil_div(sort.length, RUN), "runs")
    within, rank = Axis(RUN, "run"), Axis(RUN, "rank")
    position = Index({number: RUN, within: 1})
    if exact_quotient(sort.length, RUN) is not None:
        keys = sort.key_at(position)
    else:
        keys = sort.key_at(Index.of(apply("minimum", Iota(position), sort.length - 1)))
        is_nan_last = topk.dtype.is_floating_point and not topk.nan_first
        last = math.nan if is_nan_last else extremes(topk.dtype)[not topk.largest]
        keys = apply("where", apply("lt", Iota(position), sort.length), keys, last)
    values = replace(topk, over=(within,), value=keys, rank=rank, bound=None)
    positions = apply("add", Positions(values), Iota(Index({number: RUN})))
    return number, values, Cast(positions, torch.int32)


def _first_kernel(sort: LongSort) -> Kernel:
    number, values, positions = sorted_runs(sort)
    assert values.rank
    has_positions = any(isinstance(x, Positions) for x in sort.kernel.results_of(sort.topk))
    columns = [values, positions] if has_positions else [values]
    return sort.launch(
        [store_densely(x, (*sort.rows, number, values.rank)) for x in columns], number
    )


def _fans(sort: LongSort, sizes: Sizes) -> list[int]:
    """How many runs each kernel merges."""
    runs, fans = ceil_div(sizes.hint(sort.length), RUN), []
    runs = runs if is_static(sort.length) else power_of_two(runs)  # so that a row may grow
    widest = WIDEST_MERGE if sizes.hint(volume(sort.topk.axes)) < MANY else WIDEST_MERGE_OF_MANY
    levels = 1 if is_small(sort, sizes) else math.ceil(math.log(runs - 0.5, widest))
    for left in range(levels, 0, -1):
        fans.append(next(fan for fan in range(2, runs + 2) if fan**left >= runs))
        runs = ceil_div(runs, fans[-1])
    sizes.at_most(sort.length, RUN * math.prod(fans))  # a guard: longer rows need other merges
    return fans


@dataclass(frozen=True)
class _Merge:
    sort: LongSort
    columns: tuple[Buffer, ...]  # the keys, and their positions if those are in use
    run: int  # the length in which they are sorted already

    def into_longer_runs(self, fan: int) -> Kernel:
        rows, element = self.sort.rows, Axis(self.sort.length, "element")
        place = Index.flat(rows) * element.size + Index.of(self._place(element, fan))
        loaded = (self.sort.load(column, Index.of(element)) for column in self.columns)
        stores = [replace(store_densely(each, (*rows, element)), index=place) for each in loaded]
        return self.sort.launch(stores, element)

    def into_results(self, fan: int) -> Kernel:
        element = Axis(self.sort.length, "element")
        key, position = (self.sort.load(self.columns[i], Index.of(element)) for i in (0, -1))
        stores = self.sort.results(key, position, self._place(element, fan))
        return self.sort.launch(stores, element)

    def _place(self, element: Axis, fan: int) -> Value:
        """Where the element stands once its run is merged with its neighbours."""
        other = Axis(fan - 1, "others")
        position = counter(element)
        number = apply("floordiv", position, self.run)
        own = apply("mod", number, fan)
        first, others = apply("sub", number, own), counter(other)
        is_earlier = apply("lt", others, own)
        skipping_own = apply("where", is_earlier, others, apply("add", others, 1))
        start = apply("mul", apply("add", first, skipping_own), self.run)
        key = self.sort.load(self.columns[0], Index.of(element))
        before = count_before(self.sort, self.columns[0], self.run, start, key, is_earlier)
        total = Reduce((other,), before, SUM) if fan > 2 else before
        return Cast(
            apply("add", apply("sub", position, apply("mul", own, self.run)), total), torch.int64
        )


def count_before(
    sort: LongSort, keys: Buffer, run: int, start: Value, key: Value, wins_ties: Value
) -> Value:
    """In the run at `start`. One that the row cuts short goes on with its last element."""
    topk, is_nan = sort.topk, apply("ne", key, key)
    if topk.dtype.is_floating_point:  # NaN is found as what lies beyond infinity
        beyond = math.inf if topk.largest == topk.nan_first else -math.inf
        key = apply("where", is_nan, beyond, key)
        takes_ties = apply("where", is_nan, not topk.nan_first, wins_ties)
        tied = apply("where", takes_ties, key, math.nan)  # which equals nothing

    def precedes(probe: Value) -> Value:
        place = lookup(apply("minimum", probe, sort.length - 1))
        met = sort.load(keys, place)
        if topk.nan_first:
            beats = apply("not", apply("le" if topk.largest else "ge", met, key))
        else:
            beats = apply("gt" if topk.largest else "lt", met, key)
        if topk.dtype.is_floating_point:
            return apply("or", beats, apply("eq", met, tied))
        return apply("or", beats, apply("and", wins_ties, apply("eq", met, key)))

    last, unsettled = apply("sub", start, 1), run + 1  # the last that is known to precede
    while half := unsettled // 2:
        probe = apply("add", last, half)
        last, unsettled = apply("where", precedes(probe), probe, last), unsettled - half
    if topk.dtype.is_floating_point:
        ties = apply("add", start, -1 if topk.nan_first else run - 1)
        is_at_end = apply("not", wins_ties) if topk.nan_first else wins_ties
        last = apply("where", apply("and", is_nan, is_at_end), ties, last)
    count = apply("sub", apply("minimum", apply("add", last, 1), sort.length), start)
    return apply("maximum", count, 0)
