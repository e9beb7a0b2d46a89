"""`embedding_bag`: a reduction if all bags have one length, and otherwise a scatter."""

import math
from typing import Any

import torch

from lowering.ir import MAX, SUM
from lowering.patterns.registry import Match, pattern
from lowering.refusal import Refusal
from lowering.rules import Builder, Operand
from lowering.rules.indexing import checked, take
from lowering.rules.registry import aten
from lowering.rules.scatters.places import Places, filled, write
from lowering.sizes import Size, exact_quotient

MEAN, MAXIMUM = 1, 2  # torch's numbers for the modes


@pattern(aten._embedding_bag_forward_only.default, aten._embedding_bag.default)
def embedding_bag(
    b: Builder,
    match: Match,
    table: Operand,
    index: Operand,
    offsets: Operand,
    by_frequency: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    weights: Operand | None = None,
    has_last_offset: bool = False,
    padding: Size = -1,
) -> tuple[Any, ...]:
    """A bag of embeddings is summed as it is gathered."""
    if index.ndim != 1 or not table.dtype.is_floating_point or (mode == MAXIMUM and padding != -1):
        raise Refusal("only eager has this kind of bag")
    if weights and (mode or (weights.dtype, weights.shape) != (table.dtype, index.shape)):
        raise Refusal("eager takes one weight for each index, in a sum")
    rows = take(b, table, {0: checked(b, index, table, 0)}).widened()
    rows = rows * b.unsqueeze(weights, 1).widened() if weights else rows
    counts = b.expand(b.scalar(1, rows.dtype), (*index.shape, 1))
    if padding != -1:
        is_padding = b.unsqueeze(index, 1).apply("eq", padding)
        rows, counts = (b.where(is_padding, 0, each) for each in (rows, counts))
    length = None if has_last_offset else _common_length(b, match, index)
    bags = _EvenBags(b, length) if length else _Bags(b, index, offsets)
    if mode == MAXIMUM:  # in which eager keeps a NaN only if it comes first
        rows = b.where(rows.apply("ne", rows) & ~bags.firsts(), -math.inf, rows)
        return b.where(bags.sum(counts) > 0, bags.max(rows), 0), None, None, None
    total = bags.sum(rows)
    return total / bags.sum(counts).apply("maximum", 1) if mode == MEAN else total, None, None, None


def _common_length(b: Builder, match: Match, index: Operand) -> Size | None:
    """`F.embedding_bag` gives a matrix of indices its offsets by `arange`."""
    offsets: Any = match.node.args[2]
    if offsets.target is not aten.arange.start_step:
        return None
    start, _, step = match.lowered(offsets.args)
    covers_all = start == 0 and exact_quotient(index.shape[0], step) == b.result.shape[0]
    return step if covers_all else None


class _EvenBags:
    def __init__(self, b: Builder, length: Size) -> None:
        self._b = b
        self._shape = b.result.shape[0], length

    def sum(self, x: Operand) -> Operand:
        return self._b.reduce(SUM, self._b.reshape(x, (*self._shape, x.shape[1])), [1])

    def max(self, x: Operand) -> Operand:
        return self._b.reduce(MAX, self._b.reshape(x, (*self._shape, x.shape[1])), [1])

    def firsts(self) -> Operand:
        b, (count, length) = self._b, self._shape
        return b.reshape(b.expand(b.places(length) < 1, self._shape), (count * length, 1))


class _Bags:
    """An index belongs to the last bag that starts at or before it."""

    def __init__(self, b: Builder, index: Operand, offsets: Operand) -> None:
        self._b, (count,) = b, index.shape
        before = take(b, offsets, {0: (b.iota(offsets.shape[0]) - 1).apply("maximum", 0)})
        offsets = b.where(offsets < before, -1, offsets)  # which fails the launch, as in eager
        zeros, one = filled(b, 0, torch.int32, (count + 1,)), b.scalar(1, torch.int32)
        starts = write(b, zeros, Places.along(b, zeros, 0, offsets), one, "add")
        self._starts = b.narrow(starts, 0, 0, count)
        self._numbers = b.scan("add", self._starts, 0) - 1

    def sum(self, x: Operand) -> Operand:
        return self._combined(x, 0.0, "add")

    def max(self, x: Operand) -> Operand:
        return self._combined(x, -math.inf, "maximum")

    def firsts(self) -> Operand:
        return self._b.unsqueeze(self._starts > 0, 1)

    def _combined(self, x: Operand, start: float, combine: str) -> Operand:
        b, count = self._b, self._b.result.shape[0]
        bags = filled(b, start, x.dtype, (count, x.shape[1]))
        numbers = checked(b, self._numbers.apply("minimum", count - 1), bags, 0)
        is_in_a_bag = b.unsqueeze(self._numbers < count, 1)
        return write(b, bags, Places.slices(b, bags, {0: numbers}), x, combine, is_in_a_bag)
