"""The order of a topk, as pairs of integers: by falling key, and then by rising tag.

A tag holds the position, so no two pairs of a row are equal. The lowest key with the highest tag is
padding, which comes after every element.
"""

import triton
import triton.language as tl


@triton.jit
def float_pairs(x, position, LARGEST: tl.constexpr, NAN_FIRST: tl.constexpr):
    """Integer keys in the order of the floats. Both zeros get key 0, so tags carry the sign."""
    bits = x.to(tl.int32 if x.dtype == tl.float32 else tl.int64, bitcast=True)
    HIGHEST: tl.constexpr = bits.dtype.get_int_max_value()
    is_negative = bits < 0
    keys = tl.where(is_negative == LARGEST, -(bits & HIGHEST), bits & HIGHEST)
    keys = tl.where(x == x, keys, HIGHEST if NAN_FIRST else -HIGHEST)
    return keys, position * 2 + is_negative.to(tl.int32)


@triton.jit
def float_values(keys, tags, TYPE: tl.constexpr):
    sign = tags.to(keys.dtype) << (TYPE.primitive_bitwidth - 1)
    return (tl.abs(keys) | sign).to(TYPE, bitcast=True)


@triton.jit
def only(mask, keys, tags):
    """Pairs outside the mask become padding."""
    keys = tl.where(mask, keys, keys.dtype.get_int_min_value())
    return keys, tl.where(mask, tags, tags.dtype.get_int_max_value())


@triton.jit
def no_pairs(ROWS: tl.constexpr, SLOTS: tl.constexpr, KEY: tl.constexpr, TAG: tl.constexpr):
    """Empty slots. They come after every element and before padding, and their tags differ."""
    keys = tl.full([ROWS, SLOTS], KEY.get_int_min_value(), KEY)
    return keys, tl.full([ROWS, SLOTS], TAG.get_int_max_value() - 1, TAG) - tl.arange(0, SLOTS)


@triton.jit
def precedes(keys, tags, other_keys, other_tags):
    return (keys > other_keys) | ((keys == other_keys) & (tags < other_tags))


@triton.jit
def earlier(keys, tags, other_keys, other_tags):
    stays = precedes(keys, tags, other_keys, other_tags)
    return tl.where(stays, keys, other_keys), tl.where(stays, tags, other_tags)


@triton.jit
def first_pair(keys, tags):
    """Two reductions of int32 are one instruction each on a warp; one of int64 is ten shuffles."""
    key = tl.max(keys, 1, keep_dims=True)
    tied = tl.where(keys == key, tags, tags.dtype.get_int_max_value())
    return key, tl.min(tied, 1, keep_dims=True)


@triton.jit
def pack(keys, tags):
    """One int64 for each pair, of which the largest comes first."""
    return (keys.to(tl.int64) << 32) | (tags ^ 0x7FFFFFFF).to(tl.uint32).to(tl.int64)


@triton.jit
def unpack(packed):
    return (packed >> 32).to(tl.int32), packed.to(tl.int32) ^ 0x7FFFFFFF
