"""Writing at indices that are data. An operator names its places, and `scattered` picks a form."""

from collections.abc import Sequence
from typing import Any

import torch

from lowering.ir import MAX, MIN
from lowering.refusal import Refusal
from lowering.rules.builder import Builder, replaced
from lowering.rules.indexing import check_alongside, checked, wrapped
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.scalars import coefficient, held
from lowering.rules.scatters.marks import everywhere, marks
from lowering.rules.scatters.places import Places, filled, write
from lowering.rules.scatters.selects import by_selects
from lowering.sizes import Size

SPARSE = 8  # elements for each one written, from which on a mask costs less than a copy
_COMBINES = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


def scattered(
    b: Builder, x: Operand, places: Places, values: Operand, combine: str | None = None
) -> Operand:
    """Forms that leave `x` to be computed where it is read come first, since they fuse."""
    if x.tensor not in (b.destination, b.spare):
        if selected := by_selects(b, x, places, values, combine):
            return selected
        is_sparse = SPARSE * b.sizes.hint(places.count) <= b.sizes.hint(x.tensor.numel)
        if is_sparse and not combine and (new := everywhere(b, values, x, places)):
            return b.where(marks(b, x, places), new, x)
    return write(b, x, places, values, combine)


@rule(aten.scatter.value, aten.scatter.src, aten.scatter_.value, aten.scatter_.src)
def scatter(b: Builder, x: Operand, dim: int, index: Operand, source: Any) -> Operand:
    return scattered(b, x, *_elements(b, x, dim, index, source))


@rule(aten.scatter_add.default, aten.scatter_add_.default)
def scatter_add(b: Builder, x: Operand, dim: int, index: Operand, source: Operand) -> Operand:
    return scattered(b, x, *_elements(b, x, dim, index, source), "add")


@rule(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_combining(b: Builder, x: Operand, *args: Any, reduce: str) -> Operand:
    return scattered(b, x, *_elements(b, x, *args), "add" if reduce == "add" else "mul")


@rule(aten.scatter_reduce.two, aten.scatter_reduce_.two)
def scatter_reduce(
    b: Builder, x: Operand, dim: int, index: Operand, source: Operand, *args: Any, **kwargs: Any
) -> Operand:
    return _reduced(b, x, *_elements(b, x, dim, index, source), *args, **kwargs)


@rule(aten.index_copy.default, aten.index_copy_.default)
def index_copy(b: Builder, x: Operand, dim: int, index: Operand, source: Operand) -> Operand:
    if index.dtype != torch.int64:
        raise Refusal("eager takes int64 indices")
    return scattered(b, x, _slices(b, x, dim, index, source), source)


@rule(aten.index_add.default, aten.index_add_.default)
def index_add(
    b: Builder, x: Operand, dim: int, index: Operand, source: Operand, alpha: Any = 1
) -> Operand:
    places = _slices(b, x, dim, index, source)
    terms = source if alpha == 1 else source.widened() * coefficient(b, alpha)
    return scattered(b, x, places, terms, "add")


@rule(aten.index_reduce.default)
def index_reduce(
    b: Builder, x: Operand, dim: int, index: Operand, source: Operand, *args: Any, **kwargs: Any
) -> Operand:
    return _reduced(b, x, _slices(b, x, dim, index, source), source, *args, **kwargs)


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
@rule(aten.index_fill_.int_Scalar, aten.index_fill_.int_Tensor)
def index_fill(b: Builder, x: Operand, dim: int, index: Operand, value: Any) -> Operand:
    dim = x.dim(dim)
    if index.dtype != torch.int64 or index.ndim > 1 or getattr(value, "shape", None):
        raise Refusal("eager takes a list of int64 indices, and a scalar")
    index = wrapped(b, b.reshape(index, (index.tensor.numel,)), x, dim)
    return scattered(b, x, Places.slices(b, x, {dim: index}), held(b, value, x.dtype))


@rule(aten.index_put.default, aten.index_put_.default)
def index_put(
    b: Builder,
    x: Operand,
    indices: Sequence[Operand | None],
    values: Operand,
    accumulate: bool = False,
) -> Operand:
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    if values.dtype != x.dtype:
        raise Refusal("eager does not scatter between types")
    if any(each.dtype == torch.bool for each in given.values()):
        return _put_under_mask(b, x, given, values, accumulate)
    places = Places.slices(b, x, {dim: wrapped(b, each, x, dim) for dim, each in given.items()})
    extra = values.ndim - len(places.shape)
    if extra > 0 and set(values.shape[:extra]) == {1}:
        values = b.reshape(values, values.shape[extra:])
    if b.broadcast_shape(places.shape, values.shape) != places.shape:
        raise Refusal("the values do not broadcast to the places")
    return scattered(b, x, places, values, "add" if accumulate else None)


@rule(aten.copy_.default)
def copy_in_place(b: Builder, x: Operand, source: Operand, non_blocking: bool = False) -> Operand:
    return b.scatter(x, x.shape, range(x.ndim), source.to(x.dtype))


@rule(aten.add_.Tensor)
def add_in_place(b: Builder, x: Operand, terms: Operand, alpha: Any = 1) -> Operand:
    if alpha != 1 or not isinstance(terms, Operand) or terms.widened().dtype != x.dtype:
        raise Refusal("only a tensor is added in place, to one of its arithmetic type")
    return b.scatter(x, x.shape, range(x.ndim), terms.widened(), "add")


@rule(aten.embedding_dense_backward.default)
def embedding_backward(
    b: Builder, gradient: Operand, index: Operand, rows: Size, padding: Size, by_frequency: bool
) -> Operand:
    if by_frequency:
        raise Refusal("only eager scales a gradient by frequency")
    table = filled(b, 0, gradient.dtype, b.result.shape)
    places = Places.slices(b, table, {0: checked(b, index, table, 0)})
    counts = None if padding == -1 else b.unsqueeze(index, index.ndim).apply("ne", padding)
    return write(b, table, places, gradient, "add", counts)


@rule(aten.bincount.default)
def bincount(b: Builder, x: Operand, weights: Operand | None = None, fewest: Size = 0) -> Operand:
    """Tracing knows the length only if the program asserts it, as the launch then does."""
    if b.result.shape != (fewest,) or x.ndim != 1 or (weights and weights.shape != x.shape):
        raise Refusal("its length depends on the data")
    counts = filled(b, 0, b.result.dtype, b.result.shape)
    terms = b.cast(weights or 1, counts.dtype)
    return scattered(b, counts, Places.along(b, counts, 0, x), terms, "add")


def _elements(
    b: Builder, x: Operand, dim: int, index: Operand, source: Any
) -> tuple[Places, Operand]:
    """The places and the values of an operator that has an index for each element."""
    dim = x.dim(dim)
    check_alongside(b, index, x, dim)
    places = Places.along(b, x, dim, index)
    if not isinstance(source, Operand):
        return places, held(b, source, x.dtype)
    check_alongside(b, index, source)
    if source.dtype != x.dtype:
        raise Refusal("eager does not scatter between types")
    return places, source if source.shape == index.shape else b.view(source, index.shape, tuple)


def _slices(b: Builder, x: Operand, dim: int, index: Operand, source: Operand) -> Places:
    """The places of an operator that has an index for each slice."""
    dim, count = x.dim(dim), index.tensor.numel
    if index.ndim > 1 or source.dtype != x.dtype or source.shape != replaced(x.shape, dim, count):
        raise Refusal("eager takes a list of indices, and a slice of the same type for each")
    return Places.slices(b, x, {dim: checked(b, b.reshape(index, (count,)), x, dim)})


def _reduced(
    b: Builder, x: Operand, places: Places, values: Operand, reduce: str, include_self: bool = True
) -> Operand:
    if reduce not in _COMBINES or x.dtype == torch.bool:
        raise Refusal(f"there is no {reduce} of {x.dtype}")
    if x.tensor is b.destination and (reduce == "mean" or not include_self):
        raise Refusal("only eager does this reduction in place")
    if not include_self:
        extreme = {"amax": MAX, "amin": MIN}.get(reduce)
        identity = extreme.identity(x.dtype) if extreme else int(reduce == "prod")
        x = x if x.tensor.constant == identity else b.where(marks(b, x, places), identity, x)
    total = scattered(b, x, places, values, _COMBINES[reduce])
    if reduce != "mean":
        return total
    if not x.dtype.is_floating_point:
        raise Refusal("only eager rounds a mean of integers")
    shape, rows = places.shared(x)
    counts = filled(b, int(include_self), total.dtype, shape)
    return total / scattered(b, counts, rows, b.scalar(1, total.dtype), "add").apply("maximum", 1)


def _put_under_mask(
    b: Builder, x: Operand, masks: dict[int, Operand], values: Operand, accumulate: bool
) -> Operand:
    (dim, mask), *others = masks.items()
    if others or accumulate or values.ndim:
        raise Refusal("how many places a mask has depends on the data")
    if mask.shape != x.shape[dim : dim + mask.ndim]:
        raise Refusal("the mask has not the shape of the dimensions that it indexes")
    return b.where(b.reshape(mask, (*mask.shape, *[1] * (x.ndim - dim - mask.ndim))), values, x)
