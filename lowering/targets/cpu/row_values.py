"""Work that is done once for each row, such as a norm's way from its sums to its scale.

Within a sweep along the row it would use one lane, and its long chain would hold up a short row.
So a sweep of its own does it for all the task's rows at once.
"""

from lowering.ir import Axis, Broadcast, Cast, Const, Map, Value
from lowering.passes.broadcast import unbroadcast
from lowering.schedule.bundles import Bundle
from lowering.schedule.places import needed
from lowering.targets.cpu.costs import is_costly
from lowering.targets.cpu.staging import CpuSweep, Staging

FEWEST_ROWS = 8
SHORTEST_CHAIN = 12  # in cheap operators
COSTLY = 4  # of those


def row_values(bundle: Bundle, lane: Axis | None, tile: Staging) -> list[CpuSweep]:
    """The sweep, if one pays. Its results then have places in the tile."""
    values = needed(bundle.roots, tile.places)
    along = (value for value in values if lane in value.axes and value not in tile.places)
    spread = (x for value in along for x in value.operands if isinstance(x, Broadcast))
    wanted = [
        value
        for value in dict.fromkeys(map(unbroadcast, spread))
        if value not in tile.places and len(value.axes) == 1 and lane not in value.axes
    ]
    if not wanted or any(value.axes != wanted[0].axes for value in wanted):
        return []
    rows = wanted[0].axes
    chain = [value for value in needed(wanted, tile.places) if value not in tile.places]
    if tile.costs.volume(rows, tile.tile) < FEWEST_ROWS or not all(map(_is_arithmetic, chain)):
        return []
    if sum(COSTLY if is_costly(x) else isinstance(x, Map) for x in chain) < SHORTEST_CHAIN:
        return []
    kept = [value for value in wanted if value.dtype.is_floating_point]
    places = {value: tile.place("per_row", tile.held_as(value), rows) for value in kept}
    writes = tuple((place, value) for value, place in places.items())
    sweeps = [tile.sweep(rows, rows[0], kept, writes=writes)] if kept else []
    tile.places.update(places)
    return sweeps


def _is_arithmetic(value: Value) -> bool:
    return isinstance(value, Map | Cast | Const)
