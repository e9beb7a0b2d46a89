"""Activation functions. Each is computed in full precision and rounded once, as in eager."""

import math
from typing import Any

import torch

from lowering.refusal import Refusal
from lowering.rules.arithmetic import clamp, promoted
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule


def floating(x: Operand) -> Operand:
    if not x.dtype.is_floating_point:
        raise Refusal("eager takes only floats here")
    return x.widened()


@rule(aten.relu.default)
def relu(b: Builder, x: Operand) -> Operand:
    if x.dtype == torch.bool:
        raise Refusal("eager has no relu of booleans")
    return clamp(b, x, min=0)


@rule(aten.hardtanh.default)
def hardtanh(b: Builder, x: Operand, low: Any = -1, high: Any = 1) -> Operand:
    return clamp(b, floating(x), low, high)


@rule(aten.leaky_relu.default)
def leaky_relu(b: Builder, x: Operand, slope: float = 0.01) -> Operand:
    x = floating(x)
    return b.where(x > 0, x, x * slope)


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
