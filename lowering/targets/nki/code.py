"""The lines of a kernel, and the tiles that live in them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch

from lowering.ir import Axes, Axis, Buffer
from lowering.printing.lines import Lines
from lowering.schedule import Level
from lowering.schedule.indexing import Sequences
from lowering.sizes import Size, as_python, contiguous_strides, normal, product, symbol
from lowering.targets.nki.instructions import stored_as, words
from lowering.targets.nki.layout import TileLayout
from lowering.targets.nki.text import Pattern, call, merged, nki_type, text, written

Shape = dict[Axis, Size]  # the counts along a tile's row, the outermost first


@dataclass(frozen=True, eq=False)
class Frame:
    """What holds in the body that is being printed."""

    layout: TileLayout
    partitions: Size
    known: Mapping[Size, Size] = field(default_factory=dict)  # of counters and ragged counts
    rolled: tuple[Level, ...] = ()  # their counters are tiles, and known only at run time
    is_shared_out: bool = False  # among the cores, by a loop around it


@dataclass(frozen=True)
class Tile:
    """A variable of the kernel: a 2-D SBUF tile."""

    name: str
    dtype: torch.dtype
    shape: Shape
    frame: Frame | None  # None if it has all the partitions
    spread: Axes = ()  # along which it is read with a stride of 0

    @property
    def width(self) -> Size:
        return product(self.shape.values())

    def steps(self, shape: Shape) -> Pattern:
        """How to walk its row in the order of another shape."""
        strides = dict(zip(self.shape, contiguous_strides(self.shape.values()), strict=True))
        strides = dict.fromkeys(self.spread, 0) | strides
        return merged([(strides[axis], count) for axis, count in shape.items()])

    def spread_along(self, axes: Axes | Shape) -> Tile:
        return replace(self, spread=(*self.spread, *axes))


class Code(Lines):
    def __init__(self, layout: TileLayout, buffers: Mapping[Buffer, str]) -> None:
        super().__init__()
        self.buffers = buffers  # the names of those that the instructions read and write
        self.frame = Frame(layout, layout.tiles[layout.partition] if layout.partition else 1)

    @contextmanager
    def framed(self, **changes: Any) -> Iterator[None]:
        outer, self.frame = self.frame, replace(self.frame, **changes)
        yield
        self.frame = outer

    def first_core_only(self) -> AbstractContextManager[None]:
        """Around a write that must not happen twice, where both cores do the same work."""
        if self.frame.is_shared_out or self.frame.layout.is_repeatable:
            return nullcontext()
        return self.indented("if nl.program_id(0) == 0:")

    def settle(self, size: Size) -> Size:
        """A count or an offset, as it is written here."""
        if isinstance(size, int):
            return size
        return normal(size.xreplace({k: sympy.sympify(v) for k, v in self.frame.known.items()}))

    def shape(self, sequences: Sequences, order: Axes | None = None) -> Shape:
        """The free axes, in the layout's order unless given. A ragged tile has shorter counts."""
        free = self.frame.layout.free(tuple(sequences))
        axes = free if order is None else (axis for axis in order if axis in free)
        return {axis: self.settle(sequences[axis].valid) for axis in axes}

    def issue(self, instruction: str, *args: str, **options: str) -> None:
        self(call(f"nisa.{instruction}", *args, **options))

    def declare(self, stem: str, dtype: torch.dtype, width: Size) -> str:
        name, shape = self.name(stem), (self.frame.partitions, width * words(dtype))
        counts = ", ".join(map(as_python, shape))
        self(f"{name} = nl.ndarray(({counts}), {nki_type(stored_as(dtype))})")
        return name

    def allocate(self, stem: str, dtype: torch.dtype, shape: Shape) -> Tile:
        return Tile(self.declare(stem, dtype, product(shape.values())), dtype, shape, self.frame)

    def allocate_like(self, stem: str, dtype: torch.dtype, tile: Tile) -> Tile:
        return self.allocate(stem, dtype, tile.shape).spread_along(tile.spread)

    def filled(self, stem: str, dtype: torch.dtype, shape: Shape, number: float) -> Tile:
        tile = self.allocate(stem, dtype, shape)
        self.issue("memset", *written(tile.name, dtype, number))
        return tile

    def view(self, tile: Tile, *shapes: Shape) -> str:
        """The tile, read in the given shapes. Each ends at a dimension of the view."""
        partitions = self.frame.partitions
        if [list(shape) for shape in shapes] in ([], [list(tile.shape)]):
            is_whole = tile.frame and tile.frame.partitions == partitions
            return tile.name if is_whole else f"{tile.name}[0:{as_python(partitions)}]"
        steps = [step for shape in shapes for step in tile.steps(shape)]
        return f"{tile.name}.ap({text([(tile.width, partitions), *steps])})"

    @contextmanager
    def each_group(self, groups: Shape, views: list[tuple[str, Size]]) -> Iterator[list[str]]:
        """For what takes one row in each partition. Each view has so many columns for each."""
        if not groups:
            yield [view for view, _ in views]
            return
        with self.indented(f"for group in range({as_python(product(groups.values()))}):"):
            yield [
                f"{view}[:, nl.ds({as_python(symbol('group') * n)}, {as_python(n)})]"
                for view, n in views
            ]

    def converted(self, tile: Tile, dtype: torch.dtype, shape: Shape | None = None) -> Tile:
        """The tile itself if it has this type and this shape, or else a copy that does."""
        shape = tile.shape if shape is None else shape
        if stored_as(tile.dtype) == stored_as(dtype) and list(tile.shape) == list(shape):
            return tile
        copy = self.allocate("copy", dtype, shape)
        self.issue("tensor_copy", copy.name, self.view(tile, shape))
        return copy.spread_along(tile.spread)
