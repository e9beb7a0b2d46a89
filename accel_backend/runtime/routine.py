"""The steps that one host function runs: all of a plan, unless some are needed only once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from accel_backend.planning.plan import Assign, Call, Check, Launch, Plan, Step, Variable, evaluate
from accel_backend.planning.references import References
from lowering.cached import cached_property


@dataclass(frozen=True, eq=False)
class Routine:
    plan: Plan
    references: References
    steps: Sequence[Step]
    inputs: Sequence[str]
    results: Sequence[str] = ()  # if its last step is not the call of the graph's output

    @staticmethod
    def whole(plan: Plan) -> "Routine":
        return Routine(plan, References(plan), plan.steps, [x.name for x in plan.graph.inputs])

    @cached_property
    def last_uses(self) -> list[list[str]]:
        """For each step, the variables that no later one needs."""
        later, last_uses = set(self.results), []
        for step in reversed(self.steps):
            touched = dict.fromkeys((*self.needed_by(step), *made_by(step)))
            last_uses.append([name for name in touched if name not in later])
            later.update(touched)
        return last_uses[::-1]

    def read_by(self, step: Step) -> Sequence[str]:
        if isinstance(step, Launch):
            return [each.name for each in step.inputs]
        if isinstance(step, Check):
            return [str(step.variable.holds)]
        if isinstance(step, Assign):
            return []
        return self.plan.graph[step.name].sources if isinstance(step, Call) else [step.name]

    def needed_by(self, step: Step) -> Sequence[str]:
        """A launch also needs what eager would, to stand in for it."""
        reference = self.references.get(step) if isinstance(step, Launch) else None
        return [*self.read_by(step), *(x.name for x in (reference.inputs if reference else ()))]

    def is_free(self, step: Step) -> bool:
        """Whether the step only gives a value another name or another view."""
        if isinstance(step, Call):
            operation = self.plan.graph[step.name]
            return operation.kind == "constant" or self.plan.graph.is_view(operation)
        return isinstance(step, Check | Assign)


def made_by(step: Step) -> Sequence[str]:
    if isinstance(step, Launch):
        return [each.name for each in step.outputs]
    if isinstance(step, Check):
        return [step.variable.name]
    return [step.name] if isinstance(step, Call | Assign) else []


def planned_bytes(plan: Plan) -> Callable[[Variable], int]:
    values = plan.domain.bind(plan.domain.planned_at)
    return lambda x: math.prod(evaluate(size, values) for size in x.shape) * x.dtype.itemsize
