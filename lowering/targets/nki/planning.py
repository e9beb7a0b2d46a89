"""Chooses a kernel's layout, and whether to split it or to call a routine."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch

from lowering.ir import Buffer, Cutoff, Kernel, TopK, stages_used, volume
from lowering.passes.folds import lower_folds
from lowering.refusal import Refusal
from lowering.schedule import Placement
from lowering.schedule.legality import FusionLimits, with_folds_lowered
from lowering.sizes import Sizes
from lowering.targets.nki.chips import CHIPS, PARTITIONS
from lowering.targets.nki.collisions import spare_bytes
from lowering.targets.nki.costs import BARRIER_SECONDS, DMA_LATENCY_SECONDS, LAUNCH_SECONDS
from lowering.targets.nki.cutting import cut_after_product, cut_after_scan, cut_at
from lowering.targets.nki.estimate import Estimate
from lowering.targets.nki.families import layouts
from lowering.targets.nki.few_rows import dealt_out, lanes_of, splits, with_lanes
from lowering.targets.nki.instruction_selection import Spans, select_instructions
from lowering.targets.nki.launches import Launch
from lowering.targets.nki.layout import TileLayout
from lowering.targets.nki.quotients import with_exact_quotients
from lowering.targets.nki.regular import extent
from lowering.targets.nki.rolling import loop_constraints
from lowering.targets.nki.routines import routine_for
from lowering.targets.nki.schedule import NkiSchedule, final_placement, schedule_of

LIMITS = FusionLimits(
    on_chip=1024,
    enough_rows=2,
    small_work=1 << 16,
    chains_products=True,
    rounds_stored_products=True,
    scatters_as_rows=True,
)
SBUF_BYTES = min(chip.sbuf_bytes for chip in CHIPS.values())  # one source serves every chip
LARGE_K = 64  # beyond it, a routine may be worth sending the scores through memory
_SMALL_SCORES = 1 / 6  # of the largest input: scores that go through memory for any k
_HANDOVER_SECONDS = BARRIER_SECONDS + 2 * DMA_LATENCY_SECONDS
_WIDTHS_TRIED = 4


class _Step(NamedTuple):
    schedule: NkiSchedule
    seconds: float
    spans: Spans  # of all the narrow results so far


def plan(kernel: Kernel, sizes: Sizes) -> Launch:
    steps = tuple(step.schedule for step in _fastest(with_exact_quotients(kernel), sizes, {}))
    return Launch(kernel, (), steps[0].placement, steps=steps)


def _fastest(kernel: Kernel, sizes: Sizes, spans: Spans, may_split: bool = True) -> list[_Step]:
    def plans() -> Iterator[Callable[[], list[_Step]]]:
        yield partial(_printed, kernel, sizes, spans)
        if (number := _stage_for_a_routine(kernel)) is not None:
            yield partial(_around_routine, kernel, number, sizes, spans)
        if _has_narrow_product(kernel):
            yield partial(_after_product, kernel, sizes, spans)
        if _scatters_a_narrow_scan(kernel):
            yield partial(_after_scan, kernel, sizes, spans)
        if dealt := dealt_out(kernel):
            yield partial(_printed, dealt, sizes, spans)
        for kernels in splits(kernel, sizes) if may_split else ():
            yield partial(_in_parts, kernels, sizes, spans)

    return _best_of(plans())


def _best_of(plans: Iterable[Callable[[], list[_Step]]]) -> list[_Step]:
    """Of those that are not refused. One that is quicker than a launch ends the search."""
    found, refusals = [], []
    for make in plans:
        try:
            found.append(make())
        except Refusal as refusal:
            refusals.append(refusal)
        if found and _seconds(found[-1]) < LAUNCH_SECONDS:
            break
    if not found:
        raise refusals[0]
    return min(found, key=_seconds)


def _seconds(steps: list[_Step]) -> float:
    return sum(step.seconds for step in steps) + (len(steps) - 1) * _HANDOVER_SECONDS


def _stage_for_a_routine(kernel: Kernel) -> int | None:
    """The first that needs one, or else the first topk that may gain by one."""
    stages, has_few_rows = kernel.stages, volume(kernel.rows) <= PARTITIONS
    topks = (stage for stage in stages if isinstance(stage, TopK) and stage.k > 1)
    chosen: list[Cutoff | TopK] = [stage for stage in stages if isinstance(stage, Cutoff)]
    chosen += [topk for topk in topks if has_few_rows or _is_beyond_search(topk)]
    return stages.index(chosen[0]) if chosen else None


def _is_beyond_search(topk: TopK) -> bool:
    return topk.k > (1 if topk.dtype == torch.int64 else LARGE_K)


def _around_routine(kernel: Kernel, number: int, sizes: Sizes, spans: Spans) -> list[_Step]:
    before, alone, after = cut_at(kernel, number)
    stage = kernel.stages[number]
    is_optional = isinstance(stage, TopK) and not _is_beyond_search(stage)
    if before and is_optional:
        _check_scores(before)
    steps = _fastest(before, sizes, spans) if before else []
    spans = steps[-1].spans if steps else spans
    routine = routine_for(alone, spans)
    spans = {**spans, **routine.spans}
    steps.append(_Step(routine, routine.tiles.seconds, spans))
    return steps + (_fastest(after, sizes, spans) if after else [])


def _has_narrow_product(kernel: Kernel) -> bool:
    """Whether the stages that read it would have only its few rows across the partitions."""
    if len(kernel.dots) != 1 or len(kernel.stages) == 1 or volume(kernel.rows) >= PARTITIONS:
        return False
    return set(kernel.rows) <= set(kernel.dots[0].axes) and not stages_used(kernel.dots[0].operands)


def _after_product(kernel: Kernel, sizes: Sizes, spans: Spans) -> list[_Step]:
    product, rest = cut_after_product(kernel)
    _check_scores(product)
    return _printed(product, sizes, spans) + _fastest(rest, sizes, spans)


def _scatters_a_narrow_scan(kernel: Kernel) -> bool:
    """Whether each transfer would write just one element for each of its few rows."""
    if not kernel.scatters or len(kernel.scans) != 1 or volume(kernel.rows) >= PARTITIONS:
        return False
    return set(kernel.rows) <= set(kernel.scans[0].axes) and not kernel.stages


def _after_scan(kernel: Kernel, sizes: Sizes, spans: Spans) -> list[_Step]:
    scan, rest = cut_after_scan(kernel)
    steps = _fastest(scan, sizes, spans)
    return steps + _fastest(rest, sizes, steps[-1].spans)


def _check_scores(maker: Kernel) -> None:
    if _bytes(maker.outputs) > _SMALL_SCORES * _bytes(maker.inputs):
        raise Refusal("the scores would go through memory")


def _bytes(buffers: Iterable[Buffer]) -> int:
    """Of the largest."""
    return max((extent(buffer) * buffer.dtype.itemsize for buffer in buffers), default=0)


def _in_parts(kernels: list[Kernel], sizes: Sizes, spans: Spans) -> list[_Step]:
    steps = []
    for kernel in kernels:
        way = _printed if kernel.is_partial else partial(_fastest, may_split=False)
        steps += way(kernel, sizes, spans)
        spans = steps[-1].spans
    return steps


def _printed(kernel: Kernel, sizes: Sizes, spans: Spans) -> list[_Step]:
    kernel = _without_folds(kernel, sizes)
    ways = (False, True) if lanes_of(kernel) else (False,)
    return _best_of(partial(_step, kernel, spans, in_lanes) for in_lanes in ways)


def _step(kernel: Kernel, spans: Spans, in_lanes: bool) -> list[_Step]:
    selected = select_instructions(with_lanes(kernel) if in_lanes else kernel, spans)
    estimate = _best_layout(selected.kernel)
    schedule = schedule_of(kernel, selected.inside, estimate.layout, loop_constraints(estimate))
    return [_Step(schedule, estimate.seconds, {**spans, **selected.spans})]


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
