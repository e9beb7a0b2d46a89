"""A sort of which only one end is used, which is a topk."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from lowering.patterns.registry import Match, pattern
from lowering.refusal import Refusal
from lowering.rules import Builder, Operand
from lowering.rules.builder import replaced
from lowering.rules.indexing import take
from lowering.rules.registry import aten
from lowering.rules.selection import best
from lowering.rules.views import flip
from lowering.sizes import Size

_KEEPING_PLACES = (aten._to_copy.default, aten.clone.default, aten.neg.default)
_READING_STORAGE = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
)


@pattern(aten.sort.default, aten.sort.stable)
def end_of_sort(
    b: Builder,
    match: Match,
    x: Operand,
    dim: int = -1,
    descending: bool = False,
    stable: bool | None = None,
) -> Any:
    """The results are the used end alone. The slices count from it, so they need no change."""
    if x.ndim == 0:
        return None
    dim = x.dim(dim)
    slices = [
        dict(pair for user in match.users_of(n) for pair in _reaches(b, match, user, x.shape, dim))
        for n in range(2)
    ]
    reaches = [reach for each in slices for reach in each.values()]
    if len({b.sizes.value(reach) > 0 for reach in reaches}) != 1:
        return None
    from_front = b.sizes.value(reaches[0]) > 0
    counts = [reach if from_front else -reach for reach in reaches]
    k = max(counts, key=b.sizes.value)
    if not all(b.sizes.at_most(count, k) for count in counts):
        return None
    ends = best(b, x, k, dim, descending) if from_front else _back(b, match, x, k, dim, descending)
    exposed = [sum(map(_is_exposed, each)) for each in slices]
    match.cut_short(dim, k, from_front, tuple(map(bool, exposed)))
    return [
        end and (_among_zeros(b, end, dim, from_front) if n else end)
        for end, n in zip(ends, exposed)
    ]


def _back(
    b: Builder, match: Match, x: Operand, k: Size, dim: int, descending: bool
) -> tuple[Operand, Operand | None]:
    if not match.users_of(1):
        return flip(b, best(b, x, k, dim, not descending)[0], [dim]), None
    # At the back of a stable sort, ties go to the highest position.
    values, positions = best(b, flip(b, x, [dim]), k, dim, not descending)
    return flip(b, values, [dim]), flip(b, -positions + (x.shape[dim] - 1), [dim])


def _is_exposed(node: Node) -> bool:
    """Whether the caller gets a view of the node, and with it the memory that no slice uses."""
    if any(user.target in _READING_STORAGE for user in node.users):
        raise Refusal("the sort's memory is read past its slices")
    views = [_is_exposed(user) for user in node.users if user.meta["is_view"]]
    return any(views) or any(user.op == "output" for user in node.users)


def _among_zeros(b: Builder, end: Operand, dim: int, is_front: bool) -> Operand:
    """One end of a result, at the result's full size."""
    length, k = b.result.shape[dim], end.shape[dim]
    start = 0 if is_front else length - k
    ranks = b.iota(length) - start
    nearest = take(b, end, {dim: ranks.apply("maximum", 0).apply("minimum", k - 1)})
    places = b.places(length, end.ndim - dim - 1)
    return b.where(places < k if is_front else places.apply("ge", start), nearest, 0)


def _reaches(
    b: Builder, match: Match, user: Node, shape: tuple[Size, ...], dim: int
) -> Iterator[tuple[Node, Size]]:
    """Each slice, and how many of the first elements it uses, or minus how many of the last.

    Operators on the way to the slices must work as well on one end as on the whole.
    """
    direction = 1
    if user.target in (aten.select.int, aten.slice.Tensor):
        along, start, end = (*match.lowered(user.args[1:]), None, None, None)[:3]
        along, is_select = (along or 0) % len(shape), user.target is aten.select.int
        if along == dim:
            yield user, _reach(b, shape[dim], start or 0, end, is_select)
            return
        if is_select:
            shape, dim = replaced(shape, along), dim - (along < dim)
    elif user.target is aten.flip.default:
        direction = -1 if dim in (each % len(shape) for each in match.lowered(user.args[1])) else 1
    elif user.target not in _KEEPING_PLACES or user.kwargs.keys() - {"dtype", "memory_format"}:
        raise Refusal("all of the sort is in use")
    for later in user.users:
        yield from ((node, direction * n) for node, n in _reaches(b, match, later, shape, dim))


def _reach(b: Builder, length: Size, start: Size, end: Size, is_select: bool) -> Size:
    if not b.sizes.at_most(0, start):
        if end is None or b.sizes.at_most(end, -1) or b.sizes.at_most(length, end):
            return start
    elif is_select:
        return start + 1
    elif end is not None and b.sizes.at_most(1, end):
        return end
    raise Refusal("the slice counts from both ends")
