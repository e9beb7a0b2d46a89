"""Lets the tensors that never leave a run take turns in a few buffers."""

from collections import defaultdict

from accel_backend.planning.plan import Expression, Variable
from accel_backend.runtime.routine import planned_bytes
from accel_backend.runtime.runs import Run


def shared_buffers(run: Run) -> tuple[list[Expression], dict[str, int]]:
    """The bytes of each buffer, and the buffer of each such tensor."""
    last_use = {
        run.addresses[x.name].root: launch
        for launch in run.launches
        for x in (*launch.inputs, *launch.outputs)
    }
    bytes_of = planned_bytes(run.routine.plan)
    held: list[list[Variable]] = []
    room: list[int] = []
    free: list[int] = []  # the latest first, which is the likeliest to be in the cache
    ending = defaultdict(list)
    for launch in run.launches:
        for x in (each for each in launch.allocated if each.name not in run.wanted):
            size = bytes_of(x)
            # One that is far too large is left for what needs it.
            fitting = [each for each in free if size <= room[each] <= 4 * size]
            if fitting:
                free.remove(buffer := min(fitting, key=room.__getitem__))
            else:
                buffer = len(held)
                held.append([])
                room.append(size)
            held[buffer].append(x)
            ending[last_use[x.name]].append(buffer)
        free[:0] = ending.pop(launch, [])
    buffer_of = {x.name: buffer for buffer, tensors in enumerate(held) for x in tensors}
    return [*map(_largest, held)], buffer_of


def _largest(tensors: list[Variable]) -> Expression:
    """Whichever that is at the sizes of a call."""
    sizes = dict.fromkeys(
        " * ".join(f"({size})" for size in (x.dtype.itemsize, *x.shape)) for x in tensors
    )
    return f"max({', '.join(sizes)})" if len(sizes) > 1 else next(iter(sizes))
