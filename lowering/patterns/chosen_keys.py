"""Attention under a topk's mask, which needs only the keys that the topk chose."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lowering.ir import Cast, Positions, Read, Sparse, Tensor
from lowering.patterns.registry import Match, pattern
from lowering.rules import Builder, Operand
from lowering.rules.builder import replaced
from lowering.rules.indexing import checked
from lowering.rules.norms import logsumexp, safe_softmax, softmax
from lowering.rules.reductions import amax, sum_
from lowering.rules.registry import Rule, aten
from lowering.rules.scalars import held
from lowering.rules.scatters import scatter
from lowering.rules.sparsity import dim_in_source, listed, times_listed
from lowering.rules.views import transpose
from lowering.sizes import Size, product


@pattern(aten.scatter.value, aten.scatter.src)
def topk_mask(b: Builder, match: Match, x: Operand, dim: int, index: Operand, source: Any) -> Any:
    """The scatter's own lowering, with a note of where it wrote."""
    if (outside := x.tensor.constant) is None or index.ndim != x.ndim or x.ndim == 0:
        return None
    dim = x.dim(dim)
    lists = _topk_rows(index.tensor, dim)
    if lists is None or replaced(index.shape, dim) != replaced(x.shape, dim):
        return None
    if 2 * b.sizes.hint(index.shape[dim]) > b.sizes.hint(x.shape[dim]):
        return None
    mask = scatter(b, x, dim, index, source)
    values = source if isinstance(source, Operand) else held(b, source, x.dtype)
    values = b.view(values, index.shape, tuple)
    mask.tensor.sparse = Sparse(
        dim, outside, checked(b, index, x, dim).tensor, values.tensor, lists
    )
    return mask


def _topk_rows(index: Tensor, dim: int) -> Size | None:
    """How many rows the topk has that found the indices, which are then distinct along `dim`."""
    while True:
        body = index.body
        if isinstance(body, Positions) and body.topk.rank is index.axes[dim]:
            return product(replaced(index.shape, dim))
        read = body.value if isinstance(body, Cast) and body.dtype.itemsize >= 4 else body
        if not isinstance(read, Read) or read.dtype.is_floating_point:
            return None
        if (inner := dim_in_source(read, index.axes[dim])) is None:
            return None
        index, dim = read.tensor, inner


def _weights(rule: Rule, b: Builder, match: Match, x: Operand, dim: int, *options: Any) -> Any:
    if not (sparse := listed(b, x, x.dim(dim), -math.inf)):
        return None
    whole, short = (rule(b, each, dim, *options) for each in (x, Operand(b, sparse.values)))
    whole.tensor.sparse = replace(sparse, outside=0, values=short.tensor, is_weight=True)
    return whole


pattern(aten._softmax.default)(partial(_weights, softmax))
pattern(aten._safe_softmax.default)(partial(_weights, safe_softmax))


def _reduced(
    rule: Rule,
    identity: float,
    b: Builder,
    match: Match,
    x: Operand,
    dim: Sequence[int] | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    if len(dims := x.dims(dim)) != 1 or not (sparse := listed(b, x, dims[0], identity)):
        return None
    is_attention = identity != 0 or sparse.is_weight
    return rule(b, Operand(b, sparse.values), dim, *args, **options) if is_attention else None


pattern(aten.amax.default)(partial(_reduced, amax, -math.inf))
pattern(aten.logsumexp.default)(partial(_reduced, logsumexp, -math.inf))
pattern(aten.sum.dim_IntList)(partial(_reduced, sum_, 0))


@pattern(aten.mm.default, aten.bmm.default)
def weighted_values(b: Builder, match: Match, left: Operand, right: Operand) -> Any:
    if left.dtype != right.dtype:
        return None
    if found := _weighted(b, left, right):
        return found
    found = _weighted(b, *(transpose(b, x, -2, -1) for x in (right, left)))
    return found and transpose(b, found, -2, -1)


def _weighted(b: Builder, weights: Operand, values: Operand) -> Operand | None:
    sparse = listed(b, weights, weights.ndim - 1, 0)
    if not (sparse and sparse.is_weight):
        return None
    return times_listed(b, Operand(b, sparse.values), sparse.places, values)
