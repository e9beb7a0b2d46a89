"""The methods of selection, on [rows, width] blocks of pairs."""

import triton
import triton.language as tl

from lowering.targets.triton.library.pairs import first_pair, no_pairs, only, precedes


@triton.jit
def select_by_rounds(keys, tags, k, SLOTS: tl.constexpr):
    best_keys, best_tags = no_pairs(keys.shape[0], SLOTS, keys.dtype, tags.dtype)
    slot = tl.arange(0, SLOTS)[None, :]
    for rank in range(k):
        key, tag = first_pair(keys, tags)
        best_keys = tl.where(slot == rank, key, best_keys)
        best_tags = tl.where(slot == rank, tag, best_tags)
        keys, tags = only(tags != tag, keys, tags)
    return best_keys, best_tags


@triton.jit
def merge_survivors(best, packed, k):
    """Merges into the sorted `best` what beats its k-th, one candidate from each lane at a time.

    A lane is every run of four that one thread loaded, so finding its best needs no other thread.
    """
    ROWS: tl.constexpr = best.shape[0]
    LANES: tl.constexpr = best.shape[1]
    RUN: tl.constexpr = 4 if packed.shape[1] >= 4 * LANES else 1
    lanes = tl.reshape(packed, [ROWS, packed.shape[1] // (LANES * RUN), LANES, RUN])
    heads = tl.max(tl.max(lanes, 3), 1)
    while any_beats_kth(heads, best, k):
        best = tl.bitonic_merge(tl.maximum(best, tl.sort(heads)), descending=True)
        rest = tl.where(lanes < heads[:, None, :, None], lanes, -(1 << 63))
        heads = tl.max(tl.max(rest, 3), 1)
    return best


@triton.jit
def any_beats_kth(heads, best, k):
    is_kth = tl.arange(0, best.shape[1])[None, :] == k - 1
    kth = tl.max(tl.where(is_kth, best, -(1 << 63)), 1, keep_dims=True)
    return tl.max(tl.max((heads > kth).to(tl.int32), 1), 0) > 0


@triton.jit
def insert_survivors(best_keys, best_tags, keys, tags, k):
    """While a row's best pair beats the last of its k slots, it takes that slot."""
    in_use = tl.arange(0, best_keys.shape[1])[None, :] < k
    key, tag = first_pair(keys, tags)
    last_key, last_tag = last_pair(best_keys, best_tags, in_use)
    wins = precedes(key, tag, last_key, last_tag)
    while tl.max(tl.max(wins.to(tl.int32), 1), 0) > 0:
        replaced = wins & (best_tags == last_tag)
        best_keys = tl.where(replaced, key, best_keys)
        best_tags = tl.where(replaced, tag, best_tags)
        keys, tags = only(tags != tag, keys, tags)
        key, tag = first_pair(keys, tags)
        last_key, last_tag = last_pair(best_keys, best_tags, in_use)
        wins = precedes(key, tag, last_key, last_tag)
    return best_keys, best_tags


@triton.jit
def last_pair(keys, tags, in_use):
    key = tl.min(tl.where(in_use, keys, keys.dtype.get_int_max_value()), 1, keep_dims=True)
    return key, tl.max(tl.where(in_use & (keys == key), tags, -1), 1, keep_dims=True)


@triton.jit
def in_bucket(keys, tags, low, high):
    return (keys >= low) & (keys <= high) & (tags != 0x7FFFFFFF)


@triton.jit
def count_digits(keys, tags, low, high, shift):
    keys, tags = tl.reshape(keys, [keys.shape[1]]), tl.reshape(tags, [tags.shape[1]])
    digits = ((keys - low) >> shift).to(tl.int32) & 255
    return tl.histogram(digits, 256, mask=in_bucket(keys, tags, low, high))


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
def collect(slots, keys, tags, low, high, above, above_seen, inside_seen, SLOTS: tl.constexpr):
    """Stores the pairs above the bucket, and after them the first of those inside it."""
    keys, tags = tl.reshape(keys, [keys.shape[1]]), tl.reshape(tags, [tags.shape[1]])
    is_above, is_inside = keys > high, in_bucket(keys, tags, low, high)
    both = is_above.to(tl.int32) + (is_inside.to(tl.int32) << 16)  # two counts in one scan
    before, total = tl.cumsum(both, 0) - both, tl.sum(both, 0)
    slot = tl.where(is_above, above_seen + (before & 0xFFFF), above + inside_seen + (before >> 16))
    is_kept = is_above | (is_inside & (slot < SLOTS))
    tl.store(slots + slot, keys, is_kept)
    tl.store(slots + SLOTS + slot, tags, is_kept)
    return above_seen + (total & 0xFFFF), inside_seen + (total >> 16)


@triton.jit
def sort_collected(slots, count, SLOTS: tl.constexpr):
    """A bitonic sort. It is a loop: unrolled, it would take many seconds to compile."""
    tl.debug_barrier()  # each thread reads what others stored
    slot = tl.arange(0, SLOTS)
    keys = tl.load(slots + slot, slot < count)
    tags = tl.load(slots + SLOTS + slot, slot < count).to(tl.int32)
    keys, tags = only(slot < count, keys, tags)
    run = 2
    while run <= SLOTS:
        gap = run // 2
        while gap > 0:
            other_keys, other_tags = tl.gather(keys, slot ^ gap, 0), tl.gather(tags, slot ^ gap, 0)
            wants_earlier = ((slot & gap) == 0) == ((slot & run) == 0)
            stays = precedes(keys, tags, other_keys, other_tags) == wants_earlier
            keys, tags = tl.where(stays, keys, other_keys), tl.where(stays, tags, other_tags)
            gap //= 2
        run *= 2
    return keys[None, :], tags[None, :]
