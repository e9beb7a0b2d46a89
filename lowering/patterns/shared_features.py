"""A product with a `cat`, of which many rows share a piece: a point's, a user's or a query's."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from operator import add
from typing import Any

from lowering.patterns.registry import RESHAPING, Match, before, pattern, product_pattern
from lowering.rules import Builder, Operand
from lowering.rules.products import check_pointwise, times_channels
from lowering.rules.registry import aten
from lowering.sizes import Size, product

FEWEST_SHARING = 4  # rows
LEAST_SAVED = 1 << 22  # multiply-adds, which pay for a launch
LEAST_SHARE = 1 / 4  # of the depth, which is worth doing without the vendor's library
SHALLOWEST = 16  # a piece that saves more than adding its product costs

Product = Callable[[Operand, Size], Operand]  # of a piece, which starts at that depth


@product_pattern
def product_by_pieces(b: Builder, match: Match, x: Operand, weight: Operand) -> Any:
    def times(piece: Operand, start: Size) -> Operand:
        *rows, depth = piece.shape
        flat = b.reshape(piece, (product(rows), depth))
        return b.reshape(b.matmul(flat, b.narrow(weight, 0, start, depth)), (*rows, columns))

    columns = weight.shape[1]
    total = _by_pieces(b, match, before(match.node.args[-2], *RESHAPING), -1, x.shape[1], times)
    return total and b.reshape(total, b.result.shape)


@pattern(aten.convolution.default)
def convolution_by_pieces(
    b: Builder, match: Match, x: Operand, weight: Operand, bias: Operand | None, *window: Any
) -> Any:
    def times(piece: Operand, start: Size) -> Operand:
        part = b.narrow(weight, 1, start, piece.shape[1])
        return times_channels(b, piece, part, bias if start == 0 else None)

    check_pointwise(x, weight, bias, *window)
    return _by_pieces(b, match, match.node.args[0], 1, x.shape[1], times)


def _by_pieces(
    b: Builder, match: Match, cat: Any, dim: int, depth: Size, times: Product
) -> Operand | None:
    """Each repeated piece is multiplied once. Two others would each need a pass of their own."""
    if cat.target is not aten.cat.default:
        return None
    nodes, along, whole = cat.args[0], (*cat.args, 0)[1], cat.meta["val"]
    types, ndim = [node.meta["val"] for node in nodes], len(whole.shape)
    dim %= ndim
    if along % ndim != dim or any((x.dtype, len(x.shape)) != (whole.dtype, ndim) for x in types):
        return None
    pieces: list[Operand] = match.lowered(nodes)
    distinct = [_distinct(b, x, each.strides, dim) for x, each in zip(pieces, types)]
    *starts, length = accumulate((x.shape[dim] for x in pieces), initial=0)
    hint = b.sizes.hint
    shared = [
        x.shape[dim]
        for x, once in zip(pieces, distinct)
        if FEWEST_SHARING * hint(once.tensor.numel) <= hint(x.tensor.numel)
    ]
    least = max(SHALLOWEST * (len(pieces) - 1), LEAST_SHARE * hint(length))
    pays = hint(sum(shared)) >= max(least, LEAST_SAVED / hint(product(b.result.shape)))
    if not (pays and len(pieces) - len(shared) <= 1 and b.sizes.equal(length, depth)):
        return None
    total = reduce(add, map(times, distinct, starts))
    return b.expand(total, (*pieces[0].shape[:dim], total.shape[dim], *pieces[0].shape[dim + 1 :]))


def _distinct(b: Builder, x: Operand, strides: Sequence[Any], depth: int) -> Operand:
    for dim, stride in enumerate(strides):
        x = b.narrow(x, dim, 0, 1) if stride == 0 and dim != depth else x
    return x
