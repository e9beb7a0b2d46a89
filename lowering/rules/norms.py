"""Softmax and the norms: reductions that are broadcast back over their rows."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowering.ir.dtypes import HALVES
from lowering.ir.folds import MOMENTS, SOFTMAX
from lowering.refusal import Refusal
from lowering.rules.activations import floating
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.sizes import Size, contiguous_strides, product


def _shifted(b: Builder, x: Operand, dim: int) -> tuple[Operand, Operand]:
    """The logits less their peak, and the sum of the exponentials of those."""
    x = floating(x)
    shift, total = b.fold(SOFTMAX, x, x.dims(dim))
    return x - shift, total


@rule(aten._softmax.default)
def softmax(b: Builder, x: Operand, dim: int, half_to_float: bool) -> Operand:
    shifted, total = _shifted(b, x, dim)
    return shifted.apply("exp") * (1 / total)


@rule(aten._safe_softmax.default)
def safe_softmax(b: Builder, x: Operand, dim: int, dtype: Any = None) -> Operand:
    shifted, total = _shifted(b, x.to(b.result.dtype), dim)
    return shifted.apply("exp") * b.where(total.apply("eq", 0), 0, 1 / total)


@rule(aten._log_softmax.default)
def log_softmax(b: Builder, x: Operand, dim: int, half_to_float: bool) -> Operand:
    shifted, total = _shifted(b, x, dim)
    return shifted - total.apply("log")


@rule(aten.logsumexp.default)
def logsumexp(b: Builder, x: Operand, dim: Sequence[int], keepdim: bool = False) -> Operand:
    shift, total = b.fold(SOFTMAX, x.to(b.result.dtype), x.dims(dim), keepdim)
    return b.where(shift.apply("eq", math.inf), shift, total.apply("log") + shift)


def check_parameters(x: Operand, *parameters: Operand | None, allows_wider: bool) -> None:
    """Eager takes parameters of the input's type, or in places float32 ones for a half input."""
    types = {each.dtype for each in parameters if each}
    are_wider = allows_wider and x.dtype in HALVES and types == {torch.float32}
    if not (types <= {x.dtype} or are_wider):
        raise Refusal("eager does not mix these types of input and parameters")


def _affine(x: Operand, weight: Operand | None, bias: Operand | None) -> Operand:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _standardised(
    b: Builder, x: Operand, dims: Sequence[int], eps: float
) -> tuple[Operand, Operand, Operand]:
    mean, spread = b.fold(MOMENTS, x, dims)
    count = product(x.shape[dim] for dim in dims)
    if b.device.type == "cpu" and isinstance(count, int) and (count < 8 or count % 8 == 0):
        spread = spread + mean * mean * 0  # eager's vectors merge with an empty remainder like this
    scale = (spread / count + eps).apply("rsqrt")
    return (x - mean) * scale, mean, scale


@rule(aten.native_layer_norm.default)
def layer_norm(
    b: Builder,
    x: Operand,
    normalized_shape: Sequence[Size],
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
) -> tuple[Operand, Operand, Operand]:
    check_parameters(x, weight, bias, allows_wider=b.device.type != "cuda")
    dims = range(x.ndim - len(normalized_shape), x.ndim)
    standard, mean, scale = _standardised(b, floating(x), dims, eps)
    return _affine(standard, weight, bias), mean, scale


@rule(aten.native_group_norm.default)
def group_norm(
    b: Builder,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    batch: Size,
    channels: Size,
    points: Size,
    groups: int,
    eps: float,
) -> tuple[Operand, Operand, Operand]:
    check_parameters(x, weight, bias, allows_wider=b.device.type != "cuda")
    if x.ndim > 3 and x.tensor.strides != contiguous_strides(x.shape):
        raise Refusal("eager may keep a channels-last layout that tracing does not predict")
    per_channel = (groups, b.sizes.fix(channels) // groups, 1)
    grouped = b.reshape(floating(x), (batch, *per_channel[:2], points))
    standard, *statistics = _standardised(b, grouped, (2, 3), eps)
    result = _affine(standard, *(each and b.reshape(each, per_channel) for each in (weight, bias)))
    mean, scale = (b.reshape(each, (batch, groups)) for each in statistics)
    return b.reshape(result, x.shape), mean, scale


@rule(aten._native_batch_norm_legit_no_training.default)
def batch_norm(
    b: Builder,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand,
    variance: Operand,
    momentum: float,
    eps: float,
) -> tuple[Operand, None, None]:
    """With running statistics it is one scale and one shift for each channel."""
    check_parameters(x, weight, bias, mean, variance, allows_wider=True)
    x = floating(x)
    scale = _affine((variance.to(x.dtype) + eps).apply("rsqrt"), weight, None)
    per_channel = (x.shape[1], *[1] * (x.ndim - 2))
    if b.device.type != "cpu":  # as eager does there, which keeps the digits of a large mean
        centred = x - b.reshape(mean.to(x.dtype), per_channel)
        parameters = (each and b.reshape(each, per_channel) for each in (scale, bias))
        return _affine(centred, *parameters), None, None
    shift = _affine(-mean.to(x.dtype), scale, bias)
    return x * b.reshape(scale, per_channel) + b.reshape(shift, per_channel), None, None
