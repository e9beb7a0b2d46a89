"""Lowers each `Fold` to the stages that targets have: over the whole row, or tile by tile."""

from collections.abc import Callable
from dataclasses import replace

import torch

from lowering.ir import (
    MAX,
    Carry,
    Cast,
    Component,
    Const,
    Fold,
    Gather,
    Index,
    Iota,
    Kernel,
    Map,
    Piece,
    Previous,
    Reduce,
    Result,
    Scan,
    Stage,
    Value,
    ordered,
    volume,
    without,
)
from lowering.ir.folds import Term, values_of
from lowering.ir.rewrite import Rewriter
from lowering.passes.broadcast import insert_broadcasts, without_broadcasts
from lowering.passes.masks import masks_of
from lowering.refusal import Refusal


def lower_folds(
    kernel: Kernel, is_online: Callable[[Fold], bool] = lambda _: False, tests_tiles: bool = False
) -> Kernel:
    """An online fold reads its row once, and carries its state from one tile to the next.

    Any other takes a pass for each reduction in its formulas, which costs less if the row is at
    hand, and lets later work share what they compute. One with other operands is always online.
    """
    folds = [stage for stage in kernel.stages if isinstance(stage, Fold)]
    if not folds:
        return kernel
    online = {
        (fold.folder, fold.over) for fold in folds if fold.others or (fold.over and is_online(fold))
    }

    def change(_: Value, value: Value) -> Value:
        if isinstance(value, Component) and isinstance(fold := value.stage, Fold):
            is_carried = (fold.folder, fold.over) in online
            state = _carried(fold, tests_tiles) if is_carried else _at_once(fold)
            return rewrite(state[value.number])
        return gather_from_stages(value)

    rewrite = Rewriter(change=change)
    stores = tuple(map(rewrite, without_broadcasts(kernel).stores))
    return insert_broadcasts(replace(kernel, stores=stores))


def gather_from_stages(value: Value) -> Value:
    """A gather from a formula of stages becomes that formula of gathers."""
    if not isinstance(value, Gather) or isinstance(value.value, Stage | Result | Scan):
        return value
    if set(value.over).isdisjoint(value.value.axes):
        return value.value
    if not isinstance(value.value, Map):  # a fold of one element leaves that element as it is
        raise Refusal("only the result of a stage can be read at other places")
    return value.value.map_parts(lambda operand: gather_from_stages(replace(value, value=operand)))


def _at_once(fold: Fold) -> tuple[Value, ...]:
    x = Term((fold.value,), fold.over)
    if any(axis.limit is not None for axis in fold.over):
        count = x.lifted(1).sum()
    elif isinstance(length := volume(fold.over), int):
        count = x.lifted(length)
    else:
        count = Term((Cast(Iota(Index(constant=length)), fold.dtype),), fold.over)
    return values_of(fold.folder.summarise(x, count, *_others(fold)))


def _carried(fold: Fold, tests_tiles: bool) -> tuple[Value, ...]:
    piece, ones = (Piece(x, fold.over, fold.folder) for x in (fold.value, Const(1.0, fold.dtype)))
    initial = fold.folder.init(fold.dtype)
    previous = [
        Previous(piece, number, without(fold.axes_of(number), piece.axes))
        for number in range(len(initial))
    ]
    count = Term((ones,), fold.over).sum()
    updated = fold.folder.update(previous, Term((piece,), fold.over), count, *_others(fold))
    carry = Carry(fold.over, updated, initial)
    if fold.others:  # so the work on a tile is worth skipping
        masks = masks_of(fold.value, fold.over)
        test = _anywhere(masks.rest, fold) if masks.rest and tests_tiles else None
        carry = replace(carry, within=masks.within, test=test)
    return tuple(Component(carry, number) for number in range(len(initial)))


def _anywhere(condition: Value, fold: Fold) -> Reduce:
    over = ordered((*condition.axes, *fold.over))
    return Reduce(over, Piece(Cast(condition, torch.int32), over, fold.folder), MAX)


def _others(fold: Fold) -> list[Term]:
    return [Term((each,), fold.over) for each in fold.others]
