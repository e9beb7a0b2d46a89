"""Lookups of single elements in a small table, which is loaded once and gathered from on chip.

From memory, each would take a transfer for every 128.
"""

from collections.abc import Mapping

from lowering.ir import Axis, Gather, Index, Kernel, Load, Value, volume, without
from lowering.targets.nki.chips import MAX_SEARCH_WIDTH
from lowering.targets.nki.regular import extent

_FEWEST_LOOKUPS = 8
_LOADED_PER_TRANSFER = 256  # elements in each partition, in the time of the shortest transfer


def as_gather(
    load: Load, spans: Mapping[Value, tuple[int, int]], kernel: Kernel, name: str
) -> Gather | None:
    """`spans` bounds the load's lookups, and `name` is for the axis along the table."""
    strides, lookups = load.index.strides, load.index.lookups
    if not lookups or min(map(min, spans.values())) < 0 or min(load.index.terms.values()) < 0:
        return None
    step = min(lookups.values())
    if any(stride % step for stride in lookups.values()):
        return None
    looked_up = {axis for found in lookups for axis in found.axes}
    has_runs = any(strides[axis] < step for axis in without(strides, looked_up))
    # In a product's factor, the axes of the table could lie across the partitions.
    if has_runs or (strides and kernel.dots):
        return None
    last = load.index.constant + sum(n * (axis.size - 1) for axis, n in strides.items())
    reach = sum(stride * spans[found][1] for found, stride in lookups.items())
    entry = Axis(min(reach, extent(load.buffer) - 1 - last) // step + 1, name)
    own_rows = [axis for axis in kernel.rows if axis in strides]
    count, size = volume(without(load.axes, own_rows)), volume(without([entry, *strides], own_rows))
    is_worthwhile = count >= _FEWEST_LOOKUPS and size <= count * _LOADED_PER_TRANSFER
    if not (is_worthwhile and entry.size > 1 and size <= MAX_SEARCH_WIDTH // 2):
        return None
    table = Load(load.buffer, Index({**strides, entry: step}, load.index.constant))
    return Gather(table, (entry,), Index({found: n // step for found, n in lookups.items()}))
