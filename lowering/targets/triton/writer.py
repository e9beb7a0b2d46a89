"""The body of a kernel as it is written: its loops, and the positions and masks that they give."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from lowering.ir import Axes, Axis
from lowering.passes.indexing import Indexing
from lowering.schedules import Vector
from lowering.sizes import as_python
from lowering.targets.triton.schedule import TritonSchedule


@dataclass(frozen=True)
class Block:
    """A Triton value with one dimension for each of `dims`. It is the same along other axes."""

    text: str
    dims: Axes = ()

    def within(self, dims: Axes) -> str:
        if not self.dims or self.dims == dims:
            return self.text
        return f"{self.text}[{', '.join(':' if axis in self.dims else 'None' for axis in dims)}]"


@dataclass
class _Scope:
    axis: Axis | None = None  # the one that it loops over
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Block] = field(default_factory=dict)


class Writer:
    def __init__(self, schedule: TritonSchedule) -> None:
        self.schedule = schedule
        self.indexing = Indexing(schedule.kernel.stores, schedule.constraints)
        self._scopes = [_Scope()]
        self._numbers: Counter[str] = Counter()

    @property
    def lines(self) -> list[str]:
        return self._scopes[0].lines

    def write(self, text: str) -> None:
        self._scopes[-1].lines += text.strip("\n").splitlines()

    def name(self, stem: str) -> str:
        self._numbers[stem] += 1
        return f"{stem}{self._numbers[stem] - 1}"

    def assign(self, name: str, text: str, dims: Axes = ()) -> Block:
        self.write(f"{name} = {text}")
        return Block(name, dims)

    def once(self, key: Hashable, axes: Iterable[Axis], make: Callable[[], Block]) -> Block:
        """Writes `make` outside all the loops that `axes` do not need, unless it is there."""
        needed = set(axes)
        depth = max((i for i, s in enumerate(self._scopes) if s.axis in needed), default=0)
        known, inner = self._scopes[depth].known, self._scopes[depth + 1 :]
        if key not in known:
            del self._scopes[depth + 1 :]
            known[key] = make()
            self._scopes += inner
        return known[key]

    @contextmanager
    def nested(self, header: str, axis: Axis | None = None) -> Iterator[None]:
        """The header is written last, so that what is hoisted meanwhile comes before it."""
        self._scopes.append(_Scope(axis))
        yield
        body = self._scopes.pop().lines
        self._scopes[-1].lines += [header, *(f"    {line}" for line in body)]

    @contextmanager
    def loops(self, axes: Iterable[Axis]) -> Iterator[None]:
        """Visits the tiles of the axes. A product's depth is innermost, as its result lacks it."""
        dot = self.schedule.kernel.dot
        depth = dot.over if dot else ()
        with ExitStack() as stack:
            for axis in sorted(self.looped(axes), key=depth.__contains__):
                (level,) = self.indexing.levels(axis)
                bounds = f"0, {self._wide(as_python(level.span))}, {level.constraint.size}"
                stack.enter_context(self.nested(f"for {level.counter} in range({bounds}):", axis))
            yield

    def looped(self, axes: Iterable[Axis]) -> Axes:
        return tuple(axis for axis in axes if axis in self.schedule.looped_axes)

    def dims(self, axes: Iterable[Axis]) -> Axes:
        wanted = set(axes)
        return tuple(a for a, size in self.schedule.blocks.items() if size > 1 and a in wanted)

    def joint(self, blocks: Iterable[Block]) -> Axes:
        return self.dims(axis for block in blocks for axis in block.dims)

    def shape(self, dims: Axes) -> list[int]:
        return [self.indexing.sequence(axis).size for axis in dims]

    def count(self, dims: Axes) -> int:
        return math.prod(self.shape(dims))

    def spread(self, block: Block, dims: Axes) -> str:
        """The block with all these dimensions at their full sizes."""
        if block.dims == dims:
            return block.text
        return f"tl.broadcast_to({block.within(dims)}, {self.shape(dims)})"

    def as_matrix(self, block: Block, down: Axes, across: Axes) -> str:
        dims = self.dims((*down, *across))
        if not dims:
            return f"tl.broadcast_to({block.text}, [1, 1])"
        text = _permuted(self.spread(block, dims), dims, (*down, *across))
        shape = [self.count(down), self.count(across)]
        return text if shape == self.shape((*down, *across)) else f"tl.reshape({text}, {shape})"

    def from_matrix(self, text: str, down: Axes, across: Axes) -> Block:
        given = (*down, *across)
        if not given:
            return Block(f"tl.sum({text})")  # of one element
        if [self.count(down), self.count(across)] != self.shape(given):
            text = f"tl.reshape({text}, {self.shape(given)})"
        return Block(_permuted(text, given, self.dims(given)), self.dims(given))

    def position(self, axis: Axis) -> Block:
        def make() -> Block:
            sequence = self.indexing.sequence(axis)
            (level,) = self.indexing.levels(axis)
            is_first = isinstance(level.constraint, Vector) or sequence.start == 0
            terms = [] if is_first else [as_python(sequence.start)]
            terms += [f"tl.arange(0, {sequence.size})"] if sequence.size > 1 else []
            return self.assign(axis.name, self._wide(" + ".join(terms) or "0"), self.dims([axis]))

        return self.once(("position", axis), [axis], make)

    def mask(self, axes: Iterable[Axis], dims: Axes) -> str | None:
        """Which lanes exist along the axes, if some may not."""
        ragged = (axis for axis in self.dims(axes) if self.indexing.sequence(axis).is_ragged)
        return " & ".join(self._mask(axis).within(dims) for axis in ragged) or None

    def _wide(self, text: str) -> str:
        return f"tl.cast({text}, tl.int64)" if self.schedule.wide_offsets else text

    def _mask(self, axis: Axis) -> Block:
        def make() -> Block:
            # Against the axis's length, whose alignment Triton knows, so that loads stay vectors.
            length = as_python(self.indexing.levels(axis)[0].span)
            return self.assign(
                f"{axis.name}_mask", f"{self.position(axis).text} < {length}", (axis,)
            )

        return self.once(("mask", axis), [axis], make)


def _permuted(text: str, given: Axes, wanted: Axes) -> str:
    order = [given.index(axis) for axis in wanted]
    return text if given == wanted else f"tl.permute({text}, {order})"
