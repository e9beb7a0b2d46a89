"""Tensors made from nothing, and copies."""

from functools import partial
from typing import Any

import torch

from lowering.refusal import Refusal
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.scalars import held
from lowering.sizes import Size


def constant(value: Any, b: Builder, *_: Any, **options: Any) -> Operand:
    if options.get("pin_memory"):
        raise Refusal("pinned memory comes from eager")
    return b.expand(held(b, value, b.result.dtype), b.result.shape)


rule(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)(partial(constant, 0))
rule(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)(
    partial(constant, 0)
)
rule(aten.zero.default)(partial(constant, 0))
rule(aten.ones.default, aten.ones_like.default, aten.new_ones.default)(partial(constant, 1))


@rule(aten.full.default, aten.full_like.default, aten.new_full.default)
@rule(aten.scalar_tensor.default, aten.fill.Scalar, aten.fill.Tensor)
def full(b: Builder, *args: Any, **options: Any) -> Operand:
    return constant(args[-1], b, **options)


@rule(aten.arange.start, aten.arange.start_step)
def arange(b: Builder, start: Size, end: Size, step: Size = 1, **_: Any) -> Operand:
    if isinstance(start, float) or isinstance(step, float):
        raise Refusal("a range with fractional steps is rounded in eager's own way")
    if b.result.dtype == torch.bool:
        raise Refusal("eager has no range of booleans")
    positions = b.iota(b.result.shape[0])
    positions = positions if step == 1 else positions * step
    return positions if start == 0 else positions + start


@rule(aten.arange.default)
def arange_from_zero(b: Builder, end: Size, **_: Any) -> Operand:
    return arange(b, 0, end)


@rule(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
def clone(b: Builder, x: Operand, **options: Any) -> Operand:
    if options.get("pin_memory"):
        raise Refusal("pinned memory comes from eager")
    return x


@rule(torch.ops.prims.convert_element_type.default)
def convert(b: Builder, x: Operand, dtype: torch.dtype) -> Operand:
    """How a Python float that changes between calls arrives."""
    return x


@rule(aten.copy.default)
def copy(b: Builder, destination: Operand, source: Operand, non_blocking: bool = False) -> Operand:
    return b.expand(source, b.broadcast_shape(destination.shape, source.shape))
