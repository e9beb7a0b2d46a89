"""The methods of selection that keep the best so far, on [rows, width] blocks of pairs."""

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
