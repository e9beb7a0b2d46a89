"""Where the values of one program lie: in the user's tensors, or in its own scratch memory."""

from collections import Counter
from collections.abc import Iterable, Mapping

import torch

from lowering.ir import (
    Axes,
    Axis,
    Broadcast,
    Gather,
    Index,
    Kernel,
    Load,
    Previous,
    Stage,
    Store,
    Value,
    walk,
)
from lowering.schedule.arrangement import Array, Place
from lowering.schedule.indexing import Indexing
from lowering.sizes import Size, contiguous_strides, is_static, product, round_up


def memory_places(kernel: Kernel) -> dict[Value, Place]:
    accesses = (value for value in kernel.values if isinstance(value, Load | Store))
    return {access: Place(access.buffer, access.index) for access in accesses}


def unit_axis(place: Place, tile: Indexing) -> Axis | None:
    """The axis along which the tile's elements are neighbours."""
    strides = place.index.strides.items()
    return next((axis for axis, s in strides if s == 1 and tile.extent(axis) != 1), None)


def gathered(gather: Gather, source: Place) -> Place:
    """The place of a gather from `source`, in which its axes lie in row-major order."""
    rest = {axis: s for axis, s in source.index.strides.items() if axis not in gather.over}
    step = source.index.stride(gather.over[-1]) if gather.over else 0
    return Place(source.memory, Index(rest, source.index.constant) + gather.index * step)


def needed(roots: Iterable[Value], places: Mapping[Value, Place]) -> list[Value]:
    """What a sweep has to compute or read to get the roots, each after its operands."""
    found: dict[Value, None] = {}

    def is_given(value: Value) -> bool:
        return value in found or value in places or isinstance(value, Stage | Previous)

    def visit(value: Value) -> None:
        for each in walk([value], stop=is_given):
            if each in places and each not in found:
                for lookup in places[each].index.lookups:
                    visit(lookup)
            found[each] = None

    for root in roots:
        visit(root)
    return [value for value in found if not isinstance(value, Broadcast)]


class ScratchLayout:
    """Lays out arrays, each of which has a vector of room past its end."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._names: Counter[str] = Counter()

    def place(
        self,
        stem: str,
        dtype: torch.dtype,
        tile: Indexing,
        layout: Axes,
        dense: bool = False,
    ) -> Place:
        """The tile's part of a value. The last axis is padded to whole vectors, unless `dense`."""
        shape = [tile.extent(axis) for axis in layout]
        is_padded = bool(layout) and not dense
        if is_padded:
            shape[-1] = self._padded(shape[-1])
        array = Array(f"{stem}{self._names[stem]}", dtype, product(shape) + self._lanes)
        self._names[stem] += 1
        index = tile.relative(layout, contiguous_strides(shape))
        return Place(array, index, layout[-1] if is_padded else None)

    def _padded(self, length: Size) -> Size:
        length = round_up(length, self._lanes)
        # Rows a large power of two apart would compete for a few sets of the cache.
        crowds = is_static(length) and length % 256 == 0
        return length + 16 if crowds else length
