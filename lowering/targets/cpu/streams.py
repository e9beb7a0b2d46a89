"""How a light reduction of one large tensor keeps memory busy: with several streams, and long ones.

A processor follows each stream only a little way ahead, so one leaves much of the bandwidth unused.
"""

from collections.abc import Mapping
from dataclasses import replace

from lowering.ir import Axes, Axis, Load, Reduce, Value
from lowering.schedule import Dealt, Place, Unrolled, Vector
from lowering.schedule.bundles import Bundle
from lowering.schedule.places import needed
from lowering.targets.cpu.costs import Costs, is_costly
from lowering.targets.cpu.prefetching import LARGE_BYTES, SMALL_BYTES, STREAMS, lookahead
from lowering.targets.cpu.staging import CpuSweep, Staging

SHORTEST_RUN, LONG_RUN = 8 << 10, 128 << 10  # bytes that are read without a jump
MOST_STATES = 256  # that take turns, and still stay in the first-level cache


class Interleaved(Vector):
    """Its loop takes turns among `STREAMS` stretches of the axis."""


def bulk(bundle: Bundle, places: Mapping[Value, Place], costs: Costs) -> Load | None:
    """The one large tensor, if the bundle only reduces it, and may do so in any order."""
    if not all(isinstance(x, Reduce) for x in bundle.members):
        return None
    values = needed(bundle.roots, places)
    if any(map(is_costly, values)):
        return None
    loads = (x for x in values if isinstance(x, Load) and x in places)
    large = [x for x in loads if costs.volume(x.axes) * x.dtype.itemsize >= LARGE_BYTES]
    is_plain = len(large) == 1 and set(places[large[0]].index.terms) == set(bundle.axes)
    return large[0] if is_plain else None


def memory_order(load: Load, costs: Costs) -> Axes:
    return tuple(sorted(load.axes, key=lambda a: -abs(costs.estimate(load.index.stride(a)))))


def between_runs(load: Load, bundle: Bundle, costs: Costs) -> tuple[Axis, int] | None:
    """A kept axis with reduced ones on both sides, and how much of it makes a long run."""
    order = memory_order(load, costs)
    if len(order) < 3 or [axis in bundle.over for axis in order[-3:]] != [True, False, True]:
        return None
    count = LONG_RUN // (costs.volume(order[-1:]) * load.dtype.itemsize)
    return (order[-2], min(count, MOST_STATES)) if count > 1 else None


def in_streams(sweep: CpuSweep, bundle: Bundle, tile: Staging) -> CpuSweep:
    """The same sweep, if its order matters or if streams would not pay."""
    steps, lane = list(sweep.steps or ()), sweep.lane
    load = bulk(bundle, tile.places, tile.costs)
    if not (load and lane and load.index.stride(lane) == 1 and sweep.reads[load].ahead):
        return sweep
    order = tuple(step.axis for step in steps)
    if _bytes(load, order, tile) <= SMALL_BYTES:
        return sweep
    if lane in bundle.over and _bytes(load, (lane,), tile) > SMALL_BYTES:
        steps[order.index(lane)] = Interleaved(lane, tile.costs.lanes)
    elif axis := _dealt_axis(load, bundle, order, tile):
        steps[order.index(axis)] = Dealt(axis, STREAMS)
        steps.append(Unrolled(axis, 1))
    else:
        return sweep
    place = sweep.reads[load]
    place = replace(place, ahead=lookahead(place, tile.tile, order, tile.costs, STREAMS))
    return replace(sweep, steps=tuple(steps), reads={**sweep.reads, load: place})


def _dealt_axis(load: Load, bundle: Bundle, order: Axes, tile: Staging) -> Axis | None:
    """The outermost that is reduced. Streams that keep jumping would be slower than one."""
    for number, axis in enumerate(order[:-1]):
        if axis in bundle.over and tile.costs.volume([axis], tile.tile) >= 4 * STREAMS:
            run = _bytes(load, order[number + 1 :], tile)
            stride = tile.costs.estimate(load.index.stride(axis)) * load.dtype.itemsize
            return axis if run >= min(abs(stride), SHORTEST_RUN) else None
    return None


def _bytes(load: Load, axes: Axes, tile: Staging) -> int:
    return tile.costs.volume(axes, tile.tile) * load.dtype.itemsize
