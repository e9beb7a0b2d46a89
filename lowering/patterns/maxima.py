"""Maxima whose positions go unused, which are plain reductions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from lowering.ir import MAX, Index
from lowering.patterns.registry import Match, pattern
from lowering.rules import Builder, Operand
from lowering.rules.builder import Position
from lowering.rules.reductions import amax, amin
from lowering.rules.registry import Rule, aten
from lowering.sizes import Size, exact_quotient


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
    if match.users_of(1) or any(padding) or set(dilation) != {1} or ceil_mode:
        return None
    window, stride = ((sizes[0], sizes[-1]) for sizes in (window, stride or window))
    return _pool(b, x, window, stride)


@pattern(aten.adaptive_max_pool2d.default)
def adaptive_max_pool(b: Builder, match: Match, x: Operand, cells: Sequence[Size]) -> Any:
    window = [exact_quotient(length, count) for length, count in zip(x.shape[-2:], cells)]
    return None if match.users_of(1) or None in window else _pool(b, x, window, window)


def _pool(b: Builder, x: Operand, window: Sequence[Size], stride: Sequence[Size]) -> Any:
    def source(p: Position) -> list[Index]:
        return [*p[:-4], p[-4] * stride[0] + p[-2], p[-3] * stride[1] + p[-1]]

    if not x.dtype.is_floating_point:
        return None
    windows = b.view(x, (*b.result.shape, *window), source)
    return b.reduce(MAX, windows, [x.ndim, x.ndim + 1]), None
