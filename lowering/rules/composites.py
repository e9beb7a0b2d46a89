"""Operators that are a short formula of others, which eager computes with one rounding."""

from collections.abc import Sequence
from typing import Any

import torch

from lowering.refusal import Refusal
from lowering.rules.activations import floating
from lowering.rules.arithmetic import isnan, promoted
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.reductions import Dims, average, sum_
from lowering.rules.registry import aten, rule
from lowering.rules.scalars import coefficient
from lowering.sizes import Size


@rule(aten.addcmul.default)
def addcmul(b: Builder, x: Operand, first: Operand, second: Operand, value: Any = 1) -> Operand:
    if b.result.dtype == torch.bool:
        raise Refusal("eager has no addcmul of booleans")
    return promoted(b, x) + _scaled("mul", b, first, second, value)


@rule(aten.addcdiv.default)
def addcdiv(b: Builder, x: Operand, first: Operand, second: Operand, value: Any = 1) -> Operand:
    if not (first.dtype.is_floating_point or second.dtype.is_floating_point):
        raise Refusal("eager has no addcdiv of integers")
    return promoted(b, x) + _scaled("div", b, first, second, value)


def _scaled(op: str, b: Builder, first: Operand, second: Operand, value: Any) -> Operand:
    """In the order of eager's kernel for the device, so that it overflows only where that does."""
    first, second, factor = promoted(b, first), promoted(b, second), coefficient(b, value)
    if b.device.type == "cpu":
        return (first * factor).apply(op, second)
    return first.apply(op, second) * factor


@rule(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(b: Builder, start: Operand, end: Operand, weight: Any) -> Operand:
    """It steps from the nearer end, so that weights of 0 and 1 give the ends exactly."""
    is_tensor = isinstance(weight, Operand)
    if {end.dtype, b.result.dtype} != {start.dtype} or (
        is_tensor and weight.ndim and weight.dtype != start.dtype
    ):
        raise Refusal("eager takes ends and weights of one type")
    start, end = floating(start), floating(end)
    weight = promoted(b, weight) if is_tensor else coefficient(b, weight)
    is_near = weight.apply("abs") < 0.5
    return b.where(is_near, start, end) + b.where(is_near, weight, weight - 1) * (end - start)


@rule(aten.nansum.default)
def nansum(b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False, **_: Any) -> Operand:
    return sum_(b, b.where(isnan(b, x), 0, x) if x.dtype.is_floating_point else x, dim, keepdim)


@rule(aten._fused_rms_norm.default)
def rms_norm(
    b: Builder, x: Operand, shape: Sequence[Size], weight: Operand | None, eps: float | None
) -> tuple[Operand, Operand]:
    """What `F.rms_norm` is on CUDA. Elsewhere it is traced as its parts."""
    dims = range(x.ndim - len(shape), x.ndim)
    if weight and (weight.dtype, weight.shape) != (x.dtype, x.shape[dims.start :]):
        raise Refusal("eager takes a weight of the input's type, and of the shape of its rows")
    x = floating(x)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    scale = (average(b, x * x, dims) + eps).apply("rsqrt")
    return (x * scale * weight.widened() if weight else x * scale), scale
