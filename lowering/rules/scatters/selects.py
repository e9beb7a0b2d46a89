"""Scatters in which each element asks which index names it, and so stays on chip.

Their work is the indices times the row, so they suit few indices or short rows.
"""

import torch

from lowering.ir import MAX, SUM, Positions, Read, TopK
from lowering.rules.budget import affords
from lowering.rules.builder import Builder, replaced
from lowering.rules.indexing import take_along
from lowering.rules.operand import Operand
from lowering.rules.scatters.places import Places
from lowering.rules.selection import comes_after
from lowering.sizes import is_static

MOST_UNROLLED = 8  # indices for each row that are compared one by one, in a row of any length


def by_selects(
    b: Builder, x: Operand, places: Places, values: Operand, combine: str | None
) -> Operand | None:
    """None unless it is cheap."""
    (dim, index), *others = places.indices.items()
    is_each_row = replaced(places.shape, dim) == replaced(x.shape, dim)
    if others or len(places.shape) != x.ndim or not is_each_row:
        return None
    index = _with_every_index(b, index, places, dim)
    values = _with_every_index(b, values, places, dim) if values.ndim else values
    if is_static(places.shape[dim]) and places.shape[dim] <= MOST_UNROLLED:
        return _one_by_one(b, x, dim, index, values, combine)
    if not combine and (topk := _topk_behind(index, dim, x)):
        if values.ndim == 0:
            return b.where(_is_chosen(b, index, dim, topk), values, x)
        if _are_values_of(topk, values):
            return b.where(_is_chosen(b, index, dim, topk), _scores(b, topk).to(x.dtype), x)
    pairs, elements = places.count * x.shape[dim], places.count + x.tensor.numel
    if combine not in (None, "add") or not affords(b, pairs, elements, _if_by_row(index, dim)):
        return None
    return _all_pairs(b, x, dim, index, values, combine)


def _if_by_row(index: Operand, dim: int) -> Operand | None:
    """Only indices that differ from row to row can share a kernel with what found them."""
    return None if index.tensor.numel == index.shape[dim] else index


def _with_every_index(b: Builder, x: Operand, places: Places, dim: int) -> Operand:
    shape = replaced((*[1] * (len(places.shape) - x.ndim), *x.shape), dim, places.shape[dim])
    return x if shape == x.shape else b.expand(x, shape)


def _one_by_one(
    b: Builder, x: Operand, dim: int, index: Operand, values: Operand, combine: str | None
) -> Operand:
    places = b.places(x.shape[dim], x.ndim - dim - 1)
    index = index.to(places.dtype)
    x, values = (x.widened(), values.widened()) if combine else (x, values)
    for i in range(index.shape[dim]):
        new = b.narrow(values, dim, i, 1) if values.ndim else values
        is_named = b.narrow(index, dim, i, 1).apply("eq", places)
        x = b.where(is_named, x.apply(combine, new) if combine else new, x)
    return x


def _all_pairs(
    b: Builder, x: Operand, dim: int, index: Operand, values: Operand, combine: str | None
) -> Operand:
    """The places run along `dim`, and the indices along the dimension after it."""
    places = b.places(x.shape[dim], x.ndim - dim)
    is_named = b.unsqueeze(index, dim).to(places.dtype).apply("eq", places)
    if combine:
        terms = b.unsqueeze(values, dim) if values.ndim else values
        return x.widened() + b.reduce(SUM, b.where(is_named, terms.widened(), 0), [dim + 1])
    ranks = b.places(index.shape[dim], x.ndim - dim - 1)
    last = b.reduce(MAX, b.where(is_named, ranks, -1), [dim + 1])
    if values.ndim:
        found = b.expand(last.apply("maximum", 0).to(torch.int64), x.shape)
        values = take_along(b, values, dim, found)
    return b.where(last < 0, x, values)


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
    worst, place = (b.narrow(x, dim, topk.k - 1, 1) for x in (b.values_at(index), index))
    return ~comes_after(_scores(b, topk), dim, topk.largest, worst, place)
