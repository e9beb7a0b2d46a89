"""Tensors: what rules make. Each defines its elements by one value that reads other tensors."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from lowering.cached import cached_property
from lowering.ir.dtypes import Number
from lowering.ir.index import Axes, Index
from lowering.ir.values import Buffer, Cast, Const, Result, Scan, Stage, Value, walk
from lowering.sizes import Size, contiguous_strides, product


@dataclass(frozen=True, eq=False)
class Origin:
    """One operator of the user's program."""

    op: str
    location: str = ""  # file:line
    code: str = ""
    is_view: bool = False
    is_frozen: bool = False
    is_on_host: bool = False  # as of a buffer


@dataclass(frozen=True)
class Sparse:
    """Along `dim`, a tensor holds `values` at distinct `places`, and one number everywhere else."""

    dim: int
    outside: Number
    places: Tensor  # shaped like the values
    values: Tensor
    lists: Size  # of places, which several rows may share
    is_weight: bool = False  # of a softmax


@dataclass(eq=False, repr=False)
class Tensor:
    axes: Axes  # one for each dimension, and shared with no other tensor but those of its stage
    dtype: torch.dtype
    body: Value | None  # None for an input or a result of eager, which is only ever in memory
    origin: Origin
    strides: tuple[Size, ...] | None = None  # the layout, where eager dictates one
    storage: object = None  # as of its buffer
    sparse: Sparse | None = None  # another way to say the same, for rules that can use it

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def stage(self) -> Stage | Scan | None:
        """What it holds the results of, if they cannot be computed element by element."""
        body = self.body.stage if isinstance(self.body, Result) else self.body
        return body if isinstance(body, Stage | Scan) else None

    @property
    def element(self) -> Value | None:
        """The body of the tensor that this one only rearranges or picks from, or else its own."""
        body = self.body
        while isinstance(body, Read):
            body = body.tensor.body
        return body

    @property
    def constant(self) -> Number | None:
        """The number that every element is known to hold."""
        return self.element.number if isinstance(self.element, Const) else None

    @property
    def is_patch(self) -> bool:
        return isinstance(self.body, Patch)

    @property
    def is_in_memory(self) -> bool:
        """Whether its elements can only be loaded, and never computed where they are read."""
        return self.body is None or self.is_patch

    @property
    def overwrites(self) -> Tensor | None:
        """The tensor whose memory this one takes over."""
        base = self.body.base if isinstance(self.body, Patch) else None
        return base.tensor if isinstance(base, Read) else None

    def is_repeated(self, dim: int) -> bool:
        """Whether it is plain to see that all the slices along `dim` are the same."""
        axis, body = self.axes[dim], self.body
        if axis.size == 1 or body is None:
            return axis.size == 1 or self.buffer.strides[dim] == 0
        body = body.value if isinstance(body, Cast) else body
        if not isinstance(body, Read):
            return isinstance(body, Const)
        moved = [d for d, index in enumerate(body.index) if axis in index.axes]
        is_reshaped = body.shape != body.tensor.shape
        return all(not is_reshaped and body.tensor.is_repeated(d) for d in moved)

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        return tuple(v for v in walk(filter(None, [self.body])) if isinstance(v, Read))

    @cached_property
    def buffer(self) -> Buffer:
        """Where the tensor lives if it is written to memory."""
        if self.overwrites:
            return self.overwrites.buffer
        strides = contiguous_strides(self.shape) if self.strides is None else self.strides
        layout, origin = (self.dtype, self.shape, strides), self.origin
        return Buffer(*layout, self.storage, origin.is_frozen, is_on_host=origin.is_on_host)


@dataclass(frozen=True, eq=False, repr=False)
class Read(Value):
    """An element of a tensor seen with `shape`. Fusion makes it a `Load`, or the tensor's body.

    Every view is a tensor whose body is one `Read`.
    """

    tensor: Tensor
    index: tuple[Index, ...]
    shape: tuple[Size, ...]

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Patch(Value):
    """A whole tensor that is `base` with some elements changed. Fusion makes it a `Scatter`.

    It only ever exists in memory: in that of `base`, unless that is a constant. One element is
    written at each place along the axes `along`, which are not the tensor's own.
    """

    base: Const | Read
    along: Axes
    over: Axes
    position: tuple[Index, ...]
    value: Value
    combine: str | None
    when: Value | None
