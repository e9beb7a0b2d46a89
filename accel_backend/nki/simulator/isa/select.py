"""Selects and shuffles on the vector engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from accel_backend.nki.simulator import operators
from accel_backend.nki.simulator.core import current_core
from accel_backend.nki.simulator.dtypes import is_integer
from accel_backend.nki.simulator.errors import refusal
from accel_backend.nki.simulator.isa import checks, enums
from accel_backend.nki.simulator.isa.accumulators import FusedReduction
from accel_backend.nki.simulator.isa.checks import Operand, value_of
from accel_backend.nki.simulator.isa.gaps import Gaps
from accel_backend.nki.simulator.operators import COMPARISONS, operator_name
from accel_backend.nki.simulator.view import View
from lowering.targets.nki.chips import Engine

QUADRANT = 32
_KEEP_PARTITION = 255
_FLOAT32_MIN = float(np.finfo(np.float32).min)


def tensor_copy_predicated(
    dst: View, src: Operand, predicate: View, reverse_pred: bool = False, name: str | None = None
) -> None:
    checks.elementwise(dst, predicate)
    checks.dtype("predicate", predicate, ("uint8", "uint16", "uint32", "bool"))
    inputs = [predicate]
    if isinstance(src, View):
        checks.elementwise(dst, src)
        checks.same_dtype(dst, src)
        checks.not_both_in_psum(src, predicate)
        inputs.append(src)
    else:
        checks.constant("src", src)
    if current_core().issue("tensor_copy_predicated", Engine.vector, [dst], inputs):
        undecided, gaps = Gaps(), Gaps()
        chosen = (undecided.rows(predicate) != 0) != bool(reverse_pred)
        dst.write(gaps.rows(src) if isinstance(src, View) else gaps.floats(src), where=chosen)
        undecided.leave_in(dst)
        if gaps.mask is not None:
            dst.forget(gaps.mask & chosen)


def select_reduce(
    dst: View,
    predicate: View,
    on_true: View,
    on_false: Operand,
    reduce_res: View | None = None,
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.idle,
    reduce_op: Any = None,
    reverse_pred: bool = False,
    name: str | None = None,
) -> None:
    checks.elementwise(dst, predicate, on_true)
    checks.dtype("predicate", predicate, ("int8", "uint8", "int16", "uint16", "bool"))
    checks.not_both_in_psum(predicate, on_true)
    if on_true.dtype in ("int32", "uint32", "tfloat32"):
        raise refusal(f"on_true cannot be {on_true.dtype}")
    fused = _row_maximum(dst, reduce_op, reduce_cmd, reduce_res)
    inputs = [predicate, on_true, *checks.columns(dst, None, on_false=on_false)]
    if current_core().issue("select_reduce", Engine.vector, fused.outputs, inputs):
        chosen = (predicate.rows() != 0) != bool(reverse_pred)
        values = np.where(chosen, on_true.floats(), value_of(on_false))
        dst.write(values)
        fused.update(values)


def range_select(
    dst: View,
    on_true_tile: View,
    comp_op0: Any,
    comp_op1: Any,
    bound0: View,
    bound1: View,
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.reset_reduce,
    reduce_res: View | None = None,
    reduce_op: Any = None,
    range_start: int = 0,
    on_false_value: float = _FLOAT32_MIN,
    name: str | None = None,
) -> None:
    checks.generation(3, "this instruction")
    checks.elementwise(dst, on_true_tile)
    checks.tensors(bound0, bound1)
    if is_integer(on_true_tile.dtype):
        raise refusal(f"it takes floats, not {on_true_tile.dtype}")
    if np.float32(on_false_value) != _FLOAT32_MIN:
        raise refusal(f"on_false_value must be {_FLOAT32_MIN:.8g}, not {on_false_value}")
    first, second = operator_name(comp_op0, COMPARISONS), operator_name(comp_op1, COMPARISONS)
    fused = _row_maximum(dst, reduce_op, reduce_cmd, reduce_res)
    inputs = [on_true_tile, *checks.columns(dst, bound0=bound0, bound1=bound1)]
    if current_core().issue("range_select", Engine.vector, fused.outputs, inputs):
        positions = (np.arange(dst.width) + range_start).astype(np.float32)
        passes = operators.arithmetic(first, positions, bound0.floats())
        passes *= operators.arithmetic(second, positions, bound1.floats())
        values = np.where(passes, on_true_tile.floats(), np.float32(_FLOAT32_MIN))
        dst.write(values)
        fused.update(values)


def nc_stream_shuffle(
    dst: View, src: View, shuffle_mask: Sequence[int], name: str | None = None
) -> None:
    checks.tiles(dst, src)
    checks.same_dtype(dst, src)
    if dst.width != src.width:
        raise refusal(f"{dst} and {src} differ in their elements per partition")
    if len(shuffle_mask) != QUADRANT or not set(shuffle_mask) <= {*range(32), _KEEP_PARTITION}:
        raise refusal("shuffle_mask must hold 32 ints, each below 32 or equal to 255")
    partitions = np.arange(dst.shape[0])
    choices = np.asarray(shuffle_mask)[partitions % QUADRANT]
    moved = choices != _KEEP_PARTITION
    sources = partitions // QUADRANT * QUADRANT + choices
    if (sources[moved] >= src.shape[0]).any():
        raise refusal(f"the mask reads partition {sources[moved].max()}, outside {src}")
    if current_core().issue("nc_stream_shuffle", Engine.vector, [dst], [src]):
        gaps, picked = Gaps(), np.where(moved, sources, 0)
        values = gaps.rows(src)[picked]
        dst.write(values, where=np.repeat(moved, dst.width))
        if gaps.mask is not None:
            dst.forget(gaps.mask[picked] & moved[:, None])


def _row_maximum(
    dst: View, reduce_op: Any, command: enums.reduce_cmd, result: View | None
) -> FusedReduction:
    if reduce_op is not None:
        operator_name(reduce_op, ("maximum",))
    return FusedReduction(Engine.vector, dst, "maximum", command, result)
