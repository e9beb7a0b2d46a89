"""The statements of the loop IR. In them, hoisting, masks, broadcasts and addresses are settled."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields

import torch

from lowering.cached import cached_property
from lowering.ir import Axes, Axis, Kernel, Scan, Scatter, Stage, Value
from lowering.schedule import IndexSequence, Level, Place, Sweep
from lowering.schedule.indexing import Access, ProductMapping, Sequences
from lowering.sizes import Size


@dataclass(frozen=True, eq=False)
class Var:
    """What one instruction covers of a value: a vector, a block or a tile. It is set once."""

    value: Value
    sequences: Sequences

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def axes(self) -> Axes:
        return tuple(self.sequences)


@dataclass(frozen=True, eq=False)
class Statement:
    @cached_property
    def windows_used(self) -> list[Window]:
        return [part for part in self._parts if isinstance(part, Window)]

    @cached_property
    def addresses(self) -> list[Address]:
        own = (part for part in self._parts if isinstance(part, Address))
        return [*own, *(window.address for window in self.windows_used)]

    @property
    def inputs(self) -> list[Var]:
        """Those that it reads itself, lookups included."""
        lookups = (var for address in self.addresses for var in address.lookups)
        return [*(part for part in self._parts if isinstance(part, Var)), *lookups]

    @cached_property
    def _parts(self) -> list[object]:
        read = (getattr(self, x.name) for x in fields(self) if x.name not in ("result", "results"))
        return [each for part in read for each in (part if type(part) is tuple else (part,))]


Body = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Span(Statement):
    """The positions along an axis that later statements cover. Those below `length` exist."""

    axis: Axis
    sequence: IndexSequence
    length: Size


Mask = tuple[Span, ...]  # the spans, among those that matter, of which some positions may not exist


@dataclass(frozen=True, eq=False)
class Address:
    """A number for each position: the sum of a constant, sequences and scaled lookups."""

    access: Access
    spans: dict[Axis, Span]  # for each of the access's sequences
    lookups: dict[Var, Size]

    def stride(self, axis: Axis | None) -> Size:
        return self.access.sequences[axis].stride if axis in self.access.sequences else 0


@dataclass(frozen=True, eq=False)
class Window:
    """The part of a place that one statement touches."""

    place: Place
    address: Address
    mask: Mask


@dataclass(frozen=True, eq=False)
class Slots:
    """Memory for the states of a stage that comes back to each of its results several times."""

    count: Size


@dataclass(frozen=True, eq=False)
class State:
    """What a stage carries from one piece of its operands to the next."""

    stage: Stage
    sweep: Sweep
    piece: Sequences  # what each update covers, along the axes that are kept and those reduced
    is_carried: bool  # through a loop, or else there is only one update
    mapping: ProductMapping | None = None  # of a product
    slots: Slots | None = None
    slot: Size = 0


@dataclass(frozen=True, eq=False)
class Compute(Statement):
    """The operation of `result.value`, on operands that all have its axes.

    The mask says which positions may fail a check.
    """

    result: Var
    operands: tuple[Var, ...]
    mask: Mask = ()


@dataclass(frozen=True, eq=False)
class Spread(Statement):
    """A broadcast: `source`, repeated along these axes."""

    result: Var
    source: Var
    along: Axes


@dataclass(frozen=True, eq=False)
class Count(Statement):
    """The numbers of an address themselves."""

    result: Var
    address: Address


@dataclass(frozen=True, eq=False)
class Fetch(Statement):
    """Positions that do not exist hold anything, or 0 if they are `zeroed`."""

    result: Var
    window: Window
    zeroed: bool = False


@dataclass(frozen=True, eq=False)
class Pick(Statement):
    """Elements of `source`, by an address that counts in row-major order over the axes `over`."""

    result: Var
    source: Var
    over: Axes
    address: Address


@dataclass(frozen=True, eq=False)
class Seed(Statement):
    """Sets the total of a scan to its identity, before the loops along its axis."""

    scan: Scan
    rows: Sequences  # what the total covers


@dataclass(frozen=True, eq=False)
class Advance(Statement):
    """Scans one more piece, from the total of those before it, which it then updates.

    There is no `seed` if one piece covers the axis. Padding comes last, so it needs no mask.
    """

    result: Var
    source: Var
    seed: Seed | None


@dataclass(frozen=True, eq=False)
class Write(Statement):
    """Where several programs would write the same, only the one with all of `repeats` 0 does."""

    window: Window
    source: Var
    repeats: tuple[Size, ...] = ()


@dataclass(frozen=True, eq=False)
class Put(Statement):
    """A piece of a scatter that is not plain. The window's mask covers all the source's axes."""

    scatter: Scatter
    window: Window
    source: Var
    when: Var | None


@dataclass(frozen=True, eq=False)
class Move(Statement):
    """A copy between two places, by a routine."""

    destination: Window
    source: Window


@dataclass(frozen=True, eq=False)
class Start(Statement):
    state: State


@dataclass(frozen=True, eq=False)
class Resume(Statement):
    """Takes a state from its slot."""

    state: State


@dataclass(frozen=True, eq=False)
class Suspend(Statement):
    """Leaves a state in its slot."""

    state: State


@dataclass(frozen=True, eq=False)
class Recall(Statement):
    """One number of a `Carry`'s state."""

    result: Var
    state: State
    number: int


@dataclass(frozen=True, eq=False)
class Update(Statement):
    """Gives a stage one more piece, or a `Carry` its next state.

    What `padding` rules out must not count. `rows` is the mask of the axes that are kept.
    """

    state: State
    operands: tuple[Var | Window, ...]
    padding: Mask = ()
    rows: Mask = ()
    positions: Address | None = None  # of a selection's elements
    is_survey: bool = False


@dataclass(frozen=True, eq=False)
class Multiply(Statement):
    """Adds `first x second` to a product: to its state, or to `sums` if it has a place.

    Each factor has the mask of what must count as 0 in it. The sums hold nothing yet while all of
    `resumes` are 0.
    """

    state: State
    first: Var | Window
    second: Var | Window
    masks: tuple[Mask, Mask]
    sums: Window | None
    resumes: tuple[Size, ...]


@dataclass(frozen=True, eq=False)
class Finish(Statement):
    """Sets the results that are in use, or else writes all results to their places."""

    state: State
    results: tuple[Var, ...] = ()
    windows: tuple[Window, ...] = ()


@dataclass(frozen=True, eq=False)
class Note(Statement):
    text: str


@dataclass(frozen=True, eq=False)
class Compound(Statement):
    body: Body


@dataclass(frozen=True, eq=False)
class Loop(Compound):
    """Visits the pieces of a level. If that is a `Grid`, each may go to a program of its own.

    The pieces outside `bounds` would change nothing. The stop may come before the start.
    """

    level: Level
    bounds: tuple[Size, Size] | None = field(default=None, kw_only=True)

    @property
    def start(self) -> Size:
        return self.bounds[0] if self.bounds else 0

    @property
    def stop(self) -> Size:
        return self.bounds[1] if self.bounds else self.level.span


@dataclass(frozen=True, eq=False)
class When(Compound):
    """Runs unless the condition, which is one integer, is 0. Then it would change nothing."""

    condition: Var | Window


@dataclass(frozen=True, eq=False)
class RunLoop(Loop):
    """Visits the runs of equal `choices`. It sets `level.valid` to the length, and `choice`."""

    choices: Var | Window
    choice: Size


@dataclass(frozen=True, eq=False)
class Section(Compound):
    """A sweep that takes these steps. No `Var` passes in or out.

    If it has a `key`, it runs only when that differs from the last time.
    """

    sweep: Sweep
    steps: tuple[Level, ...]
    key: Size | None = None


@dataclass(frozen=True, eq=False)
class Survey(Compound):
    """Runs for as long as the state asks to see its operand again."""

    state: State


@dataclass(frozen=True, eq=False)
class LoopKernel:
    kernel: Kernel
    grid: tuple[Level, ...]  # of the loops that programs share out, the outermost first
    body: Body


def statements(body: Iterable[Statement]) -> Iterator[Statement]:
    """In order, each before those inside it."""
    for statement in body:
        yield statement
        if isinstance(statement, Compound):
            yield from statements(statement.body)
