"""Leaves a kernel with the fewest axes, ordered from outermost to innermost and named by role."""

from collections.abc import Mapping
from itertools import count, pairwise, permutations

from lowering.ir import Axis, Gather, Index, Kernel, Load, Scan, Scatter, Stage, Store, TopK
from lowering.ir.rewrite import Rewriter
from lowering.sizes import Sizes, product


def coalesce(kernel: Kernel) -> Kernel:
    """Merge axes that always step through memory as one, to make inner loops long."""
    while pair := next((p for p in permutations(kernel.axes, 2) if _adjoin(kernel, *p)), None):
        outer, inner = pair
        merged = Axis(product((outer.size, inner.size)))
        kernel = _substitute(kernel, {outer: Index(), inner: Index.of(merged)})
    return kernel


def name_axes(kernel: Kernel, sizes: Sizes) -> Kernel:
    """Rows are r0, r1..., ranks k0..., a dot's depth d0..., its groups g0, other columns c0...

    Rows come first. Within each kind, an axis with longer strides comes earlier.
    """
    accesses = [value for value in kernel.values if isinstance(value, Load | Store)]
    accesses.sort(key=lambda access: -sizes.hint(product(a.size for a in access.axes)))
    appearance = list(dict.fromkeys(a for access in accesses for a in access.index.strides))
    appearance += [axis for axis in kernel.axes if axis not in appearance]

    def place(axis: Axis) -> tuple[bool, list[int]]:
        strides = (abs(sizes.hint(access.index.stride(axis))) for access in accesses)
        return axis not in kernel.rows, [-stride for stride in strides if stride][:1]

    roles = {stage.rank: "k" for stage in kernel.stages if isinstance(stage, TopK)}
    roles |= {axis: "d" for dot in kernel.dots for axis in dot.over}
    roles |= {dot.groups: "g" for dot in kernel.dots}
    roles |= dict.fromkeys(kernel.rows, "r")
    numbers = {role: count() for role in "rkdgc"}
    renamed = {}
    for axis in sorted(appearance, key=place):
        role = roles.get(axis, "c")
        renamed[axis] = Index.of(Axis(axis.size, f"{role}{next(numbers[role])}"))
    return _substitute(kernel, renamed)


def _adjoin(kernel: Kernel, outer: Axis, inner: Axis) -> bool:
    if (outer in kernel.rows) != (inner in kernel.rows):
        return False
    for value in kernel.values:
        for index in value.indices:
            if index.stride(outer) != product((index.stride(inner), inner.size)):
                return False
        if isinstance(value, TopK) and value.rank in (outer, inner):
            return False
        over = value.over if isinstance(value, Stage | Scan | Gather | Scatter) else ()
        if (outer in over) != (inner in over):
            return False
        counts_positions = isinstance(value, TopK | Gather | Scatter)
        if counts_positions and outer in over and (outer, inner) not in pairwise(over):
            return False
    return True


def _substitute(kernel: Kernel, positions: Mapping[Axis, Index]) -> Kernel:
    rewrite = Rewriter(positions)
    stores = tuple(map(rewrite, kernel.stores))
    rows = sorted(rewrite.axes(kernel.rows), key=lambda axis: axis.serial)
    return Kernel(stores, tuple(rows), kernel.origins)
