"""Which blocks of its operands an operator needs, to make a block of its result."""

import math
from typing import Any

import torch
from torch.fx import Node

from accel_backend.planning.editing import is_tensor, shape_of
from accel_backend.torch_compat import aten, expression, is_random

Alignment = dict[Node, int]  # the dimension that is cut, for each operand that is not used whole

RESHAPES = (aten.view.default, aten._unsafe_view.default)
# The place of the argument that spells out the result's shape.
SHAPE_ARGUMENTS = {
    **dict.fromkeys((*RESHAPES, aten.expand.default, aten.new_zeros.default), 1),
    **dict.fromkeys((aten.slice_backward.default, aten.select_backward.default), 1),
    **dict.fromkeys((aten.zeros.default, aten.full.default), 0),
}
REGROUPING = (*RESHAPES, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims)
_ELEMENTWISE = (
    *(aten._to_copy.default, aten.alias.default, aten.detach.default, aten.expand.default),
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
    *(aten.masked_fill.Scalar, aten.empty_like.default),
)
# The place of the argument that names the one dimension along which elements meet.
_ALONG = {
    **dict.fromkeys((aten._softmax.default, aten._safe_softmax.default), 1),
    **dict.fromkeys((aten._log_softmax.default, aten.gather.default, aten.slice.Tensor), 1),
    **dict.fromkeys((aten.scatter.value, aten.scatter.src, aten.scatter_add.default), 1),
    aten.slice_backward.default: 2,
}
_REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.logsumexp.default)
PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)


def alignment(node: Node, dim: int) -> Alignment | None:
    """For a result that is cut along `dim`. None if its blocks are not independent."""
    op: Any = node.target
    if op in (aten.native_layer_norm.default, aten.split.Tensor):
        return _of_several(node, dim)
    if node.op != "call_function" or not is_tensor(node) or _is_one(shape_of(node)[dim]):
        return None
    tensors, ndim = list(filter(is_tensor, node.all_input_nodes)), len(shape_of(node))
    if op in _ELEMENTWISE or torch.Tag.pointwise in getattr(op, "tags", ()):
        return None if is_random(op) else _broadcast(tensors, dim - ndim)
    if op in _ALONG:
        is_across = node.args[_ALONG[op]] % ndim != dim  # type: ignore[operator]
        is_covered = all(is_same(shape_of(x)[dim], shape_of(node)[dim]) for x in tensors)
        return dict.fromkeys(tensors, dim) if is_across and is_covered else None
    if op in PRODUCTS:
        return _of_product(node, dim - ndim)
    if op in (aten.new_zeros.default, aten.zeros.default, aten.full.default):
        return {}
    source = _source_dim(node, dim)
    return None if source is None else {tensors[0]: source}


def summed(node: Node, operand: Node, dim: int) -> Alignment | None:
    """For a result that is the sum of those for each block of the operand."""
    if node.target is aten.sum.default:
        return {operand: dim}
    if node.target is aten.sum.dim_IntList and dim in _reduced(node):
        return {operand: dim}
    if node.target in (aten.mm.default, aten.bmm.default) and len(node.all_input_nodes) == 2:
        ndim = len(shape_of(node))
        depths = dict(zip(node.all_input_nodes, (ndim - 1, ndim - 2), strict=True))
        return depths if depths[operand] == dim else None
    return None


def is_same(first: Any, second: Any) -> bool:
    """Without a guard."""
    return bool(expression(first) == expression(second))


def _is_one(size: Any) -> bool:
    return is_same(size, 1)


def _broadcast(tensors: list[Node], from_end: int) -> Alignment:
    present = (x for x in tensors if len(shape_of(x)) >= -from_end)
    return {x: len(shape_of(x)) + from_end for x in present if not _is_one(shape_of(x)[from_end])}


def _of_several(node: Node, dim: int) -> Alignment | None:
    """For an operator whose results are all cut alike."""
    args: Any = node.args
    ndim = len(shape_of(args[0]))
    if node.target is aten.split.Tensor:
        return {args[0]: dim} if dim != (*args, 0)[2] % ndim else None
    return {args[0]: dim} if dim < ndim - len(args[1]) else None


def _of_product(node: Node, from_end: int) -> Alignment | None:
    args: Any = node.args
    *bias, left, right = args
    cut = {-3: [left, right], -2: [left], -1: [right]}[from_end]
    return None if len(set(args)) < len(args) else _broadcast([*bias, *cut], from_end)


def _reduced(node: Node) -> set[int]:
    ndim, dims = len(shape_of(node.all_input_nodes[0])), node.args[1:2]
    named: Any = next(iter(dims), None)
    return {dim % ndim for dim in named or range(ndim)}


def _source_dim(node: Node, dim: int) -> int | None:
    """Of an operator that rearranges or reduces its only tensor."""
    args: Any = node.args
    op, shape = node.target, shape_of(node)
    if op in _REDUCTIONS:
        source, reduced = shape_of(args[0]), _reduced(node)
        keeps = len(source) == len(shape)
        return [each for each in range(len(source)) if keeps or each not in reduced][dim]
    if op in REGROUPING:  # the same share of both, if as many elements come before
        source, before = shape_of(args[0]), math.prod(shape[:dim])
        alike = (d for d in range(len(source)) if is_same(math.prod(source[:d]), before))
        return next((d for d in alike if not _is_one(source[d])), None)
    if op is aten.permute.default:
        return int(args[1][dim] % len(shape))
    if op in (aten.t.default, aten.transpose.int):
        first, second = (each % len(shape) for each in args[1:] or (0, -1))
        return int({first: second, second: first}.get(dim, dim))
    return None
