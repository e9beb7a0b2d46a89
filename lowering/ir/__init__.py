"""The IR of kernels, which rules make, passes rewrite and schedules turn into loops."""

from lowering.ir.index import Axes, Axis, Index, ordered, volume, without
from lowering.ir.kernel import Kernel, scans_used, stages_used
from lowering.ir.ops import MAX, MIN, OPS, SUM, Reducer
from lowering.ir.tensors import Origin, Patch, Read, Sparse, Tensor
from lowering.ir.values import (
    Broadcast,
    Buffer,
    Carry,
    Cast,
    Component,
    Const,
    Cutoff,
    Dot,
    Fold,
    Gather,
    InRange,
    Iota,
    Load,
    Map,
    Piece,
    Positions,
    Previous,
    Reduce,
    Result,
    Scan,
    Scatter,
    Stage,
    Store,
    TopK,
    Value,
    walk,
)

__all__ = [
    "MAX", "MIN", "OPS", "SUM", "Axes", "Axis", "Broadcast", "Buffer", "Carry", "Cast", "Component",
    "Const", "Cutoff", "Dot", "Fold", "Gather", "InRange", "Index", "Iota", "Kernel", "Load", "Map",
    "Origin", "Patch", "Piece", "Positions", "Previous", "Read", "Reduce", "Reducer", "Result",
    "Scan", "Scatter", "Sparse", "Stage", "Store", "Tensor", "TopK", "Value", "ordered",
    "scans_used", "stages_used", "volume", "walk", "without",
]  # fmt: skip
