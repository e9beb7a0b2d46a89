"""What the methods share: how a sort's elements are read, and how its results are written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lowering.ir import (
    Axes,
    Axis,
    Buffer,
    Cast,
    Const,
    Index,
    Iota,
    Kernel,
    Load,
    Map,
    Store,
    TopK,
    Value,
    ordered,
    volume,
    without,
)
from lowering.ir.dtypes import held_by
from lowering.ir.rewrite import Rewriter
from lowering.ir.values import cast
from lowering.passes.broadcast import without_broadcasts
from lowering.refusal import Refusal
from lowering.schedule.candidates import after_topk, at_positions, unflattened
from lowering.schedule.split import can_split, last_part, split, store_densely
from lowering.sizes import Size, Sizes, ceil_div

PART = 4096  # elements, of the pass that finds what the keys need of their whole row


@dataclass(frozen=True)
class LongSort:
    kernel: Kernel
    topk: TopK
    rows: Axes
    keys: Value  # its operand, with no pass over the row left in it

    @staticmethod
    def of(kernel: Kernel, rank: Axis, sizes: Sizes) -> tuple[list[Kernel], LongSort]:
        """The kernels for any such passes, as a softmax has, and the sort."""
        kernel = without_broadcasts(kernel)
        topk = next(s for s in kernel.stages if isinstance(s, TopK) and s.rank is rank)
        if kernel.dots or not set(topk.value.axes) <= {*kernel.rows, *topk.over}:
            raise Refusal("a long sort takes its rows one at a time")
        is_followed = any(_over(value) for value in after_topk(kernel, topk) if value is not topk)
        if is_followed or any(set(store.axes) != set(topk.axes) for store in kernel.stores):
            raise Refusal("only elementwise work can follow a long sort in its kernel")
        before, (keys,) = passes_apart(kernel, [topk.value], topk.over, sizes)
        return before, LongSort(kernel, topk, without(topk.value.axes, topk.over), keys)

    @property
    def length(self) -> Size:
        return self.topk.k

    def key_at(self, position: Index) -> Value:
        first, *others = over = self.topk.over
        if not others:
            return at_positions(self.keys, {first: position})
        flat = next(iter(position.lookups), None) or Iota(position)
        return at_positions(self.keys, unflattened(flat, over))

    def load(self, buffer: Buffer, place: Index) -> Load:
        """From the row's own part of what an earlier launch stored."""
        starts = Index.offset(map(Index.of, self.rows), buffer.strides[: len(self.rows)])
        return Load(buffer, starts + place)

    def launch(self, stores: list[Store], *shared: Axis) -> Kernel:
        """A kernel whose programs share out the rows, and these axes."""
        return Kernel(tuple(stores), ordered((*self.rows, *shared)), self.kernel.origins)

    def results(self, key: Value, position: Value, rank: Value) -> list[Store]:
        """The kernel's own stores, each made by the element that has that rank."""
        assert self.topk.rank
        found = dict.fromkeys(self.kernel.results_of(self.topk), cast(position, torch.int64))
        known = Rewriter(change=(found | {self.topk: key}).get)
        at = {self.topk.rank: lookup(rank)}
        return [at_positions(known(store), at) for store in self.kernel.stores]


def passes_apart(
    kernel: Kernel, values: Sequence[Value], over: Axes, sizes: Sizes
) -> tuple[list[Kernel], list[Value]]:
    """Kernels for what the values need of a whole row, and the values from what those leave."""
    whole = replace(kernel, stores=tuple(store_densely(x, x.axes) for x in values))
    before: list[Kernel] = []
    if whole.stages and not whole.scans and can_split(whole, over[0]):
        *before, whole = split(whole, over[0], _parts(over, sizes), sizes)
    if any(_over(value) & set(over) for value in whole.values):
        raise Refusal("each part of a long sort would go through the whole row")
    return before, [store.value for store in without_broadcasts(whole).stores]


def _parts(over: Axes, sizes: Sizes) -> int:
    """A last part just over `PART` would double the block that every part is padded to."""
    length, fewest = sizes.hint(over[0].size), ceil_div(sizes.hint(volume(over)), PART)
    room = PART // sizes.hint(volume(over[1:]))
    return next((n for n in range(fewest, 2 * fewest) if last_part(length, n) <= room), fewest)


def _over(value: Value) -> set[Axis]:
    return set(getattr(value, "over", ()))


def apply(op: str, *operands: Value | Size) -> Value:
    """Numbers and sizes take the type of the last value among the operands."""
    dtype = [each for each in operands if isinstance(each, Value)][-1].dtype

    def lifted(operand: Value | Size) -> Value:
        if isinstance(operand, int | float):
            return Const(held_by(operand, dtype), dtype)
        return operand if isinstance(operand, Value) else Cast(Iota(Index(constant=operand)), dtype)

    return Map(op, tuple(map(lifted, operands)))


def lookup(place: Value) -> Index:
    return Index.of(cast(place, torch.int64))


def counter(axis: Axis) -> Value:
    return Cast(Iota(Index.of(axis)), torch.int32)
