"""The functions of `nki.language` that return a tile, written with instructions.

The elementwise ones double as the `op` arguments of instructions.
"""

import builtins
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from accel_backend.nki.simulator import operators
from accel_backend.nki.simulator.core import current_core
from accel_backend.nki.simulator.dtypes import is_integer
from accel_backend.nki.simulator.errors import refusal
from accel_backend.nki.simulator.isa import dma, elementwise, gpsimd, reductions, select
from accel_backend.nki.simulator.isa import matmul as tensor_engine
from accel_backend.nki.simulator.language import is_on_chip, ndarray, psum, sbuf
from accel_backend.nki.simulator.memory import Buffer
from accel_backend.nki.simulator.tensor import Tensor

Axis = int | Sequence[int]


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__code__ = function.__code__.replace(co_name=name)  # errors quote this one
    return function


def _binary(name: str) -> Callable[..., Tensor]:
    def apply(x: Tensor | float, y: Tensor | float, dtype: Any = None) -> Tensor:
        tiles = [operand for operand in (x, y) if isinstance(operand, Tensor)]
        if not tiles:
            raise refusal("one operand must be a tile")
        widest = builtins.max(tiles, key=lambda tile: (not is_integer(tile.dtype), tile.itemsize))
        shape = builtins.max(tiles, key=lambda tile: tile.size).shape
        result = ndarray(shape, dtype or widest.dtype)
        if len(tiles) == 2:
            left, right = (_stretched(tile, shape) for tile in tiles)
            elementwise.tensor_tensor(result, left, right, OPERATORS[name])
        else:
            reverse = tiles[0] is y
            elementwise.tensor_scalar(
                result, tiles[0], OPERATORS[name], x if reverse else y, reverse
            )
        return result

    return _named(name, apply)


def _activation(name: str) -> Callable[..., Tensor]:
    def apply(x: Tensor, dtype: Any = None) -> Tensor:
        result = ndarray(x.shape, dtype or x.dtype)
        if name == "copy":
            elementwise.tensor_copy(result, x)
        elif name == "reciprocal":
            elementwise.reciprocal(result, x)
        else:
            reductions.activation(result, OPERATORS[name], x)
        return result

    return _named(name, apply)


def _reduction(name: str, combine: str) -> Callable[..., Tensor]:
    def apply(x: Tensor, axis: Axis, dtype: Any = None, keepdims: bool = False) -> Tensor:
        axes = [dim % x.ndim for dim in ([axis] if isinstance(axis, int) else axis)]
        kept = x.shape[: x.ndim - len(axes)]
        rank = x.ndim if keepdims else builtins.max(2, len(kept))
        result = ndarray(kept + (1,) * (rank - len(kept)), dtype or x.dtype)
        reductions.tensor_reduce(result, OPERATORS[combine], x, axes)
        return result

    return _named(name, apply)


def _operator_only(name: str) -> Callable[..., Tensor]:
    def apply(*operands: Any, dtype: Any = None) -> Tensor:
        raise refusal("the chip has no instruction for it")

    return _named(name, apply)


OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{name: _binary(name) for name in operators.BINARY},
    **{name: _activation(name) for name in operators.ACTIVATIONS},
    **{name: _operator_only(name) for name in ("average", "divide", "mod", "cos", "floor")},
    "sum": _reduction("sum", "add"),
    "prod": _reduction("prod", "multiply"),
    "max": _reduction("max", "maximum"),
    "min": _reduction("min", "minimum"),
}


def _stretched(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` repeated to fill `shape`; along free axes, as a view."""
    while x.ndim < len(shape):
        x = x.expand_dim(1)
    if x.shape[0] == 1 < shape[0]:
        rows = ndarray((shape[0], *x.shape[1:]), x.dtype)
        for start in range(0, shape[0], select.QUADRANT):
            quadrant = rows[start : builtins.min(start + select.QUADRANT, shape[0])]
            select.nc_stream_shuffle(quadrant, x, [0] * select.QUADRANT)
        x = rows
    for dim in range(1, x.ndim):
        if x.shape[dim] != shape[dim]:
            x = x.broadcast(dim, shape[dim])
    return x


def load(src: Tensor, dtype: Any = None) -> Tensor:
    tile = ndarray((*src.shape, 1) if src.ndim == 1 else src.shape, dtype or src.dtype)
    dma.dma_copy(tile, src)
    return tile


def load_transpose2d(src: Tensor, dtype: Any = None) -> Tensor:
    return load(src.permute((1, 0)), dtype)


def store(dst: Tensor, value: Tensor) -> None:
    dma.dma_copy(dst, OPERATORS["copy"](value) if value.buffer is psum else value)


def full(
    shape: Sequence[int], fill_value: float, dtype: Any, buffer: Buffer = sbuf, name: str = ""
) -> Tensor:
    tile = ndarray(shape, dtype, buffer)
    elementwise.memset(tile, fill_value)
    return tile


def zeros(shape: Sequence[int], dtype: Any, buffer: Buffer = sbuf, name: str = "") -> Tensor:
    return full(shape, 0, dtype, buffer)


def ones(shape: Sequence[int], dtype: Any, buffer: Buffer = sbuf, name: str = "") -> Tensor:
    return full(shape, 1, dtype, buffer)


def zeros_like(
    x: Tensor, dtype: Any = None, buffer: Buffer | None = None, name: str = ""
) -> Tensor:
    return zeros(x.shape, dtype or x.dtype, buffer or (x.buffer if is_on_chip(x.buffer) else sbuf))


def empty_like(
    x: Tensor, dtype: Any = None, buffer: Buffer | None = None, name: str = ""
) -> Tensor:
    return ndarray(x.shape, dtype or x.dtype, buffer or x.buffer)


def shared_constant(constant: np.ndarray | str, dtype: Any = None) -> Tensor:
    values = np.load(constant) if isinstance(constant, str) else np.asarray(constant)
    tensor = ndarray(values.shape, dtype or values.dtype, Buffer.private_hbm)
    if not current_core().timeline:
        tensor.write(values)
    return tensor


def shared_identity_matrix(n: int, dtype: Any = "uint8", dst: Tensor | None = None) -> Tensor:
    tile = ndarray((n, n), dtype) if dst is None else dst
    dma.dma_copy(tile, shared_constant(np.eye(n, dtype=np.float32), tile.dtype))
    return tile


def expand_dims(x: Tensor, axis: int) -> Tensor:
    return x.expand_dim(axis % (x.ndim + 1))


def broadcast_to(x: Tensor, shape: Sequence[int], dtype: Any = None) -> Tensor:
    return OPERATORS["copy"](_stretched(x, shape), dtype)


def negative(x: Tensor, dtype: Any = None) -> Tensor:
    return OPERATORS["multiply"](x, -1, dtype)


def mean(x: Tensor, axis: Axis, dtype: Any = None, keepdims: bool = False) -> Tensor:
    total = OPERATORS["sum"](x, axis, "float32", keepdims)
    return OPERATORS["multiply"](total, total.size / x.size, dtype or x.dtype)


def softmax(x: Tensor, axis: Axis = -1, dtype: Any = None) -> Tensor:
    largest = OPERATORS["max"](x, axis, keepdims=True)
    weights = OPERATORS["exp"](OPERATORS["subtract"](x, largest, "float32"))
    scale = OPERATORS["reciprocal"](OPERATORS["sum"](weights, axis, keepdims=True))
    return OPERATORS["multiply"](weights, scale, dtype or x.dtype)


def where(condition: Tensor, x: Tensor | float, y: Tensor | float, dtype: Any = None) -> Tensor:
    dtype = dtype or next((side.dtype for side in (x, y) if isinstance(side, Tensor)), "float32")
    chosen, result = (
        broadcast_to(side, condition.shape, dtype)
        if isinstance(side, Tensor)
        else full(condition.shape, side, dtype)
        for side in (x, y)
    )
    select.tensor_copy_predicated(result, chosen, OPERATORS["not_equal"](condition, 0, "uint8"))
    return result


def transpose(x: Tensor, dtype: Any = None) -> Tensor:
    result = ndarray((x.width, x.shape[0]), x.dtype, psum)
    tensor_engine.nc_transpose(result, x)
    return OPERATORS["copy"](result, dtype)


def matmul(x: Tensor, y: Tensor, transpose_x: bool = False) -> Tensor:
    stationary = x if transpose_x else transpose(x)
    result = ndarray((stationary.width, y.width), "float32", psum)
    tensor_engine.nc_matmul(result, stationary, y, accumulate=False)
    return result


def gather_flattened(data: Tensor, indices: Tensor, axis: int = 0, dtype: Any = None) -> Tensor:
    result = ndarray(indices.shape, data.dtype)
    gpsimd.nc_n_gather(result, data, indices)
    return result if dtype is None else OPERATORS["copy"](result, dtype)


def device_print(print_prefix: str, tensor: Tensor) -> None:
    if not current_core().timeline:
        print(print_prefix, tensor.read())
