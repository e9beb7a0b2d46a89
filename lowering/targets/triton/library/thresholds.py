"""The methods of selection that find the k-th key first, on one row of pairs.

That key lies in a bucket [low, high], which narrows until few enough pairs are in it or above it.
"""

import triton
import triton.language as tl

from lowering.targets.triton.library.pairs import only


@triton.jit
def in_bucket(keys, tags, low, high):
    return (keys >= low) & (keys <= high) & (tags != 0x7FFFFFFF)


@triton.jit
def digits_of(keys, low, shift, BINS: tl.constexpr):
    return ((keys - low) >> shift).to(tl.int32) & (BINS - 1)


@triton.jit
def count_digits(keys, tags, low, high, shift, BINS: tl.constexpr):
    keys, tags = tl.reshape(keys, [keys.shape[1]]), tl.reshape(tags, [tags.shape[1]])
    digits = digits_of(keys, low, shift, BINS)
    return tl.histogram(digits, BINS, mask=in_bucket(keys, tags, low, high))


@triton.jit
def narrow_bucket(counts, low, shift, above, k):
    """The bucket of the digit that the k-th key has, and the pairs above it and inside it."""
    digits = tl.arange(0, 256)
    from_here_up = above + tl.sum(counts, 0) - tl.cumsum(counts, 0) + counts
    digit = tl.max(tl.where(from_here_up >= k, digits, 0), 0)
    low += digit.to(low.dtype) << shift
    high = low + ((tl.full([], 1, low.dtype) << shift) - 1)
    above += tl.sum(tl.where(digits > digit, counts, 0), 0)
    return low, high, above, tl.sum(tl.where(digits == digit, counts, 0), 0)


@triton.jit
def best_in_row_order(slots, keys, tags, k, most, SLOTS: tl.constexpr):
    """From k to `most` pairs, which include the best k. The bucket is halved at each step."""
    heads = tl.max(tl.reshape(keys, [keys.numel // SLOTS, SLOTS]), 0)  # these are k or more
    low, high = tl.min(heads, 0), tl.max(heads, 0)
    reached, above = tl.full([], keys.numel, tl.int32), 0
    while (reached > most) & (low < high):
        middle = (low | high) - ((low ^ high) >> 1)  # their mean, rounded up, with no overflow
        count = tl.sum(tl.sum((keys >= middle).to(tl.int32), 1), 0)
        if count >= k:
            low, reached = middle, count
        else:
            high, above = middle - 1, count
    _, inside = collect(slots, keys, tags, low, high, most - above, 0, 0, SLOTS)
    return collected(slots, above + inside, SLOTS)


@triton.jit
def collect(slots, keys, tags, low, high, room, above_seen, inside_seen, SLOTS: tl.constexpr):
    """Stores, in order, the pairs above the bucket and the first `room` of those inside it."""
    keys, tags = tl.reshape(keys, [keys.shape[1]]), tl.reshape(tags, [tags.shape[1]])
    is_above, is_inside = keys > high, in_bucket(keys, tags, low, high)
    both = tl.where(is_above, 1, is_inside.to(tl.int32) << 16)  # two counts in one scan
    before, total = tl.cumsum(both, 0) - both, tl.sum(both, 0)
    inside_before = inside_seen + (before >> 16)
    slot = above_seen + (before & 0xFFFF) + tl.minimum(inside_before, room)
    slot = tl.where(is_above | (is_inside & (inside_before < room)), slot, -1)
    tl.store(slots + slot, keys, slot >= 0)
    tl.store(slots + SLOTS + slot, tags, slot >= 0)
    return above_seen + (total & 0xFFFF), inside_seen + (total >> 16)


@triton.jit
def collected(slots, count, SLOTS: tl.constexpr):
    tl.debug_barrier()  # each thread reads what others stored
    slot = tl.arange(0, SLOTS)[None, :]
    keys = tl.load(slots + slot, slot < count)
    tags = tl.load(slots + SLOTS + slot, slot < count).to(tl.int32)
    return only(slot < count, keys, tags)
