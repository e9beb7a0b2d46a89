"""The first pair, in the order of a sort, at which a running sum of weights exceeds a budget."""

import triton
import triton.language as tl

from lowering.targets.triton.library.thresholds import collected, digits_of, in_bucket


@triton.jit
def exceeds(total, budget):
    return total.to(budget.dtype) > budget


@triton.jit
def mass_of(mask, weights):
    return tl.sum(tl.where(mask, weights, 0), 1, keep_dims=True)


@triton.jit
def cut_off(keys, tags, weights, above, budget):
    """In rows that are held whole. Where no sum exceeds the budget, it is their last pair."""
    BITS: tl.constexpr = keys.dtype.primitive_bitwidth
    key = tl.full([keys.shape[0], 1], keys.dtype.get_int_min_value(), keys.dtype)
    for bit in range(BITS):
        higher = key + (tl.full([], 1, keys.dtype) << (BITS - 1 - bit))
        key = tl.where(exceeds(above + mass_of(keys >= higher, weights), budget), higher, key)
    exists = tags != tags.dtype.get_int_max_value()
    lowest = tl.where(exists, keys, keys.dtype.get_int_max_value())
    key = tl.maximum(key, tl.min(lowest, 1, keep_dims=True))
    ties, above = exists & (keys == key), above + mass_of(keys > key, weights)
    first, last = among_ties(ties, tags, weights, above, budget)
    return key, tl.minimum(first, last)


@triton.jit
def among_ties(ties, tags, weights, above, budget):
    """The first tag that exceeds the budget, and the last one, for when rounding leaves none."""
    has_passed = ties & exceeds(above + tl.cumsum(tl.where(ties, weights, 0), 1), budget)
    first = tl.min(tl.where(has_passed, tags, tags.dtype.get_int_max_value()), 1, keep_dims=True)
    return first, tl.max(tl.where(ties, tags, -1), 1, keep_dims=True)


@triton.jit
def weigh_digits(keys, tags, weights, low, high, shift, BINS: tl.constexpr, THREADS: tl.constexpr):
    """The mass of each digit in the runs that each thread loaded, so none waits for another."""
    RUN: tl.constexpr = min(4, keys.numel // THREADS)
    digits = tl.where(in_bucket(keys, tags, low, high), digits_of(keys, low, shift, BINS), -1)
    digits = tl.reshape(digits, [1, keys.numel // (THREADS * RUN), THREADS, RUN])
    is_own = digits == tl.arange(0, BINS)[:, None, None, None]
    return tl.sum(tl.sum(tl.where(is_own, tl.reshape(weights, digits.shape), 0), 3), 1)


@triton.jit
def narrow_by_mass(masses, counts, low, shift, above, budget):
    """The bucket of the digit that exceeds the budget, or else of the lowest that is in use."""
    digits = tl.arange(0, counts.numel)
    through = above + tl.cumsum(masses, 0, reverse=True)
    digit = tl.max(tl.where(exceeds(through, budget) & (counts > 0), digits, -1), 0)
    digit = tl.maximum(digit, tl.min(tl.where(counts > 0, digits, counts.numel - 1), 0))
    low += digit.to(low.dtype) << shift
    high = low + ((tl.full([], 1, low.dtype) << shift) - 1)
    above += tl.sum(tl.where(digits > digit, masses, 0), 0)
    return low, high, above, tl.sum(tl.where(digits == digit, counts, 0), 0)


@triton.jit
def weight_slots(slots, TYPE: tl.constexpr, SLOTS: tl.constexpr):
    return (slots + 2 * SLOTS).to(tl.pointer_type(TYPE))


@triton.jit
def collect_weighed(slots, is_inside, keys, tags, weights, seen, SLOTS: tl.constexpr):
    slot = seen + tl.cumsum(is_inside.to(tl.int32), 1) - 1
    tl.store(slots + slot, keys, is_inside)
    tl.store(slots + SLOTS + slot, tags, is_inside)
    tl.store(weight_slots(slots, weights.dtype, SLOTS) + slot, weights, is_inside)
    return seen + tl.sum(is_inside.to(tl.int32))


@triton.jit
def cut_off_collected(slots, count, above, budget, SLOTS: tl.constexpr):
    keys, tags = collected(slots, count, SLOTS)
    slot = tl.arange(0, SLOTS)[None, :]
    weights = tl.load(weight_slots(slots, above.dtype, SLOTS) + slot, slot < count, other=0)
    return cut_off(keys, tags, weights, above, budget)
