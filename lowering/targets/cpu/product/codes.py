"""Sums over short codes: distances between strings of bits, and scans of tables."""

from dataclasses import replace

import torch

from lowering.ir import (
    SUM,
    Axes,
    Axis,
    Buffer,
    Cast,
    Const,
    Gather,
    Index,
    InRange,
    Iota,
    Kernel,
    Load,
    Map,
    Positions,
    Reduce,
    Scan,
    Stage,
    TopK,
    Value,
    volume,
    walk,
    without,
)
from lowering.ir.dtypes import SMALL_INTEGERS
from lowering.ir.rewrite import Rewriter
from lowering.sizes import Sizes, exact_quotient, is_static, product
from lowering.targets.cpu.product.kinds import BitCount, TableScan

MOST_NARROW_TERMS = 1 << 15  # of 16 bits each, whose sum fits in 32. Counts stay exact as floats.
MOST_ENTRIES = 256  # of a table, which is too few for a split ever to cut through them
MOST_TABULATED = 1 << 16  # entries for each query, which have to stay in the cache
LEAST_USES = 8  # of each entry of a table, which then pay for making it
FEWEST_TABLES = 2
_BITWISE = ("and", "or", "xor", "not")


def settle_codes(kernel: Kernel, sizes: Sizes) -> Kernel:
    """Small sums are made and ranked in int32, since int64 would halve the lanes."""

    def change(_: Value, value: Value) -> Value:
        match value:
            case Reduce(over, term, reducer) if reducer is SUM:
                return _sum(over, term, sizes, views) or value
            case Reduce(value=Cast(Stage() as sums)) | TopK(value=Cast(Stage() as sums)):
                if (sums.dtype, value.dtype) == (torch.int32, torch.int64):
                    return Cast(rewrite.intern(replace(value, value=sums)), value.dtype)
            case Positions(Cast(TopK() as topk)):
                return Positions(topk)
            case Gather(Cast(source, dtype), over, index):
                return Cast(Gather(source, over, index), dtype)
        return value

    if not any(_counts(x) or (isinstance(x, Load) and x.index.lookups) for x in kernel.values):
        return kernel
    views: dict[Buffer, Buffer] = {}
    rewrite = Rewriter(change=change)
    return replace(kernel, stores=tuple(map(rewrite, kernel.stores)))


def _sum(over: Axes, term: Value, sizes: Sizes, views: dict[Buffer, Buffer]) -> Value | None:
    if any(isinstance(value, Stage | Scan) for value in walk([term])):
        return None
    narrow = _uncast(term)
    is_small_integer = narrow.dtype in SMALL_INTEGERS and not term.dtype.is_floating_point
    if not (_counts(narrow) or is_small_integer):
        return _table_scan(over, term, sizes)
    if not sizes.at_most(volume(over), MOST_NARROW_TERMS):
        return None
    if _counts(narrow):
        total = _bit_count(over, narrow.operands[0], views)
    else:
        total = _table_scan(over, Cast(narrow, torch.int32), sizes)
    return total and (total if total.dtype == term.dtype else Cast(total, term.dtype))


def _counts(value: Value) -> bool:
    return isinstance(value, Map) and value.op == "popcount"


def _uncast(term: Value) -> Value:
    """Before the casts that lose nothing of it."""
    source, is_widened = term, True
    while isinstance(source, Cast) and source.dtype != torch.bool:
        if _counts(source.value):  # which every type holds
            return source.value
        is_widened &= torch.promote_types(source.dtype, source.value.dtype) == source.dtype
        term, source = source.value if is_widened else term, source.value
    return term


def _bit_count(over: Axes, bits: Value, views: dict[Buffer, Buffer]) -> Value | None:
    if in_words := _in_words(over, bits, views):
        over, bits = in_words
    if bits.dtype != torch.int32:
        return None
    match bits:
        case Map("and" | "or" | "xor" as op, (left, right)) if _is_outer(over, left, right):
            return BitCount(over, left, right, op=op)
    return Reduce(over, Map("popcount", (bits,)), SUM)


def _is_outer(over: Axes, left: Value, right: Value) -> bool:
    shares_depth = all(axis in x.axes for axis in over for x in (left, right))
    return shares_depth and bool(without(left.axes, right.axes) and without(right.axes, left.axes))


def _in_words(over: Axes, bits: Value, views: dict[Buffer, Buffer]) -> tuple[Axes, Value] | None:
    """The same bits, 32 at a time, if they come straight from memory that can be read so."""
    size = bits.dtype.itemsize
    match bits:
        case Map("and", (source, Const(0xFF | 0xFFFF | 0xFFFFFFFF as mask))) if mask > 0:
            bits, size = source, int(mask).bit_length() // 8
    values = walk([bits], stop=lambda value: isinstance(value, Load))
    loads = [value for value in values if isinstance(value, Load)]
    if not all(_is_bitwise(value, size) for value in values):
        return None
    for axis in over:
        length = exact_quotient(product((axis.size, size)), 4)
        if length is None or any(load.index.stride(axis) != 1 for load in loads):
            continue
        words = Axis(length)
        made: dict[Value, Value] = {
            load: word for load in loads if (word := _word(load, axis, words, views))
        }
        if len(made) == len(loads) and length != 1:
            for value in values:
                if isinstance(value, Cast):
                    made[value] = made[value.value]
                elif isinstance(value, Map):
                    made[value] = value.map_parts(made.__getitem__)
            return tuple(words if each is axis else each for each in over), made[bits]
    return None


def _is_bitwise(value: Value, size: int) -> bool:
    """Whether it treats each bit of the low `size` bytes alike, and keeps them all."""
    if value.dtype.is_floating_point or value.dtype == torch.bool:
        return False
    if isinstance(value, Load):
        return value.dtype.itemsize == size
    is_kept = isinstance(value, Cast) and value.dtype.itemsize >= size
    return is_kept or (isinstance(value, Map) and value.op in _BITWISE)


def _word(load: Load, axis: Axis, words: Axis, views: dict[Buffer, Buffer]) -> Load | None:
    buffer, size = load.buffer, load.dtype.itemsize
    terms = {x: stride for x, stride in load.index.terms.items() if x is not axis}
    steps = {x: exact_quotient(product((stride, size)), 4) for x, stride in terms.items()}
    start = exact_quotient(product((load.index.constant, size)), 4)
    if start is None or None in steps.values() or any(axis in x.axes for x in load.index.lookups):
        return None
    view = views.setdefault(buffer, replace(buffer, dtype=torch.int32, base=buffer))
    return Load(view, Index({**steps, words: 1}, start))


def _table_scan(over: Axes, term: Value, sizes: Sizes) -> TableScan | None:
    """A term that sees a row only through one byte is worked out once for each value of that."""
    lookups = (x for value in walk([term]) if isinstance(value, Load) for x in value.index.lookups)
    for code in reversed(walk(lookups)):
        count, tables = _entries(code), without(term.axes, code.axes)
        if not (count and tables and set(over) <= set(code.axes)):
            continue
        rest = walk([term], stop={code}.__contains__)
        seen = {a for x in rest if x is not code for index in x.indices for a in index.strides}
        rows = without(code.axes, (*over, *seen))
        is_checked = any(isinstance(x, InRange) and x is not code for x in rest)
        if not rows or is_checked or sizes.hint(volume(rows)) < LEAST_USES * count:
            continue
        fits = count * sizes.hint(volume(over)) <= MOST_TABULATED
        if fits and sizes.hint(volume(tables)) >= FEWEST_TABLES:
            entries = Axis(count)
            codes = Cast(_as_byte(code), term.dtype)
            return TableScan((*over, entries), _tabulated(term, code, entries), codes)
    return None


def _entries(code: Value) -> int:
    """How many values it can have, counting from 0, if they are few."""
    if isinstance(code, InRange) and is_static(code.size) and 1 < code.size <= MOST_ENTRIES:
        return int(code.size)
    is_integer = not code.dtype.is_floating_point and code.dtype != torch.bool
    return MOST_ENTRIES if is_integer and _uncast(code).dtype == torch.uint8 else 0


def _as_byte(code: Value) -> Value:
    source = _uncast(code)
    return source if source.dtype == torch.uint8 else Cast(code, torch.uint8)


def _tabulated(term: Value, code: Value, entries: Axis) -> Value:
    number = Iota(Index.of(entries))

    def change(old: Value, new: Value) -> Value:
        if old is code:
            return number if code.dtype == number.dtype else Cast(number, code.dtype)
        if isinstance(new, Load) and (stride := new.index.lookups.get(number)):
            return Load(new.buffer, new.index + Index({number: -stride, entries: stride}))
        return new

    return Rewriter(change=change)(term)
