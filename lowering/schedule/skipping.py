"""The tiles that a loop has to visit, when all that counts lies within some inequalities."""

from collections.abc import Iterable

from lowering.ir import Axis, Index
from lowering.schedule.constraints import Constraint
from lowering.schedule.indexing import Indexing
from lowering.sizes import Size, floor_div, is_static, least, normal


def visited(cut: Constraint, outer: Indexing, within: Iterable[Index]) -> tuple[Size, Size]:
    """Where the loop's counter starts and stops. `outer` is the piece that is cut.

    In each tile that is left out, some index is negative throughout.
    """
    axis, step = cut.axis, cut.size
    start, stop = 0, outer[axis].valid
    for index in within:
        stride, slack = index.stride(axis), _highest(index, axis, outer)
        if slack is None or stride == 0 or not is_static(stride):
            continue
        if stride < 0:
            stop = least(stop, floor_div(normal(slack - stride), -stride))
        else:
            first = floor_div(normal(-least(slack, 0)), stride * step) * step
            start = first if start == 0 else -least(-start, -first)
    return normal(start), stop


def _highest(index: Index, fixed: Axis, piece: Indexing) -> Size | None:
    """Anywhere in the piece where the one axis is at its start. None if that is not known."""
    if index.lookups:
        return None
    total = piece.access(index).offset
    for axis, stride in index.strides.items():
        if axis is not fixed and piece.extent(axis) != 1:
            if not is_static(stride):
                return None
            total += max(stride, 0) * (piece[axis].valid - 1)
    return normal(total)
