"""Sums that are tiled and streamed as products are, though their terms are no multiplications."""

from dataclasses import dataclass

from lowering.ir import Axes, Dot, Value
from lowering.passes.broadcast import unbroadcast


@dataclass(frozen=True, eq=False, repr=False)
class BitCount(Dot):
    """Counts the bits that are set in `op(left, right)`, which are int32 words."""

    op: str = "xor"


@dataclass(frozen=True, eq=False, repr=False)
class TableScan(Dot):
    """Adds up entries of the tables `left`, which lie along the last axis of `over`.

    `right` is a cast of the bytes that name them, and stands for rows that are one-hot.
    """

    @property
    def codes(self) -> Value:
        return unbroadcast(self.right).operands[0]


def stepped_axes(dot: Dot) -> Axes:
    """Those of the depth that the product goes through."""
    return dot.over[:-1] if isinstance(dot, TableScan) else dot.over
