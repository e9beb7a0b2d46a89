"""Cuts a kernel into tasks for the threads."""

import math
from dataclasses import dataclass, field
from itertools import filterfalse, starmap

import torch

from lowering.ir import Axis, Kernel, Load, Stage, TopK, Value, volume, without
from lowering.passes.split import can_split, split
from lowering.refusal import Refusal
from lowering.schedules import Grid, MatrixUnit, Schedule, Tiling, Vector
from lowering.sizes import Sizes, is_static, product
from lowering.targets.cpu.costs import Costs, Method
from lowering.targets.cpu.expressions import needed
from lowering.targets.cpu.grouping import promote_grouped
from lowering.targets.cpu.machine import Machine
from lowering.targets.cpu.narrowing import INT32_MAX
from lowering.targets.cpu.nests import Nest, is_part, nests_by_phase
from lowering.targets.cpu.places import Place, Tile, memory_places
from lowering.targets.cpu.product_plan import ProductPlan, ProductPlanner, stream_order

TASK_ELEMENTS = 4096  # so that a task's passes find its rows in the first-level cache
COLUMNS = 1024  # that a task reduces side by side: a page of each row
SQUARE = 64  # the side of a task that reads one way and writes the other
MOST_RESULTS = 512
WORTH_A_LAUNCH = 1 << 17  # elements
DEPTH_PER_ELEMENT = 8  # multiply-adds that take as long as an element of any other pass


@dataclass(frozen=True, eq=False, kw_only=True)
class CpuSchedule(Schedule):
    nests: list[list[Nest]]
    costs: Costs
    sizes: Sizes
    product: ProductPlan | None = field(default=None)

    @property
    def task(self) -> Tile:
        return Tile(tuple(c for c in self.constraints if isinstance(c, Grid)))

    @property
    def streaming(self) -> list[Tiling]:
        """The loops, within a task, over the tiles of a product."""
        return [c for c in self.constraints if isinstance(c, Tiling)]


def schedule_kernel(kernel: Kernel, machine: Machine, sizes: Sizes) -> list[CpuSchedule]:
    kernel = promote_grouped(kernel, sizes)
    whole = _schedule(kernel, machine, sizes)
    _check_row_size(whole)
    _check_repetition(whole)
    schedules = [whole]
    if cut := _cut(whole, machine):
        schedules = [_schedule(each, machine, sizes) for each in split(kernel, *cut, sizes)]
    if any(_overflows(stage, sizes) for each in schedules for stage in each.kernel.stages):
        raise Refusal("positions within a row would not fit in 32 bits")
    return schedules


def _schedule(kernel: Kernel, machine: Machine, sizes: Sizes) -> CpuSchedule:
    is_wide = any(value.dtype == torch.float64 for value in kernel.values) or any(
        stage.dtype == torch.int64 for stage in kernel.stages
    )
    costs = Costs(machine.vector_bytes // (8 if is_wide else 4), sizes, kernel.rows)
    nests = nests_by_phase(kernel)
    every = [nest for phase in nests for nest in phase]
    if not kernel.dot:
        grid = tuple(starmap(Grid, _row_tiles(kernel, every, costs, machine).items()))
        return CpuSchedule(kernel, grid, nests=nests, costs=costs, sizes=sizes)
    plan = ProductPlanner(kernel, nests, machine, costs, sizes).plan()
    rows = sorted(kernel.rows, key=lambda axis: axis not in plan.panel.axes)
    grid = tuple(Grid(axis, plan.tile(axis) or axis.size) for axis in rows)
    columns = () if plan.is_resident else without(kernel.dot.axes, kernel.rows)
    sides = [Vector(plan.rows, plan.block[0]), Vector(plan.columns, plan.block[1] * costs.lanes)]
    left, right = sides if plan.panel is kernel.dot.right else sides[::-1]
    return CpuSchedule(
        kernel,
        (*grid, *stream_order(plan, columns, every)),
        MatrixUnit(left, right, Vector(kernel.dot.over[-1], 1)),
        nests=nests,
        costs=costs,
        sizes=sizes,
        product=plan,
    )


def _row_tiles(
    kernel: Kernel, nests: list[Nest], costs: Costs, machine: Machine
) -> dict[Axis, int]:
    """Whole vectors along the rows that the largest nests want in their lanes, then more rows."""
    places, everything = memory_places(kernel), Tile(())
    largest = max(costs.volume(nest.axes) for nest in nests)
    heavy = [nest for nest in nests if 2 * costs.volume(nest.axes) > largest]
    per_row = max(costs.volume(without(nest.axes, kernel.rows)) for nest in nests)
    wanted: dict[Axis | None, int] = {}
    for nest in heavy:
        lane, method = costs.choose(nest, places, everything)
        read = [places[value] for value in needed(nest.roots, places) if value in places]
        turned = {p.unit_axis(everything) for p in read if costs.transposes(p, everything, lane)}
        if turned or method is Method.NETWORK:
            wanted |= dict.fromkeys([lane, *turned], SQUARE if per_row == 1 else costs.lanes)
        elif per_row > 1:
            cached = max(machine.cache_bytes // 16 // per_row // SQUARE, 1) * SQUARE
            is_read_once = len(heavy) == 1 and method is not Method.POOL
            wanted.setdefault(lane, COLUMNS if is_read_once else min(cached, COLUMNS))
        else:
            wanted.setdefault(lane, costs.lanes)
    # Tasks that gather from the same part of a table follow one another, while it is in the cache.
    shared = {
        a for nest in heavy for load in _tables(nest, places, costs) for a in load.index.strides
    }
    rows = sorted(kernel.rows, key=lambda axis: not (is_part(axis) or axis in shared))
    tiles = {
        axis: 1 if is_part(axis) else _within(axis, wanted.get(axis, 1), costs.lanes)
        for axis in rows
    }
    for axis in sorted(filterfalse(is_part, reversed(rows)), key=lambda axis: axis not in wanted):
        room = TASK_ELEMENTS // (per_row * math.prod(tiles.values()))
        tiles[axis] = _within(axis, tiles[axis] * max(room, 1), costs.lanes)
    return tiles


def _within(axis: Axis, most: int, lanes: int) -> int:
    """A tile of about `most` that cuts the axis evenly, into whole vectors if it has any."""
    if not is_static(axis.size):
        return most - most % lanes if most > lanes else most
    count = -(-axis.size // most)
    step = lanes if most >= lanes else 1
    return min(-(-axis.size // (count * step)) * step, axis.size)


def _work(schedule: CpuSchedule) -> dict[Nest | Stage, float]:
    """In elements, at the sizes of this call."""
    hint, dot = schedule.sizes.hint, schedule.kernel.dot
    work: dict[Nest | Stage, float] = {
        nest: hint(volume(nest.axes)) for phase in schedule.nests for nest in phase
    }
    if dot:
        work[dot] = hint(volume((*dot.axes, *dot.over))) / DEPTH_PER_ELEMENT
    return work


def _tasks(schedule: CpuSchedule, axes: tuple[Axis, ...]) -> int:
    hint, task = schedule.sizes.hint, schedule.task
    return math.prod(-(-hint(axis.size) // max(hint(task.extent(axis)), 1)) for axis in axes)


def _check_row_size(schedule: CpuSchedule) -> None:
    """A small stage, such as the norms in a distance, must not make a whole matrix one row."""
    costs, rows = schedule.costs, schedule.kernel.rows
    for nest in (nest for phase in schedule.nests for nest in phase if nest.stages):
        results, elements = (costs.volume(without(a, rows)) for a in (nest.kept, nest.axes))
        if results > MOST_RESULTS and (elements > 128 * MOST_RESULTS or _gathers(nest, schedule)):
            raise Refusal("a stage would have too many results in each row")


def _gathers(nest: Nest, schedule: CpuSchedule) -> bool:
    return bool(_tables(nest, memory_places(schedule.kernel), schedule.costs))


def _tables(nest: Nest, places: dict[Value, Place], costs: Costs) -> list[Load]:
    """The large tensors of which the nest reads single elements, at positions that are data."""
    loads = (value for value in needed(nest.roots, places) if isinstance(value, Load))
    return [
        load
        for load in loads
        if 1 in load.index.lookups.values() and costs.estimate(product(load.buffer.shape)) > 1 << 18
    ]


def _check_repetition(schedule: CpuSchedule) -> None:
    """Every task along a row axis repeats the stages that lack it."""
    work = _work(schedule)
    repeated = sum(
        amount * (_tasks(schedule, without(schedule.kernel.rows, part.axes)) - 1)
        for part, amount in work.items()
    )
    if repeated > sum(work.values()) / 8 + WORTH_A_LAUNCH / 4:
        raise Refusal("each task would compute a shared result again")


def _cut(schedule: CpuSchedule, machine: Machine) -> tuple[Axis, int] | None:
    """The axis to split and the number of parts, if threads would otherwise be left idle."""
    kernel, sizes = schedule.kernel, schedule.sizes
    tasks, threads = max(_tasks(schedule, kernel.rows), 1), machine.threads
    parts = 1
    if tasks < 0.8 * -(-tasks // threads) * threads:
        parts = math.lcm(tasks, threads) // tasks
    for stage in kernel.stages:
        if _overflows(stage, sizes) and can_split(kernel, stage.over[0]):
            return stage.over[0], threads * (sizes.hint(volume(stage.over)) // 2**30 + 1)
    depth = kernel.dot.over if kernel.dot else ()
    axes = (axis for axis in kernel.axes if parts > 1 and can_split(kernel, axis))
    axis = max(
        axes, key=lambda axis: sizes.hint(axis.size) / (16 if axis in depth else 1), default=None
    )
    if axis is None or (
        schedule.product
        and schedule.product.is_resident
        and axis not in depth
        and len(kernel.stages) > 2
    ):
        return None
    launches = sum(axis in stage.over for stage in kernel.stages)
    is_worth_it = sum(_work(schedule).values()) / tasks >= WORTH_A_LAUNCH * launches**2
    return (axis, parts) if is_worth_it and sizes.hint(axis.size) >= 64 * parts else None


def _overflows(stage: Stage, sizes: Sizes) -> bool:
    return isinstance(stage, TopK) and not sizes.at_most(volume(stage.over), INT32_MAX - 64)
