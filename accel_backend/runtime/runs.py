"""Finds the stretches of a routine that can be one native call."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from accel_backend.planning.graph import Operation, TensorType, TracedSize
from accel_backend.planning.plan import Call, Check, Launch, Step, Variable
from accel_backend.runtime import Launcher
from accel_backend.runtime.routine import Routine, made_by, planned_bytes
from accel_backend.torch_compat import aten
from lowering.cached import cached_property

# A run allocates its results at its start and frees its inputs at its end, so it is cut short
# once it has made this much that it cannot reuse. By then Python's share of the time is nothing.
MOST_BYTES = 32 << 20


class Address(NamedTuple):
    """Where a tensor starts, in bytes from the start of one that really exists."""

    root: str
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Run:
    """Launches, and the views between them, which they take as mere addresses."""

    routine: Routine
    places: range
    addresses: Mapping[str, Address]

    @cached_property
    def launches(self) -> list[Launch]:
        return [step for step in self._steps if isinstance(step, Launch)]

    @cached_property
    def allocated(self) -> dict[str, Variable]:
        return {each.name: each for launch in self.launches for each in launch.allocated}

    @cached_property
    def inputs(self) -> list[str]:
        read = (self.addresses[x.name].root for launch in self.launches for x in launch.inputs)
        return [name for name in dict.fromkeys(read) if name not in self.allocated]

    @cached_property
    def wanted(self) -> set[str]:
        """What is made here and must be a tensor afterwards, with all that it is a view of."""
        ended = {name for place in self.places for name in self.routine.last_uses[place]}
        wanted = {name for step in self._steps for name in made_by(step)} - ended
        for step in reversed(self._steps):
            if isinstance(step, Launch):
                wanted.update(old.name for new, old in step.written if new.name in wanted)
            elif wanted.intersection(made_by(step)):
                wanted.update(self.routine.read_by(step))
        return wanted

    @property
    def results(self) -> list[Variable]:
        """All other outputs live in memory that the run reuses."""
        return [each for name, each in self.allocated.items() if name in self.wanted]

    @property
    def _steps(self) -> Sequence[Step]:
        return self.routine.steps[self.places.start : self.places.stop]


class NativeLauncher(ABC):
    """A launcher whose like can share a call with it, and which never rejects a launch."""

    @abstractmethod
    def __call__(self, *arguments: object) -> Sequence[torch.Tensor]: ...

    @abstractmethod
    def joined(self, run: Run, launchers: Mapping[Launch, Launcher]) -> Launcher:
        """It takes the run's inputs and the values of the domain's names, and gives its results."""


def with_runs(
    routine: Routine, is_native: Callable[[Launch], bool], trusted: Collection[str]
) -> tuple[Routine, list[Run]]:
    """The routine, with the checks moved ahead that would cut a run in two, and its runs.

    `trusted` names the inputs that are surely laid out as traced.
    """
    finder = _Finder(routine, is_native, trusted)
    steps: list[Step] = []
    ranges = []
    for before, within in finder.stretches():
        steps += before
        if any(isinstance(step, Launch) for step in within):
            ranges.append(range(len(steps), len(steps) + len(within)))
        steps += within
    ordered = replace(routine, steps=steps)
    return ordered, [Run(ordered, each, found) for each, found in zip(ranges, finder.addresses)]


class _Finder:
    def __init__(
        self, routine: Routine, is_native: Callable[[Launch], bool], trusted: Collection[str]
    ) -> None:
        self.addresses: list[dict[str, Address]] = []  # for each run
        self._routine = routine
        self._graph = routine.plan.graph
        self._is_native = is_native
        self._as_traced = set(trusted)
        self._bytes = planned_bytes(routine.plan)
        calls = (step for step in routine.steps if not routine.is_free(step))
        read = (x for step in calls if isinstance(step, Call) for x in routine.read_by(step))
        self._read_by_eager = set(map(self._graph.base, read))

    def stretches(self) -> Iterator[tuple[list[Step], list[Step]]]:
        """The steps that Python does before a run, and those of the run."""
        steps, place = self._routine.steps, 0
        while place < len(steps):
            before, within = self._stretch(map(steps.__getitem__, range(place, len(steps))))
            if not (before or within):
                before = [steps[place]]
            place += len(before) + len(within)
            yield before, within

    def _stretch(self, steps: Iterable[Step]) -> tuple[list[Step], list[Step]]:
        before: list[Step] = []
        within: list[Step] = []
        inside: dict[str, Address | None] = {}  # what `within` makes
        addresses: dict[str, Address] = {}
        spent = 0
        for step in steps:
            read = self._routine.read_by(step)
            if isinstance(step, Launch):
                found = {name: inside.get(name, Address(name)) for name in read}
                if spent >= MOST_BYTES or not self._is_native(step) or None in found.values():
                    break
                addresses |= {name: address for name, address in found.items() if address}
                made = {x.name: Address(x.name) for x in step.allocated}
                made |= {new.name: addresses[old.name] for new, old in step.written}
                addresses |= made
                inside |= made
                self._as_traced.update(made)
                spent += sum(map(self._unreusable_bytes, step.allocated))
            elif not self._routine.is_free(step):
                break
            elif (address := self._address(step, inside)) or inside.keys() & read:
                inside |= dict.fromkeys(made_by(step), address)
            else:
                before.append(step)
                continue
            within.append(step)
        if addresses:
            self.addresses.append(addresses)
        return before, within

    def _address(self, step: Step, inside: Mapping[str, Address | None]) -> Address | None:
        """Of a view or a check, if it is sure to be as traced and does not move with the sizes."""
        read = self._routine.read_by(step)
        if not read or read[0] not in self._as_traced:
            return None
        start = inside.get(read[0], Address(read[0]))
        if isinstance(step, Check):
            return start
        view, source = self._graph[made_by(step)[0]], self._graph[read[0]]
        if view.target is aten.as_strided.default:  # whose offset counts from the storage's start
            return None
        self._as_traced.add(view.name)
        if view.target is operator.getitem and source.name not in inside:
            return None
        moved = self._offset(view) - self._offset(source)
        is_fixed = isinstance(moved, int) or moved.is_Integer
        return Address(start.root, start.offset + int(moved)) if start and is_fixed else None

    def _offset(self, operation: Operation) -> TracedSize:
        """In bytes. The pieces of a split start, together, where the whole does."""
        if not isinstance(x := operation.type, TensorType):
            return self._offset(self._graph[operation.sources[0]])
        return x.offset * x.dtype.itemsize

    def _unreusable_bytes(self, x: Variable) -> int:
        size = self._bytes(x)
        return size if size >= MOST_BYTES or x.name in self._read_by_eager else 0
