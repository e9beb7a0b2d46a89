"""Triton text: lines, names, and blocks as they are shaped and turned."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from lowering.ir import Axes, Axis
from lowering.schedule.indexing import Sequences
from lowering.targets.triton.expressions import TYPES
from lowering.templates import environment


@cache
def macros(template: str) -> Any:
    found = environment(__package__).get_template(f"{template}.jinja", globals={"TYPES": TYPES})
    return found.module


@dataclass(frozen=True)
class Dims:
    """The dimensions of a block: the axes of which it holds more than one position, in order."""

    sizes: dict[Axis, int]

    @staticmethod
    def of(sequences: Sequences, order: Iterable[Axis]) -> Dims:
        present = (axis for axis in order if axis in sequences and sequences[axis].size > 1)
        return Dims({axis: sequences[axis].size for axis in present})

    @property
    def axes(self) -> Axes:
        return tuple(self.sizes)

    @property
    def shape(self) -> list[int]:
        return list(self.sizes.values())

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def among(self, axes: Iterable[Axis]) -> Dims:
        wanted = set(axes)
        return Dims({axis: size for axis, size in self.sizes.items() if axis in wanted})

    def apart_from(self, axes: Iterable[Axis]) -> Dims:
        return self.among(self.sizes.keys() - set(axes))

    def placed(self, text: str, repeated: Iterable[Axis]) -> str:
        """A block that lacks some of these dimensions, with a size of 1 in their places."""
        lacked = self.among(repeated).sizes
        if len(lacked) in (0, len(self.sizes)):
            return text
        return f"{text}[{', '.join('None' if axis in lacked else ':' for axis in self.sizes)}]"


@dataclass(frozen=True)
class Block:
    text: str
    dims: Dims
    is_repeated: bool = False  # so some dimensions have a size of 1, which most operators stretch

    @property
    def full(self) -> str:
        return f"tl.broadcast_to({self.text}, {self.dims.shape})" if self.is_repeated else self.text

    def as_matrix(self, down: Dims, across: Dims) -> str:
        if not self.dims.axes:
            return f"tl.broadcast_to({self.text}, [1, 1])"
        text = _permuted(self.full, self.dims.axes, (*down.axes, *across.axes))
        shape = [down.count, across.count]
        return text if shape == down.shape + across.shape else f"tl.reshape({text}, {shape})"


def from_matrix(text: str, down: Dims, across: Dims, wanted: Dims) -> str:
    if not wanted.axes:
        return f"tl.sum({text})"  # of one element
    if [down.count, across.count] != down.shape + across.shape:
        text = f"tl.reshape({text}, {down.shape + across.shape})"
    return _permuted(text, (*down.axes, *across.axes), wanted.axes)


def _permuted(text: str, given: Axes, wanted: Axes) -> str:
    order = [given.index(axis) for axis in wanted]
    return text if given == wanted else f"tl.permute({text}, {order})"
