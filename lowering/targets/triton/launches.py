"""From a kernel to its launches: the rewrites that give a GPU enough programs, or less work."""

import math
from functools import partial

from lowering.ir import Axis, Cutoff, Kernel, Scan, Stage, TopK, scans_used, volume, without
from lowering.refusal import Refusal
from lowering.schedule.screening import screen
from lowering.schedule.sieve import sieve
from lowering.schedule.sorting import sort_long_rows
from lowering.schedule.sorting.cutoffs import cut_off_in_runs
from lowering.schedule.sorting.merging import LONGEST_ROW
from lowering.schedule.split import can_split, last_part, split
from lowering.sizes import Sizes
from lowering.targets.triton import methods, reductions
from lowering.targets.triton.atomics import repeatable
from lowering.targets.triton.schedule import Gpu, Role, TritonSchedule
from lowering.targets.triton.tiling import SHORTEST_SPLIT, schedule_launch, unsplit_blocks

LARGEST_K = 8192
MOST_PARTS = 1024
SHORTEST_SPLIT_IN_THREE = 10 << 15  # a scan's totals, a reduction's parts, and their merge
# Past so many launches, cutoffs stay in one kernel, unless so few rows would be slower than eager.
MOST_LAUNCHES, FEWEST_CUTOFFS = 6, 4

Launch = tuple[Kernel, Role]


def schedule_kernel(kernel: Kernel, sizes: Sizes, gpu: Gpu, autotune: bool) -> list[TritonSchedule]:
    if any(scatter.over and scatter.combine == "mul" for scatter in kernel.scatters):
        raise Refusal("a GPU has no atomic multiplication")
    kernels = repeatable(kernel, sizes) if gpu.is_deterministic else [kernel]
    launches = (launch for each in kernels for launch in _launches(each, sizes, gpu))
    return [schedule_launch(*launch, sizes, gpu, autotune) for launch in launches]


def _launches(kernel: Kernel, sizes: Sizes, gpu: Gpu) -> list[Launch]:
    for topk in (stage for stage in kernel.stages if isinstance(stage, TopK)):
        if topk.rank and not sizes.at_most(topk.k, LARGEST_K):
            if not sizes.equal(topk.k, volume(topk.over)):
                raise Refusal(f"k is at most {LARGEST_K}")
            first, merges = sort_long_rows(kernel, topk.rank, sizes)
            launches = [launch for each in first for launch in _as_split(each, sizes, gpu)]
            return launches + [(each, Role.MERGE) for each in merges]
    if launches := _with_cutoff_shared_out(kernel, sizes, gpu):
        return launches
    if sieved := screen(kernel, sizes) or sieve(kernel, sizes):
        summary, selection = sieved
        return [(summary, Role.ANY), (selection, Role.CANDIDATES)]
    return _as_split(kernel, sizes, gpu)


def _with_cutoff_shared_out(kernel: Kernel, sizes: Sizes, gpu: Gpu) -> list[Launch]:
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


def _as_split(kernel: Kernel, sizes: Sizes, gpu: Gpu) -> list[Launch]:
    cut = None if kernel.is_partial else _choose_split(kernel, sizes, gpu)
    return [(each, Role.ANY) for each in (split(kernel, *cut, sizes) if cut else [kernel])]


def _choose_split(kernel: Kernel, sizes: Sizes, gpu: Gpu) -> tuple[Axis, int] | None:
    """The axis to cut and the number of parts, if there are too few programs for the GPU."""
    passes: list[Stage | Scan] = [*kernel.stages, *kernel.scans]
    if not passes:
        return None
    blocks = unsplit_blocks(kernel, sizes, gpu)
    if blocks.rows != kernel.rows:
        return None  # only the kernel with the scatter could share out the axes of its writes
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
        balanced = max(SHORTEST_SPLIT // 2, math.isqrt(length * k))  # a part, and their merge
        per_processor, shortest = 1, min(32 * k, balanced)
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
    most = min(most, length)
    return min(range(max(2, most // 2), most + 1), key=partial(last_part, length), default=1)
