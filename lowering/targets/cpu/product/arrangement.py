"""The pass that makes one tile of a product: where its factors are copied to, and when."""

from dataclasses import replace

from lowering.ir import Dot, Value
from lowering.schedule import Constraint, Pass, Phase, Runs, Sweep, Tiling
from lowering.schedule.bundles import ending_with
from lowering.sizes import exact_quotient
from lowering.targets.cpu.product.plan import Form, ProductPlan, lies_along
from lowering.targets.cpu.staging import Staging, filled


def arrange_product(phase: Phase, dot: Dot, plan: ProductPlan, tile: Staging) -> Pass:
    layout = plan.sums_layout(dot)
    # A run ends within a vector, and the next run writes over the rest.
    sums = tile.place("sums", dot.dtype, layout, spare=bool(dot.groups))
    tiles: list[Constraint] = [Tiling(dot.over[0], plan.tile_depth)] if plan.tile_depth else []
    before: dict[Value, Sweep] = {}
    within: dict[Value, Sweep] = {}
    if plan.keeps_panel:
        before[plan.panel] = _cached(_panel(dot, plan, tile.within(())))
    elif not _is_panel_ready(dot, plan, tile):
        (within if tiles else before)[plan.panel] = _panel(dot, plan, tile.within(tiles))
    if dot.choice:
        before[dot.choice] = tile.keep("choices", dot.choice, (plan.columns,))
        tiles.append(Runs(plan.columns, tile.tile.extent(plan.columns), dot))
    if not plan.reads_scalars_in_place(dot):
        within[plan.scalars] = _scalars(dot, plan, tile.within(tiles))
    reads = {value: filled(copy) for value, copy in (before | within).items()}
    sweep = tile.routine(
        layout[:-2], reads, members=(dot,), results={dot: (sums,)}, copies=tuple(within.values())
    )
    tile.places[dot] = sums
    return Pass(phase, tuple(tiles), (sweep,), copies=tuple(before.values()))


def _panel(dot: Dot, plan: ProductPlan, tile: Staging) -> Sweep:
    last = (*dot.over, plan.columns)
    layout = ending_with(plan.panel.axes, *(last[::-1] if plan.form is Form.ALONG_DEPTH else last))
    copy = tile.keep("panel", plan.panel, layout, dtype=dot.dtype)
    if plan.form is not Form.PAIRED:
        return copy
    reads = {plan.panel: filled(copy)}
    return tile.routine(layout[:-2], reads, writes=copy.writes, copies=(copy,), pairs_rows=True)


def _cached(copy: Sweep) -> Sweep:
    """Made again only when the tile has moved along one of its axes."""
    return replace(copy, copies=tuple(map(_cached, copy.copies)), is_cached=True)


def _is_panel_ready(dot: Dot, plan: ProductPlan, tile: Staging) -> bool:
    is_whole_vectors = exact_quotient(plan.columns.length, tile.costs.lanes) is not None
    is_plain = plan.panel.dtype == dot.dtype and lies_along(plan.panel, dot, plan.columns)
    return plan.form is Form.FEW_ROWS and is_whole_vectors and is_plain


def _scalars(dot: Dot, plan: ProductPlan, tile: Staging) -> Sweep:
    lane = tile.best_lane(plan.scalars, plan.scalars.axes)
    is_across = lane is plan.rows and plan.form is not Form.PAIRED
    last = (*dot.over, plan.rows) if is_across else (plan.rows, *dot.over)
    layout, is_flat = ending_with(plan.scalars.axes, *last), len(dot.over) > 1 and not is_across
    return tile.keep("scalars", plan.scalars, layout, is_flat, plan.stored_type)
