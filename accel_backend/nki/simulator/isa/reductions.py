"""Reductions along the free axes, alone or fused with an elementwise function."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from accel_backend.nki.simulator import operators
from accel_backend.nki.simulator.core import current_core
from accel_backend.nki.simulator.dtypes import INTEGERS
from accel_backend.nki.simulator.errors import refusal
from accel_backend.nki.simulator.isa import checks, enums
from accel_backend.nki.simulator.isa.accumulators import FusedReduction
from accel_backend.nki.simulator.isa.checks import Operand, value_of
from accel_backend.nki.simulator.isa.gaps import Gaps
from accel_backend.nki.simulator.operators import BITWISE_REDUCTIONS, LOGICAL, operator_name
from accel_backend.nki.simulator.view import View
from lowering.targets.nki.chips import BN_STATS_WIDTH, Engine

_FUSED = ("add", "multiply", "maximum", "minimum")


def tensor_reduce(
    dst: View,
    op: Any,
    data: View,
    axis: int | Sequence[int],
    negate: bool = False,
    keepdims: bool = False,
    name: str | None = None,
) -> None:
    checks.tiles(dst, data, free_axes=4)
    operator = operator_name(op, (*_FUSED, "subtract", *LOGICAL, *BITWISE_REDUCTIONS))
    axes = [axis] if isinstance(axis, int) else list(axis)
    first = data.ndim - len(axes)
    trailing = sorted(dim + data.ndim if dim < 0 else dim for dim in axes)
    if not axes or first < 1 or trailing != list(range(first, data.ndim)):
        raise refusal(f"axis must name the last free axes of {data}, not {axis}")
    kept = math.prod(data.shape[1:first])
    if dst.shape[0] != data.shape[0] or dst.width != kept:
        raise refusal(f"dst must have shape [{data.shape[0]}, {kept}], unlike {dst}")
    on_bits = operator in BITWISE_REDUCTIONS
    if on_bits:
        checks.dtype("data", data, INTEGERS)
        checks.same_dtype(dst, data)
    if current_core().issue("tensor_reduce", Engine.vector, [dst], [data], operator):
        values = data.rows() if on_bits else data.floats()
        result = operators.reduce_rows(operator, values.reshape(data.shape[0], kept, -1))
        dst.write(-result if negate else result)


def tensor_scalar_reduce(
    dst: View,
    data: View,
    op0: Any,
    operand0: Operand,
    reduce_op: Any,
    reduce_res: View | None = None,
    reverse0: bool = False,
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.reset_reduce,
    reduce_init: Operand | None = None,
    reduce_res_negate: bool = False,
    name: str | None = None,
) -> None:
    checks.elementwise(dst, data)
    operator = operator_name(op0, (*operators.ARITHMETIC, "abs"))
    combine = operator_name(reduce_op, _FUSED)
    fused = FusedReduction(Engine.vector, dst, combine, reduce_cmd, reduce_res, reduce_init)
    inputs = [data, *checks.columns(data, operand0=operand0), *fused.inputs]
    if current_core().issue("tensor_scalar_reduce", Engine.vector, fused.outputs, inputs):
        values = operators.arithmetic(operator, data.floats(), value_of(operand0), reverse0)
        dst.write(values)
        fused.update(values, reduce_res_negate)


def bn_stats(dst: View, data: View, name: str | None = None) -> None:
    checks.tiles(data)
    checks.extent("dst", dst, data.shape[0], 6)
    if data.width > BN_STATS_WIDTH:
        raise refusal(f"it takes at most {BN_STATS_WIDTH} elements per partition, unlike {data}")
    if current_core().issue("bn_stats", Engine.vector, [dst], [data]):
        columns = []
        for values in (data.floats()[:, 0::2], data.floats()[:, 1::2]):
            count = values.shape[1]
            mean = values.sum(axis=1) / max(1, count)
            squares = np.square(values - mean[:, None]).sum(axis=1)
            columns += [np.full_like(mean, count), mean, squares]
        dst.write(np.stack(columns, axis=1))


def bn_aggr(dst: View, data: View, name: str | None = None) -> None:
    checks.tiles(data)
    checks.extent("dst", dst, data.shape[0], 2)
    if data.width % 3:
        raise refusal(f"it takes triples of count, mean and count * variance, unlike {data}")
    if current_core().issue("bn_aggr", Engine.vector, [dst], [data]):
        counts, means, squares = (data.floats()[:, at::3] for at in range(3))
        count = counts.sum(axis=1)
        mean = (counts * means).sum(axis=1) / count
        variance = (squares + counts * np.square(means - mean[:, None])).sum(axis=1) / count
        dst.write(np.stack([mean, variance], axis=1))


def activation(
    dst: View,
    op: Any,
    data: View,
    bias: Operand | None = None,
    scale: Operand = 1.0,
    reduce_op: Any = None,
    reduce_res: View | None = None,
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.idle,
    name: str | None = None,
) -> None:
    checks.elementwise(dst, data)
    function = operator_name(op, operators.ACTIVATIONS)
    if reduce_op is not None:
        operator_name(reduce_op, ("add",))
    fused = FusedReduction(Engine.scalar, dst, "add", reduce_cmd, reduce_res)
    inputs = [data, *checks.columns(data, scale=scale)]
    if bias is not None:
        inputs += checks.columns(data, None, bias=bias)
        if not isinstance(bias, View):
            checks.generation(3, "a constant bias")
    if current_core().issue("activation", Engine.scalar, fused.outputs, inputs):
        gaps = Gaps()
        read = gaps.floats if fused.command is enums.reduce_cmd.idle else value_of
        values = read(data) * read(scale)
        values = values if bias is None else values + read(bias)
        values = operators.activate(function, gaps.patched(values))
        gaps.write(dst, values)
        fused.update(values)


def activation_reduce(
    dst: View,
    op: Any,
    data: View,
    reduce_op: Any,
    reduce_res: View,
    bias: Operand | None = None,
    scale: Operand = 1.0,
    name: str | None = None,
) -> None:
    activation(dst, op, data, bias, scale, reduce_op, reduce_res, enums.reduce_cmd.reset_reduce)


def exponential(
    dst: View,
    src: View,
    max_value: Operand = 0.0,
    reduce_res: View | None = None,
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.idle,
    reduce_init: Operand = 0.0,
    name: str | None = None,
) -> None:
    checks.generation(4, "this instruction")
    checks.elementwise(dst, src)
    fused = FusedReduction(Engine.vector, dst, "add", reduce_cmd, reduce_res, reduce_init)
    inputs = [src, *checks.columns(src, max_value=max_value), *fused.inputs]
    if current_core().issue("exponential", Engine.vector, fused.outputs, inputs):
        values = np.exp(src.floats() - value_of(max_value))
        dst.write(values)
        fused.update(values)
