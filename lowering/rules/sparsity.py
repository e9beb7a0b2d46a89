"""Tensors that hold one number everywhere but at a few listed places in each row.

A topk's mask is one, and so is what elementwise work makes of it: masked scores, and then weights.
Each gets a short twin that holds the listed elements alone, and is computed for those alone.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from lowering.ir import OPS, Axis, Cast, Dot, Index, Map, Read, Sparse, Tensor, Value
from lowering.ir.dtypes import Number, held_by
from lowering.ir.rewrite import Rewriter
from lowering.rules.builder import Builder, Position, replaced
from lowering.rules.operand import Operand
from lowering.sizes import product

DEEPEST = 24  # operators that are followed back
FETCH = 16  # rows whose products with a key take as long as looking that key up


def listed(b: Builder, x: Operand, dim: int, outside: Number) -> Sparse | None:
    """How `x` is sparse along `dim`, if it is that number elsewhere and looking keys up pays."""
    sparse = _Search(b).sparse(x.tensor, DEEPEST)
    if not sparse or (sparse.dim, sparse.outside) != (dim, outside):
        return None
    hint, count = b.sizes.hint, sparse.values.shape[dim]
    sharing = hint(product(replaced(x.shape, dim))) / hint(sparse.lists)
    return sparse if hint(count) * (1 + FETCH / sharing) <= hint(x.shape[dim]) else None


def times_listed(b: Builder, weights: Operand, places: Tensor, matrix: Operand) -> Operand:
    """A product in which each row of weights meets only the rows of the matrix at its places."""
    at = Operand(b, places)
    rows = b.view(
        matrix,
        (*at.shape, matrix.shape[-1]),
        lambda p: (*p[:-3], Index.of(b.at(at, p[:-1])), p[-1]),
    )
    result = b.matmul(b.unsqueeze(weights, weights.ndim - 1), rows)
    return b.reshape(result, (*weights.shape[:-1], matrix.shape[-1]))


def dim_in_source(read: Read, axis: Axis) -> int | None:
    """The dimension of the tensor that a read steps through just as the axis does."""
    slots = [slot for slot, index in enumerate(read.index) if axis in index.axes]
    if len(slots) != 1 or read.index[slots[0]] != Index.of(axis):
        return None
    key, shape = (product(read.shape[: slots[0]]), axis.size), read.tensor.shape
    if read.shape[slots[0]] != axis.size:
        return None
    return next((d for d, size in enumerate(shape) if (product(shape[:d]), size) == key), None)


class _Search:
    def __init__(self, b: Builder) -> None:
        self._b = b
        self._seen: set[Tensor] = set()

    def sparse(self, tensor: Tensor, depth: int) -> Sparse | None:
        if depth and not (tensor.sparse or tensor.stage or tensor in self._seen):
            self._seen.add(tensor)
            sources = ((read, self.sparse(read.tensor, depth - 1)) for read in tensor.reads)
            found = (self._inherited(tensor, read, each) for read, each in sources if each)
            tensor.sparse = next(filter(None, found), None)
        return tensor.sparse

    def _inherited(self, tensor: Tensor, read: Read, source: Sparse) -> Sparse | None:
        dims = (d for d, axis in enumerate(tensor.axes) if dim_in_source(read, axis) == source.dim)
        dim, outside = next(dims, None), _outside(tensor.body, read, source.outside)
        if dim is None or outside is None:
            return None
        b, count = replace(self._b, origin=tensor.origin), source.values.shape[source.dim]
        places = _redefined(b, tensor, dim, count, read, {read: source.places}, None)
        values = _redefined(b, tensor, dim, count, tensor.body, {read: source.values}, places)
        is_weight = source.is_weight or (isinstance(tensor.body, Map) and tensor.body.op == "exp")
        return Sparse(dim, outside, places, values, source.lists, is_weight)


def _outside(body: Value | None, read: Read, number: Number) -> Number | None:
    """What the body gives where the read gives this number, if that is certain but for NaN."""

    def known(value: Value) -> Any:
        return number if value is read else isinstance(value, Read) and value.tensor.constant

    def is_known(value: Value) -> bool:
        return value is read or (isinstance(value, Read) and value.tensor.constant is not None)

    match body:
        case Read() if body is read:
            return number
        case Cast(_, dtype) if dtype.is_floating_point or math.isfinite(number):
            return held_by(number, dtype)
        case Map("where", (condition, *branches)):
            taken = [branches[not number]] if condition is read else branches
            outcomes = {known(each) if is_known(each) else None for each in taken}
            return outcomes.pop() if len(outcomes) == 1 else None
        case Map(op, args) if all(map(is_known, args)):
            return OPS[op].reference(*(torch.tensor(known(x), dtype=x.dtype) for x in args)).item()
        case Map("mul" | "div", (x, scale)) if x is read and is_known(scale) and known(scale) > 0:
            return number if math.isinf(number) or number == 0 else None
        case Map(op, args) if (op, number) in _ABSORBED and (op in _COMMUTE or args[0] is read):
            return number
    return None


_ABSORBED = [("add", -math.inf), ("sub", -math.inf), ("mul", 0), ("div", 0), ("and", False)]
_COMMUTE = ("add", "mul", "and")


def _redefined(
    b: Builder,
    tensor: Tensor,
    dim: int,
    count: Any,
    body: Any,
    twins: Mapping[Read, Tensor],
    places: Tensor | None,
) -> Tensor:
    """The body at the listed places alone. It reads the twins of the sources that have one."""
    axis = tensor.axes[dim]
    if places and not tensor.stage:
        others = (read for read in tensor.reads if read not in twins)
        twins = {**twins, **{r: t for r in others if (t := _product_at(b, tensor, r, dim, places))}}

    def element(position: Position) -> Value:
        short = dict(zip(tensor.axes, position, strict=True))
        short |= {a: Index.of(Axis(a.size)) for a in (body.over if tensor.stage else ())}
        place = Index.of(b.at(Operand(b, places), position)) if places else position[dim]

        def change(old: Value, new: Value) -> Value:
            if not (isinstance(old, Read) and old in twins):
                return new
            slot = old.index.index(Index.of(axis))
            index = replaced(new.indices, slot, position[dim])
            return Read(twins[old], index, replaced(old.shape, slot, count))

        return Rewriter(short | {axis: place}, change)(body)

    return b.define(replaced(tensor.shape, dim, count), element).tensor


def _product_at(b: Builder, tensor: Tensor, read: Read, dim: int, places: Tensor) -> Tensor | None:
    """A short twin of what is read, if that comes from a product. Anything else is looked up."""
    source, inner = read.tensor, dim_in_source(read, tensor.axes[dim])
    slots = {index: slot for slot, index in enumerate(read.index)}
    is_permuted = source.numel == tensor.numel and all(
        axis.size == 1 or Index.of(axis) in slots for axis in tensor.axes
    )
    if inner is None or not is_permuted or not _comes_from_product(source):
        return None
    count = places.shape[dim]
    seen = b.view(
        Operand(b, places),
        replaced(read.shape, slots[Index.of(tensor.axes[dim])], count),
        lambda p: [Index() if a.size == 1 else p[slots[Index.of(a)]] for a in tensor.axes],
    )
    at = b.reshape(seen, replaced(source.shape, inner, count)).tensor
    return _redefined(replace(b, origin=source.origin), source, inner, count, source.body, {}, at)


def _comes_from_product(tensor: Tensor) -> bool:
    """By a few elementwise operators."""
    found = [tensor]
    for each in found:  # which grows
        if isinstance(each.body, Dot):
            return True
        if not each.stage and len(found) < DEEPEST:
            found += [read.tensor for read in each.reads if read.tensor.numel == tensor.numel]
    return False
