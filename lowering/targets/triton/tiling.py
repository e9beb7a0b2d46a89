"""From a kernel to its launches: whether to split it, and the settings of each launch."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lowering.ir import Axis, Cutoff, Index, InRange, Kernel, TopK, scans_used, volume, without
from lowering.refusal import Refusal
from lowering.schedule.legality import with_folds_lowered
from lowering.schedule.screening import screen
from lowering.schedule.sieve import sieve
from lowering.schedule.sorting import sort_long_rows
from lowering.schedule.sorting.cutoffs import cut_off_in_runs
from lowering.schedule.sorting.merging import LONGEST_ROW
from lowering.schedule.split import ALIGNMENT, can_split, split
from lowering.sizes import Size, Sizes
from lowering.targets.triton import chains, methods, products, reductions
from lowering.targets.triton.atomics import repeatable
from lowering.targets.triton.blocks import LARGEST_BLOCK, Blocks
from lowering.targets.triton.schedule import LIMITS, Gpu, Role, Selection, TritonSchedule

LARGEST_K = 8192
MOST_PARTS = 1024
SHORTEST_SPLIT = 1 << 15  # elements of one program; less takes no longer than a second launch
SHORTEST_SPLIT_IN_THREE = 10 << 15  # a scan's totals, a reduction's parts, and their merge
NARROW = (1 << 31) - (1 << 20)  # the largest int32 offset, with room for a block's padding
# Past so many launches, cutoffs stay in one kernel, unless so few rows would be slower than eager.
MOST_LAUNCHES, FEWEST_CUTOFFS = 6, 4
TRIED_SCALES = (0.5, 2.0)


def schedule_kernel(kernel: Kernel, sizes: Sizes, gpu: Gpu, autotune: bool) -> list[TritonSchedule]:
    if any(scatter.over and scatter.combine == "mul" for scatter in kernel.scatters):
        raise Refusal("a GPU has no atomic multiplication")
    kernels, schedules = repeatable(kernel, sizes) if gpu.is_deterministic else [kernel], []
    for each, role in (launch for one in kernels for launch in _launches(one, sizes, gpu)):
        at_scale = partial(_schedule, _prepared(each, sizes, gpu), sizes, gpu, role)
        may_repeat = each.allocated == each.outputs  # timing runs a kernel many times
        schedules.append(_with_alternatives(at_scale) if autotune and may_repeat else at_scale(1))
    return schedules


def _launches(kernel: Kernel, sizes: Sizes, gpu: Gpu) -> list[tuple[Kernel, Role]]:
    for topk in (stage for stage in kernel.stages if isinstance(stage, TopK)):
        if topk.rank and not sizes.at_most(topk.k, LARGEST_K):
            if not sizes.equal(topk.k, volume(topk.over)):
                raise Refusal(f"k is at most {LARGEST_K}")
            first, merges = sort_long_rows(kernel, topk.rank, sizes)
            launches = [launch for each in first for launch in _as_split(each, sizes, gpu)]
            return launches + [(each, Role.MERGE) for each in merges]
    if launches := _with_cutoff_shared_out(kernel, sizes, gpu):
        return launches
    if sieved := screen(kernel, sizes, longer_than=LIMITS.longest_row) or sieve(kernel, sizes):
        summary, selection = sieved
        return [(summary, Role.ANY), (selection, Role.CANDIDATES)]
    return _as_split(kernel, sizes, gpu)


def _with_cutoff_shared_out(kernel: Kernel, sizes: Sizes, gpu: Gpu) -> list[tuple[Kernel, Role]]:
    """The launches, if rows are so few that a program for each would leave the GPU idle."""
    cutoff = next((stage for stage in kernel.stages if isinstance(stage, Cutoff)), None)
    if not cutoff or kernel.dots or not set(cutoff.axes) <= set(kernel.rows):
        return []
    rows, length = sizes.hint(volume(cutoff.axes)), volume(cutoff.over)
    is_long = sizes.hint(length) > SHORTEST_SPLIT and sizes.at_most(length, LONGEST_ROW)
    if not is_long or 4 * rows > gpu.processors:
        return []
    try:
        first, weighing, search, rest = cut_off_in_runs(kernel, sizes)
    except Refusal:
        return []
    launches = [*((each, Role.ANY) for each in first), (weighing, Role.MERGE), (search, Role.ANY)]
    launches += _launches(rest, sizes, gpu)
    return launches if len(launches) <= MOST_LAUNCHES or rows <= FEWEST_CUTOFFS else []


def _as_split(kernel: Kernel, sizes: Sizes, gpu: Gpu) -> list[tuple[Kernel, Role]]:
    cut = None if kernel.is_partial else _choose_split(kernel, sizes, gpu)
    return [(each, Role.ANY) for each in (split(kernel, *cut, sizes) if cut else [kernel])]


def _without_folds(kernel: Kernel, sizes: Sizes) -> Kernel:
    """A fold of a product goes online unless one tile holds its row."""
    limits = replace(LIMITS, on_chip=products.LONGEST_RESIDENT_SIDE)
    return with_folds_lowered(kernel, limits, sizes)


def _prepared(kernel: Kernel, sizes: Sizes, gpu: Gpu) -> Kernel:
    kernel = _without_folds(kernel, sizes)
    for number in range(len(kernel.dots)):
        kernel = products.in_runs(kernel, kernel.dots[number], gpu)
    return kernel


def _choose_split(kernel: Kernel, sizes: Sizes, gpu: Gpu) -> tuple[Axis, int] | None:
    """The axis to cut and the number of parts, if there are too few programs for the GPU."""
    if not (passes := [*kernel.stages, *kernel.scans]):
        return None
    blocks = Blocks(_without_folds(kernel, sizes), sizes)
    _tile(blocks, gpu, may_shrink=False)
    reduced = {axis for stage in passes for axis in stage.over}
    axes = [axis for axis in kernel.axes if axis in reduced and can_split(kernel, axis)]
    if not axes:
        return None
    axis = max(axes, key=lambda axis: sizes.hint(axis.size))
    stage = max((s for s in passes if axis in s.over), key=lambda s: len(s.over))
    length = sizes.hint(volume(stage.over))
    held = () if stage in kernel.weighings else blocks.whole  # each key has a row of values
    work = length * blocks.volume(without(stage.axes, (*held, *stage.over)))
    chosen = [topk for topk in methods.selections(blocks) if axis in topk.over]
    k = max((methods.slots(topk, blocks) for topk in chosen), default=1)
    depths = [a for dot in kernel.dots for a in dot.over]
    if axis in depths:
        per_processor, shortest = 1, 256
    elif depths:
        depth = max(64, sizes.hint(volume(depths)))  # deeper scores outweigh their topk
        per_processor, shortest = 3, max(256, 4 * k, 2048 * k // depth)
    elif any(methods.finds_kth_first(topk, blocks) for topk in chosen):
        per_processor, shortest = 1, 32 * k
    elif chosen:
        balanced = math.isqrt(length * k) // 2  # one program merges the k of every part
        per_processor = reductions.BUSY_WARPS
        shortest = max(2048 * length // work, 256, 32 * k, balanced)
    else:
        per_processor, shortest = 4, max(64, 8192 * length // work)
    most = min(per_processor * gpu.processors // blocks.programs, length // shortest, MOST_PARTS)
    least = SHORTEST_SPLIT // 4 if chosen else SHORTEST_SPLIT
    if any(scans_used(s.operands) for s in kernel.stages if axis in s.over):
        least = SHORTEST_SPLIT_IN_THREE
    if most < 2 or work < least:
        return None
    return axis, _most_even(sizes.hint(axis.size), most)


def _most_even(length: int, most: int) -> int:
    """The last part takes what is left over, and the launch lasts as long as it does."""

    def last_part(parts: int) -> int:
        return length - (parts - 1) * (length // (parts * ALIGNMENT) * ALIGNMENT or length // parts)

    most = min(most, length)
    return min(range(max(2, most // 2), most + 1), key=last_part, default=1)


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
    chosen = methods.choose_methods(blocks, wide_tags)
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
