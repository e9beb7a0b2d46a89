"""Constraints: the ways in which an axis is cut into pieces."""

from dataclasses import dataclass
from typing import ClassVar

from lowering.ir import Axis, Dot
from lowering.sizes import Size


@dataclass(frozen=True)
class Constraint:
    """Cuts an axis, or the piece of it that earlier constraints left, into pieces of `size`."""

    axis: Axis
    size: Size
    label: ClassVar[str]  # names the counter that says where the current piece starts


class Grid(Constraint):
    """Each piece goes to a program of its own."""

    label = "grid"


class Tiling(Constraint):
    """A loop visits the pieces in turn."""

    label = "tile"


class Vector(Constraint):
    """Within a tile, one instruction covers a piece: vector lanes, or partitions."""

    label = "step"


class Block(Vector):
    """A step that finer steps of the same sweep cut again."""

    label = "block"


class Dealt(Block):
    """The positions of a piece lie as far apart as they can, like one player's cards in a deck."""


class Unrolled(Vector):
    """Its few pieces are written out, and a stage holds its results for all of them at once."""

    label = "each"


class Whole(Constraint):
    """One piece holds the axis, and is padded to `size`. The target guards that it does."""


@dataclass(frozen=True)
class Runs(Constraint):
    """A loop visits each run of a grouped product's rows that choose the same matrix.

    A run is at most `size` long, and within it the product's `groups` stand at that matrix.
    """

    dot: Dot
    label = "run"


@dataclass(frozen=True)
class MatrixUnit:
    """What one step of a `Dot` covers: `[rows, depth] x [depth, columns]`.

    Either factor may be the one that has the rows.
    """

    rows: tuple[Vector, ...]
    columns: tuple[Vector, ...]
    depth: tuple[Vector, ...]
