"""How many rows a task takes, and how much of them at a time, in a kernel without a product."""

import math
import sys

from lowering.ir import Axis, Carry, Kernel, Load, Stage, walk, without
from lowering.schedule import Indexing
from lowering.schedule.bundles import Bundle
from lowering.schedule.places import memory_places, needed, unit_axis
from lowering.sizes import ceil_div, product
from lowering.targets.cpu.costs import Costs, Method
from lowering.targets.cpu.machine import Machine
from lowering.targets.cpu.product.thin import thin_sums
from lowering.targets.cpu.streams import between_runs, bulk

TASK_ELEMENTS = 4096  # so that a task's passes find its rows in the first-level cache
PAGE = 1024  # elements of each row, when a task reduces down its columns
STREAMED_ROW = 16 << 10  # bytes of each, if it reads several at once
SQUARE = 64  # the side of a task that reads one way and writes the other
CACHE_LINE = 16  # elements
LARGE_TABLE = 1 << 18  # elements


def row_tiles(
    kernel: Kernel, bundles: list[Bundle], costs: Costs, machine: Machine
) -> dict[Axis, int]:
    """Whole vectors along the rows that the largest bundles want in their lanes, then more rows.

    The axes come in the order of the tasks, from the outermost.
    """
    largest = max(costs.volume(bundle.axes) for bundle in bundles)
    heavy = [bundle for bundle in bundles if 2 * costs.volume(bundle.axes) > largest]
    per_row = max(costs.volume(without(bundle.axes, kernel.rows)) for bundle in bundles)
    wanted = _wanted(kernel, heavy, per_row, costs, machine)
    # Tasks that gather from the same part of a table follow one another, while it is in the cache.
    shared = {
        axis: _cached_rows(table, axis, costs, machine)
        for bundle in heavy
        for table in tables(bundle, costs)
        for axis in table.index.strides
    }
    rows = sorted(kernel.rows, key=lambda axis: not (axis.is_part or axis in shared))
    tiles = dict.fromkeys(rows, 1)
    free = sorted((a for a in reversed(rows) if not a.is_part), key=lambda axis: axis not in wanted)

    def tile(axis: Axis, most: int) -> int:
        return _even(axis, min(most, shared.get(axis, most)), costs)

    tiles |= {axis: tile(axis, wanted.get(axis, 1)) for axis in free}
    for axis in free:
        room = TASK_ELEMENTS // (per_row * math.prod(tiles.values()))
        tiles[axis] = tile(axis, tiles[axis] * max(room, 1))
    if free and any(scatter.over for scatter in kernel.scatters):
        tiles[free[0]] = _shared_out(free[0], tiles, costs, machine)
    return tiles


def _cached_rows(table: Load, axis: Axis, costs: Costs, machine: Machine) -> int:
    """Of the table, if each line is looked up again by later tasks. Otherwise any number."""
    row_bytes = abs(costs.estimate(table.index.stride(axis))) * table.dtype.itemsize
    lookups = costs.volume(without(table.axes, table.index.strides))
    fitting = machine.cache_bytes // 2 // row_bytes
    is_reused = fitting and lookups * CACHE_LINE * table.dtype.itemsize > 2 * row_bytes
    return 1 << fitting.bit_length() - 1 if is_reused else sys.maxsize


def _shared_out(axis: Axis, tiles: dict[Axis, int], costs: Costs, machine: Machine) -> int:
    """Writes that may meet are never split, so the threads have only the rows to share."""
    others = math.prod(ceil_div(costs.estimate(a.size), tiles[a]) for a in tiles if a is not axis)
    share = ceil_div(costs.estimate(axis.size), ceil_div(machine.threads, others))
    return min(tiles[axis], _even(axis, max(share, CACHE_LINE), costs))


def piece_tiles(folds: list[Carry], rows: dict[Axis, int], costs: Costs) -> dict[Axis, int]:
    """Pieces that an online fold's sweeps find in the cache, and that outweigh a merge."""
    tiles: dict[Axis, int] = {}
    for fold in folds:
        kept = math.prod(rows.get(axis) or costs.estimate(axis.size) for axis in fold.axes)
        room = max(TASK_ELEMENTS // kept, SQUARE)
        for axis in sorted(fold.over, key=lambda axis: -axis.serial):
            tiles.setdefault(axis, _even(axis, room, costs))
            room = max(room // tiles[axis], 1)
    return tiles


def tables(bundle: Bundle, costs: Costs) -> list[Load]:
    """The large tensors of which the bundle reads single elements, at positions that are data."""
    return [
        value
        for value in walk(bundle.roots, stop=lambda value: isinstance(value, Stage))
        if isinstance(value, Load)
        and 1 in value.index.lookups.values()
        and costs.estimate(product(value.buffer.shape)) > LARGE_TABLE
    ]


def _wanted(
    kernel: Kernel, bundles: list[Bundle], per_row: int, costs: Costs, machine: Machine
) -> dict[Axis | None, int]:
    places, whole = memory_places(kernel), Indexing()
    wanted: dict[Axis | None, int] = {}
    for bundle in bundles:
        if thin := thin_sums(bundle, places, costs, whole):
            others = costs.volume(without(kernel.rows, [thin.rows]))
            wanted[thin.rows] = thin.rows_per_task(costs, ceil_div(machine.threads, others))
            continue
        lane, method = costs.choose(bundle, places, whole)
        read = [places[value] for value in needed(bundle.roots, places) if value in places]
        turned = {unit_axis(place, whole) for place in read if costs.transposes(place, whole, lane)}
        load = bulk(bundle, places, costs) if len(bundles) == 1 else None
        if turned or (method and method.is_network):
            wanted |= dict.fromkeys([lane, *turned], SQUARE if per_row == 1 else costs.lanes)
        elif load and (between := between_runs(load, bundle, costs)) and lane in bundle.over:
            axis, count = between
            wanted[axis] = min(count, ceil_div(costs.volume([axis]), 2 * machine.threads))
        elif per_row > 1:
            cached = max(machine.cache_bytes // 16 // per_row // SQUARE, 1) * SQUARE
            is_read_once = len(bundles) == 1 and method is not Method.POOL
            most = PAGE if is_read_once else min(cached, PAGE)
            wanted.setdefault(lane, STREAMED_ROW // load.dtype.itemsize if load else most)
        else:
            wanted.setdefault(lane, costs.lanes)
    return wanted


def _even(axis: Axis, most: int, costs: Costs) -> int:
    """In whole vectors, if there is room for one."""
    return costs.even_tile(axis, most, costs.lanes if most >= costs.lanes else 1)
