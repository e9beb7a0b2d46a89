"""A stable sort of rows that are too long for one program: for GPUs.

The first kernel sorts each run of a row. Each later one merges several runs at once: an element
finds by bisection how many precede it in each of the others, and goes straight to its place.
"""

import math
from dataclasses import dataclass, replace

import torch

from lowering.ir import (
    SUM,
    Axes,
    Axis,
    Buffer,
    Cast,
    Const,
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
    stages_used,
    volume,
    walk,
    without,
)
from lowering.ir.dtypes import extremes
from lowering.ir.rewrite import Rewriter
from lowering.passes.broadcast import insert_broadcasts, without_broadcasts
from lowering.refusal import Refusal
from lowering.schedule.candidates import after_topk, at_positions, unflattened, with_size
from lowering.schedule.split import can_split, split, store_densely
from lowering.sizes import Size, Sizes, ceil_div, exact_quotient

RUN = 4096
LONGEST_ROW = 1 << 20  # the work grows with the square of the logarithm, and eager's does not
WIDEST_MERGE = 8  # runs
FEW_SEARCHES = 1 << 22  # which take less time than another launch


def sort_in_runs(kernel: Kernel, rank: Axis, sizes: Sizes) -> tuple[list[Kernel], list[Kernel]]:
    """For the sort with this `rank`: the kernels up to its sorted runs, and then the merges."""
    kernel = without_broadcasts(kernel)
    sort = next(s for s in kernel.stages if isinstance(s, TopK) and s.rank is rank)
    _check(kernel, sort, sizes)
    before, scores = _statistics_apart(kernel, sort, sizes)
    runs = _sorted_runs(kernel, sort, scores)
    kernels = [runs]
    *earlier, last = _fans(sort, sizes)
    merge = _Merge(sort, runs.outputs, RUN)
    for fan in earlier:
        kernels.append(merge.into_longer_runs(fan, kernel))
        merge = _Merge(sort, kernels[-1].outputs, merge.run * fan)
    first, *merges = map(insert_broadcasts, (*kernels, merge.into_results(last, kernel)))
    return [*before, first], merges


def _check(kernel: Kernel, sort: TopK, sizes: Sizes) -> None:
    if not sizes.at_most(sort.k, LONGEST_ROW):
        raise Refusal(f"a sort of more than {LONGEST_ROW:,} values is faster in eager")
    if kernel.dots or not set(sort.value.axes) <= {*kernel.rows, *sort.over}:
        raise Refusal("a long sort takes its rows one at a time")
    later = (value for value in after_topk(kernel, sort) if value is not sort)
    if any(getattr(value, "over", None) for value in later) or any(
        set(store.axes) != set(sort.axes) for store in kernel.stores
    ):
        raise Refusal("only elementwise work can follow a long sort in its kernel")


def _statistics_apart(kernel: Kernel, sort: TopK, sizes: Sizes) -> tuple[list[Kernel], Value]:
    """Kernels for what the scores need of their whole row, and the scores from what those leave."""
    before, scores, column = [], sort.value, sort.over[0]
    whole = replace(kernel, stores=(store_densely(scores, scores.axes),))
    if stages_used([scores]) and can_split(whole, column):
        *before, whole = split(whole, column, ceil_div(sizes.hint(sort.k), RUN), sizes)
        scores = without_broadcasts(whole).stores[0].value
    if any(set(getattr(value, "over", ())) & set(sort.over) for value in walk([scores])):
        raise Refusal("each run of a long sort would go through the whole row")
    return before, scores


def _sorted_runs(kernel: Kernel, sort: TopK, scores: Value) -> Kernel:
    """The last run is filled up with what comes after every element."""
    number, within, rank = Axis(ceil_div(sort.k, RUN), "runs"), Axis(RUN, "run"), Axis(RUN, "rank")
    place = Index({number: RUN, within: 1})
    if len(sort.over) == 1 and exact_quotient(sort.k, RUN) is not None:
        scores = at_positions(scores, {sort.over[0]: place})
    else:
        clamped = with_size("minimum", Iota(place), sort.k - 1)
        at = unflattened(clamped, sort.over) if sort.over[1:] else {sort.over[0]: Index.of(clamped)}
        is_nan_last = sort.dtype.is_floating_point and not sort.nan_first
        last = Const(
            math.nan if is_nan_last else extremes(sort.dtype)[not sort.largest], sort.dtype
        )
        scores = Map(
            "where", (with_size("lt", Iota(place), sort.k), at_positions(scores, at), last)
        )
    values = replace(sort, over=(within,), value=scores, rank=rank)
    columns: list[Value] = [values]
    if any(isinstance(result, Positions) for result in kernel.results_of(sort)):
        columns.append(_narrow(Map("add", (Positions(values), Iota(Index({number: RUN}))))))
    rows = (*without(sort.value.axes, sort.over), number)
    stores = tuple(store_densely(column, (*rows, rank)) for column in columns)
    return Kernel(stores, ordered(rows), kernel.origins)


def _fans(sort: TopK, sizes: Sizes) -> list[int]:
    """How many runs each kernel merges."""
    runs, fans = ceil_div(sizes.hint(sort.k), RUN), []
    is_small = sizes.hint(volume(sort.axes)) * runs <= FEW_SEARCHES
    for left in range(1 if is_small else math.ceil(math.log(runs - 0.5, WIDEST_MERGE)), 0, -1):
        fans.append(next(fan for fan in range(2, runs + 2) if fan**left >= runs))
        runs = ceil_div(runs, fans[-1])
    sizes.at_most(sort.k, RUN * math.prod(fans))  # a guard: longer rows need other merges
    return fans


@dataclass(frozen=True)
class _Merge:
    sort: TopK
    columns: tuple[Buffer, ...]  # the values, and their positions if those are in use
    run: int  # the length in which they are sorted already

    @property
    def rows(self) -> Axes:
        return without(self.sort.value.axes, self.sort.over)

    def into_longer_runs(self, fan: int, kernel: Kernel) -> Kernel:
        element = Axis(self.sort.k, "element")
        layout = (*self.rows, element)
        place = Index.flat(self.rows) * element.size + Index.of(self._place(element, fan))
        loaded = (self._load(column, Index.of(element)) for column in self.columns)
        stores = tuple(replace(store_densely(each, layout), index=place) for each in loaded)
        return Kernel(stores, ordered(layout), kernel.origins)

    def into_results(self, fan: int, kernel: Kernel) -> Kernel:
        """The kernel's own stores, each made where its element ends up."""
        assert self.sort.rank
        element = Axis(self.sort.k, "element")
        values, *positions = (self._load(column, Index.of(element)) for column in self.columns)
        found: dict[Value, Value] = {self.sort: values}
        for result in kernel.results_of(self.sort):
            found.setdefault(result, Cast(positions[0], torch.int64) if positions else values)
        known = Rewriter(change=lambda old, new: found.get(old, new))
        at = {self.sort.rank: Index.of(self._place(element, fan))}
        stores = tuple(at_positions(known(store), at) for store in kernel.stores)
        return Kernel(stores, ordered((*self.rows, element)), kernel.origins)

    def _place(self, element: Axis, fan: int) -> Value:
        """Where the element stands once its run is merged with its neighbours."""
        other = Axis(fan - 1, "others")
        position = _narrow(Iota(Index.of(element)))
        number = _op("floordiv", position, self.run)
        own = _op("mod", number, fan)
        first, others = _op("sub", number, own), _narrow(Iota(Index.of(other)))
        is_earlier = _op("lt", others, own)
        skipping_own = _op("where", is_earlier, others, _op("add", others, 1))
        start = _op("mul", _op("add", first, skipping_own), self.run)
        key = self._load(self.columns[0], Index.of(element))
        before = self._count_before(key, is_earlier, start)
        total = Reduce((other,), before, SUM) if fan > 2 else before
        return Cast(_op("add", _op("sub", position, _op("mul", own, self.run)), total), torch.int64)

    def _count_before(self, key: Value, wins_ties: Value, start: Value) -> Value:
        """In the run at `start`. One that the row cuts short goes on with its last element."""
        sort, is_nan = self.sort, _op("ne", key, key)
        if sort.dtype.is_floating_point:  # NaN is found as what lies beyond infinity
            beyond = math.inf if sort.largest == sort.nan_first else -math.inf
            key = _op("where", is_nan, beyond, key)
            takes_ties = _op("where", is_nan, not sort.nan_first, wins_ties)
        else:
            takes_ties = wins_ties

        def precedes(probe: Value) -> Value:
            place = Index.of(Cast(_op("minimum", probe, sort.k - 1), torch.int64))
            met = self._load(self.columns[0], place)
            if sort.nan_first:
                beats = _op("not", _op("le" if sort.largest else "ge", met, key))
            else:
                beats = _op("gt" if sort.largest else "lt", met, key)
            return _op("or", beats, _op("and", takes_ties, _op("eq", met, key)))

        last, unsettled = _op("sub", start, 1), self.run + 1  # the last that is known to precede
        while half := unsettled // 2:
            probe = _op("add", last, half)
            last, unsettled = _op("where", precedes(probe), probe, last), unsettled - half
        if sort.dtype.is_floating_point:
            ties = _op("add", start, -1 if sort.nan_first else self.run - 1)
            is_at_end = _op("not", wins_ties) if sort.nan_first else wins_ties
            last = _op("where", _op("and", is_nan, is_at_end), ties, last)
        count = _op("sub", _op("minimum", _op("add", last, 1), sort.k), start)
        return _op("maximum", count, 0)

    def _load(self, column: Buffer, place: Index) -> Load:
        starts = Index.offset(map(Index.of, self.rows), column.strides[: len(self.rows)])
        return Load(column, starts + place)


def _op(op: str, *operands: Value | Size) -> Value:
    """Numbers take the type of the last value among the operands."""
    dtype = [each for each in operands if isinstance(each, Value)][-1].dtype

    def lifted(operand: Value | Size) -> Value:
        if isinstance(operand, int | float):
            return Const(operand, dtype)
        return operand if isinstance(operand, Value) else Cast(Iota(Index(constant=operand)), dtype)

    return Map(op, tuple(map(lifted, operands)))


def _narrow(value: Value) -> Value:
    return Cast(value, torch.int32)
