"""Matrix products, however they are spelled."""

from collections.abc import Sequence
from typing import Any

import torch

from lowering.ir import SUM
from lowering.refusal import Refusal
from lowering.rules import reductions
from lowering.rules.activations import floating
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import RULES_BY_NAME, aten, rule
from lowering.rules.scalars import coefficient
from lowering.rules.scatters import add_in_place
from lowering.rules.views import transpose
from lowering.sizes import product

FEWEST_POINTS_FOR_PRODUCT = 26  # where eager's cdist changes from differences to a product


@rule(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matmul(b: Builder, left: Operand, right: Operand) -> Operand:
    if left.ndim > 1 and right.ndim > 1:
        return b.matmul(left, right)
    left = left if left.ndim > 1 else b.unsqueeze(left, 0)
    return b.reshape(b.matmul(left, b.unsqueeze(right, 1)), b.result.shape)


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def addmm(
    b: Builder, bias: Operand, left: Operand, right: Operand, beta: Any = 1, alpha: Any = 1
) -> Operand:
    return add_bias(b, matmul(b, left, right), bias, left, beta, alpha)


@rule(aten.addmm_.default)
def add_product_in_place(b: Builder, total: Operand, left: Operand, right: Operand) -> Operand:
    return add_in_place(b, total, matmul(b, left, right))


def add_bias(
    b: Builder, total: Operand, bias: Operand, factor: Operand, beta: Any = 1, alpha: Any = 1
) -> Operand:
    if bias.dtype != factor.dtype:
        raise Refusal("eager does not promote the bias")
    if b.broadcast_shape(total.shape, bias.shape) != total.shape:
        raise Refusal("the bias is larger than the product")
    if alpha == 0:
        raise Refusal("with alpha=0, whether NaN in the factors shows depends on the library")
    total = total if alpha == 1 else total * coefficient(b, alpha)
    if beta == 0:  # eager does not read the bias, so NaN in it does not show
        return total
    return total + (bias.widened() if beta == 1 else bias.widened() * coefficient(b, beta))


@rule(aten._grouped_mm.default)
def grouped_product(
    b: Builder,
    x: Operand,
    matrices: Operand,
    offs: Operand | None = None,
    bias: Operand | None = None,
    out_dtype: Any = None,
) -> Operand:
    """The rows up to each offset, and after the one before it, share a matrix: an expert's."""
    if not b.target.grouped_products:
        raise Refusal("the target leaves grouped products to torch")
    if offs is None or bias or (x.ndim, matrices.ndim) != (2, 3) or x.dtype != matrices.dtype:
        raise Refusal(
            "only rows times a stack of matrices of their type, with offsets, is supported"
        )
    groups, depth, _ = matrices.shape
    if offs.shape != (groups,) or not b.sizes.equal(x.shape[1], depth) or depth == 1:
        raise Refusal("the shapes do not make a grouped product")
    rows = b.places(x.shape[0], trailing_dims=1)
    has_ended = offs.to(rows.dtype).apply("le", rows)
    group = b.reduce(SUM, has_ended, [1]).apply("minimum", groups - 1).to(torch.int64)
    return b.where(b.narrow(has_ended, 1, groups - 1, 1), 0, b.grouped_matmul(x, matrices, group))


RULES_BY_NAME["transformers.grouped_mm_fallback.default"] = grouped_product


@rule(aten.convolution.default)
def pointwise_convolution(
    b: Builder, x: Operand, weight: Operand, bias: Operand | None, *window: Any
) -> Operand:
    check_pointwise(x, weight, bias, *window)
    return times_channels(b, x, weight, bias)


def check_pointwise(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> None:
    if transposed or any(padding) or {groups, *stride, *weight.shape[2:]} != {1}:
        raise Refusal("only a 1x1 convolution is a plain product")
    if not x.dtype.is_floating_point or (bias and bias.dtype != x.dtype):
        raise Refusal("the types are not one floating-point type")


def times_channels(b: Builder, x: Operand, weight: Operand, bias: Operand | None) -> Operand:
    points = b.reshape(x, (*x.shape[:2], product(x.shape[2:])))
    total = b.matmul(b.reshape(weight, weight.shape[:2]), points)
    total = total + b.unsqueeze(bias, 1).widened() if bias else total
    return b.reshape(total, (*total.shape[:2], *x.shape[2:]))


def _squared_norms(b: Builder, x: Operand) -> Operand:
    return b.reduce(SUM, x * x, [x.ndim - 1], keepdim=True)


@rule(aten._euclidean_dist.default)
def euclidean_distances(b: Builder, x: Operand, y: Operand) -> Operand:
    """In eager's order: the two norms could overflow if they were added first."""
    cross = b.matmul(x, transpose(b, y, -2, -1))
    first, second = (_squared_norms(b, floating(each)) for each in (x, y))
    return (first - cross * 2 + transpose(b, second, -2, -1)).apply("maximum", 0).apply("sqrt")


@rule(aten._cdist_forward.default)
def cdist(b: Builder, x: Operand, y: Operand, p: float, compute_mode: int | None) -> Operand:
    if p not in (1, 2) or x.dtype != y.dtype or x.dtype != floating(x).dtype:
        raise Refusal("only the 1-norm and the 2-norm, in one full-precision type, are supported")
    many = any(b.sizes.at_most(FEWEST_POINTS_FOR_PRODUCT, each.shape[-2]) for each in (x, y))
    if p == 2 and (compute_mode == 1 or (not compute_mode and many)):
        return euclidean_distances(b, x, y)
    gap = b.unsqueeze(x, x.ndim - 1) - b.unsqueeze(y, y.ndim - 2)
    summed = reductions.total(b, gap * gap if p == 2 else gap.apply("abs"), [gap.ndim - 1])
    return summed.apply("sqrt") if p == 2 else summed
