"""Blocks for kernels without a product, and the method for each selection."""

from lowering.ir import Load, Store, TopK, without
from lowering.targets.triton.blocks import Blocks, power_of_two
from lowering.targets.triton.schedule import WARP, Gpu, Method

BUSY_WARPS = 16  # for each processor: enough to hide the latency of memory
LONGEST_RESIDENT_ROW = 8192
LONGEST_REVISITED_ROW = 16384  # held on chip because several passes need it
LONGEST_MERGE = 256  # of k; a sorting network for more costs more than counting digits
LONGEST_INSERTION = 64
MOST_ROUND_WORK = 4096  # k times the length of the row


def selections(blocks: Blocks) -> list[TopK]:
    return [stage for stage in blocks.kernel.stages if isinstance(stage, TopK) and stage.rank]


def slots(topk: TopK, blocks: Blocks) -> int:
    return blocks[topk.rank] if topk.rank else 1


def is_narrow(topk: TopK) -> bool:
    """Whether a key and its tag fit in one int64."""
    return topk.dtype.itemsize == 4


def wants_radix(topk: TopK, blocks: Blocks) -> bool:
    return slots(topk, blocks) > (LONGEST_MERGE if is_narrow(topk) else LONGEST_INSERTION)


def tile_elementwise(blocks: Blocks, scale: float) -> int:
    """Chooses the blocks, and returns the number of warps, as do the others below."""
    accesses = [value for value in blocks.kernel.values if isinstance(value, Load | Store)]
    budget = int(scale * (1024 if max(v.dtype.itemsize for v in accesses) > 2 else 2048))
    axes = blocks.by_contiguity(blocks)
    unit_steps = {a for v in accesses if len(v.axes) > 1 for a in v.axes if v.index.stride(a) == 1}
    if len(axes) > 1 and set(axes[:2]) <= unit_steps:  # a transposition: square tiles serve both
        blocks.grow(axes[:2], budget, most=WARP)
    blocks.grow(axes, budget)
    return _warps(blocks, per_thread=8, most=4)


def tile_reduction(blocks: Blocks, gpu: Gpu, scale: float) -> int:
    if any(stage.dtype.itemsize == 8 for stage in blocks.kernel.stages):
        scale /= 2
    columns, rows = blocks.by_contiguity(blocks.columns), blocks.by_contiguity(blocks.grid)
    chosen = selections(blocks)
    if any(wants_radix(topk, blocks) for topk in chosen):
        blocks.grow(columns, int(4096 * scale))
        return _warps(blocks, per_thread=8, most=16)
    if spread := without(rows, blocks.kernel.rows):  # the stages are slight beside the stores
        blocks.grow((*columns, *spread), int(4096 * scale))
        return _warps(blocks, per_thread=16, most=8)
    innermost = blocks.by_contiguity(blocks)[:1]
    if set(innermost) <= set(rows) and all(slots(topk, blocks) <= WARP for topk in chosen):
        budget = int(scale * (2048 if chosen else 4096))
        blocks.grow(innermost, budget, most=WARP if chosen else 2 * WARP)
        blocks.grow(columns, budget)
        blocks.grow(rows, budget // 4)
        return _warps(blocks, per_thread=16, most=8)
    passes = sum(bool(set(phase.axes) & set(columns[:1])) for phase in blocks.phases)
    longest = scale * (LONGEST_REVISITED_ROW if passes > 1 else LONGEST_RESIDENT_ROW)
    if chosen:
        # A warp that has a row to itself needs no shared memory and no barrier.
        warps = min(8, power_of_two(BUSY_WARPS * gpu.processors // blocks.programs) // 2 or 1)
        fits = blocks.row_length <= (longest if passes > 1 else 1024 * warps * scale)
        blocks.grow(columns, blocks.row_length if fits else int(512 * warps * scale))
        blocks.grow(rows, int(512 * scale))
        return _warps(blocks, per_thread=32 if blocks.largest() <= 1024 else 16, most=16)
    blocks.grow(columns, blocks.row_length if blocks.row_length <= longest else int(4096 * scale))
    blocks.grow(rows, int(1024 * scale))
    return _warps(blocks, per_thread=16 if blocks.largest() > 1024 else 8, most=16)


def choose_method(topk: TopK, blocks: Blocks, wide_tags: bool) -> Method:
    """It may widen the block of ranks, to give each thread of a warp a slot."""
    if not topk.rank:
        return Method.ARGMAX
    width, k = blocks.volume(topk.over), slots(topk, blocks)
    is_resident = all(map(blocks.covers, topk.over))
    rows = blocks.volume(without(topk.value.axes, topk.over))
    if is_resident and (k <= 4 or k * width <= MOST_ROUND_WORK):
        return Method.ROUNDS
    if not blocks.kernel.dots and not wide_tags:
        if wants_radix(topk, blocks) and rows == 1 and len(topk.over) == 1:
            return Method.RADIX
        if is_narrow(topk) and k <= LONGEST_MERGE and width >= max(k, 4 * WARP):
            blocks[topk.rank] = max(k, WARP)
            return Method.MERGE
    return Method.ROUNDS if is_resident else Method.INSERTION


def _warps(blocks: Blocks, per_thread: int, most: int) -> int:
    return min(most, max(1, blocks.largest() // (WARP * per_thread)))
