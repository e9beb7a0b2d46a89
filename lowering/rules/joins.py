"""Tensors put together from pieces: `cat`, padding, and writing into a slice."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from lowering.ir import Const, Iota
from lowering.ir.values import UNSET
from lowering.refusal import Refusal
from lowering.rules.builder import Builder, replaced
from lowering.rules.indexing import take
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.scalars import held
from lowering.rules.views import from_front, slice_bounds
from lowering.sizes import Size, exact_quotient, is_static, normal, product

# A select computes every piece for every element, and in return fuses with what reads it.
FEW_PIECES = 4
MOST_PIECES = 16  # of a select in a small tensor, or of small pieces that each take a launch
SMALL = 1 << 16  # elements times pieces
LONGEST_UNEVEN = 256  # uneven pieces are looked up element by element, which suits short rows


@rule(aten.cat.default)
def cat(b: Builder, tensors: Sequence[Operand], dim: int = 0) -> Operand:
    dim = tensors[0].dim(dim)
    return join(b, [x.to(b.result.dtype) for x in tensors], dim)


@rule(aten.stack.default)
def stack(b: Builder, tensors: Sequence[Operand], dim: int = 0) -> Operand:
    dim %= len(b.result.shape)
    return cat(b, [b.unsqueeze(x, dim) for x in tensors], dim)


def join(b: Builder, pieces: Sequence[Operand], dim: int) -> Operand:
    """By a select where that is cheap, and otherwise by writing each piece in its place."""
    if joined := _selected(b, pieces, dim):
        return joined
    *starts, length = accumulate((x.shape[dim] for x in pieces), initial=0)
    shape = replaced(pieces[0].shape, dim, normal(length))
    if len(pieces) > MOST_PIECES and b.sizes.hint(product(shape)) < SMALL * len(pieces):
        raise Refusal(f"eager joins more than {MOST_PIECES} small pieces faster")
    joined = b.define(shape, lambda _: Const(UNSET, pieces[0].dtype))
    for piece, start in zip(pieces, starts):
        joined = _written(b, joined, piece, {dim: (start, 1)})
        b.spare = joined.tensor
    return joined


def _selected(b: Builder, pieces: Sequence[Operand], dim: int) -> Operand | None:
    if len(pieces) == 1:
        return pieces[0]
    lengths = [x.shape[dim] for x in pieces]
    static = all(map(is_static, lengths))
    unit = math.gcd(*lengths) if static else min(lengths, key=b.sizes.hint)
    counts: list[Size] = [exact_quotient(length, unit) for length in lengths]

    def affords(count: int) -> bool:
        work = count * sum(x.tensor.numel for x in pieces)
        return count <= FEW_PIECES or (count <= MOST_PIECES and b.sizes.hint(work) <= SMALL)

    if all(isinstance(count, int) for count in counts) and affords(sum(counts)):
        units = [b.narrow(x, dim, i * unit, unit) for x, n in zip(pieces, counts) for i in range(n)]
        return _merged(b, _stacked(b, units, dim), dim)
    is_short = static and sum(lengths) <= LONGEST_UNEVEN
    return _join_uneven(b, pieces, dim) if is_short and affords(len(pieces)) else None


def _written(
    b: Builder, x: Operand, piece: Operand, slices: Mapping[int, tuple[Size, Size]]
) -> Operand:
    """`x` with the piece written into it. Some dimensions have a start and a step."""

    def places(dim: int, start: Size, step: Size) -> Operand:
        shape = (piece.shape[dim], *[1] * (x.ndim - dim - 1))
        return b.define(shape, lambda position: Iota(position[0] * step + start))

    dims = [places(dim, *slices[dim]) if dim in slices else dim for dim in range(x.ndim)]
    return b.scatter(x, piece.shape, dims, piece, is_distinct=True)


def _stacked(b: Builder, pieces: Sequence[Operand], dim: int) -> Operand:
    """A select along a new axis, which keeps every index affine."""
    number = b.places(len(pieces), pieces[0].ndim - dim)
    joined = b.unsqueeze(pieces[-1], dim)
    for i, piece in enumerate(pieces[:-1]):
        joined = b.where(number.apply("eq", i), b.unsqueeze(piece, dim), joined)
    return joined


def _merged(b: Builder, x: Operand, dim: int) -> Operand:
    """With `dim` and the next as one dimension."""
    return b.reshape(x, (*x.shape[:dim], product(x.shape[dim : dim + 2]), *x.shape[dim + 2 :]))


def _join_uneven(b: Builder, pieces: Sequence[Operand], dim: int) -> Operand:
    *starts, total = accumulate((x.shape[dim] for x in pieces), initial=0)
    places = b.iota(total)

    def stretched(x: Operand, start: int) -> Operand:
        if x.tensor.is_repeated(dim):
            return b.narrow(x, dim, 0, 1)
        nearest = (places - start).apply("maximum", 0).apply("minimum", x.shape[dim] - 1)
        return take(b, x, {dim: nearest})

    along = b.places(total, pieces[0].ndim - dim - 1)
    joined = stretched(pieces[0], 0)
    for x, start in zip(pieces[1:], starts[1:]):
        joined = b.where(along < start, joined, stretched(x, start))
    return joined


@rule(aten.slice_scatter.default)
def slice_scatter(
    b: Builder,
    x: Operand,
    source: Operand,
    dim: int = 0,
    start: Size = None,
    end: Size = None,
    step: Size = 1,
) -> Operand:
    dim = x.dim(dim)
    start, length = slice_bounds(b, x.shape[dim], start, end, step)
    _check_shape(b, source, replaced(x.shape, dim, length))
    source = source.to(x.dtype)
    end = normal(start + length * step)
    if step != 1:
        if not b.sizes.equal(length * step, x.shape[dim]):
            return _written(b, x, source, {dim: (start, step)})
        phases = b.reshape(x, replaced(x.shape, dim, length, step))
        return _merged(b, select_scatter(b, phases, source, dim + 1, start), dim)
    if length != x.shape[dim] and source.tensor.is_repeated(dim):
        places = b.places(x.shape[dim], x.ndim - dim - 1)
        return b.where(places.apply("ge", start) & (places < end), b.narrow(source, dim, 0, 1), x)
    around = b.narrow(x, dim, 0, start), b.narrow(x, dim, end, normal(x.shape[dim] - end))
    joined = _selected(b, _not_empty(b, (around[0], source, around[1]), dim), dim)
    return joined or _written(b, x, source, {dim: (start, 1)})


def _not_empty(b: Builder, pieces: Sequence[Operand], dim: int) -> list[Operand]:
    return [each for each in pieces if b.sizes.at_most(1, each.shape[dim])]


@rule(aten.select_scatter.default)
def select_scatter(b: Builder, x: Operand, source: Operand, dim: int, index: Size) -> Operand:
    dim = x.dim(dim)
    index = from_front(b, index, x.shape[dim])
    _check_shape(b, source, replaced(x.shape, dim))
    if not (b.sizes.at_most(0, index) and b.sizes.at_most(index + 1, x.shape[dim])):
        raise Refusal("the index is out of range")
    chosen = b.places(x.shape[dim], x.ndim - dim - 1).apply("eq", index)
    return b.where(chosen, b.unsqueeze(source, dim).to(x.dtype), x)


def _check_shape(b: Builder, source: Operand, shape: Sequence[Size]) -> None:
    if source.ndim != len(shape) or not all(map(b.sizes.equal, source.shape, shape)):
        raise Refusal("the source has not the shape of the slice")


@rule(aten.slice_backward.default)
def slice_backward(b: Builder, gradient: Operand, shape: Sequence[Size], *where: Size) -> Operand:
    return slice_scatter(b, b.expand(b.scalar(0, gradient.dtype), shape), gradient, *where)


@rule(aten.select_backward.default)
def select_backward(b: Builder, gradient: Operand, shape: Sequence[Size], *where: Size) -> Operand:
    return select_scatter(b, b.expand(b.scalar(0, gradient.dtype), shape), gradient, *where)


@rule(aten.constant_pad_nd.default)
def pad(b: Builder, x: Operand, widths: Sequence[Size], value: Any = 0) -> Operand:
    filler, fronts = held(b, value, x.dtype), {}
    for dim, *ends in zip(reversed(range(x.ndim)), widths[::2], widths[1::2]):
        front, back = (0 if b.sizes.at_most(0, width) else -width for width in ends)
        x = b.narrow(x, dim, front, normal(x.shape[dim] - front - back))
        before, after = (b.expand(filler, replaced(x.shape, dim, width)) for width in ends)
        if joined := _selected(b, _not_empty(b, (before, x, after), dim), dim):
            x = joined
        else:
            fronts[dim] = normal(ends[0] + front), 1
    padding = b.expand(filler, b.result.shape)
    if not all(b.sizes.at_most(1, length) for length in x.shape):
        return padding
    return _written(b, padding, x, fronts) if fronts else x


@rule(aten.repeat.default)
def repeat(b: Builder, x: Operand, repeats: Sequence[Size]) -> Operand:
    shape = (*[1] * (len(repeats) - x.ndim), *x.shape)
    apart = b.reshape(x, [size for length in shape for size in (1, length)])
    tiled = b.expand(apart, [size for pair in zip(repeats, shape) for size in pair])
    return b.reshape(tiled, b.result.shape)
