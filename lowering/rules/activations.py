"""Activation functions. Each is computed in full precision and rounded once, as in eager."""

import math
from typing import Any

import torch

from lowering.refusal import Refusal
from lowering.rules.arithmetic import clamp, promoted
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.scalars import coefficient


def floating(x: Operand) -> Operand:
    if not x.dtype.is_floating_point:
        raise Refusal("eager takes only floats here")
    return x.widened()


@rule(aten.relu.default)
def relu(b: Builder, x: Operand) -> Operand:
    return clamp(b, x, min=0)


@rule(aten.hardtanh.default)
def hardtanh(b: Builder, x: Operand, low: Any = -1, high: Any = 1) -> Operand:
    return clamp(b, floating(x), low, high)


@rule(aten.leaky_relu.default)
def leaky_relu(b: Builder, x: Operand, slope: float = 0.01) -> Operand:
    x = floating(x)
    return b.where(x > 0, x, x * coefficient(b, slope))


@rule(aten.tanh.default)
def tanh(b: Builder, x: Operand) -> Operand:
    return promoted(b, x).apply("tanh")


@rule(aten.sigmoid.default)
def sigmoid(b: Builder, x: Operand) -> Operand:
    return promoted(b, x).apply("sigmoid")


@rule(aten.silu.default)
def silu(b: Builder, x: Operand) -> Operand:
    x = floating(x)
    return x * x.apply("sigmoid")


@rule(aten.gelu.default)
def gelu(b: Builder, x: Operand, approximate: str = "none") -> Operand:
    x = floating(x)
    if approximate == "tanh":
        step = ((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh")
    elif approximate == "none":
        step = (x * math.sqrt(0.5)).apply("erf")
    else:
        raise Refusal(f"eager has no approximation {approximate!r}")
    return x * 0.5 * (step + 1)


@rule(aten.log1p.default)
def log1p(b: Builder, x: Operand) -> Operand:
    return _log1p(b, promoted(b, x))


def _log1p(b: Builder, x: Operand) -> Operand:
    """Scaling by `x / (u - 1)` makes up for the digits that `u = 1 + x` loses."""
    u = x + 1
    kept = u - 1
    correction = b.where(kept.apply("eq", x), 1, x / kept)
    return b.where(kept.apply("eq", 0), x, u.apply("log") * correction)


@rule(aten.expm1.default)
def expm1(b: Builder, x: Operand) -> Operand:
    return _expm1(b, promoted(b, x))


def _expm1(b: Builder, x: Operand) -> Operand:
    """An identity that does not cancel near zero. A tiny `x`, whose half may underflow, stays."""
    is_tiny = x.apply("abs") < torch.finfo(x.dtype).eps
    return b.where(is_tiny, x, (x * 0.5).apply("tanh") * (x.apply("exp") + 1))


@rule(aten.atanh.default)
def atanh(b: Builder, x: Operand) -> Operand:
    """Taken of the magnitude, since the quotient would cancel near -1."""
    x = promoted(b, x)
    size = x.apply("abs")
    angle = _log1p(b, size * 2 / (-size + 1)) * 0.5
    return b.where(x > 0, angle, b.where(x < 0, -angle, x))


@rule(aten.softplus.default)
def softplus(b: Builder, x: Operand, beta: Any = 1, threshold: Any = 20) -> Operand:
    x, beta, threshold = floating(x), coefficient(b, beta), coefficient(b, threshold)
    return b.where(x * beta > threshold, x, _log1p(b, (x * beta).apply("exp")) / beta)


@rule(aten.elu.default)
def elu(b: Builder, x: Operand, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Operand:
    x = floating(x)
    alpha, scale, input_scale = (coefficient(b, each) for each in (alpha, scale, input_scale))
    return b.where(x < 0, _expm1(b, x * input_scale) * (alpha * scale), x * scale)


def _ramp(x: Operand) -> Operand:
    return (x + 3).apply("maximum", 0).apply("minimum", 6)


@rule(aten.hardsigmoid.default)
def hardsigmoid(b: Builder, x: Operand) -> Operand:
    return _ramp(floating(x)) / 6


@rule(aten.hardswish.default)
def hardswish(b: Builder, x: Operand) -> Operand:
    x = floating(x)
    return x * _ramp(x) / 6
