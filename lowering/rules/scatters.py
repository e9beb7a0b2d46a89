"""Writing at indices that are data. Each element asks which index names it, to stay on chip."""

from collections.abc import Sequence
from typing import Any

import torch

from lowering.ir import MAX, SUM, Positions, Read, TopK
from lowering.refusal import Refusal
from lowering.rules.budget import affords
from lowering.rules.builder import Builder, replaced
from lowering.rules.indexing import check_alongside, checked, take_along, wrapped
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.scalars import held
from lowering.sizes import is_static

MOST_UNROLLED = 8  # indices for each row that are compared one by one, in a row of any length


@rule(aten.scatter.value, aten.scatter.src)
def scatter(b: Builder, x: Operand, dim: int, index: Operand, source: Any) -> Operand:
    dim = x.dim(dim)
    index = _for_every_row(b, x, dim, index)
    if isinstance(source, Operand):
        topk = _topk_behind(index, dim, x)
        if topk and not _is_unrolled(index, dim) and _are_values_of(topk, source):
            return b.where(_is_chosen(b, index, dim, topk), _scores(b, topk).to(x.dtype), x)
        return _write(b, x, dim, index, _alongside(b, x, index, source))
    return _write(b, x, dim, index, held(b, source, x.dtype))


@rule(aten.scatter_add.default)
def scatter_add(b: Builder, x: Operand, dim: int, index: Operand, source: Operand) -> Operand:
    dim = x.dim(dim)
    index = _for_every_row(b, x, dim, index)
    terms, total = _alongside(b, x, index, source).widened(), x.widened()
    if not _is_unrolled(index, dim):
        named = b.where(_names(b, x, dim, index), b.unsqueeze(terms, dim), 0)
        return total + b.reduce(SUM, named, [dim + 1])
    for i, is_named in enumerate(_names_one_by_one(b, x, dim, index)):
        total = b.where(is_named, total + b.narrow(terms, dim, i, 1), total)
    return total


@rule(aten.index_copy.default)
def index_copy(b: Builder, x: Operand, dim: int, index: Operand, source: Operand) -> Operand:
    dim = x.dim(dim)
    if index.dtype != torch.int64 or index.ndim > 1 or source.dtype != x.dtype:
        raise Refusal("eager takes a list of int64 indices, and a source of the same type")
    if source.shape != replaced(x.shape, dim, index.tensor.numel):
        raise Refusal("the source has not one slice for each index")
    return _write(b, x, dim, _along(b, checked(b, index, x, dim), x, dim), source)


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(b: Builder, x: Operand, dim: int, index: Operand, value: Any) -> Operand:
    dim = x.dim(dim)
    if index.dtype != torch.int64 or index.ndim > 1 or getattr(value, "shape", None):
        raise Refusal("eager takes a list of int64 indices, and a scalar")
    index = _along(b, wrapped(b, index, x, dim), x, dim)
    return _write(b, x, dim, index, held(b, value, x.dtype))


@rule(aten.index_put.default)
def index_put(
    b: Builder,
    x: Operand,
    indices: Sequence[Operand | None],
    values: Operand,
    accumulate: bool = False,
) -> Operand:
    """`x[..., index] = scalar`, where the index is a mask or a list of positions."""
    (dim, index), *others = ((d, each) for d, each in enumerate(indices) if each is not None)
    if others or accumulate or values.ndim or values.dtype != x.dtype:
        raise Refusal("only one scalar, written at one mask or list of positions, is supported")
    if index.dtype != torch.bool:
        return _write(b, x, dim, _along(b, wrapped(b, index, x, dim), x, dim), values)
    if index.shape != x.shape[dim : dim + index.ndim]:
        raise Refusal("the mask has not the shape of the dimensions that it indexes")
    return b.where(b.reshape(index, (*index.shape, *[1] * (x.ndim - dim - index.ndim))), values, x)


def _for_every_row(b: Builder, x: Operand, dim: int, index: Operand) -> Operand:
    index = checked(b, index, x, dim)
    if replaced(index.shape, dim) != replaced(x.shape, dim) or index.ndim != x.ndim:
        raise Refusal("the index does not cover every row")
    return index


def _along(b: Builder, index: Operand, x: Operand, dim: int) -> Operand:
    """A list of indices that all rows share."""
    return b.reshape(index, replaced([1] * x.ndim, dim, index.tensor.numel))


def _alongside(b: Builder, x: Operand, index: Operand, source: Operand) -> Operand:
    check_alongside(b, index, source)
    if source.dtype != x.dtype:
        raise Refusal("eager does not scatter between types")
    return b.view(source, index.shape, lambda position: position)


def _is_unrolled(index: Operand, dim: int) -> bool:
    return is_static(index.shape[dim]) and index.shape[dim] <= MOST_UNROLLED


def _write(b: Builder, x: Operand, dim: int, index: Operand, source: Operand) -> Operand:
    """The source is a scalar, or has an element for each index. Of equal indices the last wins."""
    if _is_unrolled(index, dim):
        for i, is_named in enumerate(_names_one_by_one(b, x, dim, index)):
            x = b.where(is_named, b.narrow(source, dim, i, 1) if source.ndim else source, x)
        return x
    if source.ndim == 0 and (topk := _topk_behind(index, dim, x)):
        return b.where(_is_chosen(b, index, dim, topk), source, x)
    ranks = b.places(index.shape[dim], x.ndim - dim - 1)
    last = b.reduce(MAX, b.where(_names(b, x, dim, index), ranks, -1), [dim + 1])
    if source.ndim:
        found = b.expand(last.apply("maximum", 0).to(torch.int64), x.shape)
        source = take_along(b, source, dim, found)
    return b.where(last < 0, x, source)


def _names_one_by_one(b: Builder, x: Operand, dim: int, index: Operand) -> list[Operand]:
    """For each index along `dim`, whether a place is the one that it names."""
    places = b.places(x.shape[dim], x.ndim - dim - 1)
    index = index.to(places.dtype)
    return [b.narrow(index, dim, i, 1).apply("eq", places) for i in range(index.shape[dim])]


def _names(b: Builder, x: Operand, dim: int, index: Operand) -> Operand:
    """Whether a place (along `dim`) is the one that an index (along `dim + 1`) names."""
    count = index.tensor.numel
    if not affords(b, count * x.shape[dim], count + x.tensor.numel, index):
        raise Refusal("writing many elements into each row is faster in eager")
    places = b.places(x.shape[dim], x.ndim - dim)
    return b.unsqueeze(index, dim).to(places.dtype).apply("eq", places)


def _topk_behind(index: Operand, dim: int, x: Operand) -> TopK | None:
    """The topk that found these indices, if it ran along `dim` of a tensor shaped like `x`."""
    body = index.tensor.body
    if not isinstance(body, Positions) or body.topk.rank is not index.tensor.axes[dim]:
        return None
    return body.topk if _scores(index.builder, body.topk).shape == x.shape else None


def _scores(b: Builder, topk: TopK) -> Operand:
    assert isinstance(topk.value, Read)
    return Operand(b, topk.value.tensor)


def _are_values_of(topk: TopK, source: Operand) -> bool:
    tensor = source.tensor
    if tensor.body is not topk and tensor.reads and tensor.origin is tensor.reads[0].tensor.origin:
        tensor = tensor.reads[0].tensor  # the topk's own cast, back to a narrow type
    return tensor.body is topk


def _is_chosen(b: Builder, index: Operand, dim: int, topk: TopK) -> Operand:
    """Whether each score is among the best k: whether it comes no later than the k-th in order."""
    scores, after = _scores(b, topk), index.ndim - dim - 1
    worst, place = (b.narrow(x, dim, topk.k - 1, 1) for x in (b.values_at(index), index))
    is_better = scores > worst if topk.largest else scores < worst
    is_tied = scores.apply("eq", worst)
    if scores.dtype.is_floating_point:
        ours, theirs = scores.apply("ne", scores), worst.apply("ne", worst)
        first, second = (ours, theirs) if topk.nan_first else (theirs, ours)
        is_better, is_tied = is_better | (first & ~second), is_tied | (ours & theirs)
    places = b.places(scores.shape[dim], after)
    return is_better | (is_tied & places.apply("le", place.to(places.dtype)))
