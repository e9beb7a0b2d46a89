"""Divides a routine into the work that frozen inputs alone decide, and the rest."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from accel_backend.planning.frozen import frozen_operations
from accel_backend.planning.graph import Operation
from accel_backend.planning.plan import Call, Check, Launch, Step
from accel_backend.runtime.routine import Routine, made_by, planned_bytes

# Widened, a quantised model's weights might not fit in memory all at once.
MOST_GROWTH, SMALL_BYTES = 2, 1 << 20


class Division(NamedTuple):
    once: Routine
    each_call: Routine  # it also takes the results of `once`


def divided(routine: Routine) -> Division | None:
    """Both parts make the views that they need, so that no result keeps a frozen input alive."""
    steps, fixed = routine.steps, dict(_fixed_steps(routine))
    done = [place for place, is_kept in fixed.items() if is_kept]
    each_call, needed = _pruned(routine, sorted({*range(len(steps))} - {*done}), fixed, ())
    kept = [name for place in done for name in made_by(steps[place]) if name in needed]
    if not kept:
        return None
    once, needed = _pruned(routine, list(fixed), fixed, kept)
    weights = [name for name in routine.inputs if name in needed]
    return Division(
        replace(routine, steps=once, inputs=weights, results=kept),
        replace(routine, steps=each_call, inputs=[*routine.inputs, *kept]),
    )


def _fixed_steps(routine: Routine) -> Iterator[tuple[int, bool]]:
    """The place of each that would do the same at every call, and whether to keep its results."""
    plan, graph = routine.plan, routine.plan.graph
    if not (frozen := frozen_operations(graph)):
        return
    bytes_of = planned_bytes(plan)
    written = {old.name for launch in plan.launches for _, old in launch.written}
    weights = {name: {name} for name in routine.inputs if name in frozen}  # behind each variable
    for place, step in enumerate(routine.steps):
        read, made = routine.read_by(step), made_by(step)
        if _is_fixed(step, frozen) and written.isdisjoint(made) and weights.keys() >= set(read):
            sources = {weight for name in read for weight in weights[name]}
            weights |= dict.fromkeys(made, sources)
            if routine.is_free(step):
                yield place, False
                continue
            size = (
                sum(map(bytes_of, step.outputs))
                if isinstance(step, Launch)
                else _bytes(graph[made[0]])
            )
            room = MOST_GROWTH * sum(_bytes(graph[name]) for name in sources)
            yield place, size <= max(room, SMALL_BYTES)


def _is_fixed(step: Step, frozen: set[str]) -> bool:
    """If all that it reads is."""
    if isinstance(step, Launch):
        held = (x.holds for x in step.outputs if x.holds)
        return not (step.symbols or step.in_place) and frozen.issuperset(held)
    return isinstance(step, Check) or (isinstance(step, Call) and step.name in frozen)


def _bytes(operation: Operation) -> int:
    return sum(x.numel() * x.dtype.itemsize for x in operation.tensors)


def _pruned(
    routine: Routine, places: Sequence[int], optional: Collection[int], results: Iterable[str]
) -> tuple[list[Step], set[str]]:
    """The steps, without the optional ones that nothing needs, and all that they need."""
    steps, needed = [], set(results)
    for place in reversed(places):
        step = routine.steps[place]
        if place not in optional or not needed.isdisjoint(made_by(step)):
            steps.append(step)
            needed.update(routine.needed_by(step))
    return steps[::-1], needed
