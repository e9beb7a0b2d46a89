"""Writes the code for one tile of a product."""

import contextlib
from collections.abc import Iterator

from lowering.ir import Axes, Dot, Index, without
from lowering.schedule import Tiling
from lowering.sizes import exact_quotient, product
from lowering.targets.cpu.code import c_size
from lowering.targets.cpu.loops import Loops
from lowering.targets.cpu.nests import ending_with
from lowering.targets.cpu.places import Place, Tile
from lowering.targets.cpu.product.plan import Form, ProductPlan, lies_along


def write_product(loops: Loops, dot: Dot, plan: ProductPlan, tile: Tile) -> Place:
    """Returns the place of the sums."""
    layout = plan.sums_layout(dot)
    # A run ends within a vector, and the next run writes over the rest.
    sums = loops.scratch.array("sums", dot.dtype, tile, layout, spare=bool(plan.picker))
    panel = _kept_panel(loops, dot, plan, tile) if plan.keeps_panel else None
    depth = [Tiling(dot.over[0], plan.tile_depth)] if plan.tile_depth else []
    with loops.tiled(tile, depth) as part:
        panel = panel or _passing_panel(loops, dot, plan, part)
        resumes = part.indexing.levels(dot.over[0])[-1].counter if depth else 0
        with _runs(loops, plan, part) as (run, columns):
            scalars = _scalars(loops, dot, plan, run)
            with loops.each(run, layout[:-2], roots=list(scalars.index.lookups)) as nest:
                fields = {
                    "sums": nest.address(sums),
                    "sums_stride": c_size(sums.index.stride(layout[-2])),
                    "scalars": nest.address(scalars),
                    "row_stride": c_size(scalars.index.stride(plan.rows)),
                    "depth_stride": c_size(scalars.index.stride(dot.over[-1])),
                    "panel": nest.address(panel),
                    "panel_stride": c_size(panel.index.stride(dot.over[-1])),
                    "depth": c_size(product(map(part.valid, dot.over))),
                    **({"resumes": f"{resumes} > 0"} if resumes != 0 else {}),
                }
                if plan.form is Form.ALONG_DEPTH:
                    fields["panel_stride"] = c_size(panel.index.stride(plan.columns))
                    del fields["depth_stride"]
                shape = ", ".join(map(str, (c_size(run.valid(plan.rows)), columns, *plan.block)))
                with loops.code.block("multiply((product)", f"}}, {shape});"):
                    for name, text in fields.items():
                        loops.code(f".{name} = {text},")
    return sums


@contextlib.contextmanager
def _runs(loops: Loops, plan: ProductPlan, tile: Tile) -> Iterator[tuple[Tile, str]]:
    """The first column and the length of each run that shares its scalars: all, unless grouped."""
    length = c_size(tile.valid(plan.columns))
    if not plan.picker:
        yield tile, length
        return
    picks = loops.keep("picks", plan.picker, tile, (plan.columns,))
    run = tile.within([Tiling(plan.columns, 1)])
    start = run.indexing.levels(plan.columns)[-1].counter
    header = f"for (i64 {start} = 0, end = 0; {start} < {length}; {start} = end)"
    with loops.tiled(tile, []), loops.code.block(header):
        loops.places[plan.picker] = picks
        name = picks.pointer
        loops.code(f"while (end < {length} && {name}[end] == {name}[{start}]) end++;")
        yield run, f"end - {start}"


def _panel_layout(dot: Dot, plan: ProductPlan) -> Axes:
    last = (*dot.over, plan.columns)
    return ending_with(plan.panel.axes, *(last[::-1] if plan.form is Form.ALONG_DEPTH else last))


def _fill_panel(loops: Loops, dot: Dot, plan: ProductPlan, tile: Tile, panel: Place) -> None:
    layout = _panel_layout(dot, plan)
    loops.fill(panel, plan.panel, tile, layout)
    if plan.form is Form.PAIRED:
        shape = [panel.index.stride(layout[-2]), *map(tile.valid, layout[-2:])]
        with loops.each(tile, layout[:-2]) as nest:
            loops.code(f"pair_rows({nest.address(panel)}, {', '.join(map(c_size, shape))});")


def _kept_panel(loops: Loops, dot: Dot, plan: ProductPlan, tile: Tile) -> Place:
    """Made again only when the tile has moved along one of the panel's axes."""
    panel = loops.scratch.array("panel", dot.dtype, tile, _panel_layout(dot, plan))
    cut = without(plan.panel.axes, dot.over)
    corner = tile.indexing.access(Index.flat(cut))
    with loops.code.block(f"if (packed != {c_size(corner.offset)})"), loops.tiled(tile, []):
        loops.code(f"packed = {c_size(corner.offset)};")
        _fill_panel(loops, dot, plan, tile, panel)
    return panel


def _passing_panel(loops: Loops, dot: Dot, plan: ProductPlan, tile: Tile) -> Place:
    is_whole_vectors = exact_quotient(plan.columns.length, loops.costs.lanes) is not None
    is_ready = plan.panel.dtype == dot.dtype and lies_along(plan.panel, dot, plan.columns)
    if plan.form is Form.FEW_ROWS and is_whole_vectors and is_ready:
        return loops.places[plan.panel]
    panel = loops.scratch.array("panel", dot.dtype, tile, _panel_layout(dot, plan))
    _fill_panel(loops, dot, plan, tile, panel)
    return panel


def _scalars(loops: Loops, dot: Dot, plan: ProductPlan, tile: Tile) -> Place:
    if plan.reads_scalars_in_place(dot):
        return loops.places[plan.scalars]
    lane = loops.best_lane(plan.scalars, tile, plan.scalars.axes)
    is_across = lane is plan.rows and plan.form is not Form.PAIRED
    last = (*dot.over, plan.rows) if is_across else (plan.rows, *dot.over)
    is_flat = len(dot.over) > 1 and not is_across
    return loops.keep(
        "scalars",
        plan.scalars,
        tile,
        ending_with(plan.scalars.axes, *last),
        is_flat,
        plan.stored_type,
    )
