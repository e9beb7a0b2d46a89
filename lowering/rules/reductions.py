"""Reductions to one value."""

import contextlib
import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch

from lowering.ir import MAX, MIN, SUM, Reducer
from lowering.ir.folds import MOMENTS
from lowering.refusal import Refusal
from lowering.rules.activations import floating
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.sizes import product

Dims = Sequence[int] | int | None
MOST_WRITTEN_OUT = 4


@rule(aten.amax.default, aten.max.default)
def amax(b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False) -> Operand:
    return b.reduce(MAX, x, x.dims(dim), keepdim)


@rule(aten.amin.default, aten.min.default)
def amin(b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False) -> Operand:
    return b.reduce(MIN, x, x.dims(dim), keepdim)


@rule(aten.aminmax.default)
def aminmax(b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False) -> list[Operand]:
    return [amin(b, x, dim, keepdim), amax(b, x, dim, keepdim)]


@rule(aten.sum.default, aten.sum.dim_IntList)
def sum_(b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False, **_: Any) -> Operand:
    return total(b, x.to(b.result.dtype), x.dims(dim), keepdim)


def total(b: Builder, x: Operand, dims: Sequence[int], keepdim: bool = False) -> Operand:
    """A few terms for each pair of points are written out, so that they can stream into a topk."""
    length = x.shape[dims[0]] if len(dims) == 1 else None
    if not (isinstance(length, int) and length <= MOST_WRITTEN_OUT and _is_pairwise(b, x)):
        return b.reduce(SUM, x, dims, keepdim)
    terms = (b.narrow(x.widened(), dims[0], i, 1) for i in range(length))
    return b.reduce(SUM, reduce(operator.add, terms), dims, keepdim)


def _is_pairwise(b: Builder, x: Operand, most_steps: int = 16) -> bool:
    """Whether a few elementwise steps make the tensor from much smaller ones."""
    pending, count = [x.tensor], b.sizes.hint(x.tensor.numel)
    for _ in range(most_steps):
        tensor = pending.pop()
        if 4 * b.sizes.hint(tensor.numel) > count:
            if tensor.body is None or tensor.stage:
                return False
            pending += {read.tensor: None for read in tensor.reads}
        if not pending:
            return True
    return False


@rule(aten.mean.default, aten.mean.dim)
def mean(b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False, **_: Any) -> Operand:
    return average(b, floating(x.to(b.result.dtype)), x.dims(dim), keepdim)


def average(b: Builder, x: Operand, dims: Sequence[int], keepdim: bool = True) -> Operand:
    return b.reduce(SUM, x, dims, keepdim) / product(x.shape[dim] for dim in dims)


def _quantifier(
    reducer: Reducer, b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False
) -> Operand:
    if x.tensor.constant is not None:
        return b.expand(b.scalar(x.tensor.constant, torch.bool), b.result.shape)
    return b.reduce(reducer, x.to(torch.bool), [] if dim == [] else x.dims(dim), keepdim)


rule(aten.any.default, aten.any.dim, aten.any.dims)(partial(_quantifier, MAX))
rule(aten.all.default, aten.all.dim, aten.all.dims)(partial(_quantifier, MIN))


@rule(aten.var_mean.correction)
def variance_and_mean(
    b: Builder, x: Operand, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> list[Operand]:
    x, dims = floating(x), x.dims(dim)
    correction = 1 if correction is None else correction
    count = product(x.shape[dim] for dim in dims)
    if correction != int(correction) or not b.sizes.at_most(int(correction) + 1, count):
        raise Refusal("the correction is fractional, or leaves no degrees of freedom")
    if b.device.type == "cpu":  # where eager works in float64, so a root keeps its whole range
        with contextlib.suppress(Refusal):
            x = x.to(torch.float64)
    mean, spread = b.fold(MOMENTS, x, dims, keepdim)
    return [spread / (count - int(correction)), mean]


@rule(aten.var.correction)
def variance(b: Builder, *args: Any, **options: Any) -> Operand:
    return variance_and_mean(b, *args, **options)[0]


@rule(aten.std_mean.correction)
def standard_deviation_and_mean(b: Builder, *args: Any, **options: Any) -> list[Operand]:
    squared, mean = variance_and_mean(b, *args, **options)
    return [squared.apply("sqrt"), mean]


@rule(aten.std.correction)
def standard_deviation(b: Builder, *args: Any, **options: Any) -> Operand:
    return standard_deviation_and_mean(b, *args, **options)[0]


@rule(aten.linalg_vector_norm.default)
def vector_norm(
    b: Builder, x: Operand, ord: Any = 2, dim: Dims = None, keepdim: bool = False, **_: Any
) -> Operand:
    x, dims = floating(x).to(b.result.dtype).widened(), x.dims(dim)
    if ord == 2 and any(x.shape[dim] != 1 for dim in dims):
        return total(b, x * x, dims, keepdim).apply("sqrt")
    reducers = {1: SUM, 2: SUM, math.inf: MAX, -math.inf: MIN}
    if ord not in reducers:
        raise Refusal(f"the {ord}-norm is not supported")
    return b.reduce(reducers[ord], x.apply("abs"), dims, keepdim)
