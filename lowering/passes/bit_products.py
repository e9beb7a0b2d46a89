"""Distances between strings of bits, as products of the bits themselves.

Counting takes several instructions for each pair of rows. Unpacking takes a few for each row, and
leaves the pairs to a matrix unit.
"""

from dataclasses import replace

import torch

from lowering.ir import (
    SUM,
    Axes,
    Axis,
    Cast,
    Const,
    Dot,
    Index,
    Iota,
    Kernel,
    Map,
    Reduce,
    Value,
    stages_used,
    volume,
    without,
)
from lowering.ir.rewrite import Rewriter
from lowering.sizes import Sizes

FEWEST_ROWS = 4  # on each side, which then share what is unpacked of the other
_WORD = 32


def with_bit_products(kernel: Kernel, sizes: Sizes) -> Kernel:
    def change(_: Value, value: Value) -> Value:
        if isinstance(value, Reduce) and value.reducer is SUM:
            return _as_product(value, sizes) or value
        return value

    if kernel.dots or not any(isinstance(x, Map) and x.op == "popcount" for x in kernel.values):
        return kernel
    return replace(kernel, stores=tuple(map(Rewriter(change=change), kernel.stores)))


def _as_product(total: Reduce, sizes: Sizes) -> Value | None:
    count = total.value
    while isinstance(count, Cast) and count.dtype != torch.bool:  # every other type holds it
        count = count.value
    if not (isinstance(count, Map) and count.op == "popcount") or stages_used([count]):
        return None
    pair, width = _counted_bits(count.args[0])
    if not (isinstance(pair, Map) and pair.op in ("and", "or", "xor")):
        return None
    for own, other in (pair.args, pair.args[::-1]):
        rows = sizes.hint(volume(without(own.axes, other.axes)))
        if rows < FEWEST_ROWS or without(total.over, own.axes):
            return None
    if width == 1 or (width > _WORD and width != 2 * _WORD):
        return None
    places = (Axis(2), Axis(_WORD)) if width > _WORD else (Axis(width),)
    over, bits = (*total.over, *places), [_unpacked(x, places) for x in pair.args]

    def product(scale: int, shift: int) -> Dot:
        left, right = (
            Cast(_apply("add", _apply("mul", x, scale), shift), torch.int8) for x in bits
        )
        return Dot(over, left, right)

    # An `or` lacks the bits that both lack. With signs for bits, those that differ give -1.
    found: Value = product(*{"and": (1, 0), "or": (-1, 1), "xor": (-2, 1)}[pair.op])
    if pair.op != "and":
        found = Map("sub", (Const(sizes.fix(volume(over)), torch.int32), found))
    found = _apply("shr", found, 1) if pair.op == "xor" else found
    return found if found.dtype == total.dtype else Cast(found, total.dtype)


def _counted_bits(word: Value) -> tuple[Value, int]:
    """A value, and how many of its low bits make up all that is set in the word."""
    width = 8 * word.dtype.itemsize
    while True:
        match word:
            case Map("and", (source, Const(mask))) if mask > 0 and not int(mask) & int(mask + 1):
                word, width = source, min(width, int(mask).bit_length())
            case Cast(source) if source.dtype == torch.uint8:
                word, width = source, min(width, 8)
            case Cast(source) if _holds(source.dtype, width):
                word = source
            case _:
                return word, width


def _holds(dtype: torch.dtype, width: int) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool and 8 * dtype.itemsize >= width


def _unpacked(code: Value, places: Axes) -> Value:
    word = code if code.dtype == torch.int32 else Cast(code, torch.int32)
    if len(places) > 1:
        is_upper = _apply("ne", Iota(Index.of(places[0])), 0)
        word = Map("where", (is_upper, Cast(_apply("shr", code, _WORD), torch.int32), word))
    return _apply("and", Map("shr", (word, Cast(Iota(Index.of(places[-1])), torch.int32))), 1)


def _apply(op: str, x: Value, number: int) -> Value:
    is_idle = (op, number) in (("mul", 1), ("add", 0))
    return x if is_idle else Map(op, (x, Const(number, x.dtype)))
