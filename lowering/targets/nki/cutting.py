"""Cuts a kernel into steps, which hand dense tensors on: at a selection, a product or a scan."""

from dataclasses import replace
from functools import partial

import torch

from lowering.ir import (
    Axes,
    Cast,
    Cutoff,
    Gather,
    Index,
    Kernel,
    Load,
    Positions,
    Store,
    TopK,
    Value,
    volume,
    without,
)
from lowering.ir.dtypes import arithmetic_type
from lowering.ir.rewrite import Rewriter
from lowering.ir.values import cast
from lowering.passes.broadcast import insert_broadcasts, without_broadcasts
from lowering.passes.inline import independent_axes
from lowering.refusal import Refusal
from lowering.schedule.split import store_densely
from lowering.targets.nki.regular import extent

Selection = TopK | Cutoff


def rows_of(stage: Selection) -> Axes:
    return without(stage.axes, filter(None, [stage.rank]))


def cut_at(kernel: Kernel, number: int) -> tuple[Kernel | None, Kernel, Kernel | None]:
    """What comes before the stage of this number, the stage alone, and what comes after it.

    Alone, it loads its operands, and stores first its values and then its positions.
    """
    kernel = without_broadcasts(kernel)
    stage = kernel.stages[number]
    assert isinstance(stage, Selection)
    rows, written = rows_of(stage), list[Store]()

    def loaded(value: Value, over: Axes = stage.over) -> Load:
        if isinstance(value, Load) and _has_dense_rows(value.index, rows, over):
            return value
        written.append(store := store_densely(value, (*rows, *over)))
        return Load(store.buffer, store.index)

    keys = loaded(_narrowest(stage))
    alone = replace(stage, value=cast(keys, stage.dtype))
    if isinstance(alone, Cutoff):
        weight = alone.weight and loaded(alone.weight)
        # A kernel can spread a row over the partitions only if all its stores run along it.
        along = stage.over if written and not isinstance(alone.budget, Load) else ()
        budget = loaded(alone.budget, along)
        budget = replace(budget, index=Index({axis: budget.index.stride(axis) for axis in rows}))
        alone = replace(alone, weight=weight, budget=budget)

    layout = (*rows, *filter(None, [stage.rank]))
    stores, left = [], list(kernel.stores)
    for old, new in ((stage, cast(alone, keys.dtype)), (Positions(stage), Positions(alone))):
        store = store_densely(new, layout)
        if own := next((each for each in left if _does_as(each, store, old)), None):
            left.remove(own)
            store = replace(own, value=new)
        stores.append(store)

    def from_memory(old: Value, new: Value) -> Value:
        if old is stage or (isinstance(old, Positions) and old.topk is stage):
            store = stores[old is not stage]
            return cast(Load(store.buffer, store.index), old.dtype)
        if isinstance(old, Gather) and _source(old.value) is stage:
            assert isinstance(new, Gather)
            return cast(_gathered(stores[old.value is not stage], new), old.dtype)
        return new

    rewrite = Rewriter(change=from_memory)
    before, after = written, [rewrite(store) for store in left]
    step = partial(_step, kernel)
    return step(before) if before else None, step(stores), step(after) if after else None


def cut_after_product(kernel: Kernel) -> tuple[Kernel, Kernel]:
    """The kernel's one product, as it is rounded, and all that reads it."""
    kernel = without_broadcasts(kernel)
    return _cut_after(kernel, *kernel.dots)


def cut_after_scan(kernel: Kernel) -> tuple[Kernel, Kernel]:
    kernel = without_broadcasts(kernel)
    return _cut_after(kernel, *kernel.scans)


def _cut_after(kernel: Kernel, made: Value) -> tuple[Kernel, Kernel]:
    reader, *others = (value for value in kernel.values if made in value.operands)
    last = reader if isinstance(reader, Cast) and not others else made
    store = store_densely(last, (*kernel.rows, *without(made.axes, kernel.rows)))
    rewrite = Rewriter(change=lambda old, x: Load(store.buffer, store.index) if old is last else x)
    return _step(kernel, [store]), _step(kernel, [rewrite(each) for each in kernel.stores])


def _step(whole: Kernel, stores: list[Store]) -> Kernel:
    return insert_broadcasts(Kernel(tuple(stores), independent_axes(stores), whole.origins))


def _narrowest(stage: Selection) -> Value:
    """Fewer bits make fewer words."""
    value = stage.value
    source = value.value if isinstance(value, Cast) else value
    bound = stage.bound if isinstance(stage, TopK) else None
    if source.dtype == torch.bool:
        bound = 2
    elif source is not value and arithmetic_type(source.dtype) == value.dtype:
        return source
    if bound is None or bound > 2**15:
        return value
    return Cast(value, torch.uint8 if bound <= 2**8 else torch.int16)


def _has_dense_rows(index: Index, rows: Axes, over: Axes) -> bool:
    stride = index.stride(rows[-1]) if rows else 0
    return stride >= 0 and index == Index.flat(rows) * stride + Index.flat(over)


def _does_as(store: Store, wanted: Store, result: Value) -> bool:
    """Whether one of the kernel's own stores writes just this result, and in this way."""
    value = store.value.value if isinstance(store.value, Cast) else store.value
    return (
        type(store) is Store
        and type(value) is type(result)
        and _source(value) is _source(result)
        and (store.index, store.buffer.dtype) == (wanted.index, wanted.buffer.dtype)
        and extent(store.buffer) == volume(wanted.axes)
    )


def _gathered(store: Store, gather: Gather) -> Load:
    step = store.index.stride(gather.over[-1])
    if Index({axis: store.index.stride(axis) for axis in gather.over}) != (
        Index.flat(gather.over) * step
    ):
        raise Refusal("it gathers from a sorted result along axes that are not neighbours")
    kept = {axis: n for axis, n in store.index.strides.items() if axis not in gather.over}
    return Load(store.buffer, Index(kept) + gather.index * step)


def _source(result: Value) -> Value:
    return result.topk if isinstance(result, Positions) else result
