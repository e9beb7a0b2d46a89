"""Triangles and diagonals, which compare each element's row with its column."""

from functools import partial
from typing import Any

from lowering.refusal import Refusal
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.sizes import Size


def _triangle(op: str, b: Builder, x: Operand, diagonal: Size = 0) -> Operand:
    offset = b.iota(x.shape[-1]) - b.iota(x.shape[-2], trailing_dims=1)
    return b.where(offset.apply(op, diagonal), x, 0)


rule(aten.tril.default)(partial(_triangle, "le"))
rule(aten.triu.default)(partial(_triangle, "ge"))


@rule(aten.eye.default, aten.eye.m)
def eye(b: Builder, *_: Any, **__: Any) -> Operand:
    rows, columns = b.result.shape
    return b.iota(rows, trailing_dims=1).apply("eq", b.iota(columns))


@rule(aten.diagonal_scatter.default)
def diagonal_scatter(
    b: Builder, x: Operand, source: Operand, offset: Size = 0, first: int = 0, second: int = 1
) -> Operand:
    first, second = x.dim(first), x.dim(second)
    others = [dim for dim in range(x.ndim) if dim not in (first, second)]
    reaches_every_row = source.shape == tuple(x.shape[dim] for dim in (*others, first))
    if offset != 0 or not (reaches_every_row and b.sizes.at_most(x.shape[first], x.shape[second])):
        raise Refusal("only a main diagonal that reaches every row is supported")
    rows, columns = (b.iota(x.shape[dim], x.ndim - dim - 1) for dim in (first, second))
    spread = b.view(source, x.shape, lambda p: [p[dim] for dim in (*others, first)])
    return b.where(rows.apply("eq", columns), spread.to(x.dtype), x)


@rule(aten.as_strided_scatter.default)
def fill_diagonal(
    b: Builder, x: Operand, source: Operand, shape: Any, strides: Any, offset: Size = None
) -> Operand:
    """How `fill_diagonal_` reaches the graph."""
    is_plain = x.ndim == 2 and b.result.strides == (x.shape[1], 1) and not offset
    if not (is_plain and len(strides) == 1 and b.sizes.equal(strides[0], x.shape[1] + 1)):
        raise Refusal("only the diagonal of a contiguous matrix is supported")
    return diagonal_scatter(b, x, source)
