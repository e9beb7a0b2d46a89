"""Views, which become nothing but index maps. Eager has already worked out their shapes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from lowering.ir import Index
from lowering.refusal import Refusal
from lowering.rules.builder import Builder, Position, replaced
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.sizes import Size, ceil_div, normal


@rule(aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.detach.default)
@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default)
def reshape(b: Builder, x: Operand, *_: Any) -> Operand:
    return b.reshape(x, b.result.shape)


@rule(aten.expand.default)
def expand(b: Builder, x: Operand, *_: Any, **__: Any) -> Operand:
    return b.expand(x, b.broadcast_shape(b.result.shape, x.shape))


@rule(aten.permute.default)
def permute(b: Builder, x: Operand, dims: Sequence[int]) -> Operand:
    return b.permute(x, [x.dim(dim) for dim in dims])


@rule(aten.transpose.int, aten.t.default)
def transpose(b: Builder, x: Operand, first: int = 0, second: int = -1) -> Operand:
    swap = {x.dim(first): x.dim(second), x.dim(second): x.dim(first)}
    return b.permute(x, [swap.get(dim, dim) for dim in range(x.ndim)])


def from_front(b: Builder, position: Size, length: Size) -> Size:
    return position if b.sizes.at_most(0, position) else normal(position + length)


def slice_bounds(b: Builder, length: Size, start: Size, end: Size, step: Size) -> tuple[Size, Size]:
    """Where a Python slice starts, and how many elements it has."""

    def clamped(position: Size) -> Size:
        position = from_front(b, position, length)
        if not b.sizes.at_most(0, position):
            return 0
        return position if b.sizes.at_most(position, length) else length

    start, end = clamped(start or 0), length if end is None else clamped(end)
    return start, ceil_div(normal(end - start), step)


@rule(aten.slice.Tensor)
def slice_(
    b: Builder, x: Operand, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Operand:
    dim = x.dim(dim)
    start = from_front(b, start or 0, x.shape[dim])
    return b.narrow(x, dim, start if b.sizes.at_most(0, start) else 0, b.result.shape[dim], step)


@rule(aten.select.int)
def select(b: Builder, x: Operand, dim: int, index: Size) -> Operand:
    dim = x.dim(dim)
    index = from_front(b, index, x.shape[dim])
    if not (b.sizes.at_most(0, index) and b.sizes.at_most(index + 1, x.shape[dim])):
        raise Refusal("the index is out of range")
    chosen = Index(constant=index)
    return b.view(x, replaced(x.shape, dim), lambda p: (*p[:dim], chosen, *p[dim:]))


@rule(aten.split_with_sizes.default)
def split_with_sizes(
    b: Builder, x: Operand, lengths: Sequence[Size], dim: int = 0
) -> list[Operand]:
    starts = accumulate(lengths, initial=0)
    return [b.narrow(x, x.dim(dim), start, n) for start, n in zip(starts, lengths, strict=False)]


@rule(aten.split.Tensor)
def split(b: Builder, x: Operand, length: Size, dim: int = 0) -> list[Operand]:
    lengths, rest = [], x.shape[x.dim(dim)]
    while not b.sizes.at_most(rest, length):
        lengths.append(length)
        rest = normal(rest - length)
    return split_with_sizes(b, x, [*lengths, rest], dim)


@rule(aten.unbind.int)
def unbind(b: Builder, x: Operand, dim: int = 0) -> list[Operand]:
    return [select(b, x, dim, index) for index in range(b.sizes.fix(x.shape[x.dim(dim)]))]


@rule(aten.unfold.default)
def unfold(b: Builder, x: Operand, dim: int, size: Size, step: Size) -> Operand:
    if x.ndim == 0:
        return reshape(b, x)
    dim = x.dim(dim)
    return b.view(x, b.result.shape, lambda p: replaced(p[:-1], dim, p[dim] * step + p[-1]))


@rule(aten.diagonal.default)
def diagonal(b: Builder, x: Operand, offset: Size = 0, first: int = 0, second: int = 1) -> Operand:
    shifts = (0, offset) if b.sizes.at_most(0, offset) else (-offset, 0)
    along = dict(zip((x.dim(first), x.dim(second)), shifts))

    def source(position: Position) -> list[Index]:
        others = iter(position)
        return [position[-1] + along[d] if d in along else next(others) for d in range(x.ndim)]

    return b.view(x, b.result.shape, source)


@rule(aten.flip.default)
def flip(b: Builder, x: Operand, dims: Sequence[int]) -> Operand:
    for dim in x.dims(dims) if dims else ():
        x = b.narrow(x, dim, x.shape[dim] - 1, x.shape[dim], step=-1)
    return x
