"""Rules that many instructions share."""

from collections.abc import Collection
from enum import Enum
from typing import Any, TypeVar

import numpy as np

from accel_backend.nki.simulator.core import current_chip
from accel_backend.nki.simulator.errors import refusal
from accel_backend.nki.simulator.layout import merged_axes
from accel_backend.nki.simulator.memory import Buffer
from accel_backend.nki.simulator.view import View
from lowering.targets.nki.chips import CHIPS, Engine

Operand = View | float
E = TypeVar("E", bound=Enum)

_MAX_WIDTH = {Buffer.sbuf: 65536, Buffer.psum: 4096}
_MAX_STRIDE = 2**15 - 1


def tensors(*operands: Any) -> None:
    for operand in operands:
        if not isinstance(operand, View):
            raise refusal(f"expected a tensor, not {type(operand).__name__}")


def tiles(*operands: View, free_axes: int = 3) -> None:
    """Check that a compute engine can address the operands."""
    tensors(*operands)
    for tile in operands:
        if not tile.storage.on_chip:
            raise refusal(f"only DMA reaches HBM, so it cannot take {tile}")
        count, start = tile.shape[0], tile.first_partition
        if count > 1 and tile.strides[0] != tile.row_length:
            raise refusal("a compute engine needs consecutive partitions, without a step")
        alignment = 32 if count <= 32 else 64 if count <= 64 else 128
        if start % alignment:
            raise refusal(
                f"{count} partitions must start at a multiple of {alignment}, not at {start}; "
                "only DMA starts anywhere"
            )
        if tile.width > _MAX_WIDTH[tile.buffer]:
            raise refusal(f"{tile} has over {_MAX_WIDTH[tile.buffer]} elements per partition")
        if len(tile.shape) > 2 or tile.strides[1] != 1:
            axes = merged_axes(tile.shape[1:], tile.strides[1:])
            if len(axes) > free_axes:
                raise refusal(f"it takes at most {free_axes} free axes, unlike {tile}")
            if any(abs(stride) > _MAX_STRIDE for _, stride in axes):
                raise refusal(f"the strides {tile.strides[1:]} do not fit in 16 bits")


def same_extent(first: View, *others: View) -> None:
    for other in others:
        if other.shape[0] != first.shape[0] or other.width != first.width:
            raise refusal(
                f"operands need equal partitions and elements per partition: {first} and {other}"
            )


def elementwise(*operands: View, free_axes: int = 3) -> None:
    tiles(*operands, free_axes=free_axes)
    same_extent(*operands)


def extent(role: str, tile: View, partitions: int, width: int) -> None:
    tiles(tile)
    if tile.shape[0] != partitions or tile.width != width:
        raise refusal(f"{role} must have shape [{partitions}, {width}], unlike {tile}")


def columns(
    data: View, dtypes: Collection[str] | None = ("float32",), **operands: Any
) -> list[View]:
    """Check operands that are a constant or one value per partition; return the tiles."""
    found = []
    for role, operand in operands.items():
        if isinstance(operand, View):
            extent(role, operand, data.shape[0], 1)
            if dtypes is not None:
                dtype(role, operand, dtypes)
            found.append(operand)
        else:
            constant(role, operand)
    return found


def constant(role: str, value: Any) -> None:
    if not isinstance(value, (int, float, np.number)):
        raise refusal(f"{role} must be a number, not {type(value).__name__}")
    if isinstance(value, int) and not -(2**31) <= value < 2**32:
        raise refusal(f"{role} does not fit in 32 bits: {value}")


def value_of(operand: Operand) -> Any:
    """A constant or a column, in float32."""
    return operand.floats() if isinstance(operand, View) else np.float32(operand)


def dtype(role: str, tile: View, allowed: Collection[str]) -> None:
    if tile.dtype not in allowed:
        raise refusal(f"{role} must be {' or '.join(allowed)}, not {tile.dtype}")


def same_dtype(first: View, second: View) -> None:
    if first.dtype != second.dtype:
        raise refusal(f"it does not convert, so {first} and {second} need the same type")


def within(buffer: Buffer, **operands: View) -> None:
    for role, tile in operands.items():
        if tile.buffer is not buffer:
            raise refusal(f"{role} must be in {buffer.name.upper()}, unlike {tile}")


def not_both_in_psum(first: View, second: View) -> None:
    if first.buffer is second.buffer is Buffer.psum:
        raise refusal("at most one of its two inputs can be in PSUM")


def member(value: Any, enumeration: type[E]) -> E:
    """AWS's library also names a member by its number."""
    if type(value) is int and value in {each.value for each in enumeration}:
        return enumeration(value)
    if not isinstance(value, enumeration):
        raise refusal(f"expected a member of nisa.{enumeration.__name__.lower()}, not {value!r}")
    return value


def engine(requested: Engine, allowed: tuple[Engine, ...], *operands: View) -> Engine:
    """The engine that runs an instruction; by default, the first that is allowed."""
    requested = member(requested, Engine)
    chosen = allowed[0] if requested is Engine.unknown else requested
    if chosen not in allowed:
        names = " or ".join(option.name for option in allowed)
        raise refusal(f"here it runs on the {names} engine, not on {chosen.name}")
    if chosen is Engine.gpsimd and any(tile.buffer is Buffer.psum for tile in operands):
        raise refusal("the gpsimd engine cannot reach PSUM")
    return chosen


def generation(first: int, feature: str) -> None:
    chip = current_chip()
    if chip.generation < first:
        needed = next(name for name in CHIPS if CHIPS[name].generation == first)
        raise refusal(f"{feature} needs {needed} or later, not {chip.name}")
