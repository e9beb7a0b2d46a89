"""Softmax and the norms: reductions that are broadcast back over their rows."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowering.ir import MAX, SUM
from lowering.ir.dtypes import HALVES
from lowering.refusal import Refusal
from lowering.rules.activations import floating
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.reductions import average
from lowering.rules.registry import aten, rule
from lowering.sizes import Size, contiguous_strides


def _shifted(b: Builder, x: Operand, dim: int) -> tuple[Operand, Operand]:
    x = floating(x)
    peak = b.reduce(MAX, x, x.dims(dim), keepdim=True)
    return x - peak, peak


def _normalised(b: Builder, shifted: Operand, dim: int) -> Operand:
    weights = shifted.apply("exp")
    return weights * (1 / b.reduce(SUM, weights, weights.dims(dim), keepdim=True))


@rule(aten._softmax.default)
def softmax(b: Builder, x: Operand, dim: int, half_to_float: bool) -> Operand:
    return _normalised(b, _shifted(b, x, dim)[0], dim)


@rule(aten._safe_softmax.default)
def safe_softmax(b: Builder, x: Operand, dim: int, dtype: Any = None) -> Operand:
    shifted, peak = _shifted(b, x.to(b.result.dtype), dim)
    return b.where(peak.apply("eq", -math.inf), 0, _normalised(b, shifted, dim))


@rule(aten._log_softmax.default)
def log_softmax(b: Builder, x: Operand, dim: int, half_to_float: bool) -> Operand:
    shifted, _ = _shifted(b, x, dim)
    return shifted - b.reduce(SUM, shifted.apply("exp"), x.dims(dim), keepdim=True).apply("log")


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
    mean = average(b, x, dims)
    deviation = x - mean
    scale = (average(b, deviation * deviation, dims) + eps).apply("rsqrt")
    return deviation * scale, mean, scale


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
    shift = _affine(-mean.to(x.dtype), scale, bias)
    per_channel = (x.shape[1], *[1] * (x.ndim - 2))
    return x * b.reshape(scale, per_channel) + b.reshape(shift, per_channel), None, None
