"""The split schedule: partial results over parts of a long axis, and then their merge."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

from lowering.ir import (
    SUM,
    Axes,
    Axis,
    Buffer,
    Component,
    Const,
    Cutoff,
    Dot,
    Fold,
    Gather,
    Index,
    Iota,
    Kernel,
    Load,
    Map,
    Positions,
    Reduce,
    Scan,
    Stage,
    Store,
    TopK,
    Value,
    ordered,
    scans_used,
    volume,
    walk,
    without,
)
from lowering.ir.folds import Folder, Plain, Term, values_of
from lowering.ir.rewrite import Rewriter
from lowering.ir.scans import SCAN_OPS
from lowering.ir.values import result_number
from lowering.passes.broadcast import insert_broadcasts
from lowering.passes.folds import gather_from_stages
from lowering.sizes import Size, Sizes, contiguous_strides, floor_div, normal

ALIGNMENT = 64  # of the start of a part, in elements, so that vector loads stay aligned


def can_split(kernel: Kernel, axis: Axis, anywhere: bool = False) -> bool:
    """A topk that is split `anywhere` but along its outermost axis has many more candidates."""
    for value in kernel.values:
        match value:
            case Gather(Positions(topk)) if axis in topk.over:
                return False  # the merged positions are loaded, so they are not on chip
            case Gather(over=over) | Cutoff(over) if axis in over:
                return False
            case Scan(over, op=op) if axis in over and (
                kernel.scatters or not SCAN_OPS[op].reducer
            ):
                return False
            case TopK(over, rank=rank) if axis is rank or (axis in over[1:] and not anywhere):
                return False
    is_depth = any(axis in dot.over for dot in kernel.dots)
    is_reduced = any(_is_cut(stage, axis) for stage in (*kernel.stages, *kernel.scans))
    return is_reduced and not (is_depth and len(kernel.stages) > 1)


def split(
    kernel: Kernel, axis: Axis, parts: int, sizes: Sizes, alignment: int = ALIGNMENT
) -> list[Kernel]:
    """Kernels that do the work of one, in order. All but the last are partial.

    There is one more for each link in a chain of stages over `axis`. Fewer parts are made if one
    would be shorter than k; a single part is the kernel itself. The partial result of a scan is
    its total, and all that reads the scan works part by part, from the totals of those before.
    """
    selections = [s for s in kernel.stages if isinstance(s, TopK) and axis in s.over]
    while parts > 1 and not (
        sizes.at_most(parts, axis.size)
        and all(
            sizes.at_most(s.k, _chunk(axis, parts, sizes, alignment) * volume(_inside(s, axis)))
            for s in selections
        )
    ):
        parts //= 2
    kernels, numbers = [], count()
    chunk = _chunk(axis, parts, sizes, alignment) if parts > 1 else axis.size
    totals: dict[Value, Buffer] = {}
    while parts > 1 and (ready := _first_stages(kernel, axis, totals)):
        cut = _Cut(axis, parts, chunk, numbers, totals)
        stores = tuple(store for stage in ready for store in cut.store_partials(stage, kernel))
        kernels.append(cut.in_parts(kernel, stores))
        kernel = replace(kernel, stores=tuple(map(cut.merge, kernel.stores)))
        totals = {cut.merge(scan): buffer for scan, buffer in cut.totals.items()}
    if not totals.keys().isdisjoint(scans_used(kernel.stores)):
        cut = _Cut(axis, parts, chunk, numbers, totals)
        kernels.append(
            cut.in_parts(kernel, [cut.narrow(s) for s in kernel.stores if axis in s.axes])
        )
        kernel = replace(kernel, stores=tuple(s for s in kernel.stores if axis not in s.axes))
    return [insert_broadcasts(each) for each in (*kernels, kernel) if each.stores]


def last_part(length: int, parts: int) -> int:
    """It takes what the others leave over, and so is the longest."""
    return length - (parts - 1) * (length // (parts * ALIGNMENT) * ALIGNMENT or length // parts)


def _is_cut(value: Value, axis: Axis) -> bool:
    return isinstance(value, Stage | Scan) and axis in value.over


def _first_stages(kernel: Kernel, axis: Axis, done: Mapping[Value, Buffer]) -> list[Stage | Scan]:
    every: list[Stage | Scan] = [*kernel.stages, *kernel.scans]
    cut = [x for x in every if _is_cut(x, axis) and x not in done]
    return [stage for stage in cut if set(cut).isdisjoint(walk(stage.operands))]


def _inside(topk: TopK, axis: Axis) -> Axes:
    return topk.over[topk.over.index(axis) + 1 :]


def _chunk(axis: Axis, parts: int, sizes: Sizes, alignment: int) -> Size:
    """The length of every part but the last, which also takes what is left over."""
    alignment = 1 if sizes.at_most(axis.size, 8 * alignment * parts) else alignment
    return floor_div(axis.size, parts * alignment) * alignment


class _Cut:
    """One cut through the kernel: stages before it store partials, and merges replace them."""

    def __init__(
        self,
        axis: Axis,
        parts: int,
        chunk: Size,
        numbers: Iterator[int],
        totals: Mapping[Value, Buffer],
    ) -> None:
        self.totals = dict(totals)  # of each part, for the scans that have stored theirs
        self.axis = axis
        self.numbers = numbers
        self.chunk = chunk
        self.part = Axis.of_parts(parts)
        extra = normal(axis.size - parts * self.chunk)
        limit = self.chunk + extra * floor_div(self.part.symbol + 1, parts) if extra != 0 else None
        within = Axis(normal(self.chunk + extra), axis.name, limit, axis.serial)
        self.narrow = Rewriter({axis: Index({self.part: self.chunk, within: 1})}, self._keep_part)
        self.merged: dict[Value, Value] = {}
        self.merge = Rewriter(
            change=lambda old, new: self.merged.get(old) or gather_from_stages(new)
        )

    def _keep_part(self, old: Value, value: Value) -> Value:
        if isinstance(value, Stage | Scan):
            value = replace(value, over=without(value.over, [self.part]))
        if isinstance(old, Scan) and old in self.totals:
            return Map(old.op, (self._total_before(old), value))
        return value

    def _total_before(self, scan: Scan) -> Value:
        parts, op = Axis(self.part.size, f"p{next(self.numbers)}"), SCAN_OPS[scan.op]
        assert op.reducer
        total = Load(self.totals[scan], Index.flat((*without(scan.axes, scan.over), parts)))
        is_before = Map("lt", (Iota(Index.of(parts)), Iota(Index.of(self.part))))
        nothing = Const(op.identity(scan.dtype), scan.dtype)
        return Reduce((parts,), Map("where", (is_before, total, nothing)), op.reducer)

    def in_parts(self, kernel: Kernel, stores: Sequence[Store]) -> Kernel:
        shared = (row for row in kernel.rows if all(row in store.axes for store in stores))
        return Kernel(tuple(stores), ordered((*shared, self.part)), kernel.origins)

    def store_partials(self, stage: Stage | Scan, kernel: Kernel) -> list[Store]:
        if isinstance(stage, Scan):
            reducer = SCAN_OPS[stage.op].reducer
            assert reducer
            total = Reduce(stage.over, stage.value, reducer)
            store = store_densely(self.narrow(total), (*total.axes, self.part))
            self.totals[stage] = store.buffer
            return [store]
        if isinstance(stage, TopK):
            return self._store_candidates(stage, kernel)
        folder, state = _as_fold(stage)
        parts = Axis(self.part.size, f"p{next(self.numbers)}")
        stores = [store_densely(self.narrow(each), (*each.axes, self.part)) for each in state]
        loaded = (
            Load(store.buffer, Index.flat((*each.axes, parts)))
            for store, each in zip(stores, state, strict=True)
        )
        merged = values_of(folder.merge(*(Term((each,), (parts,)) for each in loaded)))
        for result in kernel.results_of(stage):
            self.merged[result] = merged[result_number(result)]
        return stores

    def _store_candidates(self, topk: TopK, kernel: Kernel) -> list[Store]:
        ranks = (topk.rank,) if topk.rank else ()
        kept = without(topk.axes, ranks)
        # Candidates lie in the order of their positions, so that the earlier win ties.
        own = (self.axis, *_inside(topk, self.axis))
        outer, partial = without(topk.over, own), replace(topk, over=own)
        layout = (*kept, *outer, self.part, *ranks)
        candidates = Axis(volume((*outer, self.part, *ranks)), f"p{next(self.numbers)}")
        values = store_densely(self.narrow(partial), layout)
        loaded = Load(values.buffer, Index.flat((*kept, candidates)))
        best = self.merged[topk] = replace(topk, over=(candidates,), value=loaded)
        wanted = [each for each in kernel.results_of(topk) if isinstance(each, Positions)]
        if not wanted:
            return [values]
        start = Index.flat(outer) * volume(own) + Index.of(self.part) * (
            self.chunk * volume(own[1:])
        )
        positions = store_densely(
            Map("add", (self.narrow(Positions(partial)), Iota(start))), layout
        )
        winner = Index.flat(kept) * candidates.size + Index.of(Positions(best))
        self.merged[wanted[0]] = Load(positions.buffer, winner)
        return [values, positions]


def _as_fold(stage: Stage) -> tuple[Folder, list[Value]]:
    """How the partial results of a stage merge, and the numbers of its state."""
    if isinstance(stage, Fold):
        numbers = range(len(stage.folder.init(stage.dtype)))
        return stage.folder, [Component(stage, number) for number in numbers]
    assert isinstance(stage, Reduce | Dot)
    return Plain(stage.reducer if isinstance(stage, Reduce) else SUM), [stage]


def store_densely(value: Value, layout: Axes) -> Store:
    shape = tuple(axis.size for axis in layout)
    return Store(Buffer(value.dtype, shape, contiguous_strides(shape)), Index.flat(layout), value)
