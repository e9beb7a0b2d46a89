"""Registers, and communication between the two cores."""

from collections.abc import Sequence

import numpy as np

from accel_backend.nki.simulator.core import current_chip, current_core
from accel_backend.nki.simulator.errors import refusal
from accel_backend.nki.simulator.isa import checks, enums
from accel_backend.nki.simulator.isa.gaps import Gaps
from accel_backend.nki.simulator.memory import Buffer, Memory
from accel_backend.nki.simulator.registers import Register
from accel_backend.nki.simulator.view import View
from lowering.targets.nki import costs
from lowering.targets.nki.chips import Engine


def get_nc_version() -> enums.nc_version:
    return enums.nc_version(current_chip().generation)


def register_alloc(x: int | None = None) -> Register:
    return Register(x)


def register_move(dst: Register, src: Register | int) -> None:
    _check_writable(dst)
    dst.value = src.value if isinstance(src, Register) else src


def register_load(dst: Register, src: View) -> None:
    _check_writable(dst)
    _check_word(src)
    computed = current_core().issue("register_load", Engine.sync, [], [src])
    dst.value = src.read().item() if computed else None


def register_store(dst: View, src: Register) -> None:
    _check_word(dst)
    if current_core().issue("register_store", Engine.sync, [dst], []):
        if src.value is None:
            raise refusal("the register was never written")
        dst.write(np.asarray(src.value).astype(dst.dtype))


def sendrecv(
    src: View,
    dst: View,
    send_to_rank: int,
    recv_from_rank: int,
    pipe_id: int,
    dma_engine: enums.dma_engine = enums.dma_engine.dma,
    name: str | None = None,
) -> None:
    checks.generation(3, "this instruction")
    checks.tensors(src, dst)
    checks.within(Buffer.sbuf, src=src, dst=dst)
    checks.same_extent(dst, src)
    checks.same_dtype(dst, src)
    core = current_core()
    if core.issue("sendrecv", Engine.dma, [dst], [src]):
        gaps = Gaps()
        core.team.send(core.program_id, send_to_rank, pipe_id, (gaps, gaps.rows(src).copy()))
        gaps, values = core.team.receive(recv_from_rank, core.program_id, pipe_id)
        gaps.write(dst, values)


def core_barrier(
    data: View, cores: int | Sequence[int], engine: Engine = Engine.gpsimd, name: str | None = None
) -> None:
    checks.generation(3, "this instruction")
    checks.tensors(data)
    core = current_core()
    if core.timeline:
        core.timeline.barrier(costs.BARRIER_SECONDS * (core.team.size > 1))
        return
    memory = data.memory
    written_so_far = Memory(memory.data)
    written_so_far.learn_writes_of(memory)
    # On one core there is nobody to wait for, and AWS's kernels call it all the same.
    for other in set(np.ravel(cores).tolist()) & set(range(core.team.size)) - {core.program_id}:
        core.team.send(core.program_id, other, "barrier", written_so_far)
        theirs = core.team.receive(other, core.program_id, "barrier")
        if data.buffer is Buffer.shared_hbm:  # anything else is each core's own
            memory.learn_writes_of(theirs)


def _check_writable(register: Register) -> None:
    if register.read_only:
        raise refusal("a loop's index is read-only")


def _check_word(tensor: View) -> None:
    checks.tensors(tensor)
    checks.dtype("the tensor", tensor, ("int32", "uint32"))
    if tensor.size != 1 or tensor.buffer is Buffer.psum:
        raise refusal(f"a register holds one element of SBUF or HBM, not {tensor}")
