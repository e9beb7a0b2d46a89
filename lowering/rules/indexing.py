"""Reading at indices that are data."""

from collections.abc import Sequence
from typing import Any

import torch

from lowering.ir import Index, InRange, Iota, Patch, Read, Tensor, TopK, walk
from lowering.refusal import Refusal
from lowering.rules.builder import Builder, Position, replaced
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.sizes import Size, product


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
    found = b.view(x, index.shape, lambda p: replaced(p, dim, Index.of(b.at(index, p))))
    return _still_checked(b, found, index, x, dim)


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

    def source(position: Position) -> list[Index]:
        within = position[first : first + len(picked)]
        others = iter(position[:first] + position[first + len(picked) :])
        return [
            Index.of(b.at(indices[dim], within)) if dim in indices else next(others)
            for dim in range(x.ndim)
        ]

    found = b.view(x, (*rest[:first], *picked, *rest[first:]), source)
    for dim, index in indices.items():
        found = _still_checked(b, found, index, x, dim, trailing_dims=len(rest) - first)
    return found


def _still_checked(
    b: Builder, found: Operand, index: Operand, x: Operand, dim: int, trailing_dims: int = 0
) -> Operand:
    """Where `x` is broadcast, no address uses the index, so a select keeps its check alive."""
    if not isinstance(index.tensor.element, InRange) or _varies(b, x.tensor, dim):
        return found
    return b.where(b.reshape(index, (*index.shape, *[1] * trailing_dims)).apply("eq", -1), 0, found)


def _varies(b: Builder, tensor: Tensor, dim: int) -> bool:
    """Whether the position along `dim` reaches an address or a value."""
    pending, seen = [(tensor, dim)], set()
    while pending:
        tensor, dim = place = pending.pop()
        axis = tensor.axes[dim]
        if place in seen or axis.size == 1:
            continue
        seen.add(place)
        if tensor.body is None and tensor.buffer.strides[dim] != 0:
            return True
        if isinstance(tensor.body, Patch):
            return True
        for value in walk(filter(None, [tensor.body])):
            if isinstance(value, Iota) and axis in value.axes:
                return True
            if isinstance(value, TopK) and axis is value.rank:
                return True
            if isinstance(value, Read):
                moved = (d for d, index in enumerate(value.index) if axis in index.strides)
                pending += [(value.tensor, each) for d in moved for each in _spanned(b, value, d)]
    return False


def _spanned(b: Builder, read: Read, dim: int) -> list[int]:
    """The tensor's own dimensions that a dimension of the shape it is read with runs through."""

    def span(shape: Sequence[Size], dim: int) -> tuple[int, int]:
        return b.sizes.value(product(shape[dim + 1 :])), b.sizes.value(product(shape[dim:]))

    step, end = span(read.shape, dim)
    spans = (span(read.tensor.shape, own) for own in range(read.tensor.ndim))
    return [own for own, (low, high) in enumerate(spans) if low < end and step < high]
