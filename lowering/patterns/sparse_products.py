"""A product with a scattered topk, which needs only k rows of its matrix."""

from typing import Any

from lowering.ir import SUM, Positions
from lowering.patterns.registry import RESHAPING, Match, before, product_pattern
from lowering.rules import Builder, Operand
from lowering.rules.indexing import take
from lowering.rules.registry import aten

LEAST_SPARSITY = 128  # a looked-up multiply-add costs about this many of a dense product's


@product_pattern
def sparse_product(b: Builder, match: Match, code: Operand, weight: Operand) -> Any:
    """A topk scattered into zeros, times a matrix, is a weighted sum of k of its rows."""
    scatter = before(match.node.args[-2], *RESHAPING)
    if scatter.target is not aten.scatter.src or weight.dtype != code.dtype:
        return None
    zeros, dim, index, values = match.lowered(scatter.args)
    (rows, length), k = code.shape, index.shape[-1]
    is_last = zeros.dim(dim) == zeros.ndim - 1 and zeros.shape == (*index.shape[:-1], length)
    if not (is_last and zeros.tensor.constant == 0 and _is_distinct(index)):
        return None
    if (values.shape, values.dtype) != (index.shape, code.dtype) or not b.is_below(index, length):
        return None
    if not b.sizes.at_most(LEAST_SPARSITY * k, length):
        return None
    chosen = take(b, weight, {0: b.reshape(index, (rows, k))})
    return b.reduce(SUM, b.reshape(values, (rows, k, 1)).widened() * chosen.widened(), [1])


def _is_distinct(index: Operand) -> bool:
    """Whether a topk found the indices of each row."""
    body = index.tensor.body
    return isinstance(body, Positions) and body.topk.rank is index.tensor.axes[-1]
