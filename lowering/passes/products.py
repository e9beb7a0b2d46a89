"""Products in which no matrix is shared by several rows: they become grouped ones, or sums."""

from dataclasses import replace

from lowering.ir import SUM, Axis, Cast, Dot, Index, Kernel, Load, Map, Reduce, Value, stages_used
from lowering.ir.rewrite import Rewriter
from lowering.sizes import Sizes

FEWEST_PER_MATRIX = 2  # rows on average, below which the sum is as fast


def settle_products(kernel: Kernel, sizes: Sizes, may_group: bool) -> Kernel:
    """A product with a vector has no matrix to tile, and is better off as a sum.

    So is one whose rows each look up a matrix, unless the target can multiply runs of them.
    """

    def change(_: Value, dot: Value) -> Value:
        if not isinstance(dot, Dot) or (dot.left_axes and dot.right_axes):
            return dot
        if may_group and (grouped := _grouped(dot, sizes)):
            return grouped
        return as_sum(dot)

    if not kernel.dots:
        return kernel
    rewrite = Rewriter(_shared_depths(kernel), change)
    return replace(kernel, stores=tuple(map(rewrite, kernel.stores)))


def _shared_depths(kernel: Kernel) -> dict[Axis, Index]:
    """Products side by side run through one depth, so that they share the loads of an operand."""
    first, *others = kernel.dots
    shape = first.axes, [axis.size for axis in first.over]
    if any(stage not in kernel.dots for stage in kernel.stages) or stages_used(first.operands):
        return {}
    siblings = (dot for dot in others if (dot.axes, [axis.size for axis in dot.over]) == shape)
    return {
        own: Index.of(shared)
        for dot in siblings
        if not stages_used(dot.operands) and set(dot.over).isdisjoint(first.over)
        for own, shared in zip(dot.over, first.over, strict=True)
    }


def as_sum(dot: Dot) -> Reduce:
    factors = (x if x.dtype == dot.dtype else Cast(x, dot.dtype) for x in dot.factors)
    return Reduce(dot.over, Map("mul", tuple(factors)), SUM)


def _grouped(dot: Dot, sizes: Sizes) -> Dot | None:
    rows, table = dot.factors if dot.right_axes else dot.factors[::-1]
    if not isinstance(table, Load) or len(table.index.lookups) != 1 or len(dot.over) != 1:
        return None
    ((choice, stride),), index = table.index.lookups.items(), table.index
    count = dict(zip(table.buffer.strides, table.buffer.shape, strict=True)).get(stride)
    is_grouped = (
        count not in (None, 1)
        and len(choice.axes) == 1
        and set(rows.axes) == {*choice.axes, *dot.over}
        and index.stride(choice.axes[0]) == 0
        and dot.over[0] in index.strides
        and len(index.strides) > 1
        and sizes.at_most(FEWEST_PER_MATRIX * count, choice.axes[0].size)
    )
    if not is_grouped:
        return None
    groups = Axis(count)
    matrices = Load(table.buffer, Index({groups: stride, **index.strides}, index.constant))
    return Dot(dot.over, rows, matrices, groups, choice)
