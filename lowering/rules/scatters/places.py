"""Where an operator writes, and the real scatter that goes there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lowering.ir import InRange, Positions
from lowering.refusal import Refusal
from lowering.rules.builder import Builder, replaced
from lowering.rules.indexing import checked
from lowering.rules.operand import Operand
from lowering.sizes import Size, product


@dataclass(frozen=True)
class Places:
    """One element of a tensor for each position in `shape`.

    Each dimension of the tensor has checked indices, which broadcast to `shape`, or else the
    dimension of `shape` that runs along it.
    """

    shape: tuple[Size, ...]
    dims: tuple[Operand | int, ...]

    @staticmethod
    def along(b: Builder, x: Operand, dim: int, index: Operand) -> Places:
        """As `gather` reads them. An index that was expanded is looked up once for its repeats."""
        shape = index.shape
        for other, size in enumerate(shape):
            if size != 1 and index.tensor.is_repeated(other):
                index = b.narrow(index, other, 0, 1)
        return Places(shape, replaced(range(x.ndim), dim, checked(b, index, x, dim)))

    @staticmethod
    def slices(b: Builder, x: Operand, indices: dict[int, Operand]) -> Places:
        """As `take` reads them."""
        picked = b.broadcast_shape(*(each.shape for each in indices.values()))
        first = min(indices) if max(indices) - min(indices) < len(indices) else 0
        rest = [dim for dim in range(x.ndim) if dim not in indices]
        sizes, after = [x.shape[dim] for dim in rest], [1] * (len(rest) - first)
        dims: dict[int, Operand | int] = {
            dim: number + len(picked) * (number >= first) for number, dim in enumerate(rest)
        }
        dims |= {dim: b.reshape(each, (*each.shape, *after)) for dim, each in indices.items()}
        shape = (*sizes[:first], *picked, *sizes[first:])
        return Places(shape, tuple(dims[dim] for dim in range(x.ndim)))

    @property
    def indices(self) -> dict[int, Operand]:
        return {dim: each for dim, each in enumerate(self.dims) if isinstance(each, Operand)}

    @property
    def count(self) -> Size:
        return product(self.shape)

    def shared(self, x: Operand) -> tuple[list[Size], Places]:
        """The shape of `x` and these places, less the dimensions along which all is alike."""
        shape, loops, ndim = list(x.shape), list(self.shape), len(self.shape)
        varying = {
            loop
            for index in self.indices.values()
            for loop, size in enumerate(index.shape, ndim - index.ndim)
            if size != 1
        }
        for dim, loop in enumerate(self.dims):
            if isinstance(loop, int) and loop not in varying and loops[loop] == shape[dim]:
                shape[dim] = loops[loop] = 1
        return shape, Places(tuple(loops), self.dims)


def write(
    b: Builder,
    x: Operand,
    places: Places,
    values: Operand,
    combine: str | None = None,
    when: Operand | None = None,
) -> Operand:
    """A real scatter. It combines in the arithmetic type, so that half types are rounded once."""
    if x.tensor is b.destination:
        if combine and x.widened().dtype != x.dtype:
            raise Refusal(f"only eager combines {x.dtype} in place")
        for index in places.indices.values():
            when = _both(when, _was_in_range(b, index))
    elif combine:
        x, values = _widened(b, x), values.widened()
    return b.scatter(x, places.shape, places.dims, values, combine, when, _are_distinct(places))


def filled(b: Builder, number: float, dtype: torch.dtype, shape: Sequence[Size]) -> Operand:
    return b.expand(b.scalar(number, dtype), shape)


def _are_distinct(places: Places) -> bool:
    """Whether a topk or a sort found the indices of each row."""
    index, *others = places.indices.values()
    body = index.tensor.body
    if others or not isinstance(body, Positions) or index.shape != places.shape:
        return False
    looked_up = [axis for dim, axis in enumerate(index.tensor.axes) if dim not in places.dims]
    return product(axis.size for axis in looked_up if axis is not body.topk.rank) == 1


def _was_in_range(b: Builder, index: Operand) -> Operand | None:
    """A bad index reads as 0 until the launch fails, which must not spoil the caller's tensor."""
    tensor = index.tensor
    if not isinstance(tensor.element, InRange):
        return None
    while not isinstance(tensor.body, InRange):
        tensor = tensor.reads[-1].tensor
    given = Operand(b, tensor.reads[0].tensor)
    return b.reshape(Operand(b, tensor).apply("eq", given), index.shape)


def _both(first: Operand | None, second: Operand | None) -> Operand | None:
    return first & second if first and second else first or second


def _widened(b: Builder, x: Operand) -> Operand:
    """A constant stays one, so that it needs no copy."""
    wide, number = x.widened(), x.tensor.constant
    return wide if number is None else filled(b, number, wide.dtype, x.shape)
