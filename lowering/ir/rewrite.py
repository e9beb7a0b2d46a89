"""Rebuilding values: sharing the equal ones, and changing their axes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

from lowering.ir.index import Axes, Axis, Index
from lowering.ir.values import (
    Broadcast,
    Const,
    Dot,
    Gather,
    Piece,
    Previous,
    Scan,
    Scatter,
    Stage,
    TopK,
    Value,
    walk,
)

V = TypeVar("V", bound=Value)


class Interner:
    """Gives back one node for all that are built alike."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Value] = {}

    def __call__(self, value: V) -> V:
        # By repr, because 0.0 == -0.0 and nan != nan.
        parts = (repr(value.number), value.type) if isinstance(value, Const) else None
        key = (type(value), *(parts or value.parts.values()))
        return cast(V, self._known.setdefault(key, value))

    def __len__(self) -> int:
        return len(self._known)


class Rewriter:
    """Rebuilds values from their operands up, with axes substituted and `change` applied.

    `change` gets the old value and its rebuilt copy. `positions` maps an axis to the index that
    takes its place; an axis mapped to zero has been absorbed by another.
    """

    def __init__(
        self,
        positions: Mapping[Axis, Index] | None = None,
        change: Callable[[Value, Value], Value] = lambda old, new: new,
    ) -> None:
        self._positions = positions or {}
        self._change = change
        self._done: dict[Value, Value] = {}
        self.intern = Interner()

    def __call__(self, value: V) -> V:
        if value not in self._done:
            for old in walk([value], stop=self._done.__contains__):
                if old not in self._done:
                    rebuilt = self._with_new_axes(old.map_parts(self._part))
                    self._done[old] = self.intern(self._change(old, rebuilt))
        return cast(V, self._done[value])

    def axes(self, axes: Axes) -> Axes:
        return tuple(new for axis in axes for new in self._variable(axis).strides)

    def _part(self, part: Value | Index) -> Value | Index:
        return part.substitute(self._variable) if isinstance(part, Index) else self(part)

    def _variable(self, variable: Any) -> Index:
        if isinstance(variable, Value):
            return Index.of(self(variable))
        return self._positions.get(variable) or Index({variable: 1})

    def _with_new_axes(self, value: Value) -> Value:
        if isinstance(value, TopK) and value.rank:
            value = replace(value, rank=self.axes((value.rank,))[0])
        if isinstance(value, Dot) and value.groups:
            value = replace(value, groups=self.axes((value.groups,))[0])
        if isinstance(value, Stage | Scan | Gather | Piece | Scatter):
            return replace(value, over=self.axes(value.over))
        if isinstance(value, Broadcast | Previous):
            return replace(value, along=self.axes(value.along))
        return value
