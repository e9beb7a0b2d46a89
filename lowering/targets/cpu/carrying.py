"""An online fold, whose state waits in scratch memory from one tile to the next."""

from collections import defaultdict

from lowering.ir import Axes, Axis, Broadcast, Carry, Const, Previous, Value
from lowering.ir.values import result_number
from lowering.passes.broadcast import unbroadcast
from lowering.schedule import Place
from lowering.schedule.bundles import ending_with
from lowering.schedule.places import needed
from lowering.targets.cpu.staging import CpuSweep, Staging


def arrange_carry(
    carry: Carry, results: list[Value], tile: Staging, task: Staging
) -> tuple[list[CpuSweep], list[CpuSweep]]:
    """The sweeps that start the state, and those that update it: one for each shape of number."""
    shapes: dict[Axes, list[int]] = defaultdict(list)
    for number in range(len(carry.initial)):
        shapes[carry.axes_of(number)].append(number)
    lanes = {axes: tile.best_lane(carry.updated[shapes[axes][-1]], axes) for axes in shapes}
    state = [
        task.place("folded", x.dtype, ending_with(x.axes, lanes[x.axes])) for x in carry.updated
    ]
    task.places |= {result: state[result_number(result)] for result in results}
    recalled = (x for x in needed(carry.updated, tile.places) if isinstance(x, Previous))
    tile.places |= {previous: state[previous.number] for previous in recalled}
    starts, updates = [], []
    for axes, numbers in shapes.items():
        order, lane = ending_with(axes, lanes[axes]), lanes[axes]
        first = [
            (state[n], _everywhere(Const(carry.initial[n], carry.dtype), axes)) for n in numbers
        ]
        starts.append(_writing(first, order, lane, task))
        kept = {x: tile.place("kept", tile.held_as(x), order) for x in _shared(carry, axes, tile)}
        writes = [(place, value) for value, place in kept.items()]
        writes += [(state[number], carry.updated[number]) for number in numbers]
        updates.append(_writing(writes, order, lane, tile))
        tile.places |= kept
    return starts, updates


def _shared(carry: Carry, axes: Axes, tile: Staging) -> list[Value]:
    """What the wider numbers need of the first, which will have changed by their turn."""
    if axes != carry.axes_of(0):
        return []
    wider = needed([x for x in carry.updated if x.axes != axes], tile.places)
    read = (
        x
        for value in wider
        if value.axes != axes and value not in tile.places
        for x in value.operands
    )
    sources = dict.fromkeys(map(unbroadcast, read))
    return [x for x in sources if x.axes == axes and not isinstance(x, Const)]


def _everywhere(constant: Const, axes: Axes) -> Value:
    return Broadcast(constant, axes) if axes else constant


def _writing(
    writes: list[tuple[Place, Value]], order: Axes, lane: Axis | None, tile: Staging
) -> CpuSweep:
    return tile.sweep(order, lane, [value for _, value in writes], writes=tuple(writes))
