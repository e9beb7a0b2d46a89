"""What a program does in what order, and where it keeps things: all that the loop builder needs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from lowering.ir import Axis, Buffer, Index, Stage, Value
from lowering.schedule.constraints import Constraint, Vector
from lowering.schedule.placement import Member, Phase
from lowering.sizes import Size


@dataclass(frozen=True, eq=False)
class Array:
    """Memory that a program has to itself."""

    name: str
    dtype: torch.dtype
    count: Size


@dataclass(frozen=True)
class Place:
    """Where the elements of a value lie."""

    memory: Buffer | Array
    index: Index
    padded: Axis | None = None  # along which whole vectors may be read and written
    ahead: Size | None = None  # how far beyond each read to ask for memory early
    # An axis, a width and a first position. The index holds only at the start of each strip of that
    # width, and within a strip the elements are neighbours.
    strips: tuple[Axis, int, Size] | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.memory.dtype


@dataclass(frozen=True, eq=False)
class Sweep:
    """Work on one tile. A target may subclass it to carry settings of its own to its printer.

    Without `steps`, each instruction covers the tile, and what it computes stays at hand. With
    them, it is computed a vector at a time, and only what is put in a place outlasts the sweep.
    """

    members: tuple[Member, ...] = ()
    steps: tuple[Vector, ...] | None = None  # the outermost first
    reads: Mapping[Value, Place] = field(default_factory=dict)  # found there, and not computed
    writes: tuple[tuple[Place, Value], ...] = ()  # kept there for a later sweep
    # For all that a stage finds: its values and then their positions, or each number of its state.
    results: Mapping[Stage, tuple[Place, ...]] = field(default_factory=dict)
    copies: tuple[Sweep, ...] = ()  # which fill places that this one reads
    in_place: bool = False  # a routine takes the operands where they lie, whole within a step
    is_cached: bool = False  # a copy that lasts into the next program, if that has the same tile


@dataclass(frozen=True, eq=False)
class Pass:
    """The loops over the tiles of a phase, and the work on each."""

    phase: Phase
    tiles: tuple[Constraint, ...]  # the outermost first
    sweeps: tuple[Sweep, ...]
    feeds: tuple[Pass, ...] = ()
    copies: tuple[Sweep, ...] = ()  # made before the first tile
    surveyed: tuple[Stage, ...] = ()  # which first look through all the tiles, as often as needed
