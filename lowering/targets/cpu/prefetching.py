"""How far ahead a sweep asks for memory. Processors lose a stream at every page and every jump."""

from lowering.ir import Axes
from lowering.schedule import Indexing, Place
from lowering.sizes import Size, ceil_div, normal
from lowering.targets.cpu.costs import Costs

AHEAD_BYTES = 6 << 10  # in all the streams together
STREAMS = 4  # as in `vector.h`
LARGE_BYTES = 1 << 20
SMALL_BYTES = 64 << 10
MOST_JUMPS = 16


def lookahead(
    place: Place, tile: Indexing, order: Axes, costs: Costs, streams: int = 1
) -> Size | None:
    """In elements, for loops in this order within the tile. None if the tensor is small."""
    index, itemsize, ahead = place.index, place.dtype.itemsize, AHEAD_BYTES // streams
    if index.lookups or costs.volume(index.axes) * itemsize < LARGE_BYTES:
        return None
    steps = [(index.stride(axis), tile.extent(axis)) for axis in order if tile.extent(axis) != 1]
    between_tiles = [
        (index.stride(cut.axis) * cut.size, cut.axis.size)
        for cut in tile.constraints
        if cut.size != cut.axis.size
    ]
    whole = [(index.stride(axis), axis.size) for axis in order]
    run: Size = 1  # elements that are read one after another
    for stride, count in reversed(between_tiles + steps):
        run_bytes = costs.estimate(run) * itemsize
        # Asking past the end of a run is wasted, unless the tiles go on to read that.
        is_followed = normal(stride) == run or (stride, count) in steps
        if run_bytes >= (2 if is_followed else 8) * ahead:
            break
        if normal(stride) == run:
            run = normal(run * count)
        elif stride != 0:
            jumps = min(ceil_div(ahead, run_bytes), MOST_JUMPS)
            if (stride, count) not in whole or costs.estimate(count) > jumps:
                return stride * jumps
            ahead //= costs.estimate(count)  # that would be past its end: these are streams
    return ahead // itemsize


def next_tile(place: Place, tile: Indexing, costs: Costs) -> Size | None:
    """For a sweep that reads a small, dense tile again, and computes while memory would idle.

    It asks for all that the first sweep of the next task is going to ask for.
    """
    index, itemsize = place.index, place.dtype.itemsize
    if index.lookups or costs.volume(index.axes) * itemsize < LARGE_BYTES:
        return None
    count: Size = 1
    for axis in sorted(index.strides, key=lambda axis: costs.estimate(index.stride(axis))):
        if tile.extent(axis) != 1 and index.stride(axis) != count:
            return None
        count = normal(count * tile.extent(axis))
    is_small = costs.estimate(count) * itemsize <= SMALL_BYTES
    return count + AHEAD_BYTES // itemsize if is_small else None
