"""The best of a row: topk, sort, and maxima with their positions."""

from collections.abc import Iterable
from functools import partial

import torch

from lowering.refusal import Refusal
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.sizes import Size

FARTHEST_RANK = 128  # of a k-th value from either end, beyond which it is not worth a topk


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
    return best(b, x, _length(x, dim), dim, descending)


@rule(aten.kthvalue.default)
def kthvalue(
    b: Builder, x: Operand, k: Size, dim: int = -1, keepdim: bool = False
) -> list[Operand]:
    if x.dtype == torch.bool or not (b.sizes.at_most(1, k) and b.sizes.at_most(k, _length(x, dim))):
        raise Refusal("k is out of range, or the values are booleans")
    dim, from_top = x.dim(dim), _length(x, dim) - k + 1
    largest = not b.sizes.at_most(k, FARTHEST_RANK)
    if largest and not b.sizes.at_most(from_top, FARTHEST_RANK):
        last: Iterable[Operand] = b.cutoff(x, dim, False, b.scalar(k - 1, torch.int32))
    else:
        k = from_top if largest else k
        found = best(b, x, k, dim, largest)
        last = (b.narrow(each, dim, k - 1, 1) if x.ndim else each for each in found)
    return [b.reshape(each, b.result.shape) for each in last]


def ties_with(x: Operand, value: Operand) -> Operand:
    is_equal = x.apply("eq", value)
    return is_equal | (_is_nan(x) & _is_nan(value)) if x.dtype.is_floating_point else is_equal


def comes_after(x: Operand, dim: int, largest: bool, value: Operand, position: Operand) -> Operand:
    """Whether a stable sort along `dim` puts each element after `value` at `position`."""
    first, second = (value, x) if largest else (x, value)
    is_worse = first > second
    if x.dtype.is_floating_point:
        is_worse = is_worse | (_is_nan(first) & ~_is_nan(second))
    places = x.builder.places(x.shape[dim], x.ndim - dim - 1)
    return is_worse | (ties_with(x, value) & (places > position.to(places.dtype)))


def _is_nan(x: Operand) -> Operand:
    return x.apply("ne", x)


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
