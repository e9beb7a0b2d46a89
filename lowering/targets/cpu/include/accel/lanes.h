// Top-k of short rows of floats, one in each lane, in the order of `order.h`. Follows `select.h`.
//
// The position takes the place of a key's last bits, so that a minimum and a maximum move both,
// and sorting networks do the rest. The result is then checked against the whole values. If those
// bits mattered, or there is a NaN, the insertion network decides.

INLINE void O(order_pair)(KEYS *better, KEYS *worse) {
    const KEYS a = *better, b = *worse;
    *better = K(larger)(a, b), *worse = K(smaller)(a, b);
}

// Batcher's odd-even merge sort, for a power of two.
INLINE void O(sort_lanes)(KEYS *v, const int count) {
    UNROLLED for (int run = 1; run < count; run *= 2)
        UNROLLED for (int gap = 8; gap; gap /= 2)
            UNROLLED for (int i = 0; i < count; i++) {
                const bool leads = gap == run ? !(i & gap) : gap < run && i & gap;
                if (leads && (i ^ (i + gap)) < 2 * run) O(order_pair)(v + i, v + i + gap);
            }
}

// Keeps in `best` the better half of two sorted lists.
INLINE void O(merge_lanes)(KEYS *best, const KEYS *others, const int count) {
    UNROLLED for (int i = 0; i < count; i++) best[i] = K(larger)(best[i], others[count - 1 - i]);
    UNROLLED for (int gap = 8; gap; gap /= 2)
        UNROLLED for (int i = 0; i < count; i++)
            if (gap < count && !(i & gap)) O(order_pair)(best + i, best + i + gap);
}

INLINE KEYS O(is_no_better)(VALUES v, VALUES bar) { return LARGEST ? v <= bar : v >= bar; }

INLINE VALUES O(at_positions)(const ELEMENT *rows, vi32 positions) {
    const vi32 offsets = positions * LANES + LANE_NUMBERS;
    ELEMENT found[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) found[i] = rows[offsets[i]];
    return E(pack)(found);
}

// `rows` has a vector for each position, of which `n` lanes count. k is at most 16.
INLINE void O(of_lanes)(
    const ELEMENT *rows, i64 length, const int k, int n, ELEMENT *values, i32 *positions, i64 stride) {
    const int count = k <= 4 ? 4 : k <= 8 ? 8 : 16;
    const KEY last = -1u >> __builtin_clz(length);
    KEYS best[16], some[16];
    UNROLLED for (int i = 0; i < count; i++) best[i] = K(splat)(SIGN);
    for (i64 start = 0; start < length; start += count) {
        UNROLLED for (int i = 0; i < count; i++) {
            some[i] = K(splat)(SIGN);
            if (length % count && start + i >= length) continue;
            const KEYS keys = O(reflect)((KEYS)(E(load)(rows + (start + i) * LANES, LANES) + 0));
            some[i] = ((keys ^ FLIP) | last) - (KEY)(start + i);
        }
        O(sort_lanes)(some, count);
        O(merge_lanes)(best, some, count);
    }
    UNROLLED for (int i = 0; i < k; i++)
        store_i32(positions + i * stride, convert(~best[i] & last, vi32), LANES);

    // They are right if they are in order, and if none of the others beats the last of them.
    VALUES bar = E(splat)(-WORST_VALUE);
    KEYS holds = K(splat)(-1), others = K(splat)(length - k);
    for (int i = 0; i < k; i++) {
        const VALUES v = O(at_positions)(rows, load_i32(positions + i * stride, LANES));
        holds &= O(is_no_better)(v, bar);
        E(store)(values + i * stride, bar = v, LANES);
    }
    for (int i = 0; i < k; i++) others -= O(is_no_better)(E(load)(values + i * stride, LANES), bar);
    for (i64 i = 0; i < length; i++) others += O(is_no_better)(E(load)(rows + i * LANES, LANES), bar);
    if (!(bits(convert(~holds | (others != 0), vbool)) & ((1 << n) - 1))) return;

    O(best) ranks[16];
    O(clear)(ranks, k);
    for (i64 i = 0; i < length; i++) O(insert)(ranks, k, E(load)(rows + i * LANES, LANES), i);
    O(write_ranks)(ranks, k, values, positions, stride);
}
