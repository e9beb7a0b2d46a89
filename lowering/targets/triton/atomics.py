"""Scatters whose writes meet, when their result must not depend on the order of the programs.

Maxima and sums of integers never do. So a sum of floats becomes a maximum, which gives each place a
scale, and then a sum in fixed point. That the last write wins becomes a maximum of their numbers.
"""

import math
from dataclasses import replace

import torch

from lowering.ir import Axis, Buffer, Index, Iota, Kernel, Load, Scatter, Store, volume
from lowering.ir.folds import Term
from lowering.ir.values import cast
from lowering.passes.broadcast import insert_broadcasts, without_broadcasts
from lowering.refusal import Refusal
from lowering.sizes import Sizes, product

MOST_TERMS = 1 << 30
UNITS = 1 << 31  # in the leading bit of a place's largest term
SPARSEST, SMALL = 16, 1 << 20  # places for each write, unless there are few in all


def repeatable(kernel: Kernel, sizes: Sizes) -> list[Kernel]:
    """Kernels that do the work of one, and give the same bits each time."""
    match without_broadcasts(kernel).scatters:
        case [Scatter(over=(_, *_), combine="add") as scatter] if scatter.dtype.is_floating_point:
            rewrite = _in_fixed_point
        case [Scatter(over=(_, *_), combine=None) as scatter] if scatter.value.axes:
            rewrite = _by_last_write
        case _:
            return [kernel]
    places, writes = product(scatter.buffer.shape), volume(scatter.axes)
    if sizes.hint(places) > max(SMALL, SPARSEST * sizes.hint(writes)):
        raise Refusal("eager is faster at a repeatable scatter that reaches so few places")
    if not sizes.at_most(volume(scatter.over), MOST_TERMS):
        raise Refusal(f"a repeatable scatter takes at most {MOST_TERMS:,} writes for a place")
    return [insert_broadcasts(each) for each in rewrite(kernel, scatter)]


def _by_last_write(kernel: Kernel, scatter: Scatter) -> list[Kernel]:
    number = Term((Iota(Index.flat(scatter.over)),))
    last = _beside(scatter, number, "maximum", -1)
    wins = _load(last.buffer, scatter.index).apply("eq", number)
    wins = wins & Term((scatter.when,)) if scatter.when else wins
    return [replace(kernel, stores=(x,)) for x in (last, replace(scatter, when=wins.values[0]))]


def _in_fixed_point(kernel: Kernel, scatter: Scatter) -> list[Kernel]:
    """Where a term is infinite, the sum counts infinities instead, each sign in bits of its own."""
    if scatter.dtype != torch.float32:
        raise Refusal("a repeatable sum in fixed point has too few digits for float64")
    term = Term((scatter.value,))
    peaks = _beside(scatter, term.apply("abs"), "maximum", 0.0)
    peak = _load(peaks.buffer, scatter.index)
    scaled = _to((_to(term, torch.float64) / _unit(peak)).apply("round"), torch.int64)
    rising, falling = (_to(term.apply("eq", x), torch.int64) for x in (math.inf, -math.inf))
    fixed = (peak < math.inf).apply("where", scaled, rising + falling * UNITS)
    sums = _beside(scatter, fixed, "add", 0)
    first, second = (replace(kernel, stores=(each,)) for each in (peaks, sums))
    return [first, second, _from_fixed_point(kernel, scatter, peaks.buffer, sums.buffer)]


def _from_fixed_point(kernel: Kernel, scatter: Scatter, peaks: Buffer, sums: Buffer) -> Kernel:
    buffer = scatter.buffer
    axes = tuple(Axis(size, f"r{i}") for i, size in enumerate(buffer.shape))
    place = Index.offset(map(Index.of, axes), buffer.strides)
    peak, total = _load(peaks, place), _load(sums, place)
    has_rising, has_falling = (total & UNITS - 1) > 0, total > UNITS - 1
    beyond = has_falling.apply("where", has_rising.apply("where", math.nan, -peak), peak)
    finite = _to(_to(total, torch.float64) * _unit(peak), torch.float32)
    added = (peak < math.inf).apply("where", finite, beyond)
    if scatter.start is None:
        store: Store = Scatter(buffer, place, (added + _load(buffer, place)).values[0])
    else:
        store = Store(buffer, place, (added + scatter.start).values[0])
    return Kernel((store,), place.axes, kernel.origins)


def _unit(peak: Term) -> Term:
    """A power of two, so that scaling is exact. Rump's formula finds a number's leading bit."""
    large = _to(peak, torch.float64).apply("maximum", 2.0**-149) * (2.0**52 + 1)
    return (large - large * (1 - 2.0**-53)) / UNITS


def _beside(scatter: Scatter, value: Term, combine: str, start: float) -> Scatter:
    """A scatter to the same places of a new buffer."""
    buffer = Buffer(value.dtype, scatter.buffer.shape, scatter.buffer.strides)
    return replace(scatter, buffer=buffer, value=value.values[0], combine=combine, start=start)


def _load(buffer: Buffer, index: Index) -> Term:
    return Term((Load(buffer, index),))


def _to(term: Term, dtype: torch.dtype) -> Term:
    return Term((cast(term.values[0], dtype),))
