"""The one IR that rules make, passes rewrite and targets print."""

from lowering.ir.index import Axes, Axis, Index, ordered, volume, without
from lowering.ir.kernel import Kernel, stages_used
from lowering.ir.ops import MAX, MIN, OPS, SUM, Reducer
from lowering.ir.tensors import Origin, Read, Tensor
from lowering.ir.values import (
    Broadcast,
    Buffer,
    Cast,
    Const,
    Dot,
    Gather,
    InRange,
    Iota,
    Load,
    Map,
    Positions,
    Reduce,
    Stage,
    Store,
    TopK,
    Value,
    walk,
)

__all__ = [
    "MAX", "MIN", "OPS", "SUM", "Axes", "Axis", "Broadcast", "Buffer", "Cast", "Const", "Dot",
    "Gather", "InRange", "Index", "Iota", "Kernel", "Load", "Map", "Origin", "Positions", "Read",
    "Reduce", "Reducer", "Stage", "Store", "Tensor", "TopK", "Value", "ordered", "stages_used",
    "volume", "walk", "without",
]  # fmt: skip
