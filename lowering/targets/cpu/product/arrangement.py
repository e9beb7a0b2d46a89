"""The pass that makes one tile of a product: where its factors are copied to, and when."""

from dataclasses import dataclass, replace

import torch

from lowering.ir import Axes, Dot, Index, Load, Value, without
from lowering.schedule import (
    Block,
    Constraint,
    Pass,
    Phase,
    Place,
    Runs,
    Sweep,
    Tiling,
    Unrolled,
    Vector,
)
from lowering.schedule.bundles import ending_with
from lowering.sizes import Size, ceil_div, contiguous_strides, exact_quotient, floor_div, product
from lowering.targets.cpu.prefetching import lookahead
from lowering.targets.cpu.product.kinds import TableScan, stepped_axes
from lowering.targets.cpu.product.packing import Strips
from lowering.targets.cpu.product.plan import Form, ProductPlan, lies_along
from lowering.targets.cpu.product.terms import I16_PAIRS, Term
from lowering.targets.cpu.product.thin import packed_fields, thin_product
from lowering.targets.cpu.staging import CpuSweep, Staging, cached, filled

MANY_STRIPS = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Interleaving(CpuSweep):
    """Packs the steps of the depth that share a lane, in a panel that has just been filled."""

    term: Term
    rows: Size
    width: Size


class Widening(CpuSweep):
    """Copies rows of int8 to int16, which vectors of 32-bit lanes would do slowly."""


def arrange_product(phase: Phase, dot: Dot, plan: ProductPlan, tile: Staging) -> Pass:
    if plan.form is Form.ALONG_DEPTH:
        thin = thin_product(dot, plan, tile.places, tile.costs)
        assert thin
        return Pass(phase, (), (thin.sweep([dot], tile),))
    layout = plan.sums_layout(dot)
    sums = tile.place("sums", dot.dtype, layout)
    tiles: list[Constraint] = [Tiling(dot.over[0], plan.tile_depth)] if plan.tile_depth else []
    before: dict[Value, Sweep] = {}
    within: dict[Value, Sweep] = {}
    reads = _made_on_chip(dot, plan, tile)
    if plan.keeps_panel and not isinstance(plan.panel, Strips):
        copy, reads[plan.panel] = _panel(dot, plan, tile.within(()))
        before[plan.panel] = cached(copy)
    elif plan.panel not in reads and not _is_panel_ready(dot, plan, tile):
        copy, reads[plan.panel] = _panel(dot, plan, tile.within(tiles))
        (within if tiles else before)[plan.panel] = copy
    if plan.row_filter:
        flags = plan.row_filter.condition
        before[flags] = tile.keep("flags", flags, ending_with(flags.axes, plan.rows))
    if dot.choice:
        before[dot.choice] = tile.keep("choices", dot.choice, (plan.columns,))
        tiles.append(Runs(plan.columns, tile.tile.extent(plan.columns), dot))
    if plan.scalars not in reads and not plan.reads_scalars_in_place(dot):
        within[plan.scalars] = _scalars(dot, plan, tile.within(tiles))
    reads = {value: filled(copy) for value, copy in (before | within).items()} | reads
    if isinstance(dot, TableScan):
        reads[dot.right] = reads.get(dot.codes) or tile.places[dot.codes]
    sweep = tile.routine(
        layout[:-2], reads, members=(dot,), results={dot: (sums,)}, copies=tuple(within.values())
    )
    tile.places[dot] = sums
    return Pass(phase, tuple(tiles), (sweep,), copies=tuple(before.values()))


def _made_on_chip(dot: Dot, plan: ProductPlan, tile: Staging) -> dict[Value, Place]:
    """The factors that an earlier sweep has left just as the product reads them."""
    places = {x: tile.places[x] for x in dot.factors if x in tile.places and plan.term.step == 1}
    return {
        factor: place
        for factor, place in places.items()
        if place.padded
        and place.dtype == dot.dtype
        and (factor is plan.scalars or place.padded is plan.columns)
    }


def _panel(dot: Dot, plan: ProductPlan, tile: Staging) -> tuple[Sweep, Place]:
    """The copy, and the place that the product is given."""
    layout = ending_with(plan.panel.axes, *dot.over, plan.columns)
    copy = tile.keep("panel", plan.panel, layout, dtype=dot.dtype)
    place = filled(copy)
    if plan.has_strips:
        copy, place = _in_strips(copy, dot, plan, tile)
    if (step := plan.term.step) == 1:
        return copy, place
    width = place.index.stride(dot.over[0])
    strips = ceil_div(tile.tile.extent(plan.columns), width) if plan.has_strips else 1
    packing = Interleaving(
        steps=tuple(Vector(axis, 1) for axis in layout[:-2]),
        reads={plan.panel: place},
        writes=((place, plan.panel),),
        copies=(copy,),
        in_place=True,
        term=plan.term,
        rows=strips * tile.tile.extent(dot.over[0]),
        width=width,
    )
    strides = place.index.strides | {dot.over[0]: floor_div(width, step)}
    if plan.has_strips:
        strides[plan.columns] = floor_div(strides[plan.columns], step)
    return packing, replace(place, index=tile.tile.relative([*strides], [*strides.values()]))


def _in_strips(
    copy: CpuSweep, dot: Dot, plan: ProductPlan, tile: Staging
) -> tuple[CpuSweep, Place]:
    """The same copy, strip by strip, and the place that it fills."""
    width = tile.costs.lanes * (1 if dot.groups else plan.block[1])
    columns, extent = plan.columns, tile.tile.extent
    outer = without(ending_with(plan.panel.axes, *dot.over), (*dot.over, columns))
    shape = [*map(extent, outer), ceil_div(extent(columns), width), *map(extent, dot.over), width]
    strides = dict(zip((*outer, None, *dot.over, columns), contiguous_strides(shape), strict=True))
    depth = product(map(extent, dot.over))
    axes = (*outer, *dot.over, columns)
    within = tile.tile.relative(axes, [strides[axis] for axis in axes])
    strip = Block(columns, width)
    start = tile.tile.within([strip]).levels(columns)[-1].counter
    memory = replace(filled(copy).memory, count=product(shape) + tile.costs.lanes)
    steps = list(copy.steps or ())
    steps.insert(next((i for i, x in enumerate(steps) if x.axis is columns), len(steps)), strip)
    written = Place(memory, within + start * (depth - 1), columns)
    starts = within + Index({columns: depth - 1}, (1 - depth) * tile.tile[columns].start)
    read = Place(memory, starts, strips=(columns, width, tile.tile[columns].start))
    return replace(copy, steps=tuple(steps), writes=((written, plan.panel),)), read


def _is_panel_ready(dot: Dot, plan: ProductPlan, tile: Staging) -> bool:
    is_whole_vectors = exact_quotient(plan.columns.length, tile.costs.lanes) is not None
    is_plain = plan.panel.dtype == dot.dtype and lies_along(plan.panel, dot, plan.columns)
    is_in_rows = plan.form is Form.FEW_ROWS and is_whole_vectors and is_plain
    return is_in_rows or isinstance(plan.panel, Strips)


def _scalars(dot: Dot, plan: ProductPlan, tile: Staging) -> Sweep:
    depth, lane = stepped_axes(dot), tile.best_lane(plan.scalars, plan.scalars.axes)
    is_bytes = plan.scalars.dtype == torch.int8 and lies_along(plan.scalars, dot, depth[0])
    if is_bytes and plan.term is I16_PAIRS:
        return _widened(plan, ending_with(plan.scalars.axes, *depth), tile)
    # Across the rows, each step of a block takes another line. Enough strips pay for turning that.
    strips = tile.costs.vectors((plan.columns,), tile.tile, plan.columns) // plan.block[1]
    is_turned = plan.term.step > 1 or (isinstance(plan.scalars, Load) and strips >= MANY_STRIPS)
    is_across = lane is plan.rows and not is_turned
    last = (*depth, plan.rows) if is_across else (plan.rows, *depth)
    layout, is_flat = ending_with(plan.scalars.axes, *last), len(depth) > 1 and not is_across
    copy = tile.keep("scalars", plan.scalars, layout, is_flat, plan.term.stored)
    fields = (
        []
        if copy.in_place
        else [a for a in packed_fields([plan.scalars], depth) if a is not copy.lane]
    )
    steps = (step for step in copy.steps or () if step.axis not in fields)
    return replace(copy, steps=(*steps, *(Unrolled(axis, 1) for axis in fields)))


def _widened(plan: ProductPlan, layout: Axes, tile: Staging) -> Sweep:
    source, place = tile.places[plan.scalars], tile.place("scalars", plan.term.stored, layout)
    return Widening(
        steps=tuple(Vector(axis, 1) for axis in layout[:-1]),
        reads={
            plan.scalars: replace(source, ahead=lookahead(source, tile.tile, layout, tile.costs))
        },
        writes=((place, plan.scalars),),
        in_place=True,
    )
