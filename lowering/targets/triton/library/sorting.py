"""Bitonic sorts of one row. They are loops: unrolled, they would take many seconds to compile.

Each step compares the places that differ in one bit. `sort_by_windows` deals a row out so that a
thread holds all the places that differ in a *window* of bits, the lowest of which is `gap`. Threads
then exchange their values once for each window, and not once for each step.
"""

import triton
import triton.language as tl

from lowering.targets.triton.library.pairs import pack, precedes, unpack


@triton.jit
def sort_pairs(keys, tags, THREADS: tl.constexpr):
    keys, tags = tl.reshape(keys, [keys.numel]), tl.reshape(tags, [tags.numel])
    if keys.dtype == tl.int32:  # one exchange through shared memory instead of two
        keys, tags = unpack(sort_integers(pack(keys, tags), THREADS))
    else:
        keys, tags = sort_by_steps(keys, tags)
    return keys[None, :], tags[None, :]


@triton.jit
def sort_integers(row, THREADS: tl.constexpr):
    """From the largest down."""
    row = tl.gather(row, tl.arange(0, row.numel), 0)  # or the loop would keep the layout of a load
    if row.numel >= 8 * THREADS:
        return sort_by_windows(row, 4 if row.numel >= 16 * THREADS else 3)
    else:
        return sort_by_steps(row, None)[0]


@triton.jit
def sort_by_steps(keys, tags):
    slot = tl.arange(0, keys.numel)
    run = 2
    while run <= keys.numel:
        gap = run // 2
        while gap > 0:
            wants_earlier = ((slot & gap) == 0) == ((slot & run) == 0)
            other_keys = tl.gather(keys, slot ^ gap, 0)
            if tags is None:
                stays = (keys > other_keys) == wants_earlier
            else:
                other_tags = tl.gather(tags, slot ^ gap, 0)
                stays = precedes(keys, tags, other_keys, other_tags) == wants_earlier
                tags = tl.where(stays, tags, other_tags)
            keys = tl.where(stays, keys, other_keys)
            gap //= 2
        run *= 2
    return keys, keys if tags is None else tags


@triton.jit
def sort_by_windows(row, BITS: tl.constexpr):
    """Each turn takes the steps below the bit `top` that lie in one window.

    A merge starts by reading the second half of each run backwards, so all steps go one way.
    """
    WIDTH: tl.constexpr = row.numel >> BITS
    HIGHEST_GAP: tl.constexpr = WIDTH.value.bit_length() - 1
    register, thread = tl.arange(0, 1 << BITS)[:, None], tl.arange(0, WIDTH)[None, :]
    level = tl.full([], 0, tl.int32)
    gap, top = level, level
    while (top > 0) | ((1 << level) < row.numel):
        level += (top == 0).to(tl.int32)
        half = tl.where(top == 0, 1 << (level - 1), 0)
        top = tl.where(top == 0, level, top)
        dealt, gap = gap, tl.minimum((top - 1) // BITS * BITS, HIGHEST_GAP)
        # All these maps are linear in the bits, so a few of their values give the rest.
        slots = slot_of(mirrored(first_place(thread, gap, BITS), half), dealt, BITS, WIDTH)
        for bit in tl.static_range(BITS):
            step = slot_of(mirrored(1 << (gap + bit), half), dealt, BITS, WIDTH)
            slots ^= tl.where(register & (1 << bit) == 0, 0, step)
        held = tl.reshape(tl.gather(row, tl.reshape(slots, [row.numel]), 0), slots.shape)
        for bit in tl.static_range(BITS - 1, -1, -1):
            if gap + bit < top:
                held = compare_held(held, 1 << bit)
        row, top = tl.reshape(held, [row.numel]), gap
    return tl.gather(row, slot_of(tl.arange(0, row.numel), 0, BITS, WIDTH), 0)


@triton.jit
def mirrored(place, half):
    return tl.where(place & half == 0, place, place ^ (half - 1))


@triton.jit
def first_place(thread, gap, BITS: tl.constexpr):
    """Threads hold their windows in different orders, and so read different banks of memory."""
    window, rest = thread & ((1 << BITS) - 1), skewed(thread, gap, BITS)
    return (rest >> gap << (gap + BITS)) | (window << gap) | (rest & ((1 << gap) - 1))


@triton.jit
def slot_of(place, gap, BITS: tl.constexpr, WIDTH: tl.constexpr):
    """Where a place lies in a row that is dealt out as [register, thread]."""
    thread = skewed((place >> (gap + BITS) << gap) | (place & ((1 << gap) - 1)), gap, BITS)
    return (((place >> gap) ^ thread) & ((1 << BITS) - 1)) * WIDTH + thread


@triton.jit
def skewed(thread, gap, BITS: tl.constexpr):
    return thread ^ ((thread >> BITS) & tl.where(gap == 0, (1 << BITS) - 1, 0))


@triton.jit
def compare_held(held, STEP: tl.constexpr):
    """The sums only pick registers, and fold away. `tl.split` and `tl.join` would move data."""
    pairs = tl.reshape(held, [held.shape[0] // (2 * STEP), 2, STEP, held.shape[1]])
    is_second = tl.arange(0, 2)[None, :, None, None] == 1
    first = tl.sum(tl.where(is_second, 0, pairs), 1, keep_dims=True)
    second = tl.sum(tl.where(is_second, pairs, 0), 1, keep_dims=True)
    swaps = (first < second) == (tl.arange(0, held.shape[1]) & STEP == 0)
    return tl.reshape(tl.where(swaps == is_second, first, second), held.shape)
