"""The steps that one host function runs: all of a plan, unless some are needed only once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from accel_backend.planning.frozen import frozen_operations
from accel_backend.planning.plan import Assign, Call, Check, Launch, Plan, Step
from accel_backend.planning.references import References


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

    def divided(self) -> tuple["Routine", "Routine"] | None:
        """The work that frozen inputs alone decide, and the rest, which also takes its results.

        Both make the views that they need, so that no result keeps a frozen input alive.
        """
        fixed = self._fixed_steps()
        work = {place for place in fixed if not self.is_free(self.steps[place])}
        rest = [place for place in range(len(self.steps)) if place not in work]
        each_call, needed = self._pruned(rest, fixed, ())
        kept = [name for place in sorted(work) for name in made_by(self.steps[place])]
        if not (kept := [name for name in kept if name in needed]):
            return None
        once, needed = self._pruned(sorted(fixed), fixed, kept)
        return (
            replace(self, steps=once, inputs=[x for x in self.inputs if x in needed], results=kept),
            replace(self, steps=each_call, inputs=[*self.inputs, *kept]),
        )

    def _fixed_steps(self) -> set[int]:
        """The places of those that would do the same at every call."""
        frozen = frozen_operations(self.plan.graph)
        known, fixed = frozen.intersection(self.inputs), set()
        for place, step in enumerate(self.steps if frozen else ()):
            if isinstance(step, Launch):
                held = (x.holds for x in step.outputs if x.holds)
                is_fixed = not (step.symbols or step.in_place) and frozen.issuperset(held)
                is_fixed &= self._written.isdisjoint(made_by(step))
            else:
                is_fixed = isinstance(step, Check) or (
                    isinstance(step, Call) and step.name in frozen
                )
            if is_fixed and known.issuperset(self.read_by(step)):
                known.update(made_by(step))
                fixed.add(place)
        return fixed

    @cached_property
    def _written(self) -> set[str]:
        return {old.name for launch in self.plan.launches for _, old in launch.written}

    def _pruned(
        self, places: Sequence[int], optional: set[int], results: Iterable[str]
    ) -> tuple[list[Step], set[str]]:
        """The steps, without the optional ones that nothing needs, and all that they need."""
        steps, needed = [], set(results)
        for place in reversed(places):
            step = self.steps[place]
            if place not in optional or not needed.isdisjoint(made_by(step)):
                steps.append(step)
                needed.update(self.needed_by(step))
        return steps[::-1], needed


def made_by(step: Step) -> Sequence[str]:
    if isinstance(step, Launch):
        return [each.name for each in step.outputs]
    if isinstance(step, Check):
        return [step.variable.name]
    return [step.name] if isinstance(step, Call | Assign) else []
