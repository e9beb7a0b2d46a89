"""Running sums, products and extremes."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from lowering.ir import Cast, Read, Tensor, TopK
from lowering.refusal import Refusal
from lowering.rules.activations import floating
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule

SOFTMAXES = ("aten._softmax", "aten._safe_softmax")
_NEVER_NEGATIVE = (*SOFTMAXES, "aten.exp", "aten.sigmoid", "aten.abs")


def _accumulated(op: str, b: Builder, x: Operand, dim: int, dtype: Any = None) -> Operand:
    if b.result.dtype == torch.bool:
        raise Refusal("eager does not accumulate in booleans")
    x = x.to(b.result.dtype)
    if x.dtype == torch.float32 and b.device.type == "cpu":
        x = _as_eager_accumulates(x, may_cancel=op == "add" and not b.target.compensates_scans)
    return b.scan(op, x, x.dim(dim))


rule(aten.cumsum.default)(partial(_accumulated, "add"))
rule(aten.cumprod.default)(partial(_accumulated, "mul"))


@rule(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(b: Builder, x: Operand, dim: int) -> Operand:
    floating(x)
    return _accumulated("logaddexp", b, x, dim)


def _as_eager_accumulates(x: Operand, may_cancel: bool) -> Operand:
    """In float64. A target without it will do for terms that cannot cancel."""
    try:
        return x.to(torch.float64)
    except Refusal:
        if may_cancel and not comes_from(x.tensor, _NEVER_NEGATIVE):
            raise Refusal("eager adds these terms, which may cancel, in float64") from None
        return x


def comes_from(tensor: Tensor, ops: Collection[str]) -> bool:
    """Whether each element is a boolean or a result of these operators, moved or converted."""
    while tensor.dtype != torch.bool and tensor.origin.op not in ops:
        if not isinstance(tensor.body, Read | Cast | TopK):
            return False
        tensor = tensor.reads[-1].tensor  # any others are its indices
    return True


def _extremes(op: str, b: Builder, x: Operand, dim: int) -> tuple[Operand, Operand]:
    """Of equal values the last one counts, and so does the last NaN."""
    dim, wide = x.dim(dim), x.widened()
    running = b.scan(op, wide, dim)
    if x.ndim == 0:
        return running, b.scalar(0, torch.int64)
    is_record = wide.apply("eq", running) | wide.apply("ne", wide)
    places = b.where(is_record, b.places(x.shape[dim], x.ndim - dim - 1), 0)
    return running, b.scan("maximum", places, dim)


rule(aten.cummax.default)(partial(_extremes, "maximum"))
rule(aten.cummin.default)(partial(_extremes, "minimum"))
