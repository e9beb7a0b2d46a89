"""Which factor fills the lanes, and whether the sums stay: the cheapest of all the ways."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product as pairings

from lowering.ir import Axis, Dot, Load, Value, volume, without
from lowering.refusal import Refusal
from lowering.schedule.bundles import Bundle
from lowering.sizes import ceil_div
from lowering.targets.cpu.costs import TRANSPOSITION, Costs, Method
from lowering.targets.cpu.product.kinds import TableScan
from lowering.targets.cpu.product.packing import Strips
from lowering.targets.cpu.product.plan import Form, ProductPlan, unit_axes
from lowering.targets.cpu.product.tiling import Tiler

COPY = 8  # cycles per vector that comes from memory
KEPT = 0.75  # a guess at the share of rows that pass a filter


def plan_product(tiler: Tiler, readers: list[Bundle], can_stream: bool) -> ProductPlan:
    plans = [
        plan
        for plan in map(tiler.tiled, _roles(tiler.dot))
        if (_fits(tiler, plan) if plan.is_resident else can_stream and _keeps_order(plan, readers))
    ]
    if not plans:
        raise Refusal("the product cannot be streamed, and would not fit in the cache")
    return min(plans, key=partial(_cycles, tiler, readers))


def _roles(dot: Dot) -> Iterator[ProductPlan]:
    lefts, rights = ([a for a in side if not a.is_part] for side in (dot.left_axes, dot.right_axes))
    if dot.groups:  # each run of rows is packed, and meets its matrix where that lies
        yield from (
            ProductPlan(dot.left, dot.right, *two, False) for two in pairings(lefts, rights)
        )
        return
    for left, right, resident in pairings(lefts, rights, (False, True)):
        if isinstance(dot, TableScan):
            yield ProductPlan(dot.left, dot.codes, left, right, resident)
            continue
        if not isinstance(dot.left, Strips):
            yield ProductPlan(dot.right, dot.left, right, left, resident)
        if not isinstance(dot.right, Strips):
            yield ProductPlan(dot.left, dot.right, left, right, resident)


def _fits(tiler: Tiler, plan: ProductPlan) -> bool:
    axes, rows = tiler.dot.axes, tiler.kernel.rows
    rows_per_task = math.prod(plan.tile(axis) or 1 for axis in axes if axis in rows)
    return tiler.sizes.at_most(volume(without(axes, rows)), 4 * tiler.cache // rows_per_task)


def _keeps_order(plan: ProductPlan, readers: list[Bundle]) -> bool:
    """Whether streamed tiles can show each topk its elements in order, as its ties need."""
    orders = {bundle.over for bundle in readers if bundle.topk}
    outer = {axis for over in orders for axis in over[:-1]}
    stepped = set(without((*plan.panel.axes, *plan.scalars.axes), (plan.rows, plan.columns)))
    return not outer or (len(orders) == 1 and outer <= stepped)


def _cycles(tiler: Tiler, readers: list[Bundle], plan: ProductPlan) -> float:
    costs = tiler.costs
    columns = costs.volume([plan.columns])
    vectors = costs.volume(tiler.dot.axes) / columns * ceil_div(columns, costs.lanes)
    reading = sum(_reading(tiler, plan, bundle, vectors) for bundle in readers)
    return _multiplying(tiler, plan, vectors) + _fetching(tiler, plan) + reading


def _multiplying(tiler: Tiler, plan: ProductPlan, vectors: float) -> float:
    costs = tiler.costs
    if plan.form is Form.ALONG_DEPTH:
        return costs.volume(tiler.dot.axes) * (0.6 * tiler.depth / costs.lanes + 1)
    rows = plan.tile_rows or costs.volume([plan.rows])
    alone = rows % plan.block[0] % 4  # rows that are left to blocks of one
    slowdown = 1 + (alone + 2) / rows + (0.3 if plan.block[1] == 1 else 0)
    slowdown *= KEPT if plan.row_filter else 1
    return vectors * tiler.depth * slowdown * plan.term.cycles / plan.term.step


def _fetching(tiler: Tiler, plan: ProductPlan) -> float:
    costs, dot, rows = tiler.costs, tiler.dot, tiler.kernel.rows
    sharing = without(dot.axes, plan.panel.axes)
    moves = without(plan.panel.axes, (*rows, *dot.over))
    if plan.is_packed_once(dot):
        packings = 0
    elif not plan.keeps_panel:
        packings = tiler.tiles(plan, sharing)
    elif not plan.is_resident and tiler.tiles(plan, moves) > 1:
        packings = tiler.tiles(plan, tuple(axis for axis in sharing if axis in rows))
    else:
        packings = 1
    if plan.form is Form.FEW_ROWS and isinstance(plan.panel, Load):  # while it is multiplied
        cycles = _vectors(costs, plan.panel)
    else:
        cycles = packings * _copying(costs, plan.panel, plan.columns)
    if plan.is_resident and tiler.depth * tiler.sums_per_row > tiler.cache:  # the panel spills
        cycles += COPY / 2 * tiler.tiles(plan, sharing) * _vectors(costs, plan.panel)
    is_in_place = plan.reads_scalars_in_place(dot) or plan.form is Form.ALONG_DEPTH
    once = _vectors(costs, plan.scalars) if is_in_place else _copying(costs, plan.scalars, None)
    return cycles + once * tiler.tiles(plan, without(dot.axes, plan.scalars.axes))


def _vectors(costs: Costs, factor: Value) -> float:
    return costs.volume(factor.axes) / costs.lanes


def _copying(costs: Costs, factor: Value, along: Axis | None) -> float:
    units = unit_axes(factor)
    turning = TRANSPOSITION if along and units - {along} else 0
    gathering = costs.lanes if None in units else 0
    return _vectors(costs, factor) * (COPY + turning + gathering)


def _reading(tiler: Tiler, plan: ProductPlan, bundle: Bundle, vectors: float) -> float:
    """What the layout of the sums costs a bundle."""
    costs, side_by_side = tiler.costs, plan.sums_layout(tiler.dot)[-1]
    is_across = any(unit_axes(store) - {side_by_side} for store in bundle.stores)
    cycles = vectors * TRANSPOSITION if is_across else 0.0
    if bundle.over and not {plan.rows, plan.columns} & set(bundle.over):
        cycles += 3 * vectors  # each sum goes to an accumulator in memory
    if bundle.topk and bundle.topk.k != 1:
        length, k = costs.volume(bundle.over), costs.estimate(bundle.topk.k)
        options = [costs.per_row(Method.POOL, length, k)]
        if plan.is_resident:
            turning = 0 if side_by_side in bundle.over else TRANSPOSITION * length / costs.lanes
            options.append(costs.per_row(Method.ROW, length, k) + turning)
        cycles += costs.volume(bundle.kept) * min(options)
    return cycles
