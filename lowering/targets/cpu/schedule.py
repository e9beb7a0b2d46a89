"""Cuts a kernel into tasks for the threads, and refuses the fusions that would run badly."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap

import torch

from lowering.ir import Axes, Axis, Kernel, Stage, TopK, volume, without
from lowering.refusal import Refusal
from lowering.schedule import Grid, MatrixUnit, Schedule, Tiling, Vector
from lowering.schedule.split import can_split, split
from lowering.sizes import Size, Sizes, ceil_div, floor_div
from lowering.targets.cpu.costs import Costs
from lowering.targets.cpu.machine import Machine
from lowering.targets.cpu.narrowing import INT32_MAX
from lowering.targets.cpu.nests import Nest, nests_by_phase, product_is_read_once
from lowering.targets.cpu.places import Tile
from lowering.targets.cpu.product.choice import plan_product
from lowering.targets.cpu.product.grouping import promote_grouped
from lowering.targets.cpu.product.plan import ProductPlan, stream_order
from lowering.targets.cpu.product.tiling import Tiler
from lowering.targets.cpu.row_tiles import row_tiles, tables

WORTH_A_LAUNCH = 1 << 17  # elements
DEPTH_PER_ELEMENT = 8  # multiply-adds that take as long as an element of any other pass
MOST_RESULTS = 512  # of a large stage, in each row
SHORTEST_PART = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class CpuSchedule(Schedule):
    nests: list[list[Nest]]  # by phase
    costs: Costs
    sizes: Sizes
    product: ProductPlan | None = None

    @cached_property
    def task(self) -> Tile:
        return Tile(tuple(c for c in self.constraints if isinstance(c, Grid)))

    @property
    def streaming(self) -> list[Tiling]:
        """The loops, within a task, over the tiles of a product."""
        return [c for c in self.constraints if isinstance(c, Tiling)]

    @cached_property
    def work(self) -> dict[Nest | Stage, Size]:
        """In elements."""
        nests = (nest for phase in self.nests for nest in phase)
        work: dict[Nest | Stage, Size] = {nest: volume(nest.axes) for nest in nests}
        if dot := self.kernel.dot:
            work[dot] = floor_div(volume((*dot.axes, *dot.over)), DEPTH_PER_ELEMENT)
        return work

    def tasks(self, axes: Axes) -> int:
        """How many there are along these axes, at the sizes of this call."""
        hint = self.sizes.hint
        return math.prod(ceil_div(hint(axis.size), hint(self.task.extent(axis))) for axis in axes)


def schedule_kernel(kernel: Kernel, machine: Machine, sizes: Sizes) -> list[CpuSchedule]:
    kernel = promote_grouped(kernel, sizes)
    whole = _schedule(kernel, machine, sizes)
    _check_row_size(whole)
    _check_repetition(whole)
    schedules = [whole]
    if cut := _cut_for_positions(whole, machine) or _cut_for_threads(whole, machine):
        schedules = [_schedule(each, machine, sizes) for each in split(kernel, *cut, sizes)]
    if any(_overflows(stage, sizes) for each in schedules for stage in each.kernel.stages):
        raise Refusal("positions within a row would not fit in 32 bits")
    return schedules


def _schedule(kernel: Kernel, machine: Machine, sizes: Sizes) -> CpuSchedule:
    is_wide = any(value.dtype == torch.float64 for value in kernel.values) or any(
        stage.dtype == torch.int64 for stage in kernel.stages
    )
    costs = Costs(machine.vector_bytes // (8 if is_wide else 4), sizes, kernel.rows)
    nests, dot = nests_by_phase(kernel), kernel.dot
    every = [nest for phase in nests for nest in phase]
    if not dot:
        grid = tuple(starmap(Grid, row_tiles(kernel, every, costs, machine).items()))
        return CpuSchedule(kernel, grid, nests=nests, costs=costs, sizes=sizes)
    plan = plan_product(Tiler(kernel, dot, machine, costs, sizes), nests)
    rows = sorted(kernel.rows, key=lambda axis: axis not in plan.panel.axes)
    grid = tuple(Grid(axis, plan.tile(axis) or axis.size) for axis in rows)
    streamed = () if plan.is_resident else without(dot.axes, kernel.rows)
    sides = [Vector(plan.rows, plan.block[0]), Vector(plan.columns, plan.block[1] * costs.lanes)]
    left, right = sides if plan.panel is dot.right else sides[::-1]
    unit = MatrixUnit(left, right, Vector(dot.over[-1], 1))
    constraints = (*grid, *stream_order(plan, streamed, every))
    return CpuSchedule(
        kernel, constraints, unit, nests=nests, costs=costs, sizes=sizes, product=plan
    )


def _check_row_size(schedule: CpuSchedule) -> None:
    """A small stage, such as the norms in a distance, must not make a whole matrix one row."""
    costs, rows = schedule.costs, schedule.kernel.rows
    for nest in (nest for phase in schedule.nests for nest in phase if nest.stages):
        results, elements = (costs.volume(without(axes, rows)) for axes in (nest.kept, nest.axes))
        if results > MOST_RESULTS and (2 * elements > WORTH_A_LAUNCH or tables(nest, costs)):
            raise Refusal("a stage would have too many results in each row")


def _check_repetition(schedule: CpuSchedule) -> None:
    """Every task along a row axis repeats the stages that lack it."""
    work = {part: schedule.sizes.hint(amount) for part, amount in schedule.work.items()}
    repeated = sum(
        amount * (schedule.tasks(without(schedule.kernel.rows, part.axes)) - 1)
        for part, amount in work.items()
    )
    if repeated > sum(work.values()) / 8 + WORTH_A_LAUNCH / 4:
        raise Refusal("each task would compute a shared result again")


def _overflows(stage: Stage, sizes: Sizes) -> bool:
    return isinstance(stage, TopK) and not sizes.at_most(volume(stage.over), INT32_MAX - 64)


def _cut_for_positions(schedule: CpuSchedule, machine: Machine) -> tuple[Axis, int] | None:
    kernel, sizes = schedule.kernel, schedule.sizes
    for stage in kernel.stages:
        if _overflows(stage, sizes) and can_split(kernel, stage.over[0]):
            return stage.over[0], machine.threads * ceil_div(sizes.hint(volume(stage.over)), 2**30)
    return None


def _cut_for_threads(schedule: CpuSchedule, machine: Machine) -> tuple[Axis, int] | None:
    """The axis to split and the number of parts, if threads would otherwise be left idle."""
    kernel, hint = schedule.kernel, schedule.sizes.hint
    tasks = schedule.tasks(kernel.rows)
    work_per_task = hint(sum(schedule.work.values())) / tasks
    if machine.is_filled_by(tasks) or work_per_task < WORTH_A_LAUNCH:
        return None
    if kernel.dot and not product_is_read_once(kernel, schedule.nests):
        if 2 * tasks <= machine.threads:
            raise Refusal("too few rows would be left to share the product among the threads")
        return None
    # A cut through the depth leaves partial sums to write, so it has to be much the longer.
    depth = kernel.dot.over if kernel.dot else ()
    lengths = {axis: hint(axis.size) / (16 if axis in depth else 1) for axis in kernel.axes}
    axes = [axis for axis in kernel.axes if can_split(kernel, axis)]
    if not axes:
        return None
    axis, parts = max(axes, key=lengths.__getitem__), math.lcm(tasks, machine.threads) // tasks
    parts = min(parts, int(lengths[axis] // SHORTEST_PART))
    launches = sum(axis in stage.over for stage in kernel.stages)
    return (axis, parts) if parts > 1 and work_per_task >= WORTH_A_LAUNCH * launches**2 else None
