"""Blocks for kernels without a product."""

from lowering.ir import Axes, Load, Reduce, Store, without
from lowering.sizes import power_of_two
from lowering.targets.triton.blocks import Blocks
from lowering.targets.triton.methods import (
    LONGEST_RESIDENT_ROW,
    cutoffs,
    finds_kth_first,
    row_length,
    selections,
    slots,
)
from lowering.targets.triton.schedule import LIMITS, WARP, Gpu, Role

BUSY_WARPS = 16  # for each processor: enough to hide the latency of memory
LONGEST_REVISITED_ROW = LIMITS.longest_row  # held on chip because several passes need it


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


def tile_merge(blocks: Blocks, gpu: Gpu, scale: float) -> int:
    """Each step of a search waits for the last, so few elements search all their runs at once."""
    budget = int(512 * scale)
    if blocks.programs < 512 * BUSY_WARPS * gpu.processors // 4:
        blocks.grow(blocks.columns, budget // WARP)
    blocks.grow(blocks.grid[-1:], budget)
    return _warps(blocks, per_thread=4, most=8)


def tile_reduction(blocks: Blocks, gpu: Gpu, scale: float, role: Role) -> int:
    if any(stage.dtype.itemsize == 8 for stage in blocks.kernel.stages):
        scale /= 2
    columns, rows = blocks.by_contiguity(blocks.columns), blocks.by_contiguity(blocks.grid)
    chosen, spread = selections(blocks), without(rows, blocks.rows)
    if lengths := [row_length(x, blocks) for x in cutoffs(blocks) if x.over[0] in columns]:
        is_held = max(lengths) <= LONGEST_RESIDENT_ROW
        blocks.grow((*columns, *spread), max(int(4096 * scale), *lengths if is_held else [1]))
        # Each round of a bisection waits for a sum, which few warps find soonest.
        blocks.grow(() if chosen else rows, int(128 * scale))
        return _warps(blocks, per_thread=16, most=8)
    if role is Role.CANDIDATES or any(finds_kth_first(topk, blocks) for topk in chosen):
        return _tile_one_row(blocks, (*columns, *spread), scale)
    if spread:  # the stages are slight beside the stores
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
    if passes == 1 and (sharing := _sharing_an_operand(blocks, rows, columns)):
        blocks.grow(sharing, min(int(16384 * scale), _even_share(blocks, gpu)), most=16)
        return _warps(blocks, per_thread=64 if blocks.largest() > 4096 else 16, most=8)
    blocks.grow(rows, int(1024 * scale))
    is_alone = blocks.programs <= gpu.processors  # so only its own warps hide its waits
    return _warps(blocks, per_thread=8 if is_alone or blocks.largest() <= 1024 else 16, most=16)


def within_threads(blocks: Blocks) -> Axes:
    """Short columns beside a long one. They go first, as threads share out the last dimension."""
    if not all(isinstance(stage, Reduce) for stage in blocks.kernel.stages):
        return ()
    short = tuple(axis for axis in blocks.columns if blocks[axis] < WARP)
    return short if without(blocks.columns, short) else ()


def _sharing_an_operand(blocks: Blocks, rows: Axes, columns: Axes) -> Axes:
    """The rows that all read a kernel's widest operand, as in a product with a vector."""
    loads = [x for x in blocks.kernel.values if isinstance(x, Load) and set(columns) <= set(x.axes)]
    wide = [x for x in loads if all(x.dtype.itemsize >= other.dtype.itemsize for other in loads)]
    return tuple(axis for axis in rows if any(axis not in load.axes for load in wide))


def _even_share(blocks: Blocks, gpu: Gpu) -> int:
    """The largest block that leaves each processor several programs."""
    return power_of_two(blocks.largest() * blocks.programs // (8 * gpu.processors))


def _tile_one_row(blocks: Blocks, columns: Axes, scale: float) -> int:
    """Each topk holds its row whole if it can. A sum that feeds one takes a vector at a time."""
    chosen = selections(blocks)
    for topk in chosen:
        fits = row_length(topk, blocks) <= LONGEST_RESIDENT_ROW
        own = (axis for axis in columns if axis in topk.over)
        blocks.grow(own, LONGEST_RESIDENT_ROW if fits else int(4096 * scale))
    ranks = max(slots(topk, blocks) for topk in chosen)
    sorting = ranks // (2 * WARP) if ranks < 16 * WARP else 2  # one warp gathers slowly
    # Sixteen warps would leave a thread too few registers for the longest rows.
    warps = min(8, max(sorting, _warps(blocks, per_thread=max(1, int(16 * scale)), most=8)))
    for axis in without(columns, (axis for topk in chosen for axis in topk.over)):
        blocks.grow([axis], min(LONGEST_REVISITED_ROW, max(8 * blocks.largest(axis), 512 * warps)))
    return max(warps, _warps(blocks, per_thread=64, most=16))


def _warps(blocks: Blocks, per_thread: int, most: int) -> int:
    return min(most, max(1, blocks.largest() // (WARP * per_thread)))
