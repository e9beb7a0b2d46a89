"""What the NKI target decides about a launch, stated for the loop builder."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lowering.cached import cached_property
from lowering.ir import Axes, Buffer, Dot, Index, Kernel, Stage, Value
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
    Runs,
    Schedule,
    Sweep,
    Tiling,
    Vector,
)
from lowering.sizes import Size, Sizes, contiguous_strides, product
from lowering.targets.nki.chips import PARTITIONS
from lowering.targets.nki.collisions import spare_bytes
from lowering.targets.nki.factors import Factor, longest
from lowering.targets.nki.fusing import fuse_instructions
from lowering.targets.nki.layout import TileLayout


class Rolled(Tiling):
    """A loop that the chip runs. Its iterations do not overlap, so each holds many tiles."""

    label = "block"


@dataclass(frozen=True, eq=False)
class FactorTiles(Array):
    """A factor of a product: a list of tiles, one for each step of the matrix unit."""

    layout: TileLayout  # in which it is computed
    is_turned: bool
    is_loaded_whole: bool
    depth: Size  # of all the tiles together


@dataclass(frozen=True, eq=False, kw_only=True)
class NkiSchedule(Schedule):
    """One step of a launch."""

    layout: TileLayout
    inside: Mapping[Buffer, Buffer]  # as the selected instructions have those of the kernel

    def scratch_bytes(self, sizes: Sizes) -> int:
        return self.layout.has_spare * spare_bytes(self.layout.kernel)

    def arrange(self, phase: Phase) -> Pass:
        plain = super().arrange(phase)
        dots = [member for member in phase.members if isinstance(member, Dot)]
        others = tuple(member for member in phase.members if member not in dots)
        sweeps = [self._products[dot] for dot in dots]
        sweeps += [Sweep(others, reads=self._sums)] if others else []
        tiles = (*plain.tiles, *(step for dot in dots for step in self._stacked(dot)))
        arranged = replace(plain, tiles=tiles, sweeps=tuple(sweeps))
        return self._in_runs(arranged, dots[0]) if dots and dots[0].groups else arranged

    def _in_runs(self, plain: Pass, dot: Dot) -> Pass:
        """The rows serve every run, unless they have to be taken a piece of the depth at a time."""
        (sweep,), rows = plain.sweeps, self.layout.partition
        assert dot.choice and rows
        count, index = _dense((rows,), Indexing(self.constraints))
        place = Place(Array("choices", dot.choice.dtype, count), index)
        copies = [Sweep(reads=self._sums, writes=((place, dot.choice),))]
        copies += [] if plain.tiles else sweep.copies[:1]
        return replace(
            plain,
            tiles=(*plain.tiles, Runs(rows, self.layout.tiles[rows], dot)),
            sweeps=(replace(sweep, reads={**sweep.reads, dot.choice: place}),),
            copies=tuple(copies),
        )

    @cached_property
    def _sums(self) -> dict[Value, Place]:
        """Where each product is left."""
        layout, tile = self.layout, Indexing(self.constraints)
        places: dict[Value, Place] = {}
        for dot in self.matrix_units:
            axes = (*layout.stacked(dot), *layout.free(layout.columns(dot)))
            count, index = _dense(axes, tile)
            places[dot] = Place(Array("dot", dot.dtype, count), index)
        return places

    @cached_property
    def _products(self) -> dict[Dot, Sweep]:
        """One sweep for all the passes that a product feeds, and one copy of a common factor."""
        made: dict[tuple[Factor, Axes], Sweep] = {}
        sweeps = {}
        for dot in self.matrix_units:
            named = zip(("stationary", "moving"), self.layout.factors(dot), strict=True)
            copies = tuple(
                made.setdefault((factor, dot.over), self._copy(name, dot, factor))
                for name, factor in named
            )
            reads = {value: place for copy in copies for place, value in copy.writes}
            results: dict[Stage, tuple[Place, ...]] = {dot: (self._sums[dot],)}
            sweeps[dot] = Sweep((dot,), (), reads, results=results, copies=copies, in_place=True)
        return sweeps

    def _copy(self, name: str, dot: Dot, factor: Factor) -> Sweep:
        value, layout = factor.value, self.layout
        piece = Indexing(self.constraints).within(self._stacked(dot))
        count, index = _dense(value.axes, piece)
        depth = product(piece[axis].valid for axis in dot.over)
        own, is_whole = layout.of_factor(dot, factor), layout.loads_whole(dot, factor)
        tiles = FactorTiles(name, value.dtype, count, own, factor.is_turned, is_whole, depth)
        writes = ((Place(tiles, index), value),)
        if factor.is_on_chip:
            return Sweep(reads=self._sums, writes=writes)
        step = Vector(factor.across, min(PARTITIONS, layout.tiles[factor.across]))
        is_one_step = is_whole or factor.across is layout.partition
        return Sweep(steps=() if is_one_step else (step,), writes=writes)

    def _stacked(self, dot: Dot) -> list[Vector]:
        return [Vector(axis, 1) for axis in self.layout.stacked(dot)]


def final_placement(layout: TileLayout) -> Placement:
    """Of the instructions as they are printed. It depends only on which axes are free or looped."""
    return Placement(fuse_instructions(insert_broadcasts(layout.kernel), layout))


def schedule_of(
    kernel: Kernel,
    inside: Mapping[Buffer, Buffer],
    layout: TileLayout,
    constraints: tuple[Constraint, ...],
) -> NkiSchedule:
    """For a layout with its final placement."""
    placement = layout.placement
    units = {dot: _matrix_unit(dot, layout) for dot in placement.kernel.dots}
    return NkiSchedule(kernel, constraints, placement, units, layout=layout, inside=inside)


def _dense(axes: Axes, piece: Indexing) -> tuple[Size, Index]:
    """The elements of a piece, and an index that packs them."""
    shape = [piece[axis].valid for axis in axes]
    return product(shape), piece.relative(axes, contiguous_strides(shape))


def _matrix_unit(dot: Dot, layout: TileLayout) -> MatrixUnit:
    assert layout.partition
    depth = longest(dot.over)
    return MatrixUnit(
        rows=(Vector(layout.partition, layout.tiles[layout.partition]),),
        columns=tuple(Vector(axis, layout.tiles[axis]) for axis in layout.columns(dot)),
        depth=(Vector(depth, min(PARTITIONS, layout.tiles[depth])),),
    )
