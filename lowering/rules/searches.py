"""Looking values up in a sequence: `searchsorted`, `bucketize` and `isin`."""

from typing import Any

import torch

from lowering.ir import MAX, MIN
from lowering.refusal import Refusal
from lowering.rules.builder import Builder
from lowering.rules.indexing import take_along
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.selection import best
from lowering.sizes import Size

LONGEST_COMPARED = 64  # a sequence whose every element each value meets sooner than it bisects


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    b: Builder,
    sequence: Operand,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Operand | None = None,
) -> Operand:
    if sequence.ndim == 0 or side not in (None, "left", "right") or (right and side == "left"):
        raise Refusal("eager takes a sequence with dimensions, and one side")
    is_computed = sequence.tensor.element is not None
    sequence, values = _promoted(b, sequence, values)
    if sequence.ndim == 1:
        values = b.reshape(values, (values.tensor.numel,))
    elif sequence.shape[:-1] != values.shape[:-1]:
        raise Refusal("each row of values needs a sequence of its own")
    if sorter is not None:
        if sorter.dtype != torch.int64 or sorter.shape != sequence.shape:
            raise Refusal("the sorter is not int64, or has not the shape of the sequence")
        sequence = take_along(b, sequence, sequence.ndim - 1, _all_in_range(b, sorter))
    is_short = b.sizes.at_most(sequence.shape[-1], LONGEST_COMPARED)
    search = _compared if is_short or (is_computed and values.shape[-1] == 1) else _bisected
    found = search(b, sequence, values, "gt" if right or side == "right" else "ge")
    return b.reshape(found, b.result.shape)


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(b: Builder, values: Any, boundaries: Operand, **options: Any) -> Operand:
    if boundaries.ndim != 1:
        raise Refusal("the boundaries are not one list")
    return searchsorted(b, boundaries, values, **options)


@rule(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(
    b: Builder, values: Any, members: Any, assume_unique: bool = False, invert: bool = False
) -> Operand:
    if any(getattr(x, "dtype", type(x)) in (bool, torch.bool) for x in (values, members)):
        raise Refusal("eager has no isin of booleans")
    values, members = (b.reshape(x, (x.tensor.numel,)) for x in _promoted(b, values, members))
    (count,) = members.shape
    if any(b.sizes.at_most(x.shape[0], LONGEST_COMPARED) for x in (members, values)):
        found = b.reduce(MAX, b.unsqueeze(values, 1).apply("eq", members), [1]).to(torch.bool)
    else:
        # NaN equals nothing, and would mislead the search, so the least member stands for it.
        least = best(b, members, 1, 0, largest=False)[0]
        members = b.where(members.apply("eq", members), members, least)
        members = best(b, members, count, 0, largest=False)[0]
        place = _bisected(b, members, values, "ge").apply("minimum", count - 1)
        found = take_along(b, members, 0, place.to(torch.int64)).apply("eq", values)
    return b.reshape(~found if invert else found, b.result.shape)


def _promoted(b: Builder, first: Any, second: Any) -> tuple[Operand, Operand]:
    """In the type that eager compares them in."""

    def example(x: Any) -> Any:
        if isinstance(x, Operand):
            return torch.empty([1] * x.ndim, dtype=x.dtype, device="meta")
        return x if isinstance(x, bool | float) else 0

    dtype = torch.result_type(example(first), example(second))
    return b.cast(first, dtype).widened(), b.cast(second, dtype).widened()


def _all_in_range(b: Builder, sorter: Operand) -> Operand:
    """Eager checks even the indices that no search meets."""
    checked = b.in_range(sorter, sorter.shape[-1])
    return checked.apply("maximum", b.reduce(MIN, checked, [sorter.ndim - 1], keepdim=True))


def _compared(b: Builder, sequence: Operand, values: Operand, comparison: str) -> Operand:
    """For each value, where the first element is that compares so with it; or else the length."""
    dim, length = sequence.ndim - 1, sequence.shape[-1]
    is_past = b.unsqueeze(sequence, dim).apply(comparison, b.unsqueeze(values, dim + 1))
    return b.reduce(MIN, b.where(is_past, b.places(length), length), [dim + 1])


def _bisected(b: Builder, sequence: Operand, values: Operand, comparison: str) -> Operand:
    """The same by eager's own steps, so that unsorted sequences agree too."""
    dim, length = sequence.ndim - 1, sequence.shape[-1]
    dtype = b.places(2 * length).dtype
    start, end = (b.expand(b.scalar(each, dtype), values.shape) for each in (0, length))
    for _ in range(_steps(b, length)):
        middle = (start + end).apply("shr", 1)
        probe = middle.apply("minimum", length - 1).to(torch.int64)
        is_past = take_along(b, sequence, dim, probe).apply(comparison, values)
        start = b.where(is_past, start, (middle + 1).apply("minimum", end))
        end = b.where(is_past, middle, end)
    return start


def _steps(b: Builder, length: Size) -> int:
    """Enough for today's length, and guarded to stay so."""
    steps = b.sizes.hint(length).bit_length()
    b.sizes.at_most(length, 2**steps - 1)
    return steps
