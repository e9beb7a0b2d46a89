"""Instructions of the GpSimd engine, which works in SBUF only."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from accel_backend.nki.simulator import operators
from accel_backend.nki.simulator.core import current_core
from accel_backend.nki.simulator.dtypes import INTEGERS, is_integer, saturate
from accel_backend.nki.simulator.errors import refusal
from accel_backend.nki.simulator.isa import checks
from accel_backend.nki.simulator.layout import reach
from accel_backend.nki.simulator.operators import COMPARISONS, operator_name
from accel_backend.nki.simulator.tensor import Tensor, integer
from accel_backend.nki.simulator.view import View
from lowering.targets.nki.chips import Engine

Pattern = Sequence[Sequence[int]]

_GROUP = 16  # the partitions that one GpSimd core serves


def iota(
    dst: View,
    pattern: Pattern,
    offset: int = 0,
    channel_multiplier: int = 0,
    name: str | None = None,
) -> None:
    _check_tiles(dst)
    _check_pattern(dst, pattern, offset, channel_multiplier)
    if current_core().issue("iota", Engine.gpsimd, [dst], []):
        values = _affine(dst, pattern, offset, channel_multiplier)
        dst.write(saturate(values, dst.dtype) if is_integer(dst.dtype) else values)


def affine_select(
    dst: View,
    pattern: Pattern,
    channel_multiplier: int,
    on_true_tile: View,
    on_false_value: float,
    cmp_op: Any = None,
    offset: int = 0,
    name: str | None = None,
) -> None:
    _check_tiles(dst, on_true_tile)
    checks.same_extent(dst, on_true_tile)
    checks.constant("on_false_value", on_false_value)
    _check_pattern(dst, pattern, offset, channel_multiplier)
    comparison = "equal" if cmp_op is None else operator_name(cmp_op, COMPARISONS)
    if current_core().issue("affine_select", Engine.gpsimd, [dst], [on_true_tile]):
        keep = getattr(np, comparison)(_affine(dst, pattern, offset, channel_multiplier), 0)
        dst.write(np.where(keep, on_true_tile.floats(), np.float32(on_false_value)))


def tensor_partition_reduce(dst: View, op: Any, data: View, name: str | None = None) -> None:
    _check_tiles(dst, data)
    checks.extent("dst", dst, 1, data.width)
    operator = operator_name(op, ("add", "average", "maximum", "bitwise_or", "bitwise_and"))
    on_bits = operator in operators.BITWISE
    if on_bits:
        checks.dtype("data", data, INTEGERS)
        checks.same_dtype(dst, data)
    if current_core().issue("tensor_partition_reduce", Engine.gpsimd, [dst], [data]):
        columns = (data.rows() if on_bits else data.floats()).T
        average = operator == "average"
        dst.write(columns.mean(axis=1) if average else operators.reduce_rows(operator, columns))


def nc_n_gather(dst: View, data: View, indices: View, name: str | None = None) -> None:
    _check_tiles(dst, data, indices)
    checks.same_extent(dst, indices)
    checks.same_dtype(dst, data)
    checks.dtype("indices", indices, ("uint32",))
    if data.shape[0] != dst.shape[0]:
        raise refusal(f"{data} and {dst} differ in their partitions")
    if current_core().issue("nc_n_gather", Engine.gpsimd, [dst], [data, indices]):
        _gather(dst, data, indices.rows())


def local_gather(
    dst: View,
    src_buffer: View,
    index: View,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
    name: str | None = None,
) -> None:
    _check_tiles(dst, src_buffer, index)
    _check_groups(dst, src_buffer, index)
    checks.same_dtype(dst, src_buffer)
    checks.dtype("index", index, ("uint16",))
    count = _GROUP * index.width if num_valid_indices is None else num_valid_indices
    if count > min(4096, _GROUP * index.width):
        raise refusal(f"it takes at most 4096 indices, all held by {index}, not {count}")
    if num_elem_per_idx not in (1, 2, 4, 8, 16, 32):
        raise refusal(f"num_elem_per_idx must be a power of 2 up to 32, not {num_elem_per_idx}")
    checks.extent("dst", dst, index.shape[0], count * num_elem_per_idx)
    if current_core().issue("local_gather", Engine.gpsimd, [dst], [src_buffer, index]):
        starts = _unfold(index.rows())[:, :count, None].astype(np.int64) * num_elem_per_idx
        positions = (starts + np.arange(num_elem_per_idx)).reshape(len(starts), -1)
        _gather(dst, src_buffer, np.repeat(positions, _GROUP, axis=0))


def topk(val_dst: View, idx_dst: View, src: View, n: int, name: str | None = None) -> None:
    checks.generation(3, "this instruction")
    _check_tiles(val_dst, idx_dst, src)
    _check_groups(val_dst, idx_dst, src)
    checks.same_extent(val_dst, idx_dst)
    checks.dtype("src", src, ("bfloat16",))
    checks.same_dtype(val_dst, src)
    checks.dtype("idx_dst", idx_dst, ("uint32",))
    k = val_dst.width
    if not 8 <= n < 65536 or n > _GROUP * src.width or k > min(n, 32767):
        raise refusal(f"it needs 8 <= n < 65,536, k <= n and k < 32,768; got n={n}, k={k}, {src}")
    if not current_core().issue("topk", Engine.gpsimd, [val_dst, idx_dst], [src], n):
        return
    rows = _unfold(src.floats())[:, :n]
    operators.refuse_nan(rows, "the data")
    ascending = np.argsort(-rows, axis=1, kind="stable")[:, :k][:, ::-1]
    filled = _fold(np.ones(ascending.shape, np.bool_), k)
    val_dst.write(_fold(np.take_along_axis(rows, ascending, axis=1), k), where=filled)
    idx_dst.write(_fold(ascending.astype(np.uint32), k), where=filled)


def nonzero_with_count(
    dst: Tensor, src: Tensor, index_offset: int = 0, padding_val: int = -1, name: str | None = None
) -> None:
    checks.generation(3, "this instruction")
    _check_tiles(dst, src)
    checks.extent("dst", dst, src.shape[0], src.width + 1)
    checks.dtype("src", src, ("float32", "int32"))
    checks.dtype("dst", dst, ("int32",))
    if current_core().issue("nonzero_with_count", Engine.gpsimd, [dst], [src]):
        for partition in range(0, src.shape[0], _GROUP):  # each core sees only its first
            found = np.flatnonzero(src[partition].rows()) + index_offset
            padding = np.full(src.width - len(found), padding_val)
            dst[partition].write(np.concatenate([found, padding, [len(found)]]).astype(np.int32))


def _check_tiles(*tiles: View) -> None:
    checks.tiles(*tiles, free_axes=4)
    checks.engine(Engine.gpsimd, (Engine.gpsimd,), *tiles)


def _check_groups(*tiles: View) -> None:
    if any(tile.shape[0] % _GROUP or tile.shape[0] != tiles[0].shape[0] for tile in tiles):
        raise refusal(f"operands need the same partitions, a multiple of 16, unlike {list(tiles)}")


def _check_pattern(dst: View, pattern: Pattern, offset: int, channel_multiplier: int) -> None:
    steps = [integer(step, "a step") for step, _ in pattern]
    counts = [integer(count, "a count") for _, count in pattern]
    if len(counts) > 4 or math.prod(counts) != dst.width:
        raise refusal(f"the pattern needs up to 4 counts whose product is {dst.width}: {pattern}")
    multiplier = integer(channel_multiplier, "channel_multiplier")
    low, high = reach([dst.shape[0], *counts], [multiplier, *steps])
    if integer(offset, "offset") + low < -(2**31) or offset + high >= 2**31:
        raise refusal("the pattern's values overflow int32")


def _affine(dst: View, pattern: Pattern, offset: int, channel_multiplier: int) -> np.ndarray:
    values = offset + channel_multiplier * np.arange(dst.shape[0], dtype=np.int64)
    for step, count in pattern:
        values = values[..., None] + step * np.arange(count)
    return values.reshape(dst.shape[0], -1)


def _gather(dst: View, data: View, positions: np.ndarray) -> None:
    """Pick from each row. Picking a gap leaves one."""
    if positions.max() >= data.width:
        raise refusal(f"the index {positions.max()} is outside {data}")
    data = data.resolved()
    at = (np.arange(data.shape[0])[:, None], *np.unravel_index(positions, data.shape[1:]))
    unwritten = data.unwritten()
    if unwritten is not None and unwritten[at].all():
        raise refusal(f"it picks only elements of {data} that were never written")
    dst.write(data.elements()[at])
    if unwritten is not None:
        dst.forget(unwritten[at])


def _unfold(tile: np.ndarray) -> np.ndarray:
    """One row from each 16 partitions: its element i is in partition i % 16, column i // 16."""
    groups = len(tile) // _GROUP
    return tile.reshape(groups, _GROUP, -1).transpose(0, 2, 1).reshape(groups, -1)


def _fold(rows: np.ndarray, width: int) -> np.ndarray:
    padded = np.pad(rows, ((0, 0), (0, _GROUP * width - rows.shape[1])))
    return padded.reshape(len(rows), width, _GROUP).transpose(0, 2, 1).reshape(-1, width)
