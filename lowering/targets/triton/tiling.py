"""The settings of one launch: its blocks, methods, warps and the width of its offsets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lowering.ir import Index, InRange, Kernel, volume, without
from lowering.refusal import Refusal
from lowering.schedule.legality import with_folds_lowered
from lowering.sizes import Size, Sizes
from lowering.targets.triton import chains, methods, products, reductions
from lowering.targets.triton.blocks import LARGEST_BLOCK, Blocks
from lowering.targets.triton.schedule import LIMITS, Gpu, Role, Selection, TritonSchedule

SHORTEST_SPLIT = 1 << 15  # elements of one program; less takes no longer than a second launch
NARROW = (1 << 31) - (1 << 20)  # the largest int32 offset, with room for a block's padding
TRIED_SCALES = (0.5, 2.0)


def schedule_launch(
    kernel: Kernel, role: Role, sizes: Sizes, gpu: Gpu, autotune: bool
) -> TritonSchedule:
    at_scale = partial(_schedule, _prepared(kernel, sizes, gpu), sizes, gpu, role)
    may_repeat = kernel.allocated == kernel.outputs  # timing runs a kernel many times
    return _with_alternatives(at_scale) if autotune and may_repeat else at_scale(1)


def unsplit_blocks(kernel: Kernel, sizes: Sizes, gpu: Gpu) -> Blocks:
    """Those that it would have if there were no need for more programs."""
    blocks = Blocks(_without_folds(kernel, sizes), sizes)
    _tile(blocks, gpu, may_shrink=False)
    return blocks


def _without_folds(kernel: Kernel, sizes: Sizes) -> Kernel:
    """A fold of a product goes online unless one tile holds its row."""
    limits = replace(LIMITS, on_chip=products.LONGEST_RESIDENT_SIDE)
    return with_folds_lowered(kernel, limits, sizes)


def _prepared(kernel: Kernel, sizes: Sizes, gpu: Gpu) -> Kernel:
    kernel = _without_folds(kernel, sizes)
    for number in range(len(kernel.dots)):
        kernel = products.in_runs(kernel, kernel.dots[number], gpu)
    return kernel


def _tile(
    blocks: Blocks, gpu: Gpu, scale: float = 1, may_shrink: bool = True, role: Role = Role.ANY
) -> int:
    if role is Role.MERGE:
        return reductions.tile_merge(blocks, gpu, scale)
    if chains.weighing_products(blocks):
        return chains.tile_chain(blocks, gpu, scale, may_shrink)
    if dots := blocks.kernel.dots:
        return products.tile_product(dots[0], blocks, gpu, scale, may_shrink)  # or its sibling
    if blocks.kernel.stages or blocks.kernel.scans:
        return reductions.tile_reduction(blocks, gpu, scale, role)
    return reductions.tile_elementwise(blocks, scale)


def _schedule(kernel: Kernel, sizes: Sizes, gpu: Gpu, role: Role, scale: float) -> TritonSchedule:
    blocks = Blocks(kernel, sizes, spread_stores=_stores_dominate(kernel, sizes))
    warps = _tile(blocks, gpu, scale, role=role)
    topks = [stage for stage in kernel.stages if isinstance(stage, Selection)]
    wide_tags = not all(sizes.at_most(2 * volume(topk.over), NARROW) for topk in topks)
    chosen = methods.choose_methods(blocks, warps, wide_tags)
    if blocks.largest() > LARGEST_BLOCK:
        raise Refusal("its blocks would not fit in registers")
    # A sieve has weighed its candidates against writing the scores.
    if role is not Role.CANDIDATES and _is_starved(blocks, gpu):
        raise Refusal("too few programs would be left to fill the GPU")
    units = {dot: products.matrix_unit(dot, blocks) for dot in kernel.dots}
    first = [axis for unit in units.values() for axis in products.lane_order(unit)]
    order = (*(first or reductions.within_threads(blocks)), *kernel.axes)
    stages = (products.pipeline_stages(dot, blocks, gpu) for dot in kernel.dots)
    return TritonSchedule(
        kernel,
        blocks.constraints(),
        blocks.placement,
        units,
        blocks={axis: blocks[axis] for axis in order},
        methods=chosen,
        role=role,
        warps=warps,
        stages=min(stages, default=1),
        precision="tf32" if gpu.tf32 else "ieee",
        wide_offsets=wide_tags
        or not all(sizes.at_most(n, NARROW) for n in _extents(kernel, sizes)),
        wide_tags=wide_tags,
        hints=tuple(map(sizes.value, kernel.symbols)),
    )


def _with_alternatives(at_scale: Callable[[float], TritonSchedule]) -> TritonSchedule:
    schedule = at_scale(1)
    others = [replace(schedule, warps=w) for w in (schedule.warps // 2, schedule.warps * 2)]
    for scale in TRIED_SCALES:
        try:
            others.append(at_scale(scale))
        except Refusal:
            continue
    distinct = {(each.warps, *each.blocks.values()): each for each in others if 0 < each.warps < 32}
    distinct.pop((schedule.warps, *schedule.blocks.values()), None)
    return replace(schedule, alternatives=tuple(distinct.values()))


def _is_starved(blocks: Blocks, gpu: Gpu) -> bool:
    """Whether a few programs would work through long rows that, unfused, could each have one."""
    if chains.weighing_products(blocks):
        return False  # it was split as far as its keys allow
    ranks = [topk.rank for topk in methods.selections(blocks) if topk.rank]
    kept = without(blocks.whole, ranks)
    passes = (without(p.axes, blocks.grid) for p in blocks.phases if set(p.axes) & set(kept))
    work = max((blocks.sizes.hint(volume(axes)) for axes in passes), default=0)
    is_idle = 2 * blocks.programs < gpu.processors
    return is_idle and blocks.volume(kept) > 1 and work > 2 * SHORTEST_SPLIT


def _stores_dominate(kernel: Kernel, sizes: Sizes) -> bool:
    """Whether a row's stages are little work beside its stores, as after a split."""
    if kernel.scans:
        return False
    read = max((sizes.hint(volume((*s.axes, *s.over))) for s in kernel.stages), default=0)
    written = max(sizes.hint(volume(store.axes)) for store in kernel.stores)
    return written >= max(16 * read, SHORTEST_SPLIT // 4 * sizes.hint(volume(kernel.rows)))


def _extents(kernel: Kernel, sizes: Sizes) -> set[Size]:
    """Bounds on all that is computed from positions and sizes."""

    def magnitude(size: Size) -> Size:
        return size if sizes.value(size) >= 0 else -size

    def extent(index: Index) -> Size:
        steps = (magnitude(stride) * (axis.size - 1) for axis, stride in index.strides.items())
        return magnitude(index.constant) + sum(steps) + sum(map(magnitude, index.lookups.values()))

    extents = {extent(index) for value in kernel.values for index in value.indices}
    extents |= {value.size for value in kernel.values if isinstance(value, InRange)}
    return extents | {axis.size for axis in kernel.axes}
