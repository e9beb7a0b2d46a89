"""Copies and arithmetic, element by element."""

from typing import Any

import numpy as np

from accel_backend.nki.simulator import operators
from accel_backend.nki.simulator.core import current_core
from accel_backend.nki.simulator.dtypes import INTEGERS, STORED_AS, is_integer, saturate
from accel_backend.nki.simulator.errors import refusal
from accel_backend.nki.simulator.isa import checks
from accel_backend.nki.simulator.isa.checks import Operand, value_of
from accel_backend.nki.simulator.isa.gaps import Gaps
from accel_backend.nki.simulator.memory import Buffer
from accel_backend.nki.simulator.operators import ARITHMETIC, BINARY, BITWISE, operator_name
from accel_backend.nki.simulator.view import View
from lowering.targets.nki.chips import Engine

_SCALAR_ENGINE_SEQUENCES = (["multiply"], ["add"], ["multiply", "add"])


def tensor_copy(
    dst: View, src: View, engine: Engine = Engine.unknown, name: str | None = None
) -> None:
    checks.elementwise(dst, src, free_axes=4)
    engine = checks.engine(engine, (Engine.vector, Engine.scalar, Engine.gpsimd), dst, src)
    if engine is Engine.scalar:
        checks.generation(3, "a copy on the scalar engine")
    if current_core().issue("tensor_copy", engine, [dst], [src]):
        gaps = Gaps()
        gaps.write(dst, gaps.rows(src))


def memset(
    dst: View, value: float, engine: Engine = Engine.unknown, name: str | None = None
) -> None:
    checks.tiles(dst, free_axes=4)
    checks.constant("value", value)
    engine = checks.engine(engine, (Engine.vector, Engine.gpsimd), dst)
    if is_integer(dst.dtype) and not isinstance(value, (int, np.integer)):
        raise refusal(f"a tile of {dst.dtype} needs an int value, not {value!r}")
    if current_core().issue("memset", engine, [dst], []):
        exact = STORED_AS[dst.dtype].kind in "iu"
        dst.write(np.asarray(value).astype(STORED_AS[dst.dtype] if exact else np.float32))


def tensor_tensor(
    dst: View,
    data1: View,
    data2: View,
    op: Any,
    engine: Engine = Engine.unknown,
    name: str | None = None,
) -> None:
    tiles = (dst, data1, data2)
    checks.elementwise(*tiles)
    checks.not_both_in_psum(data1, data2)
    operator = operator_name(op, BINARY)
    integers = all(t.dtype in ("int32", "uint32") and t.buffer is Buffer.sbuf for t in tiles)
    engines: tuple[Engine, ...] = (Engine.vector, Engine.gpsimd)
    if operator in BITWISE:
        _check_bitwise(*tiles)
        engines = (Engine.vector,)
    elif operator == "power":
        engines = (Engine.gpsimd,)
    elif integers:
        engines = (Engine.gpsimd, Engine.vector)
    engine = checks.engine(engine, engines, *tiles)
    if not current_core().issue("tensor_tensor", engine, [dst], [data1, data2], operator):
        return
    gaps = Gaps()
    if operator in BITWISE:
        values = operators.bitwise(operator, gaps.rows(data1), gaps.rows(data2))
        values = values.view(STORED_AS[dst.dtype])
    elif integers and engine is Engine.gpsimd:
        values = _exact(operator, gaps.rows(data1), gaps.rows(data2), dst.dtype)
    else:
        values = operators.arithmetic(operator, gaps.floats(data1), gaps.floats(data2))
    gaps.write(dst, values)


def tensor_scalar(
    dst: View,
    data: View,
    op0: Any,
    operand0: Any,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Any = None,
    reverse1: bool = False,
    engine: Engine = Engine.unknown,
    name: str | None = None,
) -> None:
    checks.elementwise(dst, data, free_axes=4)
    if getattr(op0, "__name__", "") == "rsqrt" and op1 is None:
        engine = checks.engine(engine, (Engine.gpsimd,), dst, data)
        if current_core().issue("tensor_scalar", engine, [dst], [data]):
            dst.write(1 / np.sqrt(data.floats()))
        return
    allowed = [operator for operator in BINARY if operator != "power"]
    steps = [(operator_name(op0, allowed), operand0, reverse0)]
    operands = {"operand0": operand0}
    if op1 is not None:
        steps.append((operator_name(op1, allowed), operand1, reverse1))
        operands["operand1"] = operand1
    names = [operator for operator, _, _ in steps]
    on_bits = names[0] in BITWISE
    if on_bits != (names[-1] in BITWISE):
        raise refusal(f"it cannot mix a bitwise and an arithmetic operator: {names}")
    columns = checks.columns(data, INTEGERS if on_bits else ("float32",), **operands)
    if on_bits:
        _check_bitwise(dst, data, *columns)
        if any(isinstance(operand, float) for operand in operands.values()):
            raise refusal("a bitwise operator needs an int operand")
    on_scalar = names in _SCALAR_ENGINE_SEQUENCES
    engine = checks.engine(engine, (Engine.vector, Engine.scalar)[: 1 + on_scalar])
    if not current_core().issue("tensor_scalar", engine, [dst], [data, *columns]):
        return
    gaps = Gaps()
    values = gaps.rows(data) if on_bits else gaps.floats(data)
    for operator, operand, reverse in steps:
        if on_bits:
            bits = gaps.rows(operand) if isinstance(operand, View) else operand
            values = operators.bitwise(operator, values, bits, reverse).view(STORED_AS[dst.dtype])
        else:
            values = operators.arithmetic(operator, values, gaps.floats(operand), reverse)
    gaps.write(dst, values)


def scalar_tensor_tensor(
    dst: View,
    data: View,
    op0: Any,
    operand0: Operand,
    op1: Any,
    operand1: View,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
) -> None:
    checks.elementwise(dst, data, operand1)
    checks.not_both_in_psum(data, operand1)
    first, second = operator_name(op0, ARITHMETIC), operator_name(op1, ARITHMETIC)
    inputs = [data, operand1, *checks.columns(data, None, operand0=operand0)]
    if current_core().issue("scalar_tensor_tensor", Engine.vector, [dst], inputs):
        gaps = Gaps()
        values = operators.arithmetic(first, gaps.floats(data), gaps.floats(operand0), reverse0)
        gaps.write(dst, operators.arithmetic(second, values, gaps.floats(operand1), reverse1))


def tensor_tensor_scan(
    dst: View,
    data0: View,
    data1: View,
    initial: Operand,
    op0: Any,
    op1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
) -> None:
    checks.elementwise(dst, data0, data1)
    checks.not_both_in_psum(data0, data1)
    first, second = operator_name(op0, ARITHMETIC), operator_name(op1, ARITHMETIC)
    inputs = [data0, data1, *checks.columns(data0, None, initial=initial)]
    if current_core().issue("tensor_tensor_scan", Engine.vector, [dst], inputs):
        state, history = np.ravel(value_of(initial)), []
        for left, right in zip(data0.floats().T, data1.floats().T, strict=True):
            state = operators.arithmetic(first, left, state, reverse0)
            state = operators.arithmetic(second, state, right, reverse1)
            history.append(state)
        dst.write(np.stack(history, axis=1))


def reciprocal(dst: View, data: View, name: str | None = None) -> None:
    checks.elementwise(dst, data)
    if current_core().issue("reciprocal", Engine.vector, [dst], [data]):
        gaps = Gaps()
        gaps.write(dst, 1 / gaps.floats(data))


def _check_bitwise(*tiles: View) -> None:
    if any(not is_integer(tile.dtype) or tile.itemsize != tiles[0].itemsize for tile in tiles):
        raise refusal(f"a bitwise operator needs integer tiles of one size, unlike {list(tiles)}")


def _exact(operator: str, left: np.ndarray, right: np.ndarray, dtype: str) -> np.ndarray:
    """Integer arithmetic as GpSimd does it. float64 is exact for every result that fits."""
    result = getattr(np, operator)(left.astype(np.float64), right.astype(np.float64))
    stored = saturate(result.astype(np.float64), dtype)
    if (stored != result).any():
        raise refusal(f"{operator} overflows {dtype}, with a result that is undocumented")
    return stored
