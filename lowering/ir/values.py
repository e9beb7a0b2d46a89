"""The values of the IR: immutable nodes over named axes, which are equal only by identity."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch

from lowering.cached import cached_property
from lowering.ir.dtypes import Number, arithmetic_type
from lowering.ir.index import Axes, Axis, Index, ordered, without
from lowering.ir.ops import OPS, Reducer
from lowering.sizes import Size

if TYPE_CHECKING:
    from lowering.ir.folds import Folder

V = TypeVar("V", bound="Value")


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor in memory. Offsets into it count elements from its first."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    storage: object = None  # equal for buffers that may overlap, of which one is written in place
    is_frozen: bool = False
    base: Buffer | None = None  # the input whose bytes this one reads as another type
    is_on_host: bool = False  # one float in the CPU's memory, for a kernel on another device


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """Each value also has three attributes that follow from its fields.

    `parts` holds the fields by name, and `indices` the indices among them. `operands` are the
    values that this one uses, the lookups in its indices included.
    """

    if TYPE_CHECKING:
        parts: ClassVar[dict[str, Any]]
        indices: ClassVar[tuple[Index, ...]]
        operands: ClassVar[tuple[Value, ...]]

    def __post_init__(self) -> None:
        parts, indices, operands = dict(vars(self)), [], []
        for part in parts.values():
            for each in part if type(part) is tuple else (part,):
                if isinstance(each, Value):
                    operands.append(each)
                elif type(each) is Index:
                    indices.append(each)
        for index in indices:
            operands += index.lookups
        vars(self).update(parts=parts, indices=tuple(indices), operands=tuple(operands))

    @cached_property
    def axes(self) -> Axes:
        parts: list[Value | Index] = [*self.operands, *self.indices]
        return ordered(axis for part in parts for axis in part.axes)

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.operands[0].dtype

    def map_parts(self: V, change: Callable[[Any], Any]) -> V:
        """A copy with `change` applied to each operand and each index."""

        def visit(part: Any) -> Any:
            if isinstance(part, tuple):
                return tuple(map(visit, part))
            return change(part) if isinstance(part, (Value, Index)) else part

        return type(self)(*map(visit, self.parts.values()))


@dataclass(frozen=True, eq=False, repr=False)
class Const(Value):
    """A number that `type` holds exactly."""

    number: Number
    type: torch.dtype

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.type


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Value):
    """An index, without lookups, as an int64 value. With no axes it is a size."""

    index: Index

    @cached_property
    def dtype(self) -> torch.dtype:
        return torch.int64


@dataclass(frozen=True, eq=False, repr=False)
class Load(Value):
    buffer: Buffer
    index: Index

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Store(Value):
    """Writes all of a buffer, each element once."""

    buffer: Buffer
    index: Index
    value: Value


class _Unset(int):
    def __repr__(self) -> str:
        return "unset"


UNSET = _Unset()  # a start that nobody will read, so that nothing need be written


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Store):
    """Writes some elements of a buffer, and leaves the others as they are.

    The buffer starts full of `start`. Without that it is also an input, and is changed in place.
    Only along `over` may two writes meet in one place: the last wins, unless they `combine`.
    """

    over: Axes = ()
    combine: str | None = None  # an operator of `OPS`, which takes the old element and the new
    when: Value | None = None  # where it is false, nothing is written
    start: Number | None = None

    @cached_property
    def axes(self) -> Axes:
        return ordered((*self.over, *self.index.axes))

    @property
    def is_plain(self) -> bool:
        """Whether it writes as any `Store` does, so that only its launch differs."""
        return not (self.index.lookups or self.over or self.combine or self.when)


@dataclass(frozen=True, eq=False, repr=False)
class Map(Value):
    """An operator of `OPS`. Only `where` takes half types and small integers."""

    op: str
    args: tuple[Value, ...]

    @cached_property
    def dtype(self) -> torch.dtype:
        return torch.bool if OPS[self.op].compares else self.args[-1].dtype


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Value):
    value: Value
    type: torch.dtype

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.type


@dataclass(frozen=True, eq=False, repr=False)
class Broadcast(Value):
    """`value`, repeated along axes that it lacks."""

    value: Value
    along: Axes

    @cached_property
    def axes(self) -> Axes:
        return ordered((*self.value.axes, *self.along))


@dataclass(frozen=True, eq=False, repr=False)
class InRange(Value):
    """A user's int64 index. Outside [0, size) it fails the launch, and reads as 0 until then."""

    value: Value
    size: Size


@dataclass(frozen=True, eq=False, repr=False)
class Stage(Value):
    """A value that needs a whole pass over the axes `over`. Its result stays on chip."""

    over: Axes

    @cached_property
    def axes(self) -> Axes:
        return without(ordered(axis for x in self.operands for axis in x.axes), self.over)


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Stage):
    """Takes arithmetic types other than bool."""

    value: Value
    reducer: Reducer


@dataclass(frozen=True, eq=False, repr=False)
class TopK(Stage):
    """The best values along `rank`, in order; with no `rank`, the best one.

    Ties go to the lowest position, and -0.0 ties with 0.0. Takes the types that `Reduce` takes.
    """

    value: Value
    rank: Axis | None
    largest: bool
    nan_first: bool  # as for a largest topk, max and min; a smallest topk puts NaN last
    bound: int | None = None  # if the values are integers known to lie in [0, bound)

    @property
    def k(self) -> Size:
        return self.rank.size if self.rank else 1

    @cached_property
    def axes(self) -> Axes:
        return ordered((*without(self.value.axes, self.over), *filter(None, [self.rank])))


@dataclass(frozen=True, eq=False, repr=False)
class Cutoff(Stage):
    """The first value, in a sort's order, at which the running sum of weights exceeds `budget`.

    It runs over one axis, which `budget` lacks. Neither the budget nor a weight is negative, and
    each sum is rounded to their type. With no `weight` each is 1, so an int32 budget is a rank.
    If no sum exceeds it, the value is the last that the order has, at the position after the last.
    A NaN among the weights or as the budget gives any element, or that.
    """

    value: Value
    budget: Value
    weight: Value | None
    largest: bool

    rank: ClassVar[None] = None
    k: ClassVar[int] = 1

    @property
    def nan_first(self) -> bool:
        return self.largest


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Value):
    """The running result of `op`, of `SCAN_OPS`, up to and including each place along one axis.

    It has no pass of its own. Any pass that reads it meets that axis in order, and carries it
    along. Its other axes are rows. Takes the types that `Reduce` takes.
    """

    over: Axes
    value: Value
    op: str

    @cached_property
    def axes(self) -> Axes:
        return ordered((*self.value.axes, *self.over))


@dataclass(frozen=True, eq=False, repr=False)
class Result(Value):
    """One of the things that a stage with several results finds."""

    @property
    def stage(self) -> Stage:
        assert isinstance(self.operands[0], Stage)
        return self.operands[0]


@dataclass(frozen=True, eq=False, repr=False)
class Positions(Result):
    """Where a selection found its values, counted in row-major order over its `over` axes."""

    topk: TopK | Cutoff

    @cached_property
    def dtype(self) -> torch.dtype:
        return torch.int64


@dataclass(frozen=True, eq=False, repr=False)
class Dot(Stage):
    """The sum over `over` of `left * right`, accumulated in their arithmetic type.

    In a grouped product `right` has a matrix at each place along `groups`, and each row of `left`
    meets the one that `choice` names.
    """

    left: Value
    right: Value
    groups: Axis | None = None
    choice: Value | None = None

    @cached_property
    def axes(self) -> Axes:
        both = ordered((*self.left.axes, *self.right.axes))
        return without(both, (*self.over, *filter(None, [self.groups])))

    @cached_property
    def dtype(self) -> torch.dtype:
        return arithmetic_type(self.left.dtype)

    @property
    def factors(self) -> tuple[Value, Value]:
        return self.left, self.right

    @property
    def batch_axes(self) -> Axes:
        return tuple(a for a in self.axes if a in self.left.axes and a in self.right.axes)

    @property
    def left_axes(self) -> Axes:
        return without(self.axes, self.right.axes)

    @property
    def right_axes(self) -> Axes:
        return without(self.axes, self.left.axes)


@dataclass(frozen=True, eq=False, repr=False)
class Fold(Stage):
    """A tuple of floats, by the formulas of `folder`. Targets get it lowered by `lower_folds`.

    The numbers of its state that read `others` have the axes of those too.
    """

    value: Value
    folder: Folder
    others: tuple[Value, ...] = ()

    def axes_of(self, number: int) -> Axes:
        read = (self.value, *self.folder.read_by(number, self.others))
        return without(ordered(axis for each in read for axis in each.axes), self.over)


@dataclass(frozen=True, eq=False, repr=False)
class Component(Result):
    """One number of the last state of a `Fold` or a `Carry`."""

    source: Fold | Carry
    number: int

    @cached_property
    def axes(self) -> Axes:
        return self.source.axes_of(self.number)


@dataclass(frozen=True, eq=False, repr=False)
class Carry(Stage):
    """An online fold: its state starts as `initial`, and becomes `updated` at each tile.

    Every number has the axes of the first, and may have more. A tile changes nothing, and may be
    skipped, if an index of `within` is negative all over it, or if `test` is 0 for it.
    """

    updated: tuple[Value, ...]
    initial: tuple[Number, ...]
    within: tuple[Index, ...] = ()
    test: Stage | None = None  # of a piece along all of its axes, the rows among them

    def axes_of(self, number: int) -> Axes:
        return self.updated[number].axes


@dataclass(frozen=True, eq=False, repr=False)
class Piece(Value):
    """The tile of `value` that a `Carry` is at. A stage that reads it covers that tile alone."""

    value: Value
    over: Axes
    folder: Folder


@dataclass(frozen=True, eq=False, repr=False)
class Previous(Value):
    """One number of the state of the `Carry` that reads it, from before the piece."""

    piece: Piece
    number: int
    along: Axes = ()  # those of its axes that the piece lacks

    @cached_property
    def axes(self) -> Axes:
        return ordered((*without(self.piece.axes, self.piece.over), *self.along))


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Value):
    """An element of an on-chip result, at a position in row-major order over the axes `over`.

    `value` is a stage, a `Result` or a `Scan`. A gather from memory is a `Load` with a lookup.
    """

    value: Value
    over: Axes
    index: Index

    @cached_property
    def axes(self) -> Axes:
        return ordered((*without(self.value.axes, self.over), *self.index.axes))


def cast(value: Value, dtype: torch.dtype) -> Value:
    return value if value.dtype == dtype else Cast(value, dtype)


def result_number(value: Value) -> int:
    """Which of its stage's results a value is. A topk's values come before their positions."""
    return value.number if isinstance(value, Component) else int(isinstance(value, Positions))


def walk(roots: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> list[Value]:
    """Each value after its operands. Those that `stop` picks are listed but not entered."""
    seen: dict[Value, None] = {}
    path: list[Value] = []
    pending = [iter(roots)]  # a stack of our own, since chains can outgrow Python's
    while pending:
        for value in pending[-1]:
            if value not in seen:
                path.append(value)
                pending.append(iter(() if stop and stop(value) else value.operands))
                break
        else:
            pending.pop()
            if path:
                seen[path.pop()] = None
    return list(seen)
