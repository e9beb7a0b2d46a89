"""Estimated costs of NKI instructions, from AWS's documented rates and three fitted constants.

An instruction's cost depends on the elements per partition, whatever the number of partitions.
Where the documentation gives no figure, a comment says what is assumed.
"""

import math

from lowering.targets.nki.chips import PARTITIONS, TRN2, Chip, Engine

# Fitted to times recorded on a trn2, by `python -m benchmarks.neuron calibrate --fit`.
LAUNCH_SECONDS = 14e-6
DMA_ISSUE_SECONDS = 900e-9  # a core starts its transfers one at a time, however small they are
INSTRUCTION_CYCLES = 80  # on top of its elements, on every engine but the tensor engine

MIN_CYCLES = 64
RESULT_LATENCY_CYCLES = 100  # until an instruction that needs the result can start
REDUCTION_READOUT_CYCLES = 64
GPSIMD_STARTUP_CYCLES = 150
GATHER_GROUP = 512

DMA_LATENCY_SECONDS = 1300e-9
BARRIER_SECONDS = DMA_LATENCY_SECONDS  # assumed: the cores signal as quickly as a transfer starts
DMA_DESCRIPTOR_SECONDS = 600e-9  # when descriptors are generated at run time
PARTITIONS_PER_DMA_ENGINE = 8
DMA_PEAK_RUN_BYTES = 4096
# Assumed: a fixed cost per contiguous run, sized so that runs of 2 KiB reach 94% of the peak.
DMA_RUN_OVERHEAD_BYTES = 256


def seconds(chip: Chip, engine: Engine, cycles: float) -> float:
    """The estimated time for which an instruction occupies its engine."""
    overhead = 0 if engine is Engine.tensor else INSTRUCTION_CYCLES
    return (max(cycles, MIN_CYCLES) + overhead) / chip.hertz(engine)


def unary_cycles(
    chip: Chip, n: int, *, half: bool = False, strided: bool = False, psum: bool = False
) -> float:
    """`tensor_copy` or `tensor_scalar` on the vector engine; `half` means 16-bit floats."""
    if not half or chip.generation < 3 or (strided and psum):
        return n
    return n / 2 if strided or psum else n / 4


def binary_cycles(n: int, *, psum: bool = False, packed: bool = False, chip: Chip = TRN2) -> float:
    """An instruction that reads two tiles. `packed` is for `tensor_tensor`'s faster 16-bit forms.

    On trn1 the tiles share a port unless one is in PSUM. Times recorded on trn2 rule that out for
    `tensor_tensor`. Assumed: the other such instructions follow it.
    """
    cycles = n if psum or chip.generation >= 3 else 2 * n
    return cycles / 2 if packed else cycles


def reduce_cycles(n: int, *, packed: bool = False) -> float:
    """`tensor_reduce`; `packed` is for a sum or maximum of bfloat16 into bfloat16."""
    return n / 2 if packed else n


def reciprocal_cycles(n: int) -> float:
    return 8 * n


def exponential_cycles(n: int) -> float:
    return n / 4


def gpsimd_cycles(n: int) -> float:
    """`iota` and `affine_select`."""
    return GPSIMD_STARTUP_CYCLES + n


def gather_cycles(n: int) -> float:
    """A gather of `n` elements. Assumed: an index and an element are read for each."""
    return GPSIMD_STARTUP_CYCLES * math.ceil(n / GATHER_GROUP) + 2 * n


def partition_reduce_cycles(partitions: int, n: int) -> float:
    """Assumed: each GpSimd core walks its 16 partitions one element at a time."""
    return GPSIMD_STARTUP_CYCLES + min(partitions, 16) * n


def gpsimd_topk_cycles(n: int, k: int) -> float:
    return 4 * n + k


def matmul_cycles(m: int, n: int, *, float32: bool = False) -> float:
    """One of a run of matmuls into `[m, n]`, whatever the contraction's length."""
    return max(min(MIN_CYCLES, m), n) * (4 if float32 else 1)


def transpose_cycles(partitions: int, n: int) -> float:
    """A transpose of `[partitions, n]` on the tensor engine."""
    return max(partitions, min(MIN_CYCLES, n))


def dma_seconds(
    chip: Chip, size_bytes: int, *, partitions: int = PARTITIONS, run_bytes: int | None = None
) -> float:
    """The estimated time to move `size_bytes` in contiguous runs, without the latency."""
    engines_used = math.ceil(partitions / PARTITIONS_PER_DMA_ENGINE)
    share = min(1, engines_used * PARTITIONS_PER_DMA_ENGINE / PARTITIONS)
    run_bytes = min(run_bytes or DMA_PEAK_RUN_BYTES, DMA_PEAK_RUN_BYTES)
    efficiency = _payload_fraction(run_bytes) / _payload_fraction(DMA_PEAK_RUN_BYTES)
    return max(DMA_ISSUE_SECONDS, size_bytes / (chip.dma_bytes_per_second * share * efficiency))


def dma_transpose_slowdown(*, from_hbm: bool) -> float:
    """The time of a DMA transpose over that of a copy."""
    return 1 / 0.9 if from_hbm else 2.0


def _payload_fraction(run_bytes: int) -> float:
    return run_bytes / (run_bytes + DMA_RUN_OVERHEAD_BYTES)
