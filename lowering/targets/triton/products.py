"""Blocks for kernels with a product."""

import torch

from lowering.ir import Axes, Axis, Dot, ordered, stages_used, without
from lowering.ir.dtypes import HALVES
from lowering.refusal import Refusal
from lowering.targets.triton.blocks import Blocks
from lowering.targets.triton.reductions import selections, slots
from lowering.targets.triton.schedule import WARP, Gpu

SMALLEST_SIDE = 16  # of an operand of `tl.dot`
LONGEST_RESIDENT_SIDE = 256
LONGEST_FUSED_SELECTION = 128
DEEPEST_REPEATED = 64  # a product that is cheaper to compute in each pass than to write


def on_tensor_cores(dot: Dot, gpu: Gpu) -> bool:
    dtype = dot.left.dtype
    return dtype in HALVES or (dtype == torch.float32 and gpu.tf32)


def sides(dot: Dot, blocks: Blocks) -> tuple[Axes, Axes]:
    """The axes down and across the accumulator. A reduction is cheapest across it."""
    reduced = {axis for stage in blocks.kernel.stages for axis in stage.over}

    def across(axes: Axes) -> tuple[bool, int]:
        return bool(set(without(axes, blocks.whole)) & reduced), max(a.serial for a in axes)

    down, other = sorted((dot.left_axes, dot.right_axes), key=across)
    return down, other


def tile_product(dot: Dot, blocks: Blocks, gpu: Gpu, scale: float, may_shrink: bool) -> int:
    """Chooses the blocks, and returns the number of warps."""
    if blocks.volume(dot.batch_axes) > 1:
        raise Refusal("a result would stay on chip along the batch of a product")
    if any(slots(topk, blocks) > LONGEST_FUSED_SELECTION for topk in selections(blocks)):
        raise Refusal(f"a product feeds a topk of at most {LONGEST_FUSED_SELECTION}")
    down, across = (_longest(side, blocks) for side in sides(dot, blocks))
    is_bare = blocks.kernel.stages == [dot]
    is_fast = on_tensor_cores(dot, gpu)
    budget = int(scale * (128 * 128 if is_fast and is_bare else 64 * 64))
    if dot.dtype.itemsize == 8 or not dot.dtype.is_floating_point:
        budget //= 4
    if selections(blocks):
        budget //= 2
    _pad(blocks, sides(dot, blocks))
    is_short = across in blocks.columns and blocks.padded(across) <= LONGEST_RESIDENT_SIDE
    if is_short and (selections(blocks) or _passes(dot, blocks) > 1):
        blocks[across] = max(blocks[across], blocks.padded(across))
    for side in (32, 64, 128, 256):
        blocks.grow((across, down), budget, most=side)
    while may_shrink and blocks.programs < gpu.processors:
        wide = [a for a in (down, across) if a in blocks.grid and blocks[a] > 2 * SMALLEST_SIDE]
        if not wide:
            break
        blocks[max(wide, key=blocks.__getitem__)] //= 2
    blocks.grow(blocks.by_contiguity(without(blocks.columns, (*dot.axes, *dot.over))), budget)
    _tile_depth(dot, blocks, is_fast)
    is_streamed = not all(blocks.covers(a) for a in dot.axes if a in blocks.columns)
    depth = blocks.sizes.hint(dot.over[-1].size)
    if is_streamed and _passes(dot, blocks) > 1 and depth > DEEPEST_REPEATED:
        raise Refusal("the product would be computed again for each pass over its rows")
    if blocks.volume(dot.axes) > max(budget, SMALLEST_SIDE * 2 * LONGEST_RESIDENT_SIDE):
        raise Refusal("the tile of the product would not fit in registers")
    per_thread = 64 if is_fast and is_bare else 16
    return min(8, max(4, blocks.largest() // (WARP * per_thread)))


def lane_order(dot: Dot, blocks: Blocks) -> Axes:
    """An order of dimensions in which neither operand nor the result needs transposing."""
    down, across = sides(dot, blocks)
    return (*down, *dot.over, *across, *without(blocks, (*down, *dot.over, *across)))


def _longest(side: Axes, blocks: Blocks) -> Axis:
    return max(side, key=lambda axis: (axis not in blocks.whole, blocks.padded(axis), axis.serial))


def _pad(blocks: Blocks, both: tuple[Axes, Axes]) -> None:
    for side in both:
        blocks[_longest(side, blocks)] *= max(1, SMALLEST_SIDE // blocks.volume(side))


def _tile_depth(dot: Dot, blocks: Blocks, is_fast: bool) -> None:
    depth = _longest(ordered(dot.over), blocks)
    if blocks.volume(dot.over) > 1:
        raise Refusal("a result would stay on chip along the depth of a product")
    # Without tensor cores the whole step is unrolled, with its operands in registers.
    row_bytes = (64 if blocks.volume(dot.axes) > 64 * 64 else 128) if is_fast else 64
    blocks[depth] = max(
        SMALLEST_SIDE, min(blocks.padded(depth), row_bytes // max(2, dot.left.dtype.itemsize))
    )


def _passes(dot: Dot, blocks: Blocks) -> int:
    operands = ([x for member in p.members for x in member.operands] for p in blocks.phases)
    return sum(dot in stages_used(each) for each in operands)
