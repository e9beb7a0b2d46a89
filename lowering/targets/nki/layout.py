"""How a kernel's axes lie on the chip.

One row axis goes across the partitions. Each other axis has a tile size: a piece of that size lies
along the free dimension, and a loop visits the pieces. So a reduction never crosses partitions.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise, product

from lowering.cached import cached_property
from lowering.ir import (
    Axes,
    Axis,
    Dot,
    Index,
    Kernel,
    Load,
    Reduce,
    Scatter,
    Store,
    TopK,
    Value,
    without,
)
from lowering.schedule import Phase, Placement
from lowering.targets.nki.chips import PARTITIONS
from lowering.targets.nki.collisions import is_repeatable
from lowering.targets.nki.factors import Factor, factors

_FEWEST_REARRANGED = 32  # elements in a partition, below which a transfer takes them one by one
_WIDEST_SPACING = 8


@dataclass(frozen=True, eq=False)
class TileLayout:
    placement: Placement
    partition: Axis | None
    order: Axes  # within a tile, outermost first, as in memory
    tiles: Mapping[Axis, int]
    has_spare: bool = False  # a copy of a scatter's result, for the second core to combine into

    @property
    def kernel(self) -> Kernel:
        return self.placement.kernel

    @property
    def row_loops(self) -> Axes:
        """The partitions come last, so that what they all share is loaded outside their loop."""
        rows = sorted(self.kernel.rows, key=lambda axis: axis is self.partition)
        return self.looped(rows)

    @cached_property
    def is_repeatable(self) -> bool:
        return is_repeatable(self.kernel)

    def may_share(self, axis: Axis) -> bool:
        """Whether the cores can take different pieces of a row axis."""
        meets = any(axis in scatter.over for scatter in self.kernel.scatters)
        if meets and not (self.is_repeatable or self.has_spare):
            return False
        # They must make the same trips, and those of a grouped product follow its rows' choices.
        return not any(dot.choice and axis in dot.choice.axes for dot in self.kernel.dots)

    def column_loops(self, phase: Phase) -> Axes:
        """A search takes its pieces in the order in which it counts positions."""
        searched = [a for each in phase.members if isinstance(each, TopK) for a in each.over]
        return self.looped(dict.fromkeys([*searched, *self.placement.passed_over(phase)]))

    def feed_loops(self, phase: Phase) -> Axes:
        """The loops of the stages that are made tile by tile for a phase."""
        passed = (axis for feed in phase.upstream() for axis in self.placement.passed_over(feed))
        return without(self.looped(dict.fromkeys(passed)), self.column_loops(phase))

    def looped(self, axes: Iterable[Axis]) -> Axes:
        return tuple(axis for axis in axes if self.tiles[axis] < axis.size)

    def trips(self, axis: Axis) -> int:
        return math.ceil(axis.size / self.tiles[axis])

    def visited_share(self, phase: Phase, axis: Axis) -> float:
        """About how many of a column loop's tiles the masks of an online fold leave to visit."""
        carry, rows = phase.lone_carry, self.partition
        if not (carry and carry.within and rows):
            return 1
        bounds = [index for index in carry.within if set(index.terms) <= {rows, axis}]

        def highest(index: Index, starts: Mapping[Axis, int]) -> int:
            ends = (
                n * starts[a] + max(0, n) * (self.tiles[a] - 1) for a, n in index.strides.items()
            )
            return index.constant + sum(ends)

        samples = product(*(_spread(self.trips(a), self.tiles[a]) for a in (rows, axis)))
        starts = [dict(zip((rows, axis), each, strict=True)) for each in samples]
        return max(1, sum(all(highest(x, at) >= 0 for x in bounds) for at in starts)) / len(starts)

    def free(self, axes: Axes) -> Axes:
        wide = (axis for axis in self.order if self.tiles[axis] > 1)
        return tuple(axis for axis in wide if axis in axes and axis is not self.partition)

    def width(self, axes: Axes) -> int:
        return math.prod(self.tiles[axis] for axis in self.free(axes))

    def factors(self, dot: Dot) -> tuple[Factor, Factor]:
        assert self.partition
        return factors(dot, self.partition)

    def stacked(self, dot: Dot) -> Axes:
        """The stationary factor's other axes. Each position on them takes a matmul of its own."""
        return self.free(without(self.factors(dot)[0].value.axes, dot.over))

    def columns(self, dot: Dot) -> Axes:
        return without(dot.axes, self.factors(dot)[0].value.axes)

    def of_factor(self, dot: Dot, factor: Factor) -> "TileLayout":
        tiles = {**self.tiles, **dict.fromkeys(self.stacked(dot), 1)}
        return replace(self, partition=factor.across, tiles=tiles)

    def loads_whole(self, dot: Dot, factor: Factor) -> bool:
        """Whether a factor of several steps lies in memory as a matrix, and needs no work."""
        load, own = factor.value, self.of_factor(dot, factor)
        if not isinstance(load, Load) or load.index.lookups or factor.is_turned:
            return False
        is_matrix = own._is_even(load) and own.spacing(load) == 1
        return is_matrix and self.tiles[factor.across] > PARTITIONS

    def is_transposed(self, access: Load | Store) -> bool:
        """Whether memory runs across the partitions, in a way that a DMA transpose takes."""
        index, free, partition = access.index, self.free(access.axes), self.partition
        if not (partition and free and index.stride(partition) == 1) or index.lookups:
            return False
        if isinstance(access, Scatter) and not access.is_plain:
            return False
        if isinstance(access, Store) and self.width(free) < _FEWEST_REARRANGED:
            return False
        is_wide = access.buffer.dtype.itemsize in (2, 4)
        return is_wide and index.stride(free[-1]) > 1 and self._is_even(access)

    def spacing(self, load: Load) -> int:
        """The stride of elements that lie so close that it pays to load what is between, or 1."""
        free, index = self.free(load.axes), load.index
        if not free or index.lookups or load.dtype.itemsize > 4 or self.is_transposed(load):
            return 1
        stride = index.stride(free[-1])
        is_close = 1 < stride <= _WIDEST_SPACING and stride * self.tiles[free[-1]] < 2**15
        return stride if is_close and self.tiles[free[-1]] >= _FEWEST_REARRANGED else 1

    def _is_even(self, access: Load | Store) -> bool:
        """Whether one stride walks a tile's row in memory."""
        index = access.index
        return all(
            self.tiles[b] == b.size and index.stride(a) == index.stride(b) * b.size
            for a, b in pairwise(self.free(access.axes))
        )


def covered(value: Value) -> Axes:
    """The axes that computing a value runs over."""
    return (*value.value.axes, *value.over) if isinstance(value, Reduce | TopK) else value.axes


def _spread(trips: int, tile: int, most: int = 32) -> range:
    """The starts of some tiles, evenly apart."""
    return range(0, trips * tile, math.ceil(trips / most) * tile)
