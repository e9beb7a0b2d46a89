"""For sweeps in steps, cuts a phase into bundles: the members that can share an order of loops."""

from collections import defaultdict
from dataclasses import dataclass

from lowering.cached import cached_property
from lowering.ir import (
    Axes,
    Axis,
    Carry,
    Dot,
    Gather,
    Reduce,
    Stage,
    Store,
    TopK,
    Value,
    stages_used,
    without,
)
from lowering.schedule.placement import Phase, Placement


@dataclass(frozen=True, eq=False)
class Bundle:
    """Reductions over the same axes with the stores that share their pass, or one other stage."""

    axes: Axes
    stages: tuple[Stage, ...] = ()
    stores: tuple[Store, ...] = ()

    @cached_property
    def over(self) -> Axes:
        """A `Carry` has none of its own: it only merges what others have reduced."""
        return tuple(axis for stage in self.stages[:1] for axis in stage.over if axis in self.axes)

    @property
    def kept(self) -> Axes:
        return without(self.axes, self.over)

    @property
    def topk(self) -> TopK | None:
        return next((stage for stage in self.stages if isinstance(stage, TopK)), None)

    @property
    def members(self) -> tuple[Stage | Store, ...]:
        return (*self.stages, *self.stores)

    @cached_property
    def roots(self) -> list[Value]:
        return [operand for member in self.members for operand in member.operands]

    @cached_property
    def reads(self) -> list[Stage]:
        return stages_used(self.roots)


def bundles_of(phase: Phase) -> list[Bundle]:
    groups: dict[object, list[Stage]] = defaultdict(list)
    for member in phase.members:
        if isinstance(member, Stage):
            groups[member.over if isinstance(member, Reduce) else member].append(member)
    stores = tuple(member for member in phase.members if isinstance(member, Store))
    bundles = []
    for key, stages in groups.items():
        shared, stores = ((), stores) if isinstance(key, Stage) else (stores, ())
        axes = key.axes if isinstance(key, Carry) else phase.axes
        bundles.append(Bundle(axes, tuple(stages), shared))
    return bundles + ([Bundle(phase.axes, (), stores)] if stores else [])


def all_bundles(placement: Placement) -> list[Bundle]:
    """Of the phases and their feeds, but for the products."""
    phases = dict.fromkeys(p for phase in placement.phases for p in (*phase.upstream(), phase))
    bundles = (bundle for phase in phases for bundle in bundles_of(phase))
    return [each for each in bundles if not any(isinstance(x, Dot) for x in each.stages)]


def is_read_once(dot: Dot, placement: Placement) -> bool:
    """Whether each tile of the product can be dropped as soon as one phase has seen it."""
    is_gathered = any(isinstance(x, Gather) and x.value is dot for x in placement.kernel.values)
    return not is_gathered and placement.passes_over(dot) == 1


def ending_with(axes: Axes, *last: Axis | None) -> Axes:
    present = [axis for axis in last if axis in axes]
    return (*without(axes, present), *present)
