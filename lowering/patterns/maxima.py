"""Maxima whose positions go unused, which are plain reductions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from lowering.ir import MAX, Index
from lowering.patterns.registry import Match, pattern
from lowering.refusal import Refusal
from lowering.rules import Builder, Operand
from lowering.rules.reductions import amax, amin
from lowering.rules.registry import Rule, aten
from lowering.sizes import Size, exact_quotient


class _Window(NamedTuple):
    """Along one dimension."""

    length: Size
    stride: Size
    padding: Size = 0
    dilation: Size = 1


def _values_alone(reduction: Rule, b: Builder, match: Match, *args: Any, **options: Any) -> Any:
    return None if match.users_of(1) else (reduction(b, *args, **options), None)


pattern(aten.max.dim)(partial(_values_alone, amax))
pattern(aten.min.dim)(partial(_values_alone, amin))


@pattern(aten.max_pool2d_with_indices.default)
def max_pool(
    b: Builder,
    match: Match,
    x: Operand,
    window: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Sequence[Size] = (0,),
    dilation: Sequence[Size] = (1,),
    ceil_mode: bool = False,
) -> Any:
    if match.users_of(1):
        return None
    pairs = ((sizes[0], sizes[-1]) for sizes in (window, stride or window, padding, dilation))
    return _pool(b, x, [_Window(*each) for each in zip(*pairs)])


@pattern(aten.adaptive_max_pool2d.default)
def adaptive_max_pool(b: Builder, match: Match, x: Operand, cells: Sequence[Size]) -> Any:
    window = [exact_quotient(length, count) for length, count in zip(x.shape[-2:], cells)]
    if match.users_of(1) or None in window:
        return None
    return _pool(b, x, [_Window(length, stride=length) for length in window])


def _pool(b: Builder, x: Operand, windows: Sequence[_Window]) -> Any:
    if not x.dtype.is_floating_point:
        return None
    down, across = map(partial(_locator, b), windows, x.shape[-2:], b.result.shape[-2:])
    shape = (*b.result.shape, *(window.length for window in windows))
    seen = b.view(x, shape, lambda p: [*p[:-4], down(p[-4], p[-2]), across(p[-3], p[-1])])
    return b.reduce(MAX, seen, [x.ndim, x.ndim + 1]), None


def _locator(
    b: Builder, window: _Window, length: Size, cells: Size
) -> Callable[[Index, Index], Index]:
    """From a cell and a place in its window to a position. One past an edge repeats the edge."""
    last = (cells - 1) * window.stride + (window.length - 1) * window.dilation
    if window.padding == 0 and b.sizes.at_most(last + 1, length):
        return lambda cell, place: cell * window.stride + place * window.dilation
    if window.dilation != 1:
        raise Refusal("a dilated window that leaves the input may not hold its edge")
    unbounded = b.iota(cells, 1) * window.stride + b.iota(window.length) - window.padding
    positions = unbounded.apply("maximum", 0).apply("minimum", length - 1)
    return lambda cell, place: Index.of(b.at(positions, (cell, place)))
