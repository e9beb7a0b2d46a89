"""Blocks for a softmax between two products, as in attention."""

from lowering.ir import Axes, Dot, without
from lowering.refusal import Refusal
from lowering.targets.triton.blocks import Blocks
from lowering.targets.triton.products import SMALLEST_SIDE, on_tensor_cores, sides, tile_depth
from lowering.targets.triton.schedule import WARP, Gpu

WIDEST_VALUES = 512
LARGEST_TILE = 16 << 10  # bytes of keys, or of values: two steps of both fit on any GPU


def weighing_products(blocks: Blocks) -> list[Dot]:
    """Those that multiply one tile's weights by its values."""
    return [dot for dot in blocks.kernel.dots if blocks.placement.pieces(dot)]


def tile_chain(blocks: Blocks, gpu: Gpu, scale: float, may_shrink: bool) -> int:
    """Chooses the blocks, and returns the number of warps."""
    weighing = weighing_products(blocks)
    scoring = [dot for dot in blocks.kernel.dots if dot not in weighing]
    keys, queries = weighing[0].over, _queries(weighing, scoring, blocks)
    for dot in weighing:
        _widen(blocks, sides(dot, blocks.kernel)[1], SMALLEST_SIDE)
    width = sum(blocks.volume(without(dot.axes, queries)) for dot in weighing)
    is_fast = all(on_tensor_cores(dot, gpu) for dot in blocks.kernel.dots)
    itemsize = weighing[0].left.dtype.itemsize
    if width * max(itemsize, 2 if is_fast else 8) > 2 * WIDEST_VALUES * (1 if is_fast else 2):
        raise Refusal("the weighted sums would not fit in registers")
    sums = scale * (128 * 128 if is_fast and itemsize == 2 else 64 * 64 * 4 // itemsize)
    _widen(blocks, queries, min(128 if is_fast else 64, int(sums) // width))
    while may_shrink and blocks.programs < gpu.processors * 3 // 4 and blocks.volume(queries) > 64:
        blocks[max(queries, key=blocks.__getitem__)] //= 2
    depths = (blocks.padded_volume(dot.over) for dot in scoring)
    longest = LARGEST_TILE // (itemsize * max(width, *(min(depth, 256) for depth in depths), 1))
    # Without tensor cores a step is unrolled whole, with its operands in registers.
    _widen(blocks, keys, min(64 if is_fast else 32, longest))
    for dot in scoring:
        if is_fast and blocks.padded_volume(dot.over) * itemsize <= 512:  # queries are loaded once
            _widen(blocks, dot.over, blocks.padded_volume(dot.over))
        else:
            tile_depth(dot, blocks, gpu)
    return 8 if blocks.volume(queries) * width > 4 * WARP * 32 else 4


def _queries(weighing: list[Dot], scoring: list[Dot], blocks: Blocks) -> Axes:
    """The rows of the products, of which a block may hold several."""
    keys, (queries, _) = weighing[0].over, sides(weighing[0], blocks.kernel)
    for dot in scoring:
        down, across = sides(dot, blocks.kernel)
        if not set(keys) <= set(across):
            raise Refusal("the softmax does not run along one side of the scores")
        queries = tuple(axis for axis in queries if axis in down)
    agree = all(set(sides(dot, blocks.kernel)[0]) >= set(queries) for dot in weighing)
    held = (
        axis
        for dot in blocks.kernel.dots
        for axis in (*sides(dot, blocks.kernel)[0], *dot.batch_axes)
    )
    if not (queries and agree) or not set(held).isdisjoint(blocks.whole):
        raise Refusal("the rows of the two products differ")
    return queries


def _widen(blocks: Blocks, axes: Axes, length: int) -> None:
    """To that many elements together if they have them, and to the least that `tl.dot` takes."""
    axes = tuple(sorted(axes, key=lambda axis: (axis.is_part, -blocks.padded(axis))))
    for axis in (each for each in without(axes, blocks.whole) if not each.is_part):
        blocks[axis] = min(blocks.padded(axis), max(1, length // blocks.volume(axes)))
    blocks[axes[0]] *= max(1, SMALLEST_SIDE // blocks.volume(axes))
