"""Blocks for kernels with a product."""

import math
from dataclasses import replace

import torch

from lowering.ir import (
    Axes,
    Axis,
    Carry,
    Dot,
    Index,
    Kernel,
    Load,
    Reduce,
    TopK,
    Value,
    stages_used,
    volume,
    walk,
    without,
)
from lowering.ir.dtypes import HALVES
from lowering.ir.rewrite import Rewriter
from lowering.refusal import Refusal
from lowering.schedule import MatrixUnit, Vector
from lowering.sizes import Size, exact_quotient, power_of_two
from lowering.targets.triton.blocks import Blocks
from lowering.targets.triton.methods import selections, slots
from lowering.targets.triton.schedule import WARP, Gpu

SMALLEST_SIDE = 16  # of an operand of `tl.dot`
LONGEST_RESIDENT_SIDE = 256
LONGEST_FUSED_SELECTION = 128
# With fewer, it costs less to write the scores. Halves are the cheaper to write.
SCORES_PER_INSERTION, HALVES_PER_INSERTION = 8, 20
FEW_SCORES = 1 << 16  # for which one launch fewer matters more
DEEPEST_REPEATED = 64  # a product that is cheaper to compute in each pass than to write
LARGEST_STEP = 32 << 10  # bytes of both operands; three steps fit in the shared memory of any GPU
RUN = 4  # the float32 values of one vector load


def on_tensor_cores(dot: Dot, gpu: Gpu) -> bool:
    dtype = dot.left.dtype
    return dtype in (*HALVES, torch.int8) or (dtype == torch.float32 and gpu.tf32)


def tile_product(dot: Dot, blocks: Blocks, gpu: Gpu, scale: float, may_shrink: bool) -> int:
    """Chooses the blocks, and returns the number of warps."""
    if blocks.volume((*dot.batch_axes, *dot.over)) > 1:
        raise Refusal("a result would stay on chip along the batch or the depth of a product")
    if any(slots(topk, blocks) > LONGEST_FUSED_SELECTION for topk in selections(blocks)):
        raise Refusal(f"a product feeds a topk of at most {LONGEST_FUSED_SELECTION}")
    if blocks.tiled_reductions:
        raise Refusal("what a reduction leaves of a product costs less to write than to stream")
    is_fast = on_tensor_cores(dot, gpu)
    # With 8 x 8 results in a thread, float32 products wait less for shared memory.
    is_large = (is_fast or dot.left.dtype == torch.float32) and _is_plain(dot, blocks)
    is_crowded = not is_fast and _carries_state(blocks)
    budget = int(scale * (128 * 128 if is_large else 64 * 64))
    budget //= len(blocks.kernel.dots)
    if not is_fast and dot.dtype != torch.float32:
        budget //= 4
    elif is_crowded:
        budget //= 2
    _tile_accumulator(dot, blocks, budget)
    if dot.groups and dot.choice:
        # A tile is computed once for each matrix that its rows choose, so it should have few.
        (rows,) = dot.choice.axes
        each = blocks.sizes.hint(rows.size) // blocks.sizes.hint(dot.groups.size)
        blocks[rows] = min(blocks[rows], max(power_of_two(each) // 4, 64 if is_fast else 16))
    while may_shrink and blocks.programs < gpu.processors * 3 // 4:
        wide = [a for a in dot.axes if a in blocks.grid and blocks[a] > 2 * SMALLEST_SIDE]
        if not wide:
            break
        blocks[max(wide, key=blocks.__getitem__)] //= 2
    blocks.grow(blocks.by_contiguity(without(blocks.columns, (*dot.axes, *dot.over))), budget)
    tile_depth(dot, blocks, gpu)
    is_streamed = not all(blocks.covers(a) for a in dot.axes if a in blocks.columns)
    is_deep = blocks.sizes.hint(volume(dot.over)) > DEEPEST_REPEATED
    if is_streamed and is_deep and blocks.placement.passes_over(dot) > 1:
        raise Refusal("the product would be computed again for each pass over its rows")
    inserts_often = any(_inserts_often(topk, dot, blocks) for topk in selections(blocks))
    if is_streamed and inserts_often and blocks.sizes.hint(volume(dot.axes)) > FEW_SCORES:
        raise Refusal("selecting so many from each tile would cost more than writing the scores")
    if blocks.volume(dot.axes) > max(budget, SMALLEST_SIDE * 2 * LONGEST_RESIDENT_SIDE):
        raise Refusal("the tile of the product would not fit in registers")
    per_thread = 64 if is_large and not is_crowded else 32 if is_large or is_fast else 16
    return min(8, max(4, len(blocks.kernel.dots) * blocks.largest() // (WARP * per_thread)))


def pipeline_stages(dot: Dot, blocks: Blocks, gpu: Gpu) -> int:
    """The steps along the depth that are in shared memory at once."""
    if not on_tensor_cores(dot, gpu) or blocks.placement.pieces(dot):
        return 2
    step_bytes = sum(blocks.volume(x.axes) * x.dtype.itemsize for x in _factors(dot, blocks))
    return 4 if step_bytes <= LARGEST_STEP // 2 and _is_plain(dot, blocks) else 3


def _inserts_often(topk: TopK, dot: Dot, blocks: Blocks) -> bool:
    """Of scores in random order, about k (1 + ln(length / k)) are at some time among the best k."""
    k, length = blocks.sizes.hint(topk.k), blocks.sizes.hint(volume(topk.over))
    fewest = HALVES_PER_INSERTION if dot.left.dtype in HALVES else SCORES_PER_INSERTION
    return fewest * k * (1 + math.log(length / k)) > length


def _carries_state(blocks: Blocks) -> bool:
    """Whether keys and tags, or a fold's state, need registers beside the operands."""
    return bool(selections(blocks)) or any(isinstance(s, Carry) for s in blocks.kernel.stages)


def _is_plain(dot: Dot, blocks: Blocks) -> bool:
    """Whether little but the accumulator needs registers."""
    others = [stage for stage in blocks.kernel.stages if not isinstance(stage, Dot)]
    are_light = all(isinstance(stage, Reduce | Carry) for stage in others)
    return are_light and blocks.placement.passes_over(dot) == 1


def matrix_unit(dot: Dot, blocks: Blocks) -> MatrixUnit:
    """One `tl.dot` covers a whole block."""
    three = (*sides(dot, blocks.kernel), dot.over)
    return MatrixUnit(*(tuple(Vector(axis, blocks[axis]) for axis in side) for side in three))


def lane_order(unit: MatrixUnit) -> Axes:
    """An order of dimensions in which neither operand nor the result needs transposing."""
    return tuple(step.axis for step in (*unit.rows, *unit.depth, *unit.columns))


def in_runs(kernel: Kernel, dot: Dot, gpu: Gpu) -> Kernel:
    """Cuts the depth into runs of four, if the second operand of a float32 product lies along it.

    Without tensor cores Triton copies that operand to shared memory as it was loaded, with no
    swizzle, and all threads then read one bank. Loaded in runs, it is transposed on the way.
    """
    if dot.left.dtype != torch.float32 or gpu.tf32 or len(dot.over) > 1 or stages_used(dot.factors):
        return kernel
    (depth,), across = dot.over, sides(dot, kernel)[1]
    second = dot.right if across[0] in dot.right.axes else dot.left
    loads = (value for value in walk([second]) if isinstance(value, Load))
    if not any(load.index.stride(depth) == 1 and across[0] in load.axes for load in loads):
        return kernel
    runs = exact_quotient(depth.size, RUN)
    if runs is None or runs == 1 or (depth.limit and exact_quotient(depth.limit, RUN) is None):
        return kernel
    outer = Axis(runs, depth.name, depth.limit and exact_quotient(depth.limit, RUN), depth.serial)
    rewrite = Rewriter({depth: Index({outer: RUN, Axis(RUN, f"{depth.name}_run"): 1})})
    return replace(kernel, stores=tuple(map(rewrite, kernel.stores)))


def sides(dot: Dot, kernel: Kernel) -> tuple[Axes, Axes]:
    """The axes down and across the accumulator. A reduction is cheapest across it."""
    if stages_used([dot.left]):  # a softmax's weights, which then stay in their registers
        return dot.left_axes, dot.right_axes
    first = next((s for s in kernel.stages if dot in stages_used(s.operands)), None)
    reduced = set(first.over if first else ())
    down, across = sorted(
        (dot.left_axes, dot.right_axes),
        key=lambda side: (bool(reduced & set(side)), max(axis.serial for axis in side)),
    )
    return down, across


def _tile_accumulator(dot: Dot, blocks: Blocks, budget: int) -> None:
    """As square as it can be, but for a short row that several passes or a topk want whole."""

    def turn(axis: Axis) -> tuple[bool, bool, bool, int]:
        return axis.is_part, axis in blocks.whole, axis in blocks.grid, -blocks.padded(axis)

    down, across = (sorted(side, key=turn) for side in sides(dot, blocks.kernel))
    columns = [axis for axis in across if axis in blocks.columns]
    is_short = blocks.sizes.hint(volume(columns)) <= LONGEST_RESIDENT_SIDE
    if is_short and (selections(blocks) or blocks.placement.passes_over(dot) > 1):
        blocks.update({axis: blocks.padded(axis) for axis in columns})
    for length in (SMALLEST_SIDE, 32, 64, 128, 256):
        for side in (across, down):
            for axis in side:
                most = blocks[axis] * length // blocks.volume(side)
                size = blocks.sizes.hint(axis.size)
                if most <= 64 or -size % most <= size // 4:  # the last tile is not mostly padding
                    blocks.grow([axis], budget, most)
            blocks[side[0]] *= max(1, SMALLEST_SIDE // blocks.volume(side))


def tile_depth(dot: Dot, blocks: Blocks, gpu: Gpu) -> None:
    # Without tensor cores a step is unrolled whole, with its operands in registers.
    # So are operands whose rows are not aligned, which are loaded an element at a time.
    is_direct = all(isinstance(x, Load) for x in dot.factors)  # so copied past the registers
    largest_step = LARGEST_STEP if is_direct else LARGEST_STEP // 2
    lines = sum(blocks.volume(without(x.axes, dot.over)) for x in _factors(dot, blocks))
    is_long = (
        on_tensor_cores(dot, gpu)
        and 128 * lines <= largest_step
        and all(
            blocks.sizes.hint(stride) * dot.left.dtype.itemsize % 16 == 0 or stride == 1
            for stride in _strides(dot)
        )
    )
    itemsize = dot.left.dtype.itemsize if on_tensor_cores(dot, gpu) else dot.dtype.itemsize
    step, shortest = (128 if is_long else 64) // itemsize, max(SMALLEST_SIDE, 32 // itemsize)
    for axis in reversed(dot.over):
        blocks[axis] = min(blocks.padded(axis), max(1, step // blocks.volume(dot.over)))
    blocks[dot.over[0]] *= max(1, shortest // blocks.volume(dot.over))


def _factors(dot: Dot, blocks: Blocks) -> set[Value]:
    """Its own, and those of a sibling, which it loads in the same steps."""
    return {x for each in blocks.kernel.dots if each.over == dot.over for x in each.factors}


def _strides(dot: Dot) -> list[Size]:
    loads = (value for value in walk(dot.factors) if isinstance(value, Load))
    return [stride for load in loads for stride in load.index.terms.values()]
