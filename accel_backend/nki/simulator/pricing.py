"""Applies the cost model's formulas to the operands of an instruction."""

from collections.abc import Sequence
from typing import NamedTuple

from accel_backend.nki.simulator.layout import merged_axes
from accel_backend.nki.simulator.memory import Buffer
from accel_backend.nki.simulator.timeline import Stage
from accel_backend.nki.simulator.view import View
from lowering.targets.nki import costs
from lowering.targets.nki.chips import PARTITIONS, Chip, Engine


class Instruction(NamedTuple):
    name: str
    engine: Engine
    outputs: Sequence[View]
    inputs: Sequence[View]
    detail: str | int | None = None  # the operator, mode or count that the cost depends on


def stages(chip: Chip, instruction: Instruction) -> list[Stage]:
    engine = instruction.engine
    if engine is Engine.dma:
        return _dma_stages(chip, instruction)
    cycles = 0 if engine is Engine.sync else _cycles(chip, instruction)
    seconds = costs.seconds(chip, engine, cycles)
    if engine is Engine.tensor:  # its formulas are for instructions that run back to back
        return [Stage(engine, seconds)]
    delay = costs.RESULT_LATENCY_CYCLES / chip.hertz(engine)
    # On trn1 the vector engine shares its SBUF port with GpSimd and its PSUM port with Scalar.
    if chip.generation == 2 and (engine is Engine.gpsimd or _any_in_psum(instruction.inputs)):
        engine = Engine.vector
    return [Stage(engine, seconds, delay)]


def _cycles(chip: Chip, instruction: Instruction) -> float:
    name, engine, outputs, inputs, detail = instruction
    dst = outputs[0]
    n = max(view.width for view in (dst, *inputs))
    readout = costs.REDUCTION_READOUT_CYCLES * (len(outputs) - 1)
    match name:
        case "nc_matmul":
            float32 = inputs[0].dtype == "float32"
            return costs.matmul_cycles(dst.shape[0], dst.width, float32=float32)
        case "nc_transpose" if engine is Engine.tensor:
            return costs.transpose_cycles(inputs[0].shape[0], inputs[0].width)
        case "tensor_copy" | "tensor_scalar" if engine is Engine.vector:
            tiles = (dst, inputs[0])
            half = all(tile.dtype in ("bfloat16", "float16") for tile in tiles)
            strided = any(_run_length(tile) == 1 for tile in tiles)
            return costs.unary_cycles(chip, n, half=half, strided=strided, psum=_any_in_psum(tiles))
        case "tensor_tensor":
            packed = engine is Engine.vector and _runs_packed(chip, instruction)
            return costs.binary_cycles(n, psum=_any_in_psum(inputs), packed=packed, chip=chip)
        case "scalar_tensor_tensor" | "tensor_tensor_scan":
            return costs.binary_cycles(n, chip=chip)
        # Assumed: select_reduce costs what the other select does, and a constant needs no port.
        case "tensor_copy_predicated" | "select_reduce" if len(inputs) > 1:
            return costs.binary_cycles(n, psum=_any_in_psum(inputs), chip=chip) + readout
        case "tensor_reduce":
            packed = detail in ("add", "maximum") and dst.dtype == inputs[0].dtype == "bfloat16"
            return costs.reduce_cycles(n, packed=packed)
        case "reciprocal":
            return costs.reciprocal_cycles(n)
        case "exponential":
            return costs.exponential_cycles(n) + readout
        case "iota" | "affine_select":
            return costs.gpsimd_cycles(n)
        case "nc_n_gather" | "local_gather":
            return costs.gather_cycles(dst.width)
        case "tensor_partition_reduce":
            return costs.partition_reduce_cycles(inputs[0].shape[0], n)
        case "topk":
            assert isinstance(detail, int)
            return costs.gpsimd_topk_cycles(detail, dst.width)
        case "nc_match_replace8":
            return n
    return n + readout


def _runs_packed(chip: Chip, instruction: Instruction) -> bool:
    tiles = (*instruction.outputs, *instruction.inputs)
    if _any_in_psum(tiles) or any(tile.itemsize != 2 or _run_length(tile) == 1 for tile in tiles):
        return False
    return chip.generation >= 3 or (
        instruction.detail in ("add", "subtract", "multiply")
        and all(tile.dtype == "bfloat16" for tile in tiles)
    )


def _dma_stages(chip: Chip, instruction: Instruction) -> list[Stage]:
    name, _, outputs, inputs, mode = instruction
    sides = (*outputs, *inputs)
    seconds = len(inputs) * costs.dma_seconds(
        chip,
        max(side.size * side.itemsize for side in sides),
        partitions=min(side.shape[0] if side.storage.on_chip else PARTITIONS for side in sides),
        run_bytes=min(_run_length(side) * side.itemsize for side in sides),
    )
    if name == "dma_transpose":
        seconds *= costs.dma_transpose_slowdown(from_hbm=not inputs[0].storage.on_chip)
    # Assumed: an address that is known only at run time needs its descriptors generated then.
    generated = mode == "hwdge" or any(side.indirection for side in sides)
    trigger = costs.DMA_DESCRIPTOR_SECONDS if generated else 0.0
    return [Stage(Engine.sync, trigger, costs.DMA_LATENCY_SECONDS), Stage(Engine.dma, seconds)]


def _run_length(view: View) -> int:
    """How many elements in a row are adjacent in memory."""
    first = int(view.storage.on_chip or bool(view.indirection and view.indirection.per_row))
    axes = merged_axes(view.shape[first:], view.strides[first:])
    return axes[-1][0] if axes and axes[-1][1] == 1 else 1


def _any_in_psum(views: Sequence[View]) -> bool:
    return any(view.buffer is Buffer.psum for view in views)
