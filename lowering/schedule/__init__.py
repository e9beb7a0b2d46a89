"""How a kernel's work is laid out, stated apart from what it computes."""

from lowering.schedule.arrangement import Array, Pass, Place, Sweep
from lowering.schedule.constraints import (
    Block,
    Constraint,
    Dealt,
    Grid,
    MatrixUnit,
    Runs,
    Tiling,
    Unrolled,
    Vector,
    Whole,
)
from lowering.schedule.indexing import Indexing, IndexSequence, Level
from lowering.schedule.placement import Phase, Placement
from lowering.schedule.schedule import Schedule

__all__ = [
    "Array", "Block", "Constraint", "Dealt", "Grid", "IndexSequence", "Indexing", "Level",
    "MatrixUnit", "Pass", "Phase", "Place", "Placement", "Runs", "Schedule", "Sweep", "Tiling",
    "Unrolled", "Vector", "Whole",
]  # fmt: skip
