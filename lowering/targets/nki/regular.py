"""Removes two irregularities that the chip has no way to express: uneven parts, and gaps."""

import math
from dataclasses import replace

import torch

from lowering import ir
from lowering.ir import Axis, Buffer, Index, Kernel, Value
from lowering.ir.dtypes import extremes
from lowering.ir.rewrite import Rewriter
from lowering.refusal import Refusal


def extent(buffer: Buffer) -> int:
    """The elements from a buffer's first to its last."""
    return 1 + sum((n - 1) * stride for n, stride in zip(buffer.shape, buffer.strides, strict=True))


def without_limits(kernel: Kernel, masks_extremes: bool = False) -> Kernel:
    """Make the parts of a split equally long, since they lie side by side on the partitions.

    All but the last then run on into the next, which a sum or a ranking has to mask. An extreme
    need not, unless it is read as that of its own part alone.
    """
    cut = next((axis for axis in kernel.axes if axis.limit is not None), None)
    if cut is None:
        return kernel
    part = next(axis for axis in kernel.rows if axis.symbol in cut.length.free_symbols)
    whole = Axis(cut.size, cut.name, serial=cut.serial)

    def compare(op: str, axis: Axis, number: int) -> Value:
        return ir.Map(op, (ir.Iota(Index.of(axis)), ir.Const(number, torch.int64)))

    length = int(cut.length.subs(part.symbol, 0))
    is_own = ir.Map("or", (compare("lt", whole, length), compare("eq", part, part.size - 1)))

    def mask(_: Value, stage: Value) -> Value:
        match stage:
            case ir.Dot(over, left, right) if whole in over:
                left, right = (
                    ir.Map("where", (is_own, x, ir.Const(0, x.dtype))) for x in (left, right)
                )
                return replace(stage, left=left, right=right)
            case ir.Reduce(over, value, how) if whole in over and (how is ir.SUM or masks_extremes):
                filler: float = how.identity(value.dtype)
            case ir.TopK(over, value, rank, largest) if whole in over and rank:
                filler = extremes(value.dtype)[not largest]
                filler = math.nan if filler == math.inf and not stage.nan_first else filler
            case _:
                return stage
        return replace(stage, value=ir.Map("where", (is_own, value, ir.Const(filler, value.dtype))))

    rewrite = Rewriter({cut: Index({whole: 1})}, mask)
    return replace(kernel, stores=tuple(map(rewrite, kernel.stores)))


def without_gaps(store: ir.Store) -> tuple[Buffer, Index]:
    """A kernel has to write all of a result, but a slice may have been folded into this one."""
    buffer = store.buffer
    dense, filled = {}, 1
    for stride, size in sorted(zip(buffer.strides, buffer.shape, strict=True)):
        if size > 1:
            dense[stride], filled = filled, filled * size
    if filled == extent(buffer):
        return buffer, store.index
    if isinstance(store, ir.Scatter):
        if store.start is None:  # its gaps come with it
            return buffer, store.index
        raise Refusal("a scatter cannot make a result that has gaps in memory")

    def closed(stride: int) -> int:
        unit = max(each for each in dense if stride % each == 0)
        return stride // unit * dense[unit]

    strides = tuple(dense.get(stride, 1) for stride in buffer.strides)
    index = Index({axis: closed(stride) for axis, stride in store.index.strides.items()})
    return replace(buffer, strides=strides), index
