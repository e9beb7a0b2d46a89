"""How the factors of a product reach the tensor engine, which wants their depth across partitions.

A factor is computed that way if it can be. Otherwise it is *turned*: computed with an axis of its
own across the partitions and the depth along them, and then transposed on chip.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

from lowering.ir import Axes, Axis, Dot, Load, Previous, Stage, Value, volume, walk, without
from lowering.targets.nki.chips import PARTITIONS


@dataclass(frozen=True)
class Factor:
    value: Value
    across: Axis  # the partitions, while it is computed
    is_turned: bool
    is_on_chip: bool = False  # made of other stages' results, and so in the kernel's own layout


@lru_cache(maxsize=256)
def factors(dot: Dot, partition: Axis) -> tuple[Factor, Factor]:
    """The stationary one, whose rows become the partitions of the result, and the moving one."""
    stationary, moving = dot.factors if partition in dot.left_axes else dot.factors[::-1]
    depth, column = longest(dot.over), longest(without(dot.axes, stationary.axes))
    is_on_chip = _needs_stages(stationary)
    turns = [
        is_on_chip or _loads_badly(stationary, partition, depth),
        _loads_badly(moving, column, depth),
    ]
    # Only along the partitions can several axes of depth lie side by side.
    if len(dot.over) > 1 and (any(turns) or depth.size < PARTITIONS):
        turns = [True, True]
    return (
        Factor(stationary, partition if turns[0] else depth, turns[0], is_on_chip),
        Factor(moving, column if turns[1] else depth, turns[1]),
    )


def longest(axes: Axes) -> Axis:
    return max(axes, key=lambda axis: axis.size)


def taken_on_chip(dot: Dot) -> list[Value]:
    """What a product reads in the kernel's own layout."""
    return [*filter(_needs_stages, dot.factors), *filter(None, [dot.choice])]


def in_own_layout(
    roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False
) -> list[Value]:
    """The values that the roots need, but for those of the factors that have a layout apart."""
    found: dict[Value, None] = {}
    pending = list(roots)

    def is_last(value: Value) -> bool:
        return isinstance(value, Dot) or value in found or stop(value)

    while pending:
        reached = walk(pending, stop=is_last)
        dots = (x for x in reached if isinstance(x, Dot) and x not in found and not stop(x))
        pending = [operand for dot in dots for operand in taken_on_chip(dot)]
        found |= dict.fromkeys(reached)
    return list(found)


@lru_cache(maxsize=256)
def _needs_stages(factor: Value) -> bool:
    return any(isinstance(value, Stage | Previous) for value in walk([factor]))


def _loads_badly(factor: Value, own: Axis, depth: Axis) -> bool:
    """With its depth across the partitions: by a transfer for each row, or for each element."""
    loads = [value for value in walk([factor]) if isinstance(value, Load)]
    if any(own in found.axes for load in loads for found in load.index.lookups):
        return True
    largest = max(loads, key=lambda load: volume(load.axes), default=None)
    if not largest or largest.dtype.itemsize in (2, 4):  # which DMA can transpose
        return False
    return 0 < abs(largest.index.stride(depth)) < abs(largest.index.stride(own))
