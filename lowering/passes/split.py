"""The split schedule: partial results over parts of a long axis, and then their merge."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from lowering.ir import (
    MAX,
    SUM,
    Axes,
    Axis,
    Broadcast,
    Buffer,
    Const,
    Gather,
    Index,
    Iota,
    Kernel,
    Load,
    Map,
    Positions,
    Reduce,
    Stage,
    Store,
    TopK,
    Value,
    ordered,
    volume,
    walk,
    without,
)
from lowering.ir.index import PART
from lowering.ir.rewrite import Rewriter
from lowering.passes.broadcast import insert_broadcasts
from lowering.sizes import Size, Sizes, contiguous_strides, floor_div, normal

ALIGNMENT = 64  # of the start of a part, in elements, so that vector loads stay aligned


def can_split(kernel: Kernel, axis: Axis) -> bool:
    """A topk is split along its outermost axis only, so that earlier parts win ties."""
    for value in kernel.values:
        match value:
            case Gather(Positions(topk)) if axis in topk.over:
                return False  # the merged positions are loaded, so they are not on chip
            case Gather(over=over) if axis in over:
                return False
            case TopK(over, rank=rank) if axis in (*over[1:], rank):
                return False
    return any(_is_cut(stage, axis) for stage in kernel.stages) and not (
        kernel.dot and axis in kernel.dot.over and len(kernel.stages) > 1
    )


def split(kernel: Kernel, axis: Axis, parts: int, sizes: Sizes) -> list[Kernel]:
    """Kernels that do the work of one, in order. All but the last have a row axis named `part`.

    There is one for each chain of stages over `axis`, but a softmax's maximum and sum share one.
    Fewer parts are made if one would be shorter than k; a single part is the kernel itself.
    """
    selections = [s for s in kernel.stages if isinstance(s, TopK) and axis in s.over]
    while parts > 1 and not (
        sizes.at_most(parts, axis.size)
        and all(
            sizes.at_most(s.k, _chunk(axis, parts, sizes) * volume(s.over[1:])) for s in selections
        )
    ):
        parts //= 2
    kernels, numbers = [], count()
    while parts > 1 and (ready := _first_stages(kernel, axis)):
        cut = _Cut(axis, parts, sizes, numbers)
        stores = tuple(store for stage in ready for store in cut.store_partials(stage, kernel))
        shared = (row for row in kernel.rows if all(row in store.axes for store in stores))
        kernels.append(Kernel(stores, ordered((*shared, cut.part)), kernel.origins))
        kernel = replace(kernel, stores=tuple(map(cut.merge, kernel.stores)))
    return [insert_broadcasts(each) for each in (*kernels, kernel)]


def _is_cut(value: Value, axis: Axis) -> bool:
    return isinstance(value, Stage) and axis in value.over


def _first_stages(kernel: Kernel, axis: Axis) -> list[Stage]:
    cut = [stage for stage in kernel.stages if _is_cut(stage, axis)]
    first = [stage for stage in cut if not any(_is_cut(v, axis) for v in walk(stage.operands))]
    return first + [stage for stage in cut if _peak_of(stage) in first]


def _peak_of(stage: Stage) -> Reduce | None:
    """The maximum, if the stage is a softmax's `sum(exp(x - max(x)))`."""
    match stage:
        case Reduce(over, Map("exp", (Map("sub", (x, Broadcast(Reduce() as peak))),)), reducer):
            if (reducer, peak.reducer) == (SUM, MAX) and peak.value is x and peak.over == over:
                return peak
    return None


def _chunk(axis: Axis, parts: int, sizes: Sizes) -> Size:
    """The length of every part but the last, which also takes what is left over."""
    alignment = 1 if sizes.at_most(axis.size, 8 * ALIGNMENT * parts) else ALIGNMENT
    return floor_div(axis.size, parts * alignment) * alignment


class _Cut:
    """One cut through the kernel: stages before it store partials, and merges replace them."""

    def __init__(self, axis: Axis, parts: int, sizes: Sizes, numbers: Iterator[int]) -> None:
        self.axis = axis
        self.numbers = numbers
        self.chunk = _chunk(axis, parts, sizes)
        self.part = Axis(parts, PART, serial=-1)  # outermost
        extra = normal(axis.size - parts * self.chunk)
        limit = self.chunk + extra * floor_div(self.part.symbol + 1, parts) if extra != 0 else None
        within = Axis(normal(self.chunk + extra), axis.name, limit, axis.serial)
        self.narrow = Rewriter({axis: Index({self.part: self.chunk, within: 1})}, self._keep_part)
        self.partials: dict[Stage, Buffer] = {}
        self.merged: dict[Value, Value] = {}
        self.merge = Rewriter(change=lambda old, new: self.merged.get(old, new))

    def _keep_part(self, _: Value, value: Value) -> Value:
        if isinstance(value, Stage):
            return replace(value, over=without(value.over, [self.part]))
        return value

    def _sum_below(self, peak: Reduce) -> Reduce:
        """A part's weights relative to its own maximum, which the merge scales to the whole's."""
        is_masked = Map("eq", (peak, Const(-math.inf, peak.dtype)))
        shift = Map("where", (is_masked, Const(0.0, peak.dtype), peak))
        return Reduce(peak.over, Map("exp", (Map("sub", (peak.value, shift)),)), SUM)

    def store_partials(self, stage: Stage, kernel: Kernel) -> list[Store]:
        peak = _peak_of(stage)
        peak = peak if peak in self.partials else None
        partial = self._sum_below(self.narrow(peak)) if peak else self.narrow(stage)
        ranks = (stage.rank,) if isinstance(stage, TopK) and stage.rank else ()
        kept = without(stage.axes, ranks)
        layout = (*kept, self.part, *ranks)
        candidates = Axis(volume((self.part, *ranks)), f"p{next(self.numbers)}")
        values = _store(partial, layout)
        self.partials[stage] = values.buffer
        loaded: Value = Load(values.buffer, Index.flat((*kept, candidates)))
        if peak:
            own = Load(self.partials[peak], loaded.indices[0])
            loaded = Map("mul", (loaded, Map("exp", (Map("sub", (own, self.merged[peak])),))))
        if not isinstance(stage, TopK):
            reducer = stage.reducer if isinstance(stage, Reduce) else SUM
            self.merged[stage] = Reduce((candidates,), loaded, reducer)
            return [values]
        best = self.merged[stage] = replace(stage, over=(candidates,), value=loaded)
        wanted = [v for v in kernel.values if isinstance(v, Positions) and v.topk is stage]
        if not wanted:
            return [values]
        start = Iota(Index.of(self.part) * (self.chunk * volume(stage.over[1:])))
        positions = _store(Map("add", (self.narrow(wanted[0]), start)), layout)
        winner = Index.flat(kept) * candidates.size + Index.of(Positions(best))
        self.merged[wanted[0]] = Load(positions.buffer, winner)
        return [values, positions]


def _store(value: Value, layout: Axes) -> Store:
    shape = tuple(axis.size for axis in layout)
    return Store(Buffer(value.dtype, shape, contiguous_strides(shape)), Index.flat(layout), value)
