"""The layouts of a kernel that are worth estimating."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from lowering.ir import (
    Axes,
    Axis,
    Dot,
    Gather,
    Index,
    Kernel,
    Load,
    Scatter,
    Store,
    TopK,
    Value,
    ordered,
    volume,
    walk,
    without,
)
from lowering.ir.rewrite import Rewriter
from lowering.schedule import Placement
from lowering.targets.nki.chips import CORES, MAX_SEARCH_WIDTH, PARTITIONS
from lowering.targets.nki.collisions import (
    even_stretches,
    is_ordered,
    is_repeatable,
    may_overlap,
    scattered_axes,
)
from lowering.targets.nki.factors import factors, in_own_layout, longest
from lowering.targets.nki.layout import TileLayout, covered

MOST_FREE_AXES = 3
MOST_LOOKUPS = 64  # in a tile's row: each takes a transfer of its own
MOST_SEARCHES = 16  # rows in one partition of a tile: each takes instructions of its own
DEPTH_TILE = 1024  # of a product whose operands do not fit whole
STACK_HEIGHTS = (2, 4)  # tiles of rows that such a product works on together
WIDTHS = (MAX_SEARCH_WIDTH, 8192, 4096, 2048, 1024, 512, 128, 32, 8)


def layouts(kernel: Kernel) -> Iterator[Iterator[TileLayout]]:
    """Families of layouts. Each goes from the widest tiles to the narrowest."""
    dots, unpacked = kernel.dots, _gathered_rows(kernel)
    is_rowwise = bool(kernel.rows) and len(unpacked) == len(kernel.rows)
    deepest = max((volume(dot.over) for dot in dots), default=0)
    for row in kernel.rows:
        if dots and all(row in _sides(dot) for dot in dots):
            for packs_rows in {False, not is_rowwise}:
                for depth in {deepest, min(deepest, DEPTH_TILE)}:
                    yield _family(kernel, row, packs_rows, depth)
            if deepest >= DEPTH_TILE and _may_stack(kernel, row):
                yield from _stacked_families(kernel, row)
        elif not dots:
            yield _family(kernel, row, packs_rows=False)
            if not is_rowwise and len(kernel.rows) > 1:
                yield _family(kernel, row, packs_rows=True)
            if row not in unpacked and (folded := _folded(kernel, row)):
                yield _family(*folded, packs_rows=True)
    if not kernel.rows and not dots:
        yield _family(kernel, None, packs_rows=False)


def _gathered_rows(kernel: Kernel) -> Axes:
    """A gather takes all that a partition holds as one row."""
    sources = {a for value in kernel.values if isinstance(value, Gather) for a in value.value.axes}
    return tuple(row for row in kernel.rows if row in sources)


def _sides(dot: Dot) -> Axes:
    """The axes that can lie across the partitions of a product's result."""
    return dot.choice.axes if dot.choice else (*dot.left_axes, *dot.right_axes)


def _folded(kernel: Kernel, row: Axis) -> tuple[Kernel, Axis] | None:
    """Deal a long row axis out to the partitions.

    Where it does not divide evenly, the stretches overlap: a few rows are computed twice, and
    written twice with the same result. If that would do harm, fewer partitions divide it evenly.
    """
    if row.size < 2 * PARTITIONS or any(row in x.over and is_ordered(x) for x in kernel.scatters):
        return None
    count = PARTITIONS if may_overlap(kernel, row) else even_stretches(row)
    if count == 1:
        return None
    stride = row.size // count
    stretch = Axis(count, f"{row.name}_stretch")
    within = Axis(row.size - stride * (count - 1), row.name, serial=row.serial)
    return _with_rows_as(kernel, row, Index({stretch: stride, within: 1})), stretch


def _may_stack(kernel: Kernel, row: Axis) -> bool:
    is_plain = not any(dot.groups or factors(dot, row)[0].is_on_chip for dot in kernel.dots)
    return is_plain and row not in _gathered_rows(kernel)


def _stacked_families(kernel: Kernel, row: Axis) -> Iterator[Iterator[TileLayout]]:
    """A deep product cannot keep a whole factor, so several tiles of rows share each piece of it.

    Where they do not divide the rows evenly, they overlap as the stretches of `_folded` do.
    """
    counts = range(math.ceil(row.size / PARTITIONS), row.size // (PARTITIONS // 2) + 1)
    count = next((n for n in counts if row.size // n + row.size % n <= PARTITIONS), 1)
    if count < 2 * CORES or not is_repeatable(kernel):
        return
    stack = Axis(count, f"{row.name}_stack", serial=row.serial)
    within = Axis(row.size // count + row.size % count, row.name)
    stacked = _with_rows_as(kernel, row, Index({stack: row.size // count, within: 1}))
    for height in (n for n in STACK_HEIGHTS if n * CORES <= count):
        for depth in dict.fromkeys((DEPTH_TILE, max(volume(dot.over) for dot in kernel.dots))):
            yield _family(stacked, within, True, depth, {stack: height})


def _with_rows_as(kernel: Kernel, row: Axis, position: Index) -> Kernel:
    rewrite = Rewriter({row: position})
    stores = tuple(map(rewrite, kernel.stores))
    return replace(kernel, stores=stores, rows=ordered(rewrite.axes(kernel.rows)))


def _family(
    kernel: Kernel,
    partition: Axis | None,
    packs_rows: bool,
    depth: int = 0,
    given: Mapping[Axis, int] | None = None,
) -> Iterator[TileLayout]:
    """With `packs_rows`, a tile may hold several rows in each partition."""
    order, placement = _memory_order(kernel), Placement(kernel)
    fixed = _fixed_tiles(placement, partition, order, depth)
    if fixed is None:
        return
    fixed |= given or {}
    fixed = dict.fromkeys(_gathered_rows(kernel) if packs_rows else kernel.rows, 1) | fixed
    searched = [a for s in kernel.stages if isinstance(s, TopK) for a in reversed(s.over)]
    columns = without(reversed(order), kernel.rows)
    by_priority = without(dict.fromkeys([*searched, *columns, *reversed(order)]), fixed)
    computed = list(_computed(kernel, partition))
    shapes = {frozenset(covered(value)).difference(apart) for value, apart in computed}
    lookups = {
        frozenset(axis for found in value.index.lookups for axis in found.axes).difference(apart)
        for value, apart in computed
        if isinstance(value, Load)
    }
    lookups |= {frozenset(scattered_axes(each)).difference([partition]) for each in kernel.scatters}
    searches = {
        frozenset(without(stage.axes, filter(None, [stage.rank, partition])))
        for stage in kernel.stages
        if isinstance(stage, TopK)
    }
    searches |= {frozenset(each.axes).difference([partition], each.over) for each in kernel.scans}
    least = {s.over[-1]: s.k for s in kernel.stages if isinstance(s, TopK) and s.over}
    previous = None
    for width in WIDTHS:
        tiles = dict(fixed)
        limits = [(shape, width) for shape in shapes]
        limits += [(shape, MOST_LOOKUPS) for shape in lookups]
        limits += [(shape, MOST_SEARCHES) for shape in searches]
        for axis in by_priority:
            room = min((_room(shape, tiles, n) for shape, n in limits if axis in shape), default=1)
            tiles[axis] = max(_even_tile(axis.size, room), min(least.get(axis, 1), room, axis.size))
        layout = TileLayout(placement, partition, order, tiles)
        if tiles != previous and _is_legal(layout, shapes):
            yield layout
        previous = tiles


def _computed(kernel: Kernel, partition: Axis | None) -> Iterator[tuple[Value, Axes]]:
    """Each value, and the axes of it that do not widen its tile."""
    own = tuple(filter(None, [partition]))
    yield from ((value, own) for value in in_own_layout(kernel.stores))
    for dot in kernel.dots:
        assert partition
        stationary, moving = factors(dot, partition)
        rows = without(stationary.value.axes, dot.over)
        for factor in (each for each in (stationary, moving) if not each.is_on_chip):
            yield from ((value, (factor.across, *rows)) for value in walk([factor.value]))


def _fixed_tiles(
    placement: Placement, partition: Axis | None, order: Axes, depth: int
) -> dict[Axis, int] | None:
    """The tile sizes that leave no choice, or None if they conflict."""
    kernel = placement.kernel
    kept = (axis for stage in placement.resident for axis in stage.axes)
    gathered = (axis for value in kernel.values if isinstance(value, Gather) for axis in value.over)
    tiles = {axis: axis.size for axis in without((*kept, *gathered), kernel.rows)}
    for dot in kernel.dots:
        assert partition
        singly = _taken_singly(dot, placement, partition)
        if any(tiles.get(axis, 1) > 1 for axis in singly):
            return None
        tiles |= dict.fromkeys(singly, 1)
    for axis in (axis for each in filter(is_ordered, kernel.scatters) for axis in each.over[:-1]):
        if axis is partition or tiles.setdefault(axis, 1) > 1:  # the last write has to come last
            return None
    for dot in kernel.dots:
        # The depth of a factor from other stages is cut as those are.
        if partition and not factors(dot, partition)[0].is_on_chip:
            room = depth
            for axis in (axis for axis in reversed(order) if axis in dot.over):
                room = max(1, room // tiles.setdefault(axis, min(axis.size, room)))
    if partition:
        tiles[partition] = min(partition.size, PARTITIONS)
    return tiles


def _taken_singly(dot: Dot, placement: Placement, partition: Axis) -> Axes:
    """The axes of which a tile of the product has one position."""
    stationary, moving = factors(dot, partition)
    rows = without(stationary.value.axes, (*dot.over, partition))
    if dot in placement.tiled and not stationary.is_on_chip:  # then others can be stacked
        rows = tuple(axis for axis in rows if axis in (*placement.kernel.rows, *dot.batch_axes))
    columns = without(dot.axes, (*stationary.value.axes, moving.across)) if moving.is_turned else ()
    depth = (
        () if stationary.is_turned and moving.is_turned else without(dot.over, [longest(dot.over)])
    )
    return (*rows, *columns, *depth, *filter(None, [dot.groups]))


def _room(shape: frozenset[Axis], tiles: Mapping[Axis, int], width: int) -> int:
    taken = [tiles[axis] for axis in shape if tiles.get(axis, 1) > 1]
    return 1 if len(taken) >= MOST_FREE_AXES else max(1, width // math.prod(taken))


def _even_tile(size: int, most: int) -> int:
    """The size of the fewest pieces, about equal so that the last is no sliver."""
    tile = math.ceil(size / math.ceil(size / most))
    return tile if size % tile == 0 else min(most, math.ceil(tile / 64) * 64)


def _is_legal(layout: TileLayout, shapes: Iterable[frozenset[Axis]]) -> bool:
    tiles, kernel = layout.tiles, layout.kernel
    for shape in shapes:
        sizes = [tiles[axis] for axis in shape if tiles[axis] > 1]
        if len(sizes) > MOST_FREE_AXES or math.prod(sizes) > MAX_SEARCH_WIDTH:
            return False
    if not all(_writes_in_order(layout, each) for each in filter(is_ordered, kernel.scatters)):
        return False
    searches = [stage for stage in kernel.stages if isinstance(stage, TopK)]
    for search in searches:
        # Each piece has to be a run of consecutive positions, and the first has to hold k.
        sizes = [tiles[axis] for axis in search.over]
        first = next((at for at, size in enumerate(sizes) if size > 1), len(sizes))
        if math.prod(sizes[first + 1 :]) != volume(search.over[first + 1 :]):
            return False
        if math.prod(sizes) < search.k:
            return False
    streamed = {layout.looped(search.over) for search in searches}
    return len(streamed) == len(set(map(frozenset, streamed)))


def _writes_in_order(layout: TileLayout, scatter: Scatter) -> bool:
    loops = (*layout.row_loops, *layout.looped(without(scatter.axes, layout.kernel.rows)))
    return [axis for axis in loops if axis in scatter.over] == list(layout.looped(scatter.over))


def _memory_order(kernel: Kernel) -> Axes:
    accesses = [value for value in kernel.values if isinstance(value, Load | Store)]
    accesses.sort(key=lambda access: -volume(access.axes))

    def stride(axis: Axis) -> int:
        return abs(next(filter(None, (access.index.stride(axis) for access in accesses)), 0))

    reduced = (axis for stage in kernel.stages for axis in stage.over)
    groups = (dot.groups for dot in kernel.dots if dot.groups)  # which only runs visit
    axes = without(ordered((*kernel.axes, *kernel.rows, *reduced)), groups)
    return tuple(sorted(axes, key=stride, reverse=True))
