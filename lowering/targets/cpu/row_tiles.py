"""How many rows a task takes, in a kernel without a product."""

import math
from itertools import filterfalse

from lowering.ir import Axis, Kernel, Load, Stage, walk, without
from lowering.ir.index import is_part
from lowering.sizes import ceil_div, is_static, product, round_up
from lowering.targets.cpu.costs import Costs, Method
from lowering.targets.cpu.expressions import needed
from lowering.targets.cpu.machine import Machine
from lowering.targets.cpu.nests import Nest
from lowering.targets.cpu.places import Tile, memory_places

TASK_ELEMENTS = 4096  # so that a task's passes find its rows in the first-level cache
PAGE = 1024  # elements of each row, when a task reduces down its columns
SQUARE = 64  # the side of a task that reads one way and writes the other
LARGE_TABLE = 1 << 18  # elements


def row_tiles(kernel: Kernel, nests: list[Nest], costs: Costs, machine: Machine) -> dict[Axis, int]:
    """Whole vectors along the rows that the largest nests want in their lanes, then more rows.

    The axes come in the order of the tasks, from the outermost.
    """
    largest = max(costs.volume(nest.axes) for nest in nests)
    heavy = [nest for nest in nests if 2 * costs.volume(nest.axes) > largest]
    per_row = max(costs.volume(without(nest.axes, kernel.rows)) for nest in nests)
    wanted = _wanted(kernel, heavy, per_row, costs, machine)
    # Tasks that gather from the same part of a table follow one another, while it is in the cache.
    shared = {
        axis for nest in heavy for table in tables(nest, costs) for axis in table.index.strides
    }
    rows = sorted(kernel.rows, key=lambda axis: not (is_part(axis) or axis in shared))
    tiles = dict.fromkeys(rows, 1)
    free = sorted(filterfalse(is_part, reversed(rows)), key=lambda axis: axis not in wanted)
    tiles |= {axis: _even(axis, wanted.get(axis, 1), costs.lanes) for axis in free}
    for axis in free:
        room = TASK_ELEMENTS // (per_row * math.prod(tiles.values()))
        tiles[axis] = _even(axis, tiles[axis] * max(room, 1), costs.lanes)
    return tiles


def tables(nest: Nest, costs: Costs) -> list[Load]:
    """The large tensors of which the nest reads single elements, at positions that are data."""
    return [
        value
        for value in walk(nest.roots, stop=lambda value: isinstance(value, Stage))
        if isinstance(value, Load)
        and 1 in value.index.lookups.values()
        and costs.estimate(product(value.buffer.shape)) > LARGE_TABLE
    ]


def _wanted(
    kernel: Kernel, nests: list[Nest], per_row: int, costs: Costs, machine: Machine
) -> dict[Axis | None, int]:
    places, whole = memory_places(kernel), Tile(())
    wanted: dict[Axis | None, int] = {}
    for nest in nests:
        lane, method = costs.choose(nest, places, whole)
        read = [places[value] for value in needed(nest.roots, places) if value in places]
        turned = {place.unit_axis(whole) for place in read if costs.transposes(place, whole, lane)}
        if turned or method is Method.NETWORK:
            wanted |= dict.fromkeys([lane, *turned], SQUARE if per_row == 1 else costs.lanes)
        elif per_row > 1:
            cached = max(machine.cache_bytes // 16 // per_row // SQUARE, 1) * SQUARE
            is_read_once = len(nests) == 1 and method is not Method.POOL
            wanted.setdefault(lane, PAGE if is_read_once else min(cached, PAGE))
        else:
            wanted.setdefault(lane, costs.lanes)
    return wanted


def _even(axis: Axis, most: int, lanes: int) -> int:
    """A tile of about `most` that cuts the axis evenly, into whole vectors if it has any."""
    step = lanes if most >= lanes else 1
    if not is_static(axis.size):
        return most - most % step
    return min(round_up(ceil_div(axis.size, ceil_div(axis.size, most)), step), axis.size)
