"""Chooses the loops that the chip runs. NKI unrolls all others."""

import math

from lowering.ir import Axes, Axis
from lowering.schedule import Constraint, Tiling
from lowering.targets.nki.chips import CORES
from lowering.targets.nki.estimate import MOST_UNROLLED, Estimate
from lowering.targets.nki.schedule import Rolled

_SKIPPING_ALLOWANCE = 8  # times as much code, since only unrolled loops skip masked tiles


def loop_constraints(estimate: Estimate) -> tuple[Constraint, ...]:
    layout = estimate.layout
    unrolled: dict[Axis, int] = {}
    carries = (phase.lone_carry for phase in layout.placement.phases)
    bounding = {axis for carry in carries if carry for each in carry.within for axis in each.axes}

    def unroll(loops: Axes, instructions: float) -> float:
        for axis in reversed(loops):
            trips = layout.trips(axis)
            budget = MOST_UNROLLED * (_SKIPPING_ALLOWANCE if axis in bounding else 1)
            most = max(1, int(budget // max(1, instructions)))
            count, whole_tiles = trips, axis.size // layout.tiles[axis]
            # One trip and a rest take as much code either way, but only unrolled are they shared.
            if trips > most and whole_tiles > 1:
                count = _block(whole_tiles, most)
            unrolled[axis] = min(count, unrolled.get(axis, trips))
            instructions *= unrolled[axis]
        return instructions

    body = 0.0
    for phase, instructions in zip(layout.placement.phases, estimate.instructions, strict=True):
        depth = layout.feed_loops(phase)
        instructions /= math.prod(map(layout.trips, depth))
        body += unroll((*layout.column_loops(phase), *depth), instructions)
    unroll(layout.row_loops, body)

    constraints: list[Constraint] = []
    for axis in dict.fromkeys((*layout.row_loops, *layout.looped(layout.order))):
        tile = layout.tiles[axis]
        if unrolled.get(axis, math.inf) < layout.trips(axis):
            constraints.append(Rolled(axis, tile * unrolled[axis]))
        constraints.append(Tiling(axis, tile))
    return tuple(constraints)


def _block(tiles: int, most: int) -> int:
    """The tiles in a trip of a rolled loop, such that the cores get equally many trips.

    A block that divides them all needs no second copy of its body for the rest.
    """
    fewest = CORES * math.ceil(tiles / (CORES * most))
    trips = next((n for n in range(fewest, 2 * fewest, CORES) if tiles % n == 0), fewest)
    return max(1, tiles // trips)
