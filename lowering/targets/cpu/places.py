"""Where the values of one task lie: in the user's tensors, or in the thread's scratch memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from lowering.ir import Axes, Axis, Index, Kernel, Load, Store, Value
from lowering.schedule import Constraint
from lowering.schedule.indexing import Indexing
from lowering.sizes import Size, contiguous_strides, is_static, normal, product, round_up
from lowering.targets.cpu.code import Code, c_size, element_name


@dataclass(frozen=True)
class Tile:
    """The piece of the iteration space that the constraints so far leave."""

    constraints: tuple[Constraint, ...]

    @cached_property
    def indexing(self) -> Indexing:
        return Indexing([], self.constraints)

    def within(self, constraints: Iterable[Constraint]) -> Tile:
        return Tile((*self.constraints, *constraints))

    def extent(self, axis: Axis) -> Size:
        """The most positions that the tile covers."""
        return self.indexing.sequence(axis).size

    def valid(self, axis: Axis) -> Size:
        return self.indexing.sequence(axis).valid

    def volume(self, axes: Iterable[Axis]) -> Size:
        return product(map(self.extent, axes))

    def relative(self, axes: Sequence[Axis], strides: Sequence[Size]) -> Index:
        """An index that is 0 at the tile's first position."""
        starts = (self.indexing.sequence(axis).start for axis in axes)
        origin = sum(start * stride for start, stride in zip(starts, strides, strict=True))
        return Index(dict(zip(axes, strides, strict=True)), -origin)


@dataclass(frozen=True)
class Place:
    pointer: str
    dtype: torch.dtype
    index: Index
    padded: Axis | None = None  # along which whole vectors may be read and written

    def address(self, tile: Tile) -> str:
        """Of the tile's first element, lookups aside."""
        offset = normal(tile.indexing.access(self.index).offset)
        return self.pointer if offset == 0 else f"{self.pointer} + ({c_size(offset)})"

    def unit_axis(self, tile: Tile) -> Axis | None:
        """The axis along which the tile's elements are neighbours."""
        strides = self.index.strides.items()
        return next((axis for axis, s in strides if s == 1 and tile.extent(axis) != 1), None)


def memory_places(kernel: Kernel) -> dict[Value, Place]:
    accesses = (value for value in kernel.values if isinstance(value, Load | Store))
    return {v: Place(kernel.buffer_names[v.buffer], v.buffer.dtype, v.index) for v in accesses}


class Scratch:
    """Cuts a thread's memory into arrays, each of which has a vector of room past its end."""

    def __init__(self, code: Code, lanes: int) -> None:
        self._code = code
        self._lanes = lanes
        self.arrays: list[tuple[str, str, str]] = []  # type, name and count

    def reserve(self, stem: str, c_type: str, count: Size) -> str:
        name = self._code.name(stem)
        self.arrays.append((c_type, name, c_size(count)))
        return name

    def array(
        self,
        stem: str,
        dtype: torch.dtype,
        tile: Tile,
        layout: Axes,
        dense: bool = False,
        spare: bool = False,
    ) -> Place:
        """The tile's part of a value. The last axis is padded to whole vectors, unless `dense`."""
        shape = [tile.extent(axis) for axis in layout]
        is_padded = bool(layout) and not dense
        if is_padded:
            shape[-1] = self._padded(shape[-1] + spare * self._lanes)
        name = self.reserve(stem, element_name(dtype), product(shape) + self._lanes)
        index = tile.relative(layout, contiguous_strides(shape))
        return Place(name, dtype, index, layout[-1] if is_padded else None)

    def _padded(self, length: Size) -> Size:
        length = round_up(length, self._lanes)
        # Rows a large power of two apart would compete for a few sets of the cache.
        crowds = is_static(length) and length % 256 == 0
        return length + 16 if crowds else length
