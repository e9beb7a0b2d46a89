"""Elementwise arithmetic, comparisons and logic, with eager's promotion and rounding."""

import math
from functools import partial, reduce
from typing import Any

import torch

from lowering.ir.dtypes import HALVES
from lowering.refusal import Refusal
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.scalars import coefficient, held


def promoted(b: Builder, x: Any, dtype: torch.dtype | None = None) -> Operand:
    """Rounded to the type that the operator computes in, then widened for arithmetic."""
    return b.cast(x, dtype or b.result.dtype).widened()


def is_number(x: Any) -> bool:
    """To eager's kernels on a GPU, a scalar in the CPU's memory is one too."""
    return not isinstance(x, Operand) or x.tensor.origin.is_on_host


def second_operand(b: Builder, x: Any, scales: bool) -> Operand:
    """Eager leaves some scalars in float32 when it computes in half precision."""
    on_cpu = b.device.type == "cpu"
    unrounded = scales and (is_number(x) or x.tensor.numel == 1) if on_cpu else is_number(x)
    return b.cast(x, torch.float32) if unrounded and b.result.dtype in HALVES else promoted(b, x)


def _parameter(b: Builder, x: Any) -> Operand:
    """A bound or an `alpha`. On the CPU, eager makes a number fit the result's own type."""
    if isinstance(x, Operand):
        return promoted(b, x)
    return held(b, x, b.result.dtype).widened() if b.device.type == "cpu" else coefficient(b, x)


def _is_boolean(x: Any) -> bool:
    return x.dtype == torch.bool if isinstance(x, Operand) else isinstance(x, bool)


def _additive(op: str, b: Builder, x: Any, y: Any, alpha: Any = 1) -> Operand:
    if op == "sub" and (_is_boolean(x) or _is_boolean(y)):
        raise Refusal("eager does not subtract booleans")
    if isinstance(alpha, float) and not b.result.dtype.is_floating_point:
        raise Refusal("eager does not scale integers by a float alpha")
    other = second_operand(b, y, scales=False)
    if isinstance(y, int) and y == 0 and not b.result.dtype.is_floating_point:
        return promoted(b, x)  # so that an `arange` with no offset is still known to be in range
    return promoted(b, x).apply(op, other if alpha == 1 else other * _parameter(b, alpha))


rule(aten.add.Tensor, aten.add.Scalar)(partial(_additive, "add"))
rule(aten.sub.Tensor, aten.sub.Scalar)(partial(_additive, "sub"))


@rule(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(b: Builder, x: Operand, y: Any, alpha: Any = 1) -> Operand:
    if alpha == 1 and not (_is_boolean(x) or _is_boolean(y)):
        return second_operand(b, y, scales=False) - promoted(b, x)
    return _additive("sub", b, y, x, alpha)


@rule(aten.mul.Tensor, aten.mul.Scalar)
def mul(b: Builder, x: Any, y: Any) -> Operand:
    return promoted(b, x) * second_operand(b, y, scales=True)


@rule(aten.reciprocal.default)
def reciprocal(b: Builder, x: Operand) -> Operand:
    return 1 / promoted(b, x)


@rule(aten.sign.default, aten.sgn.default)
def sign(b: Builder, x: Operand) -> Operand:
    x = x.widened()
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _direct(op: str, b: Builder, *args: Any) -> Operand:
    if len(args) == 1 and b.result.dtype == torch.bool:
        raise Refusal(f"eager has no {op} of booleans")
    return b.map(op, *(promoted(b, arg) for arg in args))


def _rounding(op: str, b: Builder, x: Operand) -> Operand:
    return _direct(op, b, x) if x.dtype.is_floating_point or _is_boolean(x) else x


_FUNCTIONS = ("sqrt", "rsqrt", "exp", "log", "erf", "sin", "cos", "atan")
for _op in ("neg", "abs", "maximum", "minimum", *_FUNCTIONS):
    rule(getattr(aten, _op).default)(partial(_direct, _op))
for _op in ("floor", "ceil", "trunc", "round"):
    rule(getattr(aten, _op).default)(partial(_rounding, _op))


@rule(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp(b: Builder, x: Operand, min: Any = None, max: Any = None) -> Operand:
    if b.result.dtype == torch.bool:
        raise Refusal("booleans are not clamped")
    x = promoted(b, x)
    x = x if min is None else x.apply("maximum", _parameter(b, min))
    return x if max is None else x.apply("minimum", _parameter(b, max))


@rule(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(b: Builder, x: Operand, max: Any) -> Operand:
    return clamp(b, x, max=max)


def common_type(*args: Any) -> torch.dtype:
    """torch's promotion: tensors outrank scalar tensors, and those numbers, within each kind."""

    def kind(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype != torch.bool)

    tensors = [arg for arg in args if isinstance(arg, Operand)]
    of_numbers = {bool: torch.bool, float: torch.get_default_dtype()}
    ranks = (
        [x.dtype for x in tensors if x.ndim],
        [x.dtype for x in tensors if not x.ndim],
        [of_numbers.get(type(arg), torch.int64) for arg in args if not isinstance(arg, Operand)],
    )
    return max((reduce(torch.promote_types, rank) for rank in ranks if rank), key=kind)


def _comparison(op: str, b: Builder, x: Operand, y: Any) -> Operand:
    is_range_check = type(y) is int and ((op == "ge" and y == 0) or (op == "lt" and y > 0))
    if is_range_check and b.is_below(x, y or torch.iinfo(torch.int64).max):  # as one_hot's are
        return b.expand(b.scalar(True, torch.bool), x.shape)
    dtype = common_type(x, y)
    return promoted(b, x, dtype).apply(op, promoted(b, y, dtype))


def _bitwise(op: str, b: Builder, *args: Any) -> Operand:
    if b.result.dtype.is_floating_point:
        raise Refusal("eager has no bitwise operators on floats")
    if b.result.dtype == torch.bool:
        return b.map(op, *(b.cast(arg, torch.bool) for arg in args))
    return b.map(op, *(promoted(b, arg) for arg in args))


for _op in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(getattr(aten, _op).Tensor, getattr(aten, _op).Scalar)(partial(_comparison, _op))
for _op in ("and", "or", "xor"):
    _packet, _logical = getattr(aten, f"bitwise_{_op}"), getattr(aten, f"logical_{_op}")
    rule(_packet.Tensor, _packet.Scalar, _logical.default)(partial(_bitwise, _op))
rule(aten.bitwise_not.default, aten.logical_not.default)(partial(_bitwise, "not"))


@rule(aten.isnan.default)
def isnan(b: Builder, x: Operand) -> Operand:
    x = x.widened()
    return x.apply("ne", x)


@rule(aten.isinf.default)
def isinf(b: Builder, x: Operand) -> Operand:
    if not x.dtype.is_floating_point:
        return b.expand(b.scalar(False, torch.bool), x.shape)
    return x.widened().apply("abs").apply("eq", math.inf)


@rule(aten.nan_to_num.default)
def nan_to_num(
    b: Builder, x: Operand, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> Operand:
    if not x.dtype.is_floating_point:
        return x
    limits, wide = torch.finfo(x.dtype), x.widened()
    x = b.where(wide.apply("eq", math.inf), limits.max if posinf is None else posinf, x)
    x = b.where(wide.apply("eq", -math.inf), limits.min if neginf is None else neginf, x)
    return b.where(isnan(b, wide), nan or 0, x)
