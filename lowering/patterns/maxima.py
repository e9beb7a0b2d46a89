"""Maxima whose positions go unused, which are plain reductions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from lowering.ir import MAX, Const, Index, Map, Value
from lowering.patterns.registry import Match, pattern
from lowering.rules import Builder, Operand
from lowering.rules.builder import Position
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


def _max_pool(
    rank: int,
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
    settings = ([*sizes] * rank for sizes in (window, stride or window, padding, dilation))
    return _pool(b, x, [_Window(*each) for each in zip(*settings)][:rank])


pattern(aten.max_pool2d_with_indices.default)(partial(_max_pool, 2))
pattern(aten.max_pool3d_with_indices.default)(partial(_max_pool, 3))


@pattern(aten.adaptive_max_pool2d.default)
def adaptive_max_pool(b: Builder, match: Match, x: Operand, cells: Sequence[Size]) -> Any:
    window = [exact_quotient(length, count) for length, count in zip(x.shape[-2:], cells)]
    if match.users_of(1) or None in window:
        return None
    return _pool(b, x, [_Window(length, stride=length) for length in window])


def _pool(b: Builder, x: Operand, windows: Sequence[_Window]) -> Any:
    if not x.dtype.is_floating_point:
        return None
    rank = len(windows)
    taps = [*map(partial(_Taps, b), windows, x.shape[-rank:], b.result.shape[-rank:])]
    shape = (*b.result.shape, *(window.length for window in windows))

    def element(position: Position) -> Value:
        batch, cells = position[: -2 * rank], position[-2 * rank : -rank]
        places = list(zip(taps, cells, position[-rank:]))
        found = b.at(x, [*batch, *(each.locate(*at) for each, *at in places)])
        for each, *at in places:
            if each.is_inside:
                found = Map("where", (b.at(each.is_inside, at), found, Const(-math.inf, x.dtype)))
        return found

    return b.reduce(MAX, b.define(shape, element), range(x.ndim, x.ndim + rank)), None


class _Taps:
    """Where each place in each cell's window reads. One past an edge reads the edge.

    That changes no maximum unless the window is dilated, and may skip the edge. Then it is masked.
    """

    def __init__(self, b: Builder, window: _Window, length: Size, cells: Size) -> None:
        self._b, self._window = b, window
        self._positions: Operand | None = None
        self.is_inside: Operand | None = None
        last = (cells - 1) * window.stride + (window.length - 1) * window.dilation
        if window.padding != 0 or not b.sizes.at_most(last + 1, length):
            steps = b.iota(window.length) * window.dilation
            unbounded = b.iota(cells, 1) * window.stride + steps - window.padding
            self._positions = unbounded.apply("maximum", 0).apply("minimum", length - 1)
            if window.dilation != 1:
                self.is_inside = self._positions.apply("eq", unbounded)

    def locate(self, cell: Index, place: Index) -> Index:
        if self._positions:
            return Index.of(self._b.at(self._positions, (cell, place)))
        return cell * self._window.stride + place * self._window.dilation
