"""Fills both cores, and their partitions, when a kernel has few rows."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from lowering.ir import (
    Axes,
    Axis,
    Const,
    Index,
    Iota,
    Kernel,
    Map,
    Reduce,
    Scan,
    Stage,
    Store,
    TopK,
    Value,
    ordered,
    volume,
    without,
)
from lowering.ir.rewrite import Rewriter
from lowering.ir.values import UNSET
from lowering.passes.broadcast import without_broadcasts
from lowering.passes.folds import lower_folds
from lowering.schedule.split import can_split, split
from lowering.sizes import Sizes
from lowering.targets.nki.chips import CORES, PARTITIONS
from lowering.targets.nki.instructions import Placing
from lowering.targets.nki.regular import without_limits

_SHORTEST_SPLIT = 32
_MOST_STEPS = 3
_ELEMENTS_PER_CANDIDATE = 16


def splits(kernel: Kernel, sizes: Sizes) -> Iterator[list[Kernel]]:
    """The parts of a long axis are more rows. Their results take another step to merge."""
    depth = [axis for dot in kernel.dots for axis in dot.over]
    for axis in without(kernel.axes, depth):
        if axis.size < _SHORTEST_SPLIT or not can_split(kernel, axis, anywhere=True):
            continue
        for parts in {min(n, _most_parts(kernel, axis)) for n in _part_counts(kernel, axis)}:
            *partial, last = split(kernel, axis, parts, sizes, alignment=1)
            if axis in _free_axes(last):  # now that the stages over it are merged
                last = replace(last, rows=ordered((*last.rows, axis)))
            if any(axis in scan.over and scan.op != "add" for scan in kernel.scans):
                partial = [without_limits(lower_folds(x), masks_extremes=True) for x in partial]
            if 0 < len(partial) < _MOST_STEPS:
                yield [*partial, last]


def dealt_out(kernel: Kernel) -> Kernel | None:
    """With its longest row axis in equal parts, so many that with the other rows they are lanes."""
    if not kernel.rows or kernel.dots or kernel.scatters:
        return None
    axis = max(kernel.rows, key=lambda row: row.size)
    others = without(kernel.rows, [axis])
    if not 1 < volume(others) <= PARTITIONS < axis.size:
        return None
    counts = range(CORES * PARTITIONS // volume(others), PARTITIONS // volume(others), -1)
    parts = next((n for n in counts if axis.size % n == 0), counts[0])
    stride, rest = divmod(axis.size, parts)  # the parts overlap by the rest
    part, within = Axis.of_parts(parts), Axis(stride + rest, axis.name, serial=axis.serial)
    rewrite = Rewriter({axis: Index({part: stride, within: 1})})
    stores = tuple(map(rewrite, kernel.stores))
    return replace(kernel, stores=stores, rows=ordered((*others, part, within)))


def lanes_of(kernel: Kernel) -> Axes:
    """The axes of a partial kernel that can lie across the partitions together, if several can."""
    if kernel.dots or kernel.scatters or not kernel.is_partial:
        return ()
    rows = tuple(sorted(_free_axes(kernel), key=lambda axis: axis.is_part))
    if volume(rows) > CORES * PARTITIONS:
        rows = without(rows, [max(rows, key=lambda axis: (not axis.is_part, axis.size))])
    is_joint = len(rows) > 1 and rows[-1].is_part and volume(rows) <= CORES * PARTITIONS
    return rows if is_joint else ()


def with_lanes(kernel: Kernel) -> Kernel:
    """Those axes as one. Where memory does not step evenly along it, a lane looks up its place."""
    rows, kernel = lanes_of(kernel), without_broadcasts(without_limits(kernel))
    lane = Axis(volume(rows), "lane", serial=-1)

    def digit(axis: Axis) -> Value:
        step = Const(volume(rows[rows.index(axis) + 1 :]), torch.int64)
        above = Map("floordiv", (Iota(Index.of(lane)), step))
        return Map("mod", (above, Const(axis.size, torch.int64)))

    digits = {axis: digit(axis) for axis in rows}

    def moved(index: Index) -> Index:
        others = Index({v: n for v, n in index.terms.items() if v not in rows}, index.constant)
        if index == others + Index.flat(rows) * index.stride(rows[-1]):
            return others + Index.of(lane) * index.stride(rows[-1])
        return others + Index({digits[axis]: index.stride(axis) for axis in rows})

    def change(_: Value, value: Value) -> Value:
        value = value.map_parts(lambda part: moved(part) if isinstance(part, Index) else part)
        if type(value) is Store and value.index.lookups:
            return Placing(**value.parts, start=UNSET)
        if not isinstance(value, Iota):
            return value
        total: Value = Iota(Index(value.index.strides, value.index.constant))
        for found, stride in value.index.lookups.items():
            total = Map("add", (total, Map("mul", (found, Const(stride, torch.int64)))))
        return total

    stores = tuple(map(Rewriter(change=change), kernel.stores))
    return replace(kernel, stores=stores, rows=(lane, *without(kernel.rows, rows)))


def _part_counts(kernel: Kernel, axis: Axis) -> set[int]:
    """A product has its rows or its parts across the partitions, but never both."""
    if volume(kernel.rows) <= PARTITIONS:
        heights = (_height(kernel, axis), volume(kernel.rows))
        height = next(each for each in heights if each <= PARTITIONS)
        return {CORES if kernel.dots else CORES * PARTITIONS // height, PARTITIONS}
    # Even with many rows: a short side can then stay in the tensor engine while the rest moves.
    is_short_side = axis.size <= PARTITIONS and any(axis in dot.axes for dot in kernel.dots)
    is_plain = all(isinstance(stage, Reduce) for stage in kernel.stages if axis in stage.over)
    return {axis.size} if is_short_side and is_plain else set()


def _most_parts(kernel: Kernel, axis: Axis) -> int:
    """So that the candidates of a long row's parts take little memory beside the row."""
    ks = [each.k for each in kernel.stages if isinstance(each, TopK) and axis in each.over]
    most = axis.size // (_ELEMENTS_PER_CANDIDATE * max(ks)) if ks else 0
    return 2 ** (most.bit_length() - 1) if most >= _SHORTEST_SPLIT else CORES * PARTITIONS


def _height(kernel: Kernel, axis: Axis) -> int:
    """The most rows along the axis that a partial kernel would work on."""
    beside = set[Axis]()
    passes: list[Stage | Scan] = [*kernel.stages, *kernel.scans]
    for stage in (each for each in passes if axis in each.over):
        beside.update(without(stage.axes, [axis, getattr(stage, "rank", None) or axis]))
        beside.update(stage.over[: stage.over.index(axis)] if isinstance(stage, TopK) else ())
    return volume(beside)


def _free_axes(kernel: Kernel) -> Axes:
    """Those that could be rows, if a stage that lacks one is computed again along it."""
    taken = {axis for value in kernel.values for axis in getattr(value, "over", ())}
    taken |= {stage.rank for stage in kernel.stages if isinstance(stage, TopK)}
    return tuple(a for a in without(kernel.axes, taken) if all(a in s.axes for s in kernel.stores))
