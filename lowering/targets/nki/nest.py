"""The loops of a kernel as they are written, and the tiles that live in them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import sympy
import torch

from lowering.ir import Axes, Axis
from lowering.schedule import Vector
from lowering.schedule.indexing import Indexing, Level
from lowering.sizes import Size, as_python, is_static, normal, product, symbol
from lowering.targets.nki.instructions import stored_as, words
from lowering.targets.nki.layout import TileLayout
from lowering.targets.nki.planning import Rolled

Pattern = list[tuple[Size, Size]]  # (stride, count), outermost first
Inner = Callable[[bool], None]  # writes a loop's body; told whether the cores have yet to divide it
INDENT = "    "
# Each is a whole number that float32 holds, so it survives the engines' arithmetic.
_NAN_BITS = {
    torch.float32: (torch.int32, 0x7FC00000),
    torch.bfloat16: (torch.int16, 0x7FC0),
    torch.float16: (torch.int16, 0x7E00),
}


@dataclass(eq=False)
class Block:
    """The body of the kernel, or of a loop that visits pieces of `axis` that are `size` long."""

    axis: Axis | None = None
    size: Size = 1
    known: dict[sympy.Symbol, int] = field(default_factory=dict)  # counters that stand still here
    rolled: Level | None = None  # its counter is a tile, and is known only at run time
    lines: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Tile:
    """A variable of the kernel: a 2-D SBUF tile, whose rows run through `axes` in order."""

    name: str
    dtype: torch.dtype
    axes: Axes
    partitions: Size
    block: Block


@dataclass
class Module:
    """What all parts of one source file share."""

    names: Counter[str] = field(default_factory=Counter)
    routines: set[tuple[str, str]] = field(default_factory=set)  # (library module, function)


@dataclass(frozen=True)
class Nest:
    """A place in the source: the open blocks, of which the last is written to."""

    layout: TileLayout
    indexing: Indexing
    blocks: list[Block]
    module: Module

    def at(self, depth: int) -> Nest:
        """An enclosing block. What is written there comes before the loop that is still open."""
        return replace(self, blocks=self.blocks[: depth + 1])

    def depth_of(self, axes: Iterable[Axis]) -> int:
        axes = set(axes)
        return max((at for at, block in enumerate(self.blocks) if block.axis in axes), default=0)

    def write(self, line: str) -> None:
        self.blocks[-1].lines.append(line)

    def issue(self, instruction: str, *args: str, **options: str) -> None:
        self.write(call(f"nisa.{instruction}", *args, **options))

    def routine(self, module: str, function: str, *args: str, **options: str) -> str:
        self.module.routines.add((module, function))
        return call(function, *args, **options)

    def name(self, stem: str) -> str:
        self.module.names[stem] += 1
        count = self.module.names[stem]
        return stem if count == 1 else f"{stem}_{count}"

    def size(self, axis: Axis | None) -> Size:
        """How much of an axis the current tile covers. Outside its loop, as much as any does."""
        if axis is None:
            return 1
        sizes = [block.size for block in self.blocks if block.axis is axis]
        return sizes[-1] if sizes else self.indexing.sequence(axis).size

    @property
    def partitions(self) -> Size:
        return self.size(self.layout.partition)

    def free(self, axes: Axes) -> Axes:
        return self.layout.free(axes)

    def width(self, axes: Axes) -> Size:
        return product(map(self.size, axes))

    def allocate(self, stem: str, dtype: torch.dtype, axes: Axes = ()) -> Tile:
        tile = Tile(self.name(stem), dtype, axes, self.partitions, self.blocks[-1])
        shape = as_python(self.partitions), as_python(self.width(axes) * words(dtype))
        self.write(f"{tile.name} = nl.ndarray(({', '.join(shape)}), {nki_type(stored_as(dtype))})")
        return tile

    def steps(self, tile: Tile, axes: Axes) -> Pattern:
        """How to walk a tile's row along `axes`. Along one that it lacks, the stride is 0."""
        strides = {axis: self.width(tile.axes[at + 1 :]) for at, axis in enumerate(tile.axes)}
        return merged([(strides.get(axis, 0), self.size(axis)) for axis in axes])

    def view(self, tile: Tile, *groups: Axes) -> str:
        """The tile, read along the given axes. Each group ends at a dimension of the view."""
        if groups in ((), (tile.axes,)):
            is_whole = tile.partitions == self.partitions
            return tile.name if is_whole else f"{tile.name}[0:{as_python(self.partitions)}]"
        steps = [step for axes in groups for step in self.steps(tile, axes)]
        return f"{tile.name}.ap({text([(self.width(tile.axes), self.partitions), *steps])})"

    def converted(self, tile: Tile, dtype: torch.dtype, axes: Axes) -> Tile:
        """The tile itself if it has this type and these axes, or else a copy that does."""
        if stored_as(tile.dtype) == stored_as(dtype) and tile.axes == axes:
            return tile
        copy = self.allocate("copy", dtype, axes)
        self.issue("tensor_copy", copy.name, self.view(tile, axes))
        return copy

    def settle(self, size: Size) -> Size:
        """A size or an offset, with the counters that stand still here filled in."""
        known = {s: sympy.Integer(n) for block in self.blocks for s, n in block.known.items()}
        return size if isinstance(size, int) else normal(size.xreplace(known))

    @contextmanager
    def block(self, header: str | None, block: Block) -> Iterator[None]:
        self.blocks.append(block)
        yield
        self.blocks.pop()
        indented = [INDENT + line for line in block.lines]
        self.blocks[-1].lines += block.lines if header is None else [header, *indented]

    def loops(self, axes: Axes, body: Callable[[], None], shared_out: bool = False) -> None:
        """Write `body` in the loops over `axes`. With `shared_out`, the cores divide the first."""
        levels = [level for axis in axes for level in self.indexing.levels(axis)]
        opened = {block.axis for block in self.blocks}
        self._open(
            [
                level
                for level in levels
                if level.counter != 0
                and (level.constraint.axis not in opened or isinstance(level.constraint, Vector))
            ],
            body,
            shared_out,
        )

    def _open(self, levels: Sequence[Level], body: Callable[[], None], shared_out: bool) -> None:
        if not levels:
            return body()
        write = self._roll if isinstance(levels[0].constraint, Rolled) else self._unroll
        write(levels[0], partial(self._open, levels[1:], body), shared_out)

    def _unroll(self, level: Level, inner: Inner, shared_out: bool) -> None:
        axis, step, counter = level.constraint.axis, level.constraint.size, level.counter
        span, size = self._settle_size(level.span), self._settle_size(level.valid)
        if is_static(span) and span <= step and not isinstance(level.constraint, Vector):
            with self.block(None, Block(axis, span, {counter: 0})):
                return inner(shared_out)
        first, stride = (symbol("core") * step, symbol("cores") * step) if shared_out else (0, step)
        # The cores must run the same rolled loops, so both take the last of an odd number of tiles.
        repeats_last = shared_out and -(-span // step) % 2 == 1 and self._rolls_within(axis)
        turn, start = (f"{counter}_turn", 0) if repeats_last else (counter, first)
        header = f"for {turn} in {call('range', *map(as_python, (start, span, stride)))}:"
        is_even = is_static(size) or (is_static(span) and span % step == 0)
        name = f"{axis.name}_{'rows' if isinstance(level.constraint, Vector) else 'size'}"
        with self.block(header, Block(axis, step if is_even else symbol(name))):
            if repeats_last:
                last = (span - 1) // step * step
                self.write(f"{counter} = min({turn} + {as_python(first)}, {last})")
            if not is_even:
                self.write(f"{name} = {as_python(size)}")
            inner(False)

    def _roll(self, level: Level, inner: Inner, shared_out: bool) -> None:
        """The index of a rolled loop allows no arithmetic, so a tile keeps count instead.

        Cores whose trip counts differ may deadlock. Of an odd number, both take the middle trip.
        """
        axis, step, counter = level.constraint.axis, level.constraint.size, level.counter
        trips, rest = divmod(level.span, step)
        first, count = "0", str(trips)
        if shared_out:
            first, count = f"{trips // 2 * step} * core", f"({trips} + cores - 1) // cores"
        function = self.name(f"{counter}_body")
        self.write(f"{counter} = {self.routine('tiles', 'new_counter', first)}")
        with self.block(f"def {function}(_):", Block(axis, step, rolled=level)):
            inner(False)
            self.write(self.routine("tiles", "advance", str(counter), str(step)))
        self.write(call("nl.fori_loop", "0", count, function))
        if rest:
            with self.block(None, Block(axis, rest, {counter: trips * step})):
                inner(shared_out)

    def _rolls_within(self, axis: Axis) -> bool:
        """Whether the outermost loop, which is over `axis`, has a rolled one inside it."""
        levels = (
            each for a in self.layout.order if a is not axis for each in self.indexing.levels(a)
        )
        return any(isinstance(level.constraint, Rolled) for level in levels)

    def _settle_size(self, size: Size) -> Size:
        """Every iteration of a rolled loop is as long as its first."""
        zero = {b.rolled.counter: sympy.Integer(0) for b in self.blocks if b.rolled}
        return self.settle(size if isinstance(size, int) else size.xreplace(zero))


def merged(steps: Pattern) -> Pattern:
    """The fewest steps that walk the same elements."""
    result: Pattern = []
    for stride, count in steps:
        if result and result[-1][0] == normal(stride * count):
            count = normal(count * result.pop()[1])
        result.append((stride, count))
    return result or [(1, 1)]


def text(pattern: Pattern) -> str:
    return f"[{', '.join(f'[{as_python(stride)}, {as_python(n)}]' for stride, n in pattern)}]"


def call(function: str, *args: str, **options: str) -> str:
    return f"{function}({', '.join([*args, *(f'{k}={v}' for k, v in options.items())])})"


def nki_type(dtype: torch.dtype) -> str:
    return "nl.bool_" if dtype == torch.bool else f"nl.{str(dtype).removeprefix('torch.')}"


def written(tile: Tile, number: float) -> tuple[str, str]:
    """The destination and the constant of an instruction that writes `number` to a tile."""
    if not math.isnan(number):
        return tile.name, literal(number, tile.dtype)
    integer, bits = _NAN_BITS[tile.dtype]
    return f"{tile.name}.view({nki_type(integer)})", f"0x{bits:X}"


def literal(number: float, dtype: torch.dtype = torch.float32) -> str:
    if not dtype.is_floating_point:
        return str(int(number))
    assert not math.isnan(number), "NKI's parser may read NaN as 0, so it is written as bits"
    if math.isinf(number):
        return f'float("{number}")'
    return repr(float(str(np.float32(number))))  # the shortest text that gives this float32
