"""A graph's plan for one range of sizes, as plain data: its steps, their sources and its guards.

The host function, the report, saved scripts and stored plans are all made from it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, TypeAlias

import torch

from accel_backend.planning.graph import Graph, Operation
from lowering.cached import cached_property

# Reasons for running in eager that are no fault.
LIBRARY = "torch's library is faster"
EMPTY = "a tensor is empty"

# A size: a number, or Python over the symbols of a `Domain`.
Expression: TypeAlias = int | str


@dataclass(frozen=True)
class Domain:
    """The sizes that a plan serves. A call brings the graph's size arguments, `n0`, `n1`, ..."""

    planned_at: tuple[int, ...] = ()
    symbols: Mapping[str, str] = field(default_factory=dict)  # what kernels take, from those
    guards: tuple[str, ...] = ()  # each must be non-negative for results to be right
    bands: tuple[str, ...] = ()  # and each of these, for a fresh plan to be no faster

    @property
    def names(self) -> list[str]:
        return [*(f"n{number}" for number in range(len(self.planned_at))), *self.symbols]

    def bind(self, sizes: Sequence[int]) -> dict[str, int]:
        """The value of each of `names`."""
        given = {f"n{number}": size for number, size in enumerate(sizes)}
        return given | {name: evaluate(size, given) for name, size in self.symbols.items()}

    def admits(self, sizes: Sequence[int]) -> bool:
        return self._hold(self.guards, sizes)

    def suits(self, sizes: Sequence[int]) -> bool:
        return self._hold((*self.guards, *self.bands), sizes)

    def distance(self, sizes: Sequence[int]) -> float:
        pairs = zip(self.planned_at, sizes, strict=True)
        return sum(abs(math.log((1 + abs(a)) / (1 + abs(b)))) for a, b in pairs)

    def _hold(self, conditions: Sequence[str], sizes: Sequence[int]) -> bool:
        try:
            values = self.bind(sizes)
            return all(evaluate(condition, values) >= 0 for condition in conditions)
        except ArithmeticError:
            return False


@dataclass(frozen=True)
class Variable:
    """A tensor that a kernel reads or writes."""

    name: str  # an operation's if it is that very result, and otherwise a number
    dtype: torch.dtype
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]
    holds: str | None = None  # the operation whose values it has. A partial result has none.


@dataclass(frozen=True)
class Cut:
    """Of a sort whose users need one end, only that end is computed."""

    dim: int
    length: Expression
    is_front: bool
    is_padded: tuple[bool, ...]  # for each result, whether zeros bring it to its full size


@dataclass(frozen=True)
class Call:
    """Runs an operation of the graph in eager. Views and arithmetic on sizes have no reason."""

    name: str
    reason: str = ""


@dataclass(frozen=True)
class Assign:
    """Gives an operation that only works out a size its value."""

    name: str
    size: Expression


@dataclass(frozen=True)
class Assert:
    """Raises unless a result whose shape depends on the data has the one that tracing assumed."""

    name: str
    result: int | None  # if the operation has several
    shape: tuple[Expression, ...]


@dataclass(frozen=True)
class Check:
    """Makes a variable of an input or a result of eager, if that is as tracing predicted."""

    variable: Variable
    device: torch.device
    is_written: bool = False  # by a launch, so a copy with other strides would not do


@dataclass(frozen=True)
class Source:
    """An operator of the user's program."""

    op: str
    location: str
    code: str


@dataclass(frozen=True, eq=False)
class Launch:
    """Its launcher takes `inputs` and `symbols`, and returns `outputs`.

    A launch that writes into an input also returns it, as the result of the operation that writes.
    """

    name: str
    target: str
    device: torch.device
    source: str
    kind: str  # of schedule
    inputs: tuple[Variable, ...]
    symbols: tuple[str, ...]
    outputs: tuple[Variable, ...]
    origins: tuple[Source, ...]
    # The compiler's own forms, to build and inspect it with. They are never stored.
    program: Any = field(default=None, repr=False, metadata={"stored": False})
    runtime: Any = field(default=None, repr=False, metadata={"stored": False})
    in_place: tuple[tuple[int, int], ...] = ()  # the places of each output and the input that it is

    @property
    def written(self) -> list[tuple[Variable, Variable]]:
        """Each output that is an input, with that input."""
        return [(self.outputs[new], self.inputs[old]) for new, old in self.in_place]

    @property
    def allocated(self) -> list[Variable]:
        in_place = dict(self.in_place)
        return [each for place, each in enumerate(self.outputs) if place not in in_place]

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(origin.op for origin in self.origins))

    @property
    def location(self) -> str:
        """The lines of the user's program that it comes from."""
        by_file = defaultdict(set)
        for origin in self.origins:
            if origin.location:
                file, _, line = origin.location.rpartition(":")
                by_file[file].add(line)
        return "; ".join(f"{file}:{', '.join(sorted(by_file[file], key=int))}" for file in by_file)

    @property
    def described(self) -> str:
        name = f"the {self.target} kernel {self.name}"
        return f"{name} (from {self.location})" if self.location else name


Step: TypeAlias = Call | Assign | Assert | Check | Launch


@dataclass(frozen=True)
class Unfused:
    """Two operators that stayed apart."""

    producer: Source
    consumer: Source
    reason: str


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph = field(repr=False, metadata={"stored": False})  # its plans share it
    steps: tuple[Step, ...]  # the last is the call of the graph's output
    domain: Domain = Domain()
    lowered: tuple[str, ...] = ()  # the operations that kernels can compute
    cuts: Mapping[str, Cut] = field(default_factory=dict)
    refused_fusions: tuple[Unfused, ...] = ()
    intermediate_bytes: int = 0  # written to memory and not returned, at the planned sizes
    notes: tuple[str, ...] = ()  # where kernels do not run on the hardware they were made for

    @staticmethod
    def in_eager(graph: Graph) -> "Plan":
        return Plan(graph, tuple(Call(each.name) for each in graph if each.kind != "input"))

    @cached_property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def eager_operators(self) -> Iterator[tuple[Operation, str]]:
        """The operators that eager computes, each with the reason, which may be `LIBRARY`."""
        calls = (step for step in self.steps if isinstance(step, Call) and step.reason)
        return ((self.graph[call.name], call.reason) for call in calls)


def evaluate(size: Expression, values: Mapping[str, int]) -> int:
    return size if isinstance(size, int) else int(eval(_compiled(size), _MODULES, values))


_MODULES = {"math": math, "torch": torch}


@lru_cache(maxsize=4096)
def _compiled(size: str) -> CodeType:
    return compile(size, "<size>", "eval")
