"""Moving elements by indices that are data: gathers, scatters along a row, and `cat`."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowering.ir import MAX, Index, Value
from lowering.refusal import Refusal
from lowering.rules.builder import Builder, Position, replaced
from lowering.rules.creation import fill_value
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule

MOST_SCATTER_COMPARISONS = 8192  # for each row: its length times the indices scattered into it
MOST_PIECES = 4  # every piece of a cat is computed for every element


def _checked(b: Builder, index: Operand, x: Operand, dim: int) -> Operand:
    if index.dtype not in (torch.int32, torch.int64) or x.ndim == 0:
        raise Refusal("only int32 and int64 indices into tensors with dimensions are supported")
    return b.in_range(index, x.shape[dim])


def _check_alongside(b: Builder, index: Operand, x: Operand, except_dim: int | None = None) -> None:
    fits = (b.sizes.at_most(n, x.shape[d]) for d, n in enumerate(index.shape) if d != except_dim)
    if index.ndim != x.ndim or not all(fits):
        raise Refusal("the index is larger than the tensor")


@rule(aten.gather.default)
def gather(b: Builder, x: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> Operand:
    dim = x.dim(dim)
    _check_alongside(b, index, x, dim)
    return _take_along(b, x, dim, _checked(b, index, x, dim))


def _take_along(b: Builder, x: Operand, dim: int, index: Operand) -> Operand:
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
    rows = _checked(b, b.reshape(index, (index.tensor.numel,)), x, dim)
    return _take(b, x, {dim: rows})


@rule(aten.embedding.default)
def embedding(b: Builder, weight: Operand, index: Operand, *_: Any, **__: Any) -> Operand:
    return _take(b, weight, {0: _checked(b, index, weight, 0)})


@rule(aten.index.Tensor)
def index(b: Builder, x: Operand, indices: Sequence[Operand | None]) -> Operand:
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    for dim, each in given.items():
        if each.dtype not in (torch.int32, torch.int64):
            raise Refusal("indexing by a mask gives a shape that depends on the data")
        each = each.to(torch.int64)
        given[dim] = _checked(b, b.where(each < 0, each + x.shape[dim], each), x, dim)
    return _take(b, x, given)


def _take(b: Builder, x: Operand, indices: dict[int, Operand]) -> Operand:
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


@rule(aten.scatter.value, aten.scatter.src)
def scatter(b: Builder, x: Operand, dim: int, index: Operand, source: Any) -> Operand:
    """Each element looks for the last index that names it, so the result can stay on chip."""
    dim = x.dim(dim)
    index = _checked(b, index, x, dim)
    if replaced(index.shape, dim) != replaced(x.shape, dim):
        raise Refusal("the index does not cover every row")
    if not b.sizes.at_most(x.shape[dim] * index.shape[dim], MOST_SCATTER_COMPARISONS):
        raise Refusal("a scatter into long rows is faster in eager")
    after = x.ndim - dim - 1
    places = b.iota(x.shape[dim], after + 1).to(torch.int32)
    named = b.unsqueeze(index, dim).to(torch.int32).apply("eq", places)
    ranks = b.iota(index.shape[dim], after).to(torch.int32)
    last = b.reduce(MAX, b.where(named, ranks, -1), [dim + 1])
    if not isinstance(source, Operand):
        return b.where(last < 0, x, fill_value(b, source, x.dtype))
    _check_alongside(b, index, source)
    if source.dtype != x.dtype:
        raise Refusal("eager does not scatter between types")
    if source.shape[dim] != 1:
        source = _take_along(b, source, dim, last.apply("maximum", 0).to(torch.int64))
    return b.where(last < 0, x, b.view(source, x.shape, lambda position: position))


@rule(aten.cat.default)
def cat(b: Builder, tensors: Sequence[Operand], dim: int = 0) -> Operand:
    """Pieces of one length become a select along a new axis, which keeps every index affine."""
    dim = tensors[0].dim(dim)
    lengths = [x.shape[dim] for x in tensors]
    if all(isinstance(length, int) for length in lengths):
        length = math.gcd(*lengths)
        counts = [each // length for each in lengths]
    else:
        length, counts = lengths[0], [1 if each == lengths[0] else MOST_PIECES for each in lengths]
    if sum(counts) > MOST_PIECES:
        raise Refusal("a cat of many or uneven pieces is faster in eager")
    pieces = [
        b.unsqueeze(b.narrow(x.to(b.result.dtype), dim, i * length, length), dim)
        for x, count in zip(tensors, counts, strict=True)
        for i in range(count)
    ]
    number = b.iota(len(pieces), tensors[0].ndim - dim).to(torch.int32)
    joined = pieces[-1]
    for i, piece in enumerate(pieces[:-1]):
        joined = b.where(number.apply("eq", i), piece, joined)
    return b.reshape(joined, b.result.shape)


@rule(aten.stack.default)
def stack(b: Builder, tensors: Sequence[Operand], dim: int = 0) -> Operand:
    dim %= len(b.result.shape)
    return cat(b, [b.unsqueeze(x, dim) for x in tensors], dim)
