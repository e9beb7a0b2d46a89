"""The structural half of `nki.language`: allocation, loops and the launch's geometry."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from accel_backend.nki.simulator.core import current_chip, current_core
from accel_backend.nki.simulator.dtypes import dtype_named
from accel_backend.nki.simulator.errors import kernel_site, refusal
from accel_backend.nki.simulator.memory import Buffer
from accel_backend.nki.simulator.registers import Register
from accel_backend.nki.simulator.team import Loop
from accel_backend.nki.simulator.tensor import DynamicSlice, Tensor, integer
from lowering.targets.nki.chips import BN_STATS_WIDTH, PARTITIONS, PSUM_BANK_BYTES, PSUM_BANKS

MAX_FREE_AXES = 4

sbuf = Buffer.sbuf
psum = Buffer.psum
shared_hbm = Buffer.shared_hbm
hbm = private_hbm = Buffer.private_hbm


class _TileSize:
    pmax = gemm_stationary_fmax = PARTITIONS
    gemm_moving_fmax = 512
    bn_stats_fmax = BN_STATS_WIDTH
    psum_fmax = psum_bank_fmax = PSUM_BANK_BYTES // 4
    psum_bank_fmax_bytes = PSUM_BANK_BYTES
    psum_num_banks = PSUM_BANKS

    @property
    def sbuf_fmax_bytes(self) -> int:
        return current_chip().sbuf_bytes

    total_available_sbuf_size = sbuf_fmax_bytes

    @property
    def sbuf_fmax(self) -> int:
        return self.sbuf_fmax_bytes // 4

    @property
    def sbuf_size_bytes(self) -> int:
        return current_chip().sbuf_total_bytes * PARTITIONS


tile_size = _TileSize()


def ndarray(
    shape: Sequence[int],
    dtype: Any,
    buffer: Buffer = sbuf,
    name: str = "",
    address: Sequence[int] | None = None,
) -> Tensor:
    if not isinstance(buffer, Buffer):
        raise refusal(f"buffer must be an object such as nl.sbuf, not {buffer!r}")
    if not isinstance(shape, (tuple, list)):
        raise refusal(f"a shape must be a tuple, not {shape!r}")
    sizes = tuple(integer(size, "a size") for size in shape)
    if min(sizes, default=1) < 1:
        raise refusal(f"every size must be positive, unlike {sizes}")
    if is_on_chip(buffer):
        if not 1 <= len(sizes) - 1 <= MAX_FREE_AXES:
            raise refusal(f"a tile has a partition axis and 1 to 4 free axes, unlike {sizes}")
        if sizes[0] > PARTITIONS:
            raise refusal(f"a tile has at most {PARTITIONS} partitions, not {sizes[0]}")
    return current_core().allocate(sizes, dtype_named(dtype), buffer, address)


def is_sbuf(buffer: Buffer) -> bool:
    return buffer is sbuf


def is_psum(buffer: Buffer) -> bool:
    return buffer is psum


def is_on_chip(buffer: Buffer) -> bool:
    return buffer is sbuf or buffer is psum


def is_hbm(buffer: Buffer) -> bool:
    return buffer is shared_hbm or buffer is private_hbm


def ds(start: int | Register | Tensor, size: int) -> slice | DynamicSlice:
    if isinstance(start, (Register, Tensor)):
        return DynamicSlice(start, size)
    if start < 0:
        raise refusal(f"the start cannot be negative, as {start} is")
    return slice(start, start + size)


def affine_range(start: int, stop: int | None = None, step: int = 1) -> range:
    return range(start) if stop is None else range(start, stop, step)


sequential_range = static_range = affine_range


def fori_loop(
    lower: int | Register, upper: int | Register, body_fun: Callable[[Register], Any], step: int = 1
) -> None:
    for index in dynamic_range(lower, upper, step):
        if body_fun(index) is not None:
            raise refusal("a loop body returns nothing; keep state in tiles allocated before")


def dynamic_range(
    start: int | Register, stop: int | Register | None = None, step: int = 1
) -> Iterator[Register]:
    core, (lower, upper) = current_core(), (0, start) if stop is None else (start, stop)
    if integer(step, "the step") < 1:
        raise refusal(f"the step must be positive, not {step}")
    if core.timeline and any(isinstance(x, Register) and x.value is None for x in (lower, upper)):
        lower, upper = 0, 1  # the trips depend on data, which an estimate lacks
    indices = range(_run_time_value(lower), _run_time_value(upper), step)
    core.loops.append(Loop(len(indices), kernel_site()))
    # Without data the last iteration stands for all: it is the one that could be out of bounds.
    for index in indices[-1:] if core.timeline else indices:
        with core.loop_iteration(times=len(indices)):
            yield Register(index, read_only=True)


def while_loop(init: Register, body_fun: Callable[[Register], Register]) -> None:
    core, condition = current_core(), init
    if core.timeline:
        raise refusal("its trip count depends on data, so its time cannot be estimated")
    loop = Loop(0, kernel_site())
    core.loops.append(loop)
    while _run_time_value(condition):
        loop.trips += 1
        with core.loop_iteration():
            condition = body_fun(condition)


def _run_time_value(bound: int | Register) -> int:
    if not isinstance(bound, Register):
        return integer(bound, "a loop's bound or condition")
    if bound.value is None:
        raise refusal("the register was never written")
    return bound.value


def program_id(axis: int = 0) -> int:
    return current_core().program_id if axis == 0 else 0


def num_programs(axes: int | Sequence[int] | None = 0) -> int:
    spans_cores = axes is None or (axes == 0 if isinstance(axes, int) else 0 in axes)
    return current_core().team.size if spans_cores else 1


def program_ndim() -> int:
    return int(current_core().team.size > 1)


def no_reorder() -> AbstractContextManager[None]:
    """A scheduling hint, which has no effect on values."""
    return nullcontext()
