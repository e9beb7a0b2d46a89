"""The invariants that every kernel keeps, and that targets may rely on."""

from collections.abc import Iterator

import torch

from lowering.ir.dtypes import arithmetic_type
from lowering.ir.index import without
from lowering.ir.kernel import Kernel
from lowering.ir.ops import OPS
from lowering.ir.printer import format_kernel, value_names
from lowering.ir.values import (
    Broadcast,
    Carry,
    Cutoff,
    Dot,
    Fold,
    Gather,
    Iota,
    Map,
    Reduce,
    Result,
    Scan,
    Scatter,
    Stage,
    Store,
    TopK,
    Value,
)


class InvalidKernel(AssertionError):
    """A pass has a bug."""


def verify(kernel: Kernel, broadcasts: bool = True) -> None:
    """Raise `InvalidKernel` at the first fault. Before broadcasting, pass `broadcasts=False`."""
    for value in kernel.values:
        faults = [*_type_faults(value), *_structure_faults(value, kernel)]
        if faults := faults + (list(_broadcast_faults(value)) if broadcasts else []):
            name = value_names(kernel).get(value, "a store")
            raise InvalidKernel(f"{name}: {faults[0]}\n{format_kernel(kernel)}")


def _type_faults(value: Value) -> Iterator[str]:
    if any(v.dtype != torch.int64 for index in value.indices for v in index.lookups):
        yield "a lookup is not int64"
    match value:
        case Map(op, args) if len(args) != OPS[op].arity:
            yield f"{op} takes {OPS[op].arity} operands"
        case Map("where", (condition, chosen, otherwise)):
            if condition.dtype != torch.bool or chosen.dtype != otherwise.dtype:
                yield "where takes a condition and two branches of one type"
        case Map(op, args):
            if any(arg.dtype != arithmetic_type(args[0].dtype) for arg in args):
                yield f"the operands of {op} are not of one arithmetic type"
        case Cutoff(_, _, budget, weight) if budget.dtype != getattr(weight, "dtype", torch.int32):
            yield "the budget has not the type of the weights"
        case Reduce(_, source) | TopK(_, source) | Cutoff(_, source) | Scan(_, source):
            if source.dtype == torch.bool or source.dtype != arithmetic_type(source.dtype):
                yield f"a stage cannot take {source.dtype}"
        case Fold(_, source) if source.dtype not in (torch.float32, torch.float64):
            yield f"a fold cannot take {source.dtype}"
        case Dot(_, left, right) if left.dtype != right.dtype:
            yield "the operands of a dot differ in type"
        case Store(buffer, _, stored) if buffer.dtype != stored.dtype:
            yield "the value and the buffer differ in type"
        case Scatter(buffer, combine=str()) if buffer.dtype != arithmetic_type(buffer.dtype):
            yield f"a scatter cannot combine in {buffer.dtype}"


def _structure_faults(value: Value, kernel: Kernel) -> Iterator[str]:
    over = value.over if isinstance(value, Stage | Scan | Gather | Scatter) else ()
    if set(over) & set(kernel.rows) and value not in kernel.tile_tests:
        yield "it runs over a row axis"
    match value:
        case Iota(index) if index.lookups:
            yield "an iota has a lookup"
        case TopK(rank=rank) if rank and rank in (*kernel.rows, *value.value.axes):
            yield "the rank axis is in other use"
        case Scan(over) | Cutoff(over) if len(over) != 1:
            yield "it runs along one axis"
        case Scan(over) if not set(value.axes) <= {*kernel.rows, *over}:
            yield "the other axes of a scan are not all rows"
        case Cutoff(over, _, budget) if over[0] in budget.axes:
            yield "the budget varies along the row"
        case Dot(groups=groups, choice=choice) if bool(groups) != bool(choice):
            yield "a grouped product needs both its groups and its choice"
        case Gather(source) if not isinstance(source, Stage | Result | Scan):
            yield "only the result of a stage can be gathered from"
        case Scatter():
            if not {*value.value.axes, *kernel.rows} <= set(value.axes):
                yield "the scatter lacks an axis of its value, or a row axis"
        case Store(_, index, stored):
            if not {*stored.axes, *kernel.rows} <= set(index.axes):
                yield "the index does not give each element a place of its own"


def _broadcast_faults(value: Value) -> Iterator[str]:
    match value:
        case Map(_, args) if any(arg.axes != value.axes for arg in args):
            yield "the operands differ in their axes"
        case Store(_, _, stored) if stored.axes != value.axes:
            yield "the value lacks an axis of the index"
        case Carry(_, updated) if any(without(updated[0].axes, each.axes) for each in updated):
            yield "a number of the state lacks an axis of the first"
        case Carry():
            pass
        case Cutoff(over, source, budget, weight):
            covered = ({*x.axes} == {*value.axes, *over} for x in (source, weight or source))
            if not all(covered) or budget.axes != value.axes:
                yield "an operand lacks an axis of the others"
        case Stage(over) | Scan(over):
            reduced = value.factors if isinstance(value, Dot) else value.operands
            if any(not set(over) <= set(x.axes) for x in reduced):
                yield "an operand lacks an axis that is reduced"
        case Broadcast(source, along) if not along or set(along) & set(source.axes):
            yield "the broadcast must add new axes"
