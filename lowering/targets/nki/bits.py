"""Shifts, population counts and long products of integers that are held as limbs."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from itertools import product

import torch

from lowering.ir import Const, Value
from lowering.targets.nki.integers import BASE, EXACT, Integers, Limbs

LIMB_BITS = 16


def shift(i: Integers, op: str, x: Limbs, places: Limbs, dtype: torch.dtype) -> Limbs:
    """`shl` or `shr`. An amount that varies is applied one binary digit at a time."""

    def by(x: Limbs, count: int) -> Limbs:
        return i.wrap(_left(i, x, count), dtype) if op == "shl" else _right(i, x, count)

    if isinstance(places[0], Const):
        return by(x, int(places[0].number))
    most = min(i.span(places)[1], 8 * dtype.itemsize - 1)
    amount = places[0]  # any higher limb is zero
    if op == "shr" and len(x) == 1 and i.span(x)[0] >= 0 and most < 32:
        return (_logical_right(i, x[0], amount),)
    for digit in range(most.bit_length()):
        is_set = i.compare("not_equal", _masked(i, amount, 2**digit), i.constant(0))
        x = i.where(is_set, by(x, 2**digit), x)
    return x


def field(i: Integers, x: Limbs, places: Limbs, mask: int) -> Limbs | None:
    """`x >> places & mask` on the whole word, if no copy of the sign can reach the mask."""
    is_word = len(x) == 2 and i.fits(x, torch.int32)
    if not (is_word and 0 <= mask < BASE and mask.bit_length() + i.span(places)[1] <= 32):
        return None
    word, amount = i.pack(x, torch.int32), i.word(places[0])
    shifted = i.f.apply("right_shift", word, amount, dtype=torch.int32)
    masked = i.f.apply("bitwise_and", shifted, i.word(i.f.value(mask)), dtype=torch.int32)
    return (i.f.bounded(masked, 0, mask),)


def popcount(i: Integers, x: Limbs, dtype: torch.dtype) -> Limbs:
    if i.span(x)[0] < 0:
        *lower, top = i.resized(x, dtype.itemsize // 2)
        x = (*lower, *_masked(i, top, BASE - 1))
    return (_sum(i, (_ones(i, limb) for limb in x)),)


def multiply(i: Integers, x: Limbs, y: Limbs, dtype: torch.dtype) -> Limbs:
    """Long multiplication, since float32 holds the product of a limb and a byte but no more."""
    (larger, x), (smaller, y) = sorted(
        ((max(map(abs, i.span(each))), each) for each in (x, y)), key=lambda pair: -pair[0]
    )
    if smaller < 2**8 or smaller * larger < EXACT or not i.fits(x, torch.int32):
        return i.wrap(i.arithmetic("multiply", x, y), dtype)
    digits = [
        d for limb in i.resized(y, 2) for d in (*_masked(i, limb, 255), _quotient(i, limb, 8))
    ]
    columns: dict[int, list[Value]] = defaultdict(list)
    for (row, limb), (place, digit) in product(enumerate(i.resized(x, 2)), enumerate(digits)):
        term, column = i.f.apply("multiply", limb, digit), row + place // 2
        if i.span((term,)) != (0, 0):
            width = 8 if place % 2 else LIMB_BITS
            (low,) = _masked(i, term, 2**width - 1)
            columns[column].append(i.f.apply("multiply", low, 2**8) if place % 2 else low)
            columns[column + 1].append(_quotient(i, term, width))
    count = min(max(columns) + 1, dtype.itemsize // 2)
    sums = [_sum(i, columns[column] or i.constant(0)) for column in range(count)]
    return i.wrap(i.carry(sums), dtype)


def _sum(i: Integers, terms: Iterable[Value]) -> Value:
    return reduce(lambda a, b: i.f.apply("add", a, b), terms)


def _ones(i: Integers, limb: Value) -> Value:
    """Adds up neighbouring fields of twice the width each time."""
    length, width = i.span((limb,))[1].bit_length(), 1
    while width < length:
        mask = sum((2**width - 1) << start for start in range(0, length, 2 * width))
        (upper,) = _right(i, (limb,), width)
        limb = i.f.apply("add", *_masked(i, limb, mask), *_masked(i, upper, mask))
        width *= 2
    return i.f.bounded(limb, 0, length)


def _left(i: Integers, x: Limbs, places: int) -> Limbs:
    if len(x) == 1 and max(map(abs, i.span(x))) << places < EXACT:
        return (i.f.apply("multiply", x[0], 2**places),)
    zeros = -(-places // LIMB_BITS)
    return _right(i, (*i.constant(0) * zeros, *x), zeros * LIMB_BITS - places)


def _right(i: Integers, x: Limbs, places: int) -> Limbs:
    dropped = min(places // LIMB_BITS, len(x) - 1)
    x, places = x[dropped:], places - dropped * LIMB_BITS
    if places == 0:
        return x
    limbs = [_quotient(i, limb, places) for limb in x]
    for number, above in enumerate(x[1:]):
        (rest,) = _masked(i, above, 2**places - 1)
        carried = i.f.apply("multiply", rest, 2 ** (LIMB_BITS - places))
        limbs[number] = i.f.apply("add", limbs[number], carried)
    return tuple(limbs)


def _quotient(i: Integers, limb: Value, places: int) -> Value:
    """The chip's shift is logical, so a limb that may be negative is divided."""
    low, high = i.span((limb,))
    if low < 0 or low >> places == high >> places:
        return i.divide(limb, 2 ** min(places, EXACT.bit_length()))[0]
    shifted = _logical_right(i, limb, i.f.value(places))
    return i.f.bounded(shifted, low >> places, high >> places)


def _logical_right(i: Integers, limb: Value, places: Value) -> Value:
    shifted = i.f.apply("right_shift", i.word(limb), i.word(places), dtype=torch.int32)
    return i.f.bounded(shifted, 0, i.span((limb,))[1])


def _masked(i: Integers, limb: Value, mask: int) -> Limbs:
    if isinstance(limb, Const):
        return i.constant(int(limb.number) & mask)
    return i.bitwise("bitwise_and", (limb,), i.constant(mask))
