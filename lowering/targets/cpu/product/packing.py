"""Frozen weights, which a launch of their own lays out in strips once, for all later calls."""

from dataclasses import dataclass, replace

import torch

from lowering.ir import Axis, Buffer, Const, Dot, Index, Iota, Kernel, Load, Map, Value
from lowering.ir.rewrite import Rewriter
from lowering.passes.broadcast import insert_broadcasts
from lowering.schedule.split import store_densely
from lowering.sizes import ceil_div, is_static


@dataclass(frozen=True, eq=False, repr=False)
class Strips(Load):
    """A panel that is packed already. Its index is right at the start of each strip."""

    columns: int  # of a strip


def can_pack(factor: Value, dot: Dot) -> bool:
    """Narrower weights stay as they are, since widened they would take longer to read."""
    return (
        type(factor) is Load
        and type(dot) is Dot
        and factor.buffer.is_frozen
        and factor.dtype == dot.dtype
        and not (factor.index.lookups or dot.groups)
        and (len(dot.over), len(factor.axes)) == (1, 2)
        and all(map(is_static, (factor.index.constant, *factor.index.terms.values())))
        and all(is_static(axis.length) for axis in factor.axes)
    )


def with_packed(kernel: Kernel, dot: Dot, panel: Value, columns: Axis, width: int) -> list[Kernel]:
    """The kernel that packs the panel, and the one that then reads it."""
    assert isinstance(panel, Load)
    (depth,), index = dot.over, panel.index
    strip, step = Axis(ceil_div(columns.size, width), "r0"), Axis(depth.size, "r1")
    within = Axis(width, "r2")
    column = Index.of(strip) * width + Index.of(within)
    if columns.size % width:  # the last strip repeats the last column
        column = Index.of(Map("minimum", (Iota(column), Const(columns.size - 1, torch.int64))))
    position = Index.offset((column, Index.of(step)), map(index.stride, (columns, depth)))
    axes = tuple(axis for axis in (strip, step, within) if axis.size != 1)
    store = store_densely(Load(panel.buffer, position + index.constant), axes)
    packed: Buffer = store.buffer
    strips = Strips(packed, Index({depth: width, columns: depth.size}), width)

    def change(old: Value, new: Value) -> Value:
        if old is not dot:
            return new
        return replace(new, **{"left" if panel is dot.left else "right": strips})

    stores = tuple(map(Rewriter(change=change), kernel.stores))
    return [
        insert_broadcasts(Kernel((store,), axes, kernel.origins)),
        replace(kernel, stores=stores),
    ]
