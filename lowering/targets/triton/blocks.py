"""The block sizes of one kernel, while they are being chosen."""

import math
from collections import Counter
from collections.abc import Iterable

from lowering.ir import (
    Axes,
    Axis,
    Gather,
    Kernel,
    Load,
    Reduce,
    Store,
    TopK,
    ordered,
    volume,
    without,
)
from lowering.refusal import Refusal
from lowering.schedule import Constraint, Grid, Tiling, Whole
from lowering.schedule.legality import place_stages
from lowering.sizes import Sizes, power_of_two
from lowering.targets.triton.schedule import LIMITS

LARGEST_BLOCK = 1 << 15


class Blocks(dict[Axis, int]):
    """Each axis has one of three roles.

    A program holds the `whole` axes at once, since results stay on chip along them. Programs share
    out the `grid` axes. The `columns` are looped over, unless one block covers them.
    """

    def __init__(self, kernel: Kernel, sizes: Sizes, spread_stores: bool = False) -> None:
        super().__init__(dict.fromkeys(kernel.axes, 1))
        self.kernel = kernel
        self.sizes = sizes
        self.placement = place_stages(kernel, LIMITS, sizes)
        self.phases = self.placement.phases
        # No block of an online fold has all the axes of its state and of its tile.
        self._shapes = [p.axes for p in self.phases if not p.lone_carry]
        self._shapes += {v.axes for v in kernel.values if self.placement.pieces(v)}
        self._shapes += [stage.value.axes for stage in self.tiled_reductions]
        gathered = [a for v in kernel.values if isinstance(v, Gather) for a in v.over]
        kept = [a for stage in self.placement.resident for a in stage.axes]
        reduced = [a for s in kernel.stages if s not in kernel.tile_tests for a in s.over]
        reduced += [axis for scan in kernel.scans for axis in scan.over]
        ranks = [stage.rank for stage in kernel.stages if isinstance(stage, TopK) and stage.rank]
        # Writes that meet are atomic, so programs may share them out as they do rows.
        meeting = (axis for scatter in kernel.scatters for axis in scatter.over)
        self.rows = ordered((*kernel.rows, *without(meeting, (*reduced, *gathered, *ranks))))
        self.whole = without(ordered((*kept, *gathered)), self.rows)
        groups = [dot.groups for dot in kernel.dots if dot.groups]  # which rows choose from
        unreduced = without(kernel.axes, (*self.whole, *reduced, *groups))
        shared = [a for a in unreduced if all(a in p.axes for p in self.phases[-1:])]
        # Sharing out an axis that only the last stores have repeats the stages in each program.
        self.grid = ordered((*self.rows, *(shared if spread_stores else ())))
        self.columns = without(kernel.axes, (*self.whole, *self.grid, *groups))
        for axis in self.whole:
            self[axis] = max(self.padded(axis), 1 if axis.size == 1 else 2)
        if self.largest() > LARGEST_BLOCK:
            raise Refusal("the results that stay on chip would not fit in registers")

    @property
    def tiled_reductions(self) -> list[Reduce]:
        """Those of which there is only ever one tile, as of a lone query's scores."""
        tiled = (stage for stage in self.placement.tiled if not self.placement.pieces(stage))
        return [stage for stage in tiled if isinstance(stage, Reduce)]

    def padded(self, axis: Axis) -> int:
        return power_of_two(self.sizes.hint(axis.size))

    def padded_volume(self, axes: Iterable[Axis]) -> int:
        return math.prod(map(self.padded, axes))

    def volume(self, axes: Iterable[Axis]) -> int:
        return math.prod(self[axis] for axis in axes)

    def largest(self, along: Axis | None = None) -> int:
        """The most elements in a block of any pass, or of any pass over this axis."""
        shapes = (axes for axes in self._shapes if along is None or along in axes)
        return max(map(self.volume, shapes), default=1)

    def pieces(self, axes: Iterable[Axis]) -> int:
        return math.prod(-(-self.sizes.hint(axis.size) // self[axis]) for axis in axes)

    @property
    def programs(self) -> int:
        return self.pieces(self.grid)

    @property
    def row_length(self) -> int:
        """The elements of the longest pass of one row, with their padding."""
        return max(self.padded_volume(without(p.axes, self.grid)) for p in self.phases)

    def grow(self, axes: Iterable[Axis], budget: int, most: int = LARGEST_BLOCK) -> None:
        """Widen the axes in turn, each to at most `most`, while blocks stay within the budget."""
        for axis in without(axes, self.whole):
            if not axis.is_part:
                room = budget // self.largest(axis) * self[axis]
                self[axis] = max(self[axis], min(self.padded(axis), most, room))

    def by_contiguity(self, axes: Iterable[Axis]) -> Axes:
        """First the axes along which the most bytes lie side by side, then the innermost."""
        weights: Counter[Axis] = Counter()
        for access in self.kernel.values:
            if isinstance(access, Load | Store):
                count = self.sizes.hint(volume(access.axes)) * access.dtype.itemsize
                steps = {v.axes[-1]: s for v, s in access.index.lookups.items() if v.axes}
                steps = {
                    a: abs(self.sizes.hint(s)) for a, s in (steps | access.index.strides).items()
                }
                if steps:
                    weights[min(steps, key=steps.__getitem__)] += count
        slight = max(weights.values(), default=0) // 16 + 1
        return tuple(sorted(axes, key=lambda axis: (-(weights[axis] // slight), -axis.serial)))

    def covers(self, axis: Axis) -> bool:
        return self.sizes.at_most(axis.size, self[axis])

    def constraints(self) -> tuple[Constraint, ...]:
        shared = (Grid(axis, self[axis]) for axis in self.grid)
        whole = [axis for axis in (*self.whole, *self.columns) if self.covers(axis)]
        looped = (Tiling(axis, self[axis]) for axis in without(self.columns, whole))
        return (*shared, *(Whole(axis, self[axis]) for axis in whole), *looped)
