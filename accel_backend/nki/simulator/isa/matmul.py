"""Instructions of the tensor engine, which reads SBUF and writes PSUM."""

from collections.abc import Sequence

import numpy as np

from accel_backend.nki.simulator.core import current_chip, current_core
from accel_backend.nki.simulator.dtypes import FLOAT8, convert
from accel_backend.nki.simulator.errors import refusal
from accel_backend.nki.simulator.isa import checks
from accel_backend.nki.simulator.isa.enums import matmul_perf_mode
from accel_backend.nki.simulator.isa.gaps import Gaps
from accel_backend.nki.simulator.memory import MATMUL_RESULT, UNWRITTEN, Buffer
from accel_backend.nki.simulator.view import View
from lowering.targets.nki.chips import PARTITIONS, Engine

_WIDE_INPUTS = ("float32", "tfloat32")
_INPUTS = (*_WIDE_INPUTS, "bfloat16", "float16", *FLOAT8)
_VECTOR_TRANSPOSE_LIMIT = 32


def nc_matmul(
    dst: View,
    stationary: View,
    moving: View,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: Sequence[int] = (),
    tile_size: Sequence[int] = (),
    perf_mode: matmul_perf_mode = matmul_perf_mode.none,
    name: str | None = None,
) -> None:
    checks.tiles(dst, stationary, moving)
    checks.within(Buffer.sbuf, stationary=stationary, moving=moving)
    checks.within(Buffer.psum, dst=dst)
    checks.member(perf_mode, matmul_perf_mode)
    _check_matmul_types(dst, stationary, moving, is_transpose)
    depth = _rows_per_partition(perf_mode, stationary, moving)
    k, m, n = stationary.shape[0], stationary.width // depth, moving.width // depth
    widest = current_chip().matmul_columns * (2 if dst.dtype == "bfloat16" else 1)
    if moving.shape[0] != k:
        raise refusal(f"{stationary} and {moving} differ on the contracted partition axis")
    if m > PARTITIONS or n > widest:
        raise refusal(f"the result can be at most [{PARTITIONS}, {widest}], not [{m}, {n}]")
    checks.extent("dst", dst, m, n)
    if (tile_position or tile_size) and not (
        len(tile_position) == len(tile_size) == 2
        and all(at % size == 0 for at, size in zip(tile_position, tile_size, strict=True))
        and k <= tile_size[0]
        and m <= tile_size[1]
    ):
        raise refusal(f"[{k}, {m}] does not fit a tile of {tile_size} at {tile_position}")
    if current_core().issue("nc_matmul", Engine.tensor, [dst], [stationary, moving]):
        gaps = Gaps()
        left = gaps.floats(stationary) if is_transpose and k == n else stationary.floats()
        product = left.reshape(-1, m).T @ moving.floats().reshape(-1, n)
        if accumulate or accumulate is None:
            product = _accumulated(dst.resolved(), product, required=bool(accumulate))
        dst.write(product, byte_state=MATMUL_RESULT)
        gaps.transpose()
        gaps.leave_in(dst)


def nc_transpose(
    dst: View, data: View, engine: Engine = Engine.unknown, name: str | None = None
) -> None:
    checks.tiles(dst, data)
    checks.same_dtype(dst, data)
    checks.extent("dst", dst, data.width, data.shape[0])
    engines = (Engine.tensor, Engine.vector)
    engine = checks.engine(engine, engines if dst.buffer is Buffer.psum else engines[::-1])
    if engine is Engine.tensor:
        checks.within(Buffer.sbuf, data=data)
        checks.within(Buffer.psum, dst=dst)
    elif max(data.shape[0], data.width) > _VECTOR_TRANSPOSE_LIMIT:
        raise refusal(f"the vector engine transposes at most 32 x 32, not {data}; use PSUM for dst")
    core = current_core()
    if core.issue("nc_transpose", engine, [dst], [data]):
        if engine is Engine.tensor and core.chip.generation == 2:
            _refuse_non_finite(data)
        gaps = Gaps()
        values = gaps.rows(data).T
        gaps.transpose()
        gaps.write(dst, values)


def _check_matmul_types(dst: View, stationary: View, moving: View, is_transpose: bool) -> None:
    checks.dtype("stationary", stationary, _INPUTS)
    checks.dtype("moving", moving, _INPUTS)
    if (stationary.dtype in _WIDE_INPUTS) != (moving.dtype in _WIDE_INPUTS):
        raise refusal(f"{stationary.dtype} cannot be multiplied with {moving.dtype}")
    results = ["float32", "bfloat16"] if current_chip().generation >= 4 else ["float32"]
    checks.dtype("dst", dst, [*results, stationary.dtype] if is_transpose else results)


def _rows_per_partition(perf_mode: matmul_perf_mode, *operands: View) -> int:
    if perf_mode is matmul_perf_mode.none:
        return 1
    checks.generation(3, "double_row")
    if any(tile.dtype not in FLOAT8 or tile.ndim < 3 or tile.shape[1] != 2 for tile in operands):
        raise refusal(f"double_row takes float8 tiles of shape [K, 2, ...], not {list(operands)}")
    return 2


def _accumulated(dst: View, product: np.ndarray, required: bool) -> np.ndarray:
    """`product` plus what PSUM holds. Unless that is `required`, a first write overwrites."""
    states = dst.states().reshape(product.shape)
    if dst.storage.placed and not required:  # a new tensor at a reused address starts from nothing
        states = states * (dst.own_writes() != 0).reshape(product.shape)
    held = convert(dst.elements(), "float32").reshape(product.shape)
    from_matmul = states == dst.state(MATMUL_RESULT)
    if from_matmul.all():
        return held + product
    written = states != UNWRITTEN
    if required and not written.all():
        raise refusal("accumulate=True adds to PSUM that was never written")
    # Left to the compiler, adding to zeros and overwriting them come to the same.
    foreign = written & ~from_matmul & (required | (held != 0))
    if foreign.any() and current_chip().generation < 4:
        raise refusal("before trn3, a matmul can add only to the result of another matmul")
    return np.where(written, held + product, product)


def _refuse_non_finite(data: View) -> None:
    if not np.isfinite(data.floats()).all():
        raise refusal("on trn1 the tensor engine corrupts a tile that holds NaN or infinity")
