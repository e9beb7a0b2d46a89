"""What follows for a layout from writes that may meet, or that change what the kernel reads."""

import math
from collections.abc import Iterable
from dataclasses import replace

from lowering import ir
from lowering.ir import Axes, Axis, Kernel, ordered
from lowering.passes.broadcast import unbroadcast
from lowering.refusal import Refusal
from lowering.targets.nki.chips import PARTITIONS
from lowering.targets.nki.regular import extent

MOST_BINS = 1024  # beyond which comparing with each costs more than transfers do


def with_scattered_rows(kernel: Kernel) -> Kernel:
    """One core visits its rows in order, so the axes along which writes collide can be rows too."""
    rows = {axis for scatter in kernel.scatters for axis in scatter.over}
    for value in kernel.values if rows else ():
        if isinstance(value, ir.Stage):
            rows &= set(value.axes)
        if not isinstance(value, ir.Scatter):
            rows -= {*getattr(value, "over", ()), getattr(value, "rank", None)}
    return replace(kernel, rows=ordered((*kernel.rows, *rows))) if rows else kernel


def scattered_axes(scatter: ir.Scatter) -> Axes:
    """Those along which each position needs an offset of its own."""
    varying = (*scatter.index.lookups, *map(unbroadcast, filter(None, [scatter.when])))
    return ordered((*scatter.over, *(axis for value in varying for axis in value.axes)))


def is_repeatable(kernel: Kernel) -> bool:
    """Whether it does no harm to compute and write some rows twice, in any order."""
    if any(scatter.combine or is_ordered(scatter) for scatter in kernel.scatters):
        return False
    changed = {each.buffer.storage or each.buffer for each in kernel.scatters}
    loads = (value for value in kernel.values if isinstance(value, ir.Load))
    return changed.isdisjoint(load.buffer.storage or load.buffer for load in loads)


def may_overlap(kernel: Kernel, row: Axis) -> bool:
    """Whether it does no harm to visit some positions of this axis twice."""
    combines = [scatter.combine for scatter in kernel.scatters if row in scatter.over]
    return is_repeatable(kernel) or combines in (["maximum"], ["minimum"], ["or"])


def spare_bytes(kernel: Kernel) -> int:
    """Of a copy of its result into which the second core could combine its rows, or else 0."""
    match kernel.stores:
        case (ir.Scatter(buffer, over=over, combine=str()),) if over:
            is_dense = extent(buffer) == math.prod(buffer.shape)
            return is_dense * extent(buffer) * buffer.dtype.itemsize
    return 0


def is_ordered(scatter: ir.Scatter) -> bool:
    """Whether it matters which of two writes to one place comes last."""
    return not scatter.combine and not set(scatter.over).isdisjoint(unbroadcast(scatter.value).axes)


def may_collide(scatter: ir.Scatter, partition: Axis | None, columns: Iterable[Axis]) -> bool:
    """Whether transfers that do not wait for one another could write to one place differently."""
    if scatter.combine:
        return not {partition, *columns}.isdisjoint(scatter.over)
    return partition in scatter.over and is_ordered(scatter)


def bins_of(scatter: ir.Scatter, partition: Axis | None) -> int | None:
    """How many places a sum can choose from, if they are few and the same for a whole tile."""
    buffer, index = scatter.buffer, scatter.index
    if scatter.combine != "add" or partition not in scatter.over or len(index.lookups) != 1:
        return None
    if len(scatter.over) == 1 or any(map(index.stride, scattered_axes(scatter))):
        return None
    dims = zip(buffer.shape, buffer.strides, strict=True)
    count = max((n for n, stride in dims if stride in index.lookups.values()), default=0)
    return count if 0 < count <= MOST_BINS else None


def even_stretches(row: Axis) -> int:
    """The most partitions that a row axis can be dealt out to without overlap."""
    return next(count for count in range(PARTITIONS, 0, -1) if row.size % count == 0)


def check_update(kernel: Kernel) -> None:
    """An elementwise update in place cannot have the overlapping stretches of any other vector."""
    if is_repeatable(kernel) or len(kernel.axes) > 1 or not kernel.scatters[0].is_plain:
        return
    if any(row.size > PARTITIONS**2 and even_stretches(row) < 16 for row in kernel.rows):
        raise Refusal("its length has no factor that would spread it over the partitions")
