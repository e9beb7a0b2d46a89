"""Writes the code for one tile of a product."""

from lowering.ir import Axes, Dot, Index, Value, without
from lowering.schedules import Tiling
from lowering.sizes import contiguous_strides, exact_quotient, product
from lowering.targets.cpu.accumulators import ending_with
from lowering.targets.cpu.code import c_size
from lowering.targets.cpu.expressions import needed
from lowering.targets.cpu.loops import Loops
from lowering.targets.cpu.places import Place, Tile
from lowering.targets.cpu.product_plan import ProductPlan, is_read_in_place


def write_product(loops: Loops, dot: Dot, plan: ProductPlan, tile: Tile) -> Place:
    """Returns the place of the sums."""
    layout = ending_with(dot.axes, plan.rows, plan.columns)
    sums = loops.scratch.array("sums", dot.dtype, tile, layout)
    panel = _kept_panel(loops, dot, plan, tile) if plan.keeps_panel else None
    depth = [Tiling(dot.over[0], plan.tile_depth)] if plan.tile_depth else []
    with loops.tiled(tile, depth) as part:
        panel = panel or _passing_panel(loops, dot, plan, part)
        scalars = _scalars(loops, dot, plan, part)
        step = dot.over[-1]
        with loops.each(part, layout[:-2]) as nest:
            fields = {
                "sums": sums.address(nest.tile),
                "sums_stride": c_size(sums.index.stride(plan.rows)),
                "scalars": scalars.address(nest.tile),
                "row_stride": c_size(scalars.index.stride(plan.rows)),
                "depth_stride": c_size(scalars.index.stride(step)),
                "panel": panel.address(nest.tile),
                "panel_stride": c_size(panel.index.stride(step)),
                "depth": c_size(product(map(part.valid, dot.over))),
            }
            if depth and (counter := part.indexing.levels(step)[-1].counter) != 0:
                fields["resumes"] = f"{counter} > 0"
            shape = ", ".join(c_size(part.valid(axis)) for axis in layout[-2:])
            with loops.code.block(
                "multiply((product)", f"}}, {shape}, {plan.block[0]}, {plan.block[1]});"
            ):
                for name, text in fields.items():
                    loops.code(f".{name} = {text},")
    return sums


def _panel_layout(dot: Dot, plan: ProductPlan) -> Axes:
    return ending_with(plan.panel.axes, *dot.over, plan.columns)


def _kept_panel(loops: Loops, dot: Dot, plan: ProductPlan, tile: Tile) -> Place:
    """Made again only when the tile has moved along one of the panel's axes."""
    layout = _panel_layout(dot, plan)
    panel = loops.scratch.array("panel", dot.dtype, tile, layout)
    cut = without(plan.panel.axes, dot.over)
    corner = tile.indexing.access(
        Index.offset(map(Index.of, cut), contiguous_strides(a.size for a in cut))
    )
    with loops.code.block(f"if (packed != {c_size(corner.offset)})"), loops.tiled(tile, []):
        loops.code(f"packed = {c_size(corner.offset)};")
        loops.fill(panel, plan.panel, tile, layout)
    return panel


def _passing_panel(loops: Loops, dot: Dot, plan: ProductPlan, tile: Tile) -> Place:
    is_whole_vectors = exact_quotient(plan.columns.length, loops.costs.lanes) is not None
    if plan.is_thin and is_whole_vectors and is_read_in_place(plan.panel, dot, plan.columns):
        return loops.places[plan.panel]
    return loops.keep("panel", plan.panel, tile, _panel_layout(dot, plan))


def _scalars(loops: Loops, dot: Dot, plan: ProductPlan, tile: Tile) -> Place:
    if is_read_in_place(plan.scalars, dot, dot.over[0]):
        return loops.places[plan.scalars]
    last = (*dot.over, plan.rows) if _lies_along_rows(loops, plan, tile) else (plan.rows, *dot.over)
    is_flat = len(dot.over) > 1 and last[-1] is not plan.rows
    return loops.keep("scalars", plan.scalars, tile, ending_with(plan.scalars.axes, *last), is_flat)


def _lies_along_rows(loops: Loops, plan: ProductPlan, tile: Tile) -> bool:
    values: list[Value] = needed([plan.scalars], loops.places)
    read = [loops.places[v] for v in values if v in loops.places and v.axes == plan.scalars.axes]
    return any(place.unit_axis(tile) is plan.rows for place in read)
