"""A product of vectors that are divided by their norms, which needs no copy of them.

The vectors are scaled as the product reads them. Scaling only the scores would overflow on huge
vectors, and underflow on tiny ones.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from lowering.ir import Read, Tensor
from lowering.ir.dtypes import arithmetic_type
from lowering.patterns.registry import RESHAPING, Match, before, pattern
from lowering.refusal import Refusal
from lowering.rules import Builder, Operand
from lowering.rules.registry import aten

LIFT = 2.0**40  # above the reciprocal of `F.normalize`'s floor, and far below a root of any limit
_REARRANGING = (aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default)


@dataclass(frozen=True)
class _Normalised:
    """A factor that is a view of `vectors / norms`."""

    factor: Operand
    quotient: Operand
    vectors: Operand
    norms: Operand
    is_liftable: bool  # 2-norms along the depth, none under 1 / LIFT

    def seen(self, x: Operand) -> Operand:
        """`x`, seen as the factor sees the quotient."""
        b = x.builder
        whole = b.expand(x, self.quotient.shape).tensor
        return Operand(b, _same_view(b, self.factor.tensor, self.quotient.tensor, whole))

    def scaled(self) -> Operand:
        """By a multiplication, which is cheap enough to repeat for each tile."""
        return self.seen(self.vectors * (1 / self.norms))

    def lifted(self) -> Operand:
        """Times LIFT, so no smaller than the quotient; and zero where the norm overflows anyway."""
        x = self.vectors
        is_huge = x.apply("abs") > math.sqrt(torch.finfo(x.dtype).max) * 2
        return self.seen(x * x.builder.where(is_huge, 0, x.builder.scalar(LIFT, x.dtype)))


@pattern(aten.mm.default, aten.bmm.default)
def cosine(b: Builder, match: Match, left: Operand, right: Operand) -> Any:
    queries, corpus = map(partial(_normalised, match), match.node.args, (left, right), (-1, -2))
    if not (queries or corpus):
        return None
    if queries and corpus and queries.is_liftable:
        # Against unit vectors these norms can wait for the scores, which saves a launch.
        norms = b.narrow(queries.seen(queries.norms), left.ndim - 1, 0, 1)
        return b.matmul(queries.lifted(), corpus.scaled()) * (1 / (norms * LIFT))
    return b.matmul(queries.scaled() if queries else left, corpus.scaled() if corpus else right)


def _normalised(match: Match, node: Any, factor: Operand, depth: int) -> _Normalised | None:
    quotient = before(node, *_REARRANGING, *RESHAPING)
    if quotient.target is not aten.div.Tensor or factor.dtype != arithmetic_type(factor.dtype):
        return None
    divisor = before(quotient.args[1], aten.expand.default)
    norm = before(divisor, aten.clamp_min.default)
    if getattr(norm, "target", None) is not aten.linalg_vector_norm.default or len(norm.args) != 4:
        return None
    source, order, dims, keepdim = norm.args
    if source is not quotient.args[0] or not keepdim or not dims or dims[1:] or norm.kwargs:
        return None
    # The depth is the dimension of the norm if it takes the same steps through the quotient.
    seen, whole = node.meta["val"], quotient.meta["val"]
    steps = [(t.size(dim), t.stride(dim)) for t, dim in ((seen, depth), (whole, dims[0]))]
    base, vectors, norms = match.lowered((quotient, source, divisor))
    if str(steps[0]) != str(steps[1]) or vectors.shape != base.shape or factor.shape[depth] == 1:
        return None
    floor = divisor.args[1] if divisor is not norm and isinstance(divisor.args[1], float) else 0
    if order != 2 and floor < torch.finfo(factor.dtype).tiny:
        return None  # only a root is sure to have a reciprocal
    return _Normalised(factor, base, vectors, norms, order == 2 and 1 / LIFT <= floor <= 1)


def _same_view(b: Builder, view: Tensor, base: Tensor, other: Tensor) -> Tensor:
    """`other`, seen as `view` sees `base`."""
    if view is base:
        return other
    if not isinstance(view.body, Read):
        raise Refusal("the view is made by eager")
    inner = _same_view(b, view.body.tensor, base, other)
    return Tensor(view.axes, view.dtype, replace(view.body, tensor=inner), b.origin)
