"""Cuts a kernel into tasks for the threads, and refuses the fusions that would run badly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import starmap

import torch

from lowering.cached import cached_property
from lowering.ir import (
    Axes,
    Axis,
    Carry,
    Cast,
    Cutoff,
    Dot,
    Kernel,
    Load,
    Reduce,
    Scan,
    Stage,
    TopK,
    Value,
    scans_used,
    volume,
    walk,
    without,
)
from lowering.passes.bounds import INT32_MAX
from lowering.refusal import Refusal
from lowering.schedule import Grid, Indexing, Pass, Placement, Schedule, Tiling
from lowering.schedule.bundles import Bundle, all_bundles, is_read_once
from lowering.schedule.legality import FusionLimits, place_stages, with_folds_lowered
from lowering.schedule.split import can_split, split
from lowering.sizes import Size, Sizes, ceil_div, floor_div
from lowering.targets.cpu.arrangement import Arranger
from lowering.targets.cpu.costs import Costs
from lowering.targets.cpu.exponentials import cheaper_exponentials
from lowering.targets.cpu.machine import Machine
from lowering.targets.cpu.product.chain import plan_chain
from lowering.targets.cpu.product.choice import plan_product
from lowering.targets.cpu.product.packing import with_packed
from lowering.targets.cpu.product.plan import ProductPlan, stream_order
from lowering.targets.cpu.product.tiling import Tiler
from lowering.targets.cpu.row_tiles import piece_tiles, row_tiles, tables
from lowering.targets.cpu.staging import Staging
from lowering.targets.cpu.text import Narrowing

WORTH_A_LAUNCH = 1 << 17  # elements
DEPTH_PER_ELEMENT = 8  # multiply-adds that take as long as an element of any other pass
MOST_RESULTS = 512  # of a large stage, in each row
SHORTEST_PART = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class CpuSchedule(Schedule):
    bundles: list[Bundle]
    costs: Costs
    sizes: Sizes
    products: Mapping[Dot, ProductPlan] = field(default_factory=dict)

    @cached_property
    def task(self) -> Indexing:
        return Indexing(self.program)

    @cached_property
    def held_as(self) -> Narrowing:
        return Narrowing(self.kernel, self.sizes)

    @cached_property
    def exponentials(self) -> dict[Value, str]:
        return cheaper_exponentials(self.placement)

    @cached_property
    def work(self) -> dict[Bundle | Stage, Size]:
        """In elements."""
        real = (each for each in self.bundles if each.members[0] not in self.kernel.tile_tests)
        work: dict[Bundle | Stage, Size] = {bundle: volume(bundle.axes) for bundle in real}
        for dot in self.kernel.dots:
            work[dot] = floor_div(volume((*dot.axes, *dot.over)), DEPTH_PER_ELEMENT)
        return work

    def tasks(self, axes: Axes) -> int:
        """How many there are along these axes, at the sizes of this call."""
        hint = self.sizes.hint
        return math.prod(ceil_div(hint(axis.size), hint(self.task.extent(axis))) for axis in axes)

    @property
    def is_lopsided(self) -> bool:
        """Whether a product has few tiles, and the last is so short as to leave a thread idle."""
        hint, cut = self.sizes.hint, [a for a in self.kernel.rows if self.tasks((a,)) > 1]
        filled = math.prod(hint(axis.size) / hint(self.task.extent(axis)) for axis in cut)
        return bool(self.products) and len(cut) == 1 and filled < 0.8 * self.tasks(self.kernel.rows)

    def passes(self) -> list[Pass]:
        tilings = [each for each in self.constraints if isinstance(each, Tiling)]
        task = Staging(self.kernel, self.costs, self.held_as, self.task)
        return Arranger(self.placement, tilings, self.products, task).passes()


def fusion_limits(machine: Machine) -> FusionLimits:
    return FusionLimits(
        on_chip=4096,
        enough_rows=machine.threads,
        small_work=2 * WORTH_A_LAUNCH,
        longest_row=machine.cache_bytes // 4,
        chains_products=True,
        pairs_products=True,
        tiles_reductions=True,
        tests_tiles=True,
    )


def schedule_kernel(kernel: Kernel, machine: Machine, sizes: Sizes) -> list[CpuSchedule]:
    whole = _schedule(kernel, machine, sizes)
    _check_row_size(whole)
    _check_repetition(whole)
    _check_scans(whole)
    schedules = [whole]
    if cut := _cut_for_positions(kernel, machine, sizes) or _cut_for_threads(
        kernel, whole, machine
    ):
        schedules = [_schedule(each, machine, sizes) for each in split(kernel, *cut, sizes)]
    elif not kernel.weighings and (kernels := _with_weights_packed(whole)):
        schedules = [_schedule(each, machine, sizes) for each in kernels]
    if any(_overflows(stage, sizes) for each in schedules for stage in each.kernel.stages):
        raise Refusal("positions within a row would not fit in 32 bits")
    return schedules


def _schedule(kernel: Kernel, machine: Machine, sizes: Sizes) -> CpuSchedule:
    kernel = with_folds_lowered(kernel, fusion_limits(machine), sizes)
    costs = Costs(machine.vector_bytes // (8 if _is_wide(kernel) else 4), sizes, kernel.rows)
    placement = place_stages(kernel, fusion_limits(machine), sizes)
    bundles = all_bundles(placement)
    if not kernel.dots:
        rows = row_tiles(kernel, bundles, costs, machine)
        folds = [stage for stage in kernel.stages if isinstance(stage, Carry)]
        pieces = piece_tiles(folds, rows, costs)
        constraints = (*starmap(Grid, rows.items()), *starmap(Tiling, pieces.items()))
        return CpuSchedule(
            kernel, constraints, placement, bundles=bundles, costs=costs, sizes=sizes
        )
    if chain := plan_chain(placement, machine, costs, sizes):
        units = {dot: plan.matrix_unit(dot, costs.lanes) for dot, plan in chain.plans.items()}
        return CpuSchedule(
            kernel,
            chain.constraints,
            placement,
            units,
            bundles=bundles,
            costs=costs,
            sizes=sizes,
            products=chain.plans,
        )
    dot = kernel.dots[0]  # any other is its sibling
    readers = [bundle for bundle in bundles if not placement.tiled.isdisjoint(bundle.reads)]
    plans = _plan_products(placement, readers, machine, costs, sizes)
    plan = plans[dot]
    grid = sorted(kernel.rows, key=lambda axis: axis not in plan.panel.axes)
    within = [axis for stage in _tiled_reductions(placement) for axis in stage.over]
    streamed = () if plan.is_resident else without(dot.axes, (*kernel.rows, *within))
    return CpuSchedule(
        kernel,
        (*(Grid(a, plan.tile(a) or a.size) for a in grid), *stream_order(plan, streamed, readers)),
        Placement(kernel, tiled=()) if plan.is_resident else placement,
        {each: plans[each].matrix_unit(each, costs.lanes) for each in plans},
        bundles=bundles,
        costs=costs,
        sizes=sizes,
        products=plans,
    )


def _tiled_reductions(placement: Placement) -> list[Stage]:
    return [x for x in placement.tiled if isinstance(x, Reduce) and not placement.pieces(x)]


def _plan_products(
    placement: Placement, readers: list[Bundle], machine: Machine, costs: Costs, sizes: Sizes
) -> dict[Dot, ProductPlan]:
    """Siblings share their tiles, and so the cache."""
    kernel = placement.kernel
    share = replace(machine, cache_bytes=machine.cache_bytes // len(kernel.dots))
    plans = {
        dot: plan_product(
            Tiler(kernel, dot, share, costs, sizes), readers, is_read_once(dot, placement)
        )
        for dot in kernel.dots
    }
    tilings = {(plan.is_resident, *map(plan.tile, dot.axes)) for dot, plan in plans.items()}
    if len(plans) > 1 and (len(tilings) > 1 or any(plans[x].is_packed_once(x) for x in plans)):
        raise Refusal("each of the products is faster with tiles of its own")
    return plans


def _with_weights_packed(schedule: CpuSchedule) -> list[Kernel]:
    for dot, plan in schedule.products.items():
        if len(schedule.products) == 1 and plan.is_packed_once(dot):
            width = plan.block[1] * schedule.costs.lanes
            return with_packed(schedule.kernel, dot, plan.panel, plan.columns, width)
    return []


def _is_wide(kernel: Kernel) -> bool:
    """Whether a register should hold 64-bit lanes. A running sum by itself takes two instead."""
    sums = [scan for scan in kernel.scans if scan.op == "add"]
    terms = (x for x in walk(sums, stop=lambda x: x not in sums) if isinstance(x, Cast | Scan))
    doubles = {value for value in kernel.values if value.dtype == torch.float64}
    is_all_int64 = bool(kernel.inputs) and {x.dtype for x in kernel.values} <= {torch.int64}
    has_int64_stage = any(stage.dtype == torch.int64 for stage in kernel.stages)
    return bool(doubles - set(terms)) or has_int64_stage or is_all_int64


def _check_scans(schedule: CpuSchedule) -> None:
    """A scan's total stays in registers, so it cannot wait for the next tile."""
    placement = schedule.placement
    for bundle in schedule.bundles:
        is_tiled = not placement.tiled.isdisjoint((*bundle.reads, *bundle.stages))
        if is_tiled and scans_used(bundle.roots):
            raise Refusal("a scan cannot share a pass with a product or an online fold")


def _check_row_size(schedule: CpuSchedule) -> None:
    """A small stage, such as the norms in a distance, must not make a whole matrix one row."""
    costs, rows = schedule.costs, schedule.kernel.rows
    streamed = _tiled_reductions(schedule.placement)
    for bundle in (x for x in schedule.bundles if x.stages and x.stages[0] not in streamed):
        results, elements = (
            costs.volume(without(axes, rows)) for axes in (bundle.kept, bundle.axes)
        )
        if results > MOST_RESULTS and (2 * elements > WORTH_A_LAUNCH or tables(bundle, costs)):
            raise Refusal("a stage would have too many results in each row")


def _check_repetition(schedule: CpuSchedule) -> None:
    """Every task along a row axis repeats the stages that lack it. Merely counting is cheap."""
    work = {part: schedule.sizes.hint(amount) for part, amount in schedule.work.items()}
    repeated = sum(
        amount * (schedule.tasks(without(schedule.kernel.rows, part.axes)) - 1)
        for part, amount in work.items()
        if not isinstance(part, Bundle) or any(isinstance(x, Load) for x in walk(part.roots))
    )
    if repeated > sum(work.values()) / 8 + WORTH_A_LAUNCH / 4:
        raise Refusal("each task would compute a shared result again")


def _overflows(stage: Stage, sizes: Sizes) -> bool:
    return isinstance(stage, TopK | Cutoff) and not sizes.at_most(
        volume(stage.over), INT32_MAX - 64
    )


def _cut_for_positions(kernel: Kernel, machine: Machine, sizes: Sizes) -> tuple[Axis, int] | None:
    for stage in kernel.stages:
        if _overflows(stage, sizes) and can_split(kernel, stage.over[0]):
            return stage.over[0], machine.threads * ceil_div(sizes.hint(volume(stage.over)), 2**30)
    return None


def _cut_for_threads(
    kernel: Kernel, schedule: CpuSchedule, machine: Machine
) -> tuple[Axis, int] | None:
    """The axis to split and the number of parts, if threads would otherwise be left idle."""
    hint = schedule.sizes.hint
    tasks = schedule.tasks(kernel.rows)
    work_per_task = hint(sum(schedule.work.values())) / tasks
    is_lopsided = tasks <= machine.threads and schedule.is_lopsided
    if (machine.is_filled_by(tasks) and not is_lopsided) or work_per_task < WORTH_A_LAUNCH:
        return None
    if not all(is_read_once(dot, Placement(schedule.kernel)) for dot in schedule.kernel.dots):
        if 2 * tasks <= machine.threads:
            raise Refusal("too few rows would be left to share the product among the threads")
        return None
    # A cut through the depth leaves partial sums to write, so it has to be much the longer.
    depth = [axis for dot in kernel.dots for axis in dot.over]
    lengths = {axis: hint(axis.size) / (16 if axis in depth else 1) for axis in kernel.axes}
    axes = [axis for axis in kernel.axes if can_split(kernel, axis)]
    if not axes:
        return None
    axis = max(axes, key=lengths.__getitem__)
    parts = machine.threads // (1 if is_lopsided else math.gcd(tasks, machine.threads))
    parts = min(parts, int(lengths[axis] // SHORTEST_PART))
    launches = sum(axis in stage.over for stage in kernel.stages)
    return (axis, parts) if parts > 1 and work_per_task >= WORTH_A_LAUNCH * launches**2 else None
