"""Gate and up projections, however they are stored, as two products side by side."""

from dataclasses import replace

from lowering.ir import Dot, Gather, Index, Kernel, Value, ordered
from lowering.ir.rewrite import Rewriter
from lowering.schedule.candidates import at_positions


def as_siblings(kernel: Kernel) -> Kernel:
    if kernel.stages != kernel.dots or kernel.scatters or kernel.scans:
        return kernel
    match kernel.dots:
        case [dot]:
            return _halves_apart(kernel, dot)
        case [Dot(groups=ours) as first, Dot(groups=theirs) as second] if ours and theirs:
            if first.choice is second.choice and ours.size == theirs.size:
                shared = Rewriter({theirs: Index.of(ours)})
                return replace(kernel, stores=tuple(map(shared, kernel.stores)))
    return kernel


def _halves_apart(kernel: Kernel, dot: Dot) -> Kernel:
    """Two slices of one product would need its whole row at hand. Two products need one tile."""
    readers = [value for value in kernel.values if dot in value.operands]
    slices = [x for x in readers if isinstance(x, Gather) and len(x.over) == 1]
    shapes = {each.axes for each in (*slices, *kernel.stores)}
    if (
        not len(readers) == len(slices) == 2
        or len(shapes) > 1
        or any(x.index.lookups for x in slices)
    ):
        return kernel
    halves: dict[Value, Value] = {x: at_positions(dot, {x.over[0]: x.index}) for x in slices}
    if not all(isinstance(x, Dot) and x.left_axes and x.right_axes for x in halves.values()):
        return kernel
    stores = tuple(map(Rewriter(change=halves.get), kernel.stores))
    return replace(kernel, stores=stores, rows=ordered(shapes.pop()))
