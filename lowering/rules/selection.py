"""Choosing: the best of a row, or one of two branches."""

from functools import partial
from typing import Any

import torch

from lowering.refusal import Refusal
from lowering.rules.builder import Builder
from lowering.rules.creation import fill_value
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.sizes import Size

LONGEST_SORT = 128  # beyond this, and for a k-th value beyond this rank, eager's algorithms win


def _length(x: Operand, dim: int) -> Size:
    return x.shape[x.dim(dim)] if x.ndim else 1


def best(b: Builder, x: Operand, k: Size, dim: int, largest: bool) -> tuple[Operand, Operand]:
    """The start of a stable sort, in which NaN is the largest value."""
    if not (b.sizes.at_most(1, k) and b.sizes.at_most(k, _length(x, dim))):
        raise Refusal("k is out of range")
    return b.topk(x, k, x.dim(dim), largest, nan_first=largest)


@rule(aten.topk.default)
def topk(
    b: Builder, x: Operand, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Operand, Operand]:
    if x.dtype == torch.bool:
        raise Refusal("eager has no topk of booleans")
    return best(b, x, k, dim, largest)


@rule(aten.sort.default, aten.sort.stable)
def sort(
    b: Builder, x: Operand, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Operand, Operand]:
    if not b.sizes.at_most(_length(x, dim), LONGEST_SORT):
        raise Refusal(f"a whole sort of more than {LONGEST_SORT} values is faster in eager")
    return best(b, x, _length(x, dim), dim, descending)


@rule(aten.kthvalue.default)
def kthvalue(
    b: Builder, x: Operand, k: Size, dim: int = -1, keepdim: bool = False
) -> list[Operand]:
    if x.dtype == torch.bool or not (b.sizes.at_most(1, k) and b.sizes.at_most(k, _length(x, dim))):
        raise Refusal("k is out of range, or the values are booleans")
    from_top = _length(x, dim) - k + 1
    largest = not b.sizes.at_most(k, LONGEST_SORT)
    if largest and not b.sizes.at_most(from_top, LONGEST_SORT):
        raise Refusal(f"a rank more than {LONGEST_SORT} from both ends is faster in eager")
    k = from_top if largest else k
    found = best(b, x, k, dim, largest)
    last = (b.narrow(each, x.dim(dim), k - 1, 1) if x.ndim else each for each in found)
    return [b.reshape(each, b.result.shape) for each in last]


def _extreme(
    largest: bool, b: Builder, x: Operand, dim: int, keepdim: bool = False
) -> list[Operand]:
    found = b.topk(x, 1, x.dim(dim), largest, nan_first=True)
    return [b.reshape(each, b.result.shape) for each in found]


def _position_of_extreme(
    largest: bool, b: Builder, x: Operand, dim: int | None = None, keepdim: bool = False
) -> Operand:
    if x.dtype == torch.bool:
        raise Refusal("eager has no argmax or argmin of booleans")
    if dim is None:
        x, dim = b.reshape(x, (x.tensor.numel,)), 0
    return _extreme(largest, b, x, dim)[1]


rule(aten.max.dim)(partial(_extreme, True))
rule(aten.min.dim)(partial(_extreme, False))
rule(aten.argmax.default)(partial(_position_of_extreme, True))
rule(aten.argmin.default)(partial(_position_of_extreme, False))


def _condition(mask: Operand) -> Operand:
    if mask.dtype != torch.bool:
        raise Refusal("the condition is not boolean")
    return mask


@rule(aten.where.self)
def where(b: Builder, condition: Operand, chosen: Operand, otherwise: Operand) -> Operand:
    return b.where(_condition(condition), chosen.to(b.result.dtype), otherwise.to(b.result.dtype))


@rule(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(b: Builder, x: Operand, mask: Operand, value: Any) -> Operand:
    if isinstance(value, Operand) and value.ndim:
        raise Refusal("the value is not a scalar")
    return b.where(_condition(mask), fill_value(b, value, x.dtype), x)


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
