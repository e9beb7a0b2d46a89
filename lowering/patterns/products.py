"""Products whose operand need not be made first."""

from dataclasses import replace
from typing import Any

from torch.fx import Node

from lowering.ir import SUM, Positions, Read, Tensor
from lowering.ir.dtypes import arithmetic_type
from lowering.patterns.registry import Match, pattern
from lowering.refusal import Refusal
from lowering.rules import Builder, Operand
from lowering.rules.indexing import take
from lowering.rules.products import add_bias
from lowering.rules.registry import aten

LEAST_SPARSITY = 128  # a looked-up multiply-add costs about this many of a dense product's
_REARRANGING = (aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default)
_RESHAPING = (aten.view.default, aten._unsafe_view.default)


@pattern(aten.mm.default, aten.bmm.default)
def cosine(b: Builder, match: Match, left: Operand, right: Operand) -> Any:
    """Vectors that are divided by their norms: scale the scores instead, and copy no corpus."""
    left, left_norms = _without_norms(b, match, match.node.args[0], left, left.ndim - 1)
    right, right_norms = _without_norms(b, match, match.node.args[1], right, right.ndim - 2)
    if not (left_norms or right_norms):
        return None
    scores = b.matmul(left, right)
    for norms in filter(None, (left_norms, right_norms)):
        scores = scores * (1 / norms)
    return scores


def _without_norms(
    b: Builder, match: Match, node: Any, x: Operand, depth: int
) -> tuple[Operand, Operand | None]:
    quotient = _before(node, *_REARRANGING, *_RESHAPING)
    if quotient.target is not aten.div.Tensor or x.dtype != arithmetic_type(x.dtype):
        return x, None
    vectors, divisor = quotient.args
    norm = _before(divisor, aten.expand.default, aten.clamp_min.default)
    if getattr(norm, "target", None) is not aten.linalg_vector_norm.default:
        return x, None
    if len(norm.args) != 4:
        return x, None
    source, _, dims, keepdim = norm.args
    if source is not vectors or not keepdim or not dims or dims[1:] or norm.kwargs:
        return x, None
    # The depth is the dimension of the norm if it takes the same steps through the quotient.
    seen, whole = node.meta["val"], quotient.meta["val"]
    steps = [(t.size(dim), t.stride(dim)) for t, dim in ((seen, depth), (whole, dims[0]))]
    base, vectors, divisor = match.lowered((quotient, vectors, divisor))
    if str(steps[0]) != str(steps[1]) or vectors.shape != base.shape:
        return x, None
    norms = _same_view(b, x.tensor, base.tensor, b.expand(divisor, base.shape))
    return _same_view(b, x.tensor, base.tensor, vectors), b.narrow(norms, depth, 0, 1)


def _before(node: Any, *ops: Any) -> Any:
    while isinstance(node, Node) and node.target in ops:
        node = node.args[0]
    return node


def _same_view(b: Builder, view: Tensor, base: Tensor, other: Operand) -> Operand:
    """`other`, seen as `view` sees `base`."""
    if view is base:
        return other
    if not isinstance(view.body, Read):
        raise Refusal("the view is made by eager")
    inner = _same_view(b, view.body.tensor, base, other).tensor
    return Operand(b, Tensor(view.axes, view.dtype, replace(view.body, tensor=inner), b.origin))


@pattern(aten.mm.default)
def sparse_product(b: Builder, match: Match, code: Operand, weight: Operand) -> Any:
    """A topk scattered into zeros, times a matrix, is a weighted sum of k of its rows."""
    scatter = _before(match.node.args[-2], *_RESHAPING)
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


@pattern(aten.addmm.default)
def sparse_product_with_bias(
    b: Builder, match: Match, bias: Operand, code: Operand, weight: Operand, **scales: Any
) -> Any:
    total = sparse_product(b, match, code, weight)
    return total and add_bias(b, total, bias, code, **scales)


def _is_distinct(index: Operand) -> bool:
    """Whether a topk found the indices of each row."""
    body = index.tensor.body
    return isinstance(body, Positions) and body.topk.rank is index.tensor.axes[-1]
