"""What the NKI target decides about a launch, stated for the loop builder."""

from dataclasses import dataclass, replace
from functools import cached_property

from lowering.ir import Axes, Buffer, Dot, Kernel, Value, without
from lowering.passes.broadcast import insert_broadcasts
from lowering.schedule import (
    Array,
    Constraint,
    Indexing,
    MatrixUnit,
    Pass,
    Phase,
    Place,
    Placement,
    Schedule,
    Sweep,
    Tiling,
    Vector,
)
from lowering.sizes import contiguous_strides, product
from lowering.targets.nki.chips import PARTITIONS
from lowering.targets.nki.fusing import fuse_instructions
from lowering.targets.nki.layout import TileLayout


class Rolled(Tiling):
    """A loop that the chip runs. Its iterations do not overlap, so each holds many tiles."""

    label = "block"


@dataclass(frozen=True, eq=False, kw_only=True)
class NkiSchedule(Schedule):
    layout: TileLayout
    inputs: tuple[Buffer, ...]  # as the selected instructions read those of the kernel

    def arrange(self, phase: Phase) -> Pass:
        plain, first = super().arrange(phase), phase.members[0]
        if isinstance(first, Dot):
            tiles = (*plain.tiles, *self._stacked(first))
            return replace(plain, tiles=tiles, sweeps=(self._products[first],))
        reads: dict[Value, Place] = {d: sweep.results[d][0] for d, sweep in self._products.items()}
        return replace(plain, sweeps=(Sweep(phase.members, reads=reads),))

    @cached_property
    def _products(self) -> dict[Dot, Sweep]:
        """One sweep for all the passes that a product feeds, so that they share its operands."""
        return {dot: self._product(dot) for dot in self.matrix_units}

    def _product(self, dot: Dot) -> Sweep:
        """Each factor is copied to a list of tiles, one for each step of the matrix unit."""
        layout, tile = self.layout, Indexing(self.constraints)
        step, (stationary, moving) = tile.within(self._stacked(dot)), layout.factors(dot)

        def place(name: str, value: Value, axes: Axes, piece: Indexing) -> Place:
            shape = [piece[axis].valid for axis in axes]
            index = piece.relative(axes, contiguous_strides(shape))
            return Place(Array(name, value.dtype, product(shape)), index)

        reads = {
            stationary: place("stationary", stationary, stationary.axes, step),
            moving: place("moving", moving, moving.axes, step),
        }
        depth = self.matrix_units[dot].depth
        copies = tuple(Sweep(steps=depth, writes=((at, x),)) for x, at in reads.items())
        columns = layout.free(without(moving.axes, dot.over))
        result = place("dot", dot, (*layout.stacked(dot), *columns), tile)
        return Sweep((dot,), (), reads, results={dot: (result,)}, copies=copies, in_place=True)

    def _stacked(self, dot: Dot) -> list[Vector]:
        return [Vector(axis, 1) for axis in self.layout.stacked(dot)]


def schedule_of(
    kernel: Kernel,
    inputs: tuple[Buffer, ...],
    layout: TileLayout,
    constraints: tuple[Constraint, ...],
) -> NkiSchedule:
    placement = Placement(fuse_instructions(insert_broadcasts(layout.kernel), layout))
    layout = replace(layout, placement=placement)
    units = {dot: _matrix_unit(dot, layout) for dot in placement.kernel.dots}
    return NkiSchedule(kernel, constraints, placement, units, layout=layout, inputs=inputs)


def _matrix_unit(dot: Dot, layout: TileLayout) -> MatrixUnit:
    assert layout.partition
    stationary, _ = layout.factors(dot)
    return MatrixUnit(
        rows=(Vector(layout.partition, layout.tiles[layout.partition]),),
        columns=tuple(Vector(a, layout.tiles[a]) for a in without(dot.axes, stationary.axes)),
        depth=(Vector(layout.depth, min(PARTITIONS, layout.tiles[layout.depth])),),
    )
