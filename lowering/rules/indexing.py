"""Reading at indices that are data."""

from collections.abc import Sequence
from typing import Any

import torch

from lowering.ir import Index, Value
from lowering.refusal import Refusal
from lowering.rules.builder import Builder, Position, replaced
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule


def checked(b: Builder, index: Operand, x: Operand, dim: int) -> Operand:
    if index.dtype not in (torch.int32, torch.int64) or x.ndim == 0:
        raise Refusal("only int32 and int64 indices into tensors with dimensions are supported")
    return b.in_range(index, x.shape[dim])


def wrapped(b: Builder, index: Operand, x: Operand, dim: int) -> Operand:
    """Checked indices, where negative ones count from the end."""
    if index.dtype not in (torch.int32, torch.int64):
        raise Refusal("indexing by a mask gives a shape that depends on the data")
    if x.ndim and not b.is_below(index, x.shape[dim]):
        index = index.to(torch.int64)
        index = b.where(index < 0, index + x.shape[dim], index)
    return checked(b, index, x, dim)


def check_alongside(b: Builder, index: Operand, x: Operand, except_dim: int | None = None) -> None:
    fits = (b.sizes.at_most(n, x.shape[d]) for d, n in enumerate(index.shape) if d != except_dim)
    if index.ndim != x.ndim or not all(fits):
        raise Refusal("the index is larger than the tensor")


@rule(aten.gather.default)
def gather(b: Builder, x: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> Operand:
    dim = x.dim(dim)
    check_alongside(b, index, x, dim)
    return take_along(b, x, dim, checked(b, index, x, dim))


def take_along(b: Builder, x: Operand, dim: int, index: Operand) -> Operand:
    return b.define(
        index.shape, lambda p: _look_up(b, x, replaced(p, dim, Index.of(b.at(index, p))))
    )


def _look_up(b: Builder, x: Operand, position: Sequence[Index]) -> Value:
    if any(size == 1 and i.lookups for size, i in zip(x.shape, position, strict=True)):
        raise Refusal("an index into a dimension of size 1 would go unchecked")
    return b.at(x, position)


@rule(aten.index_select.default)
def index_select(b: Builder, x: Operand, dim: int, index: Operand) -> Operand:
    dim = x.dim(dim)
    rows = checked(b, b.reshape(index, (index.tensor.numel,)), x, dim)
    return take(b, x, {dim: rows})


@rule(aten.embedding.default)
def embedding(b: Builder, weight: Operand, index: Operand, *_: Any, **__: Any) -> Operand:
    return take(b, weight, {0: checked(b, index, weight, 0)})


@rule(aten.index.Tensor)
def index(b: Builder, x: Operand, indices: Sequence[Operand | None]) -> Operand:
    given = {dim: wrapped(b, each, x, dim) for dim, each in enumerate(indices) if each is not None}
    return take(b, x, given)


def take(b: Builder, x: Operand, indices: dict[int, Operand]) -> Operand:
    """NumPy's advanced indexing: the indices' shape stays in place if they adjoin, else leads."""
    picked = b.broadcast_shape(*(each.shape for each in indices.values()))
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0
    rest = [size for dim, size in enumerate(x.shape) if dim not in indices]

    def element(position: Position) -> Value:
        within = position[first : first + len(picked)]
        others = iter(position[:first] + position[first + len(picked) :])
        source = [
            Index.of(b.at(indices[dim], within)) if dim in indices else next(others)
            for dim in range(x.ndim)
        ]
        return _look_up(b, x, source)

    return b.define((*rest[:first], *picked, *rest[first:]), element)
