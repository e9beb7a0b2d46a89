"""Which factor fills the lanes, and whether the sums stay: the cheapest of all the ways."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import filterfalse
from itertools import product as pairings

from lowering.ir import Axis, Dot, Value, volume, without
from lowering.ir.index import is_part
from lowering.refusal import Refusal
from lowering.sizes import ceil_div
from lowering.targets.cpu.costs import TRANSPOSITION, Costs, Method
from lowering.targets.cpu.nests import Nest, product_is_read_once
from lowering.targets.cpu.product.grouping import picker
from lowering.targets.cpu.product.plan import Form, ProductPlan, unit_axes
from lowering.targets.cpu.product.tiling import Tiler

COPY = 8  # cycles per vector that comes from memory


def plan_product(tiler: Tiler, nests: list[list[Nest]]) -> ProductPlan:
    readers = [nest for phase in nests for nest in phase if nest.reads_product]
    can_stream = product_is_read_once(tiler.kernel, nests)
    plans = [
        plan
        for plan in map(tiler.tiled, _roles(tiler.dot))
        if (_fits(tiler, plan) if plan.is_resident else can_stream and _keeps_order(plan, readers))
    ]
    if not plans:
        raise Refusal("the product cannot be streamed, and would not fit in the cache")
    return min(plans, key=partial(_cycles, tiler, readers))


def _roles(dot: Dot) -> Iterator[ProductPlan]:
    if lookup := picker(dot):
        for right in dot.right_axes:
            yield ProductPlan(dot.left, dot.right, lookup.axes[0], right, False, picker=lookup)
    lefts, rights = (filterfalse(is_part, axes) for axes in (dot.left_axes, dot.right_axes))
    for left, right, resident in pairings(lefts, rights, (False, True)):
        yield ProductPlan(dot.right, dot.left, right, left, resident)
        yield ProductPlan(dot.left, dot.right, left, right, resident)


def _fits(tiler: Tiler, plan: ProductPlan) -> bool:
    axes, rows = tiler.dot.axes, tiler.kernel.rows
    rows_per_task = math.prod(plan.tile(axis) or 1 for axis in axes if axis in rows)
    return tiler.sizes.at_most(volume(without(axes, rows)), 4 * tiler.cache // rows_per_task)


def _keeps_order(plan: ProductPlan, readers: list[Nest]) -> bool:
    """Whether streamed tiles can show each topk its elements in order, as its ties need."""
    orders = {nest.over for nest in readers if nest.topk}
    outer = {axis for over in orders for axis in over[:-1]}
    stepped = set(without((*plan.panel.axes, *plan.scalars.axes), (plan.rows, plan.columns)))
    return not outer or (len(orders) == 1 and outer <= stepped)


def _cycles(tiler: Tiler, readers: list[Nest], plan: ProductPlan) -> float:
    costs = tiler.costs
    columns = costs.volume([plan.columns])
    vectors = costs.volume(tiler.dot.axes) / columns * ceil_div(columns, costs.lanes)
    reading = sum(_reading(tiler, plan, nest, vectors) for nest in readers)
    return _multiplying(tiler, plan, vectors) + _fetching(tiler, plan) + reading


def _multiplying(tiler: Tiler, plan: ProductPlan, vectors: float) -> float:
    costs = tiler.costs
    if plan.form is Form.ALONG_DEPTH:
        return costs.volume(tiler.dot.axes) * (0.6 * tiler.depth / costs.lanes + 1)
    rows = plan.tile_rows or costs.volume([plan.rows])
    alone = rows % plan.block[0] % 4  # rows that are left to blocks of one
    slowdown = 1 + (alone + 2) / rows + (0.3 if plan.block[1] == 1 else 0)
    return vectors * tiler.depth * slowdown / (4 if plan.form is Form.PAIRED else 2)


def _fetching(tiler: Tiler, plan: ProductPlan) -> float:
    costs, dot, rows = tiler.costs, tiler.dot, tiler.kernel.rows
    sharing = without(dot.axes, plan.panel.axes)
    moves = without(plan.panel.axes, (*rows, *dot.over))
    if not plan.keeps_panel:
        packings = tiler.tiles(plan, sharing)
    elif not plan.is_resident and tiler.tiles(plan, moves) > 1:
        packings = tiler.tiles(plan, tuple(axis for axis in sharing if axis in rows))
    else:
        packings = 1
    cycles = packings * _copying(costs, plan.panel, plan.columns)
    if plan.is_resident and tiler.depth * tiler.sums_per_row > tiler.cache:  # the panel spills
        cycles += COPY / 2 * tiler.tiles(plan, sharing) * _vectors(costs, plan.panel)
    is_in_place = plan.reads_scalars_in_place(dot)
    once = _vectors(costs, plan.scalars) if is_in_place else _copying(costs, plan.scalars, None)
    return cycles + once * tiler.tiles(plan, without(dot.axes, plan.scalars.axes))


def _vectors(costs: Costs, factor: Value) -> float:
    return costs.volume(factor.axes) / costs.lanes


def _copying(costs: Costs, factor: Value, along: Axis | None) -> float:
    units = unit_axes(factor)
    turning = TRANSPOSITION if along and units - {along} else 0
    gathering = costs.lanes if None in units else 0
    return _vectors(costs, factor) * (COPY + turning + gathering)


def _reading(tiler: Tiler, plan: ProductPlan, nest: Nest, vectors: float) -> float:
    """What the layout of the sums costs a nest."""
    costs, side_by_side = tiler.costs, plan.sums_layout(tiler.dot)[-1]
    is_across = any(unit_axes(store) - {side_by_side} for store in nest.stores)
    cycles = vectors * TRANSPOSITION if is_across else 0.0
    if nest.over and not {plan.rows, plan.columns} & set(nest.over):
        cycles += 3 * vectors  # each sum goes to an accumulator in memory
    if nest.topk and nest.topk.k != 1:
        length, k = costs.volume(nest.over), costs.estimate(nest.topk.k)
        options = [costs.per_row(Method.POOL, length, k)]
        if plan.is_resident:
            turning = 0 if side_by_side in nest.over else TRANSPOSITION * length / costs.lanes
            options.append(costs.per_row(Method.ROW, length, k) + turning)
        cycles += costs.volume(nest.kept) * min(options)
    return cycles
