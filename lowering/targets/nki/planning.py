"""Chooses a kernel's layout, and whether to split it or to call a routine."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch

from lowering.ir import Cutoff, Kernel, TopK, volume
from lowering.passes.folds import lower_folds
from lowering.refusal import Refusal
from lowering.schedule import Placement
from lowering.schedule.legality import FusionLimits, with_folds_lowered
from lowering.sizes import Sizes
from lowering.targets.nki.chips import CHIPS, PARTITIONS
from lowering.targets.nki.collisions import spare_bytes
from lowering.targets.nki.costs import LAUNCH_SECONDS
from lowering.targets.nki.cutting import cut_at
from lowering.targets.nki.estimate import Estimate
from lowering.targets.nki.families import layouts
from lowering.targets.nki.few_rows import lanes_of, splits, with_lanes
from lowering.targets.nki.instruction_selection import Spans, select_instructions
from lowering.targets.nki.layout import TileLayout
from lowering.targets.nki.rolling import loop_constraints
from lowering.targets.nki.routines import routine_for
from lowering.targets.nki.schedule import NkiSchedule, final_placement, schedule_of

LIMITS = FusionLimits(
    on_chip=1024, enough_rows=2, small_work=1 << 16, chains_products=True, scatters_as_rows=True
)
SBUF_BYTES = min(chip.sbuf_bytes for chip in CHIPS.values())  # one source serves every chip
LARGE_K = 64  # beyond it, a routine may be worth sending the scores through memory
_WIDTHS_TRIED = 4


class _Launch(NamedTuple):
    schedule: NkiSchedule
    seconds: float
    spans: Spans  # of all the narrow results so far


def plan(kernel: Kernel, sizes: Sizes) -> list[NkiSchedule]:
    return [launch.schedule for launch in _fastest(kernel, sizes, {})]


def _fastest(kernel: Kernel, sizes: Sizes, spans: Spans) -> list[_Launch]:
    def plans() -> Iterator[Callable[[], list[_Launch]]]:
        yield partial(_printed, [kernel], sizes, spans)
        if (number := _stage_for_a_routine(kernel)) is not None:
            yield partial(_around_routine, kernel, number, sizes, spans)
        for kernels in splits(kernel, sizes):
            yield partial(_printed, kernels, sizes, spans)

    return _best_of(plans())


def _best_of(plans: Iterable[Callable[[], list[_Launch]]]) -> list[_Launch]:
    """Of those that are not refused. One that is quicker than two launches ends the search."""
    found, refusals = [], []
    for make in plans:
        try:
            found.append(make())
        except Refusal as refusal:
            refusals.append(refusal)
        if found and _seconds(found[-1]) < 2 * LAUNCH_SECONDS:
            break
    if not found:
        raise refusals[0]
    return min(found, key=_seconds)


def _seconds(launches: list[_Launch]) -> float:
    return sum(launch.seconds + LAUNCH_SECONDS for launch in launches)


def _stage_for_a_routine(kernel: Kernel) -> int | None:
    """The first that needs one, or else the first topk that may gain by one."""
    stages, has_few_rows = kernel.stages, volume(kernel.rows) <= PARTITIONS
    chosen: list[Cutoff | TopK] = [stage for stage in stages if isinstance(stage, Cutoff)]
    for topk in (each for each in stages if isinstance(each, TopK) and each.k > 1):
        chosen += [topk] * (has_few_rows or _is_beyond_search(topk))
    return stages.index(chosen[0]) if chosen else None


def _is_beyond_search(topk: TopK) -> bool:
    return topk.k > (1 if topk.dtype == torch.int64 else LARGE_K)


def _around_routine(kernel: Kernel, number: int, sizes: Sizes, spans: Spans) -> list[_Launch]:
    before, alone, after = cut_at(kernel, number)
    if before and isinstance(stage := kernel.stages[number], TopK) and not _is_beyond_search(stage):
        raise Refusal("the scores would go through memory")
    launches = _fastest(before, sizes, spans) if before else []
    spans = launches[-1].spans if launches else spans
    routine = routine_for(alone, spans)
    spans = {**spans, **routine.spans}
    launches.append(_Launch(routine, routine.tiles.seconds, spans))
    return launches + (_fastest(after, sizes, spans) if after else [])


def _printed(kernels: list[Kernel], sizes: Sizes, spans: Spans) -> list[_Launch]:
    launches = []
    for kernel in (_without_folds(each, sizes) for each in kernels):
        ways = (False, True) if lanes_of(kernel) else (False,)
        launches += _best_of(partial(_launch, kernel, spans, way) for way in ways)
        spans = launches[-1].spans
    return launches


def _launch(kernel: Kernel, spans: Spans, in_lanes: bool) -> list[_Launch]:
    arranged = with_lanes(kernel) if in_lanes else kernel
    selected = select_instructions(arranged, spans)
    estimate = _best_layout(selected.kernel)
    inside = dict(zip(arranged.inputs, selected.inputs, strict=True))
    inputs = tuple(inside[buffer] for buffer in kernel.inputs)
    schedule = schedule_of(kernel, inputs, estimate.layout, loop_constraints(estimate))
    return [_Launch(schedule, estimate.seconds, {**spans, **selected.spans})]


def _without_folds(kernel: Kernel, sizes: Sizes) -> Kernel:
    """Uneven parts are padded, and an online fold cannot take a tile of nothing but padding."""
    if any(axis.limit is not None for axis in kernel.axes):
        return lower_folds(kernel)
    return with_folds_lowered(kernel, LIMITS, sizes)


def _best_layout(kernel: Kernel) -> Estimate:
    found: list[Estimate] = []
    for family in layouts(kernel):
        estimates = _estimates(family)
        found += islice(
            (each for each in estimates if each.sbuf_bytes <= SBUF_BYTES), _WIDTHS_TRIED
        )
    if found:
        return min(_with_spares(found), key=lambda estimate: estimate.seconds)
    if any(set(kernel.rows).isdisjoint((*d.left_axes, *d.right_axes)) for d in kernel.dots):
        raise Refusal("the product would have to be reduced across partitions")
    raise Refusal("no tiling suits all its stages and fits in SBUF")


def _with_spares(estimates: list[Estimate]) -> list[Estimate]:
    shared = (x.layout for x in estimates if x.layout.row_loops and spare_bytes(x.layout.kernel))
    return estimates + [Estimate(replace(each, has_spare=True)) for each in shared]


def _estimates(family: Iterable[TileLayout]) -> Iterator[Estimate]:
    placements: dict[Hashable, Placement] = {}
    for layout in family:
        depths = (axis for dot in layout.kernel.dots for axis in dot.over)
        key = layout.free(layout.order), layout.looped(depths)
        if key not in placements:
            placements[key] = final_placement(layout)
        yield Estimate(replace(layout, placement=placements[key]))
