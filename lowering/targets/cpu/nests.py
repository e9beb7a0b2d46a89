"""The loop nests of a task: each phase, cut into pieces whose members reduce alike."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from lowering.ir import (
    Axes,
    Axis,
    Dot,
    Gather,
    Kernel,
    Stage,
    Store,
    TopK,
    Value,
    stages_used,
    without,
)
from lowering.schedule import phases


@dataclass(frozen=True, eq=False)
class Nest:
    """Reductions over the same axes with the stores that share their pass, or one topk."""

    axes: Axes
    stages: tuple[Stage, ...] = ()
    stores: tuple[Store, ...] = ()

    @property
    def over(self) -> Axes:
        return self.stages[0].over if self.stages else ()

    @property
    def kept(self) -> Axes:
        return without(self.axes, self.over)

    @property
    def topk(self) -> TopK | None:
        return next((stage for stage in self.stages if isinstance(stage, TopK)), None)

    @cached_property
    def roots(self) -> list[Value]:
        return [operand for member in (*self.stages, *self.stores) for operand in member.operands]

    @cached_property
    def reads_product(self) -> bool:
        return any(isinstance(stage, Dot) for stage in stages_used(self.roots))


def nests_by_phase(kernel: Kernel) -> list[list[Nest]]:
    result = []
    for phase in phases(kernel):
        groups: dict[object, list[Stage]] = defaultdict(list)
        for member in phase.members:
            if isinstance(member, Stage):
                groups[member if isinstance(member, TopK) else member.over].append(member)
        stores = tuple(member for member in phase.members if isinstance(member, Store))
        nests = []
        for key, stages in groups.items():
            shared, stores = ((), stores) if isinstance(key, TopK) else (stores, ())
            nests.append(Nest(phase.axes, tuple(stages), shared))
        result.append(nests + ([Nest(phase.axes, (), stores)] if stores else []))
    return result


def product_is_read_once(kernel: Kernel, nests: list[list[Nest]]) -> bool:
    """Whether each tile of the product can be dropped as soon as one phase has seen it."""
    if any(isinstance(value, Gather) and value.value is kernel.dot for value in kernel.values):
        return False
    return sum(any(nest.reads_product for nest in phase) for phase in nests) == 1


def ending_with(axes: Axes, *last: Axis | None) -> Axes:
    present = [axis for axis in last if axis in axes]
    return (*without(axes, present), *present)
