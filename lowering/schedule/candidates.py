"""What the rewrites share that rank groups of a row, and then compute only the best again."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from lowering.ir import (
    Axes,
    Axis,
    Cast,
    Const,
    Gather,
    Index,
    Iota,
    Kernel,
    Map,
    Positions,
    TopK,
    Value,
    walk,
)
from lowering.ir.rewrite import Rewriter, V
from lowering.passes.broadcast import insert_broadcasts
from lowering.sizes import Size, contiguous_strides


def after_topk(kernel: Kernel, topk: TopK) -> list[Value]:
    """What the stores need, apart from what only feeds the topk."""
    return list(walk(kernel.stores, stop=lambda value: value is topk))


def is_done_with_row(kernel: Kernel, topk: TopK) -> bool:
    """Whether nothing after the topk needs its row, so that it may see only the candidates."""
    later = kernel.stages[kernel.stages.index(topk) + 1 :]
    return not any(set(topk.over) & set(stage.over) for stage in later) and not any(
        set(topk.over) & set(value.axes)
        or (isinstance(value, Gather) and isinstance(value.value, Positions))
        for value in after_topk(kernel, topk)
    )


def in_two_kernels(
    kernel: Kernel, topk: TopK, summary: Kernel, values: Value, positions: Value
) -> list[Kernel]:
    """The summary, and then the kernel with these in place of the topk's results."""
    found = dict.fromkeys(kernel.results_of(topk), positions) | {topk: values}
    selection = replace(kernel, stores=tuple(map(Rewriter(change=found.get), kernel.stores)))
    return [insert_broadcasts(summary), insert_broadcasts(selection)]


def in_order_of_row(best: TopK, chosen: Axis) -> TopK:
    """The positions that a topk found, rising, so that ties still go to the lowest."""
    assert best.rank
    return TopK((best.rank,), Cast(Positions(best), torch.int32), chosen, False, False)


def unflattened(position: Value, axes: Axes) -> dict[Axis, Index]:
    steps = zip(axes, contiguous_strides(axis.size for axis in axes), strict=True)
    return {
        axis: Index.of(with_size("mod", with_size("floordiv", position, step), axis.size))
        for axis, step in steps
    }


def at_positions(
    value: V, positions: Mapping[Axis, Index], known: Mapping[Value, Value] | None = None
) -> V:
    """The value at positions that may be data. `known` has stages to gather some results from."""

    def change(old: Value, new: Value) -> Value:
        if known and old in known:
            over = tuple(axis for axis in old.axes if axis in positions)
            steps = contiguous_strides(axis.size for axis in over)
            index = Index.offset(map(positions.__getitem__, over), steps)
            return Gather(known[old], over, index) if over else known[old]
        if isinstance(new, Iota):  # which cannot hold a lookup
            total: Value = Iota(Index(new.index.strides, new.index.constant))
            for lookup, stride in new.index.lookups.items():
                total = Map("add", (total, with_size("mul", lookup, stride)))
            return total
        return new

    return Rewriter(positions, change)(value)


def with_size(op: str, value: Value, size: Size) -> Value:
    if size == 1 and op in ("mul", "floordiv"):
        return value
    number = Const(size, torch.int64) if isinstance(size, int) else Iota(Index(constant=size))
    return Map(op, (value, number))
