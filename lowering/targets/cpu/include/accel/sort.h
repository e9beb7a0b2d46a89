// A stable sort of a whole row, in the order of `order.h`.
//
// A key's distance from the best one goes above its position in a word, and the words are sorted.
// Keys in a narrow range are counted instead. Where most of the row ties for last, as it does
// after a mask, only the rest is sorted.
#include "words.h"

#define MOST_COUNTED 2048  // keys, whose counts stay in the first-level cache

typedef struct { KEY best, worst; i64 tied; } O(range);  // `tied` have the worst key

INLINE KEY O(key)(ELEMENT x) { return O(keys)(E(splat)(x))[0]; }

static NOINLINE O(range) O(range_of)(const ELEMENT *row, i64 length) {
    const KEYS first = K(splat)(O(key)(row[0]));
    KEYS best = first, worst = first, tied = {0};
    FOR_LANES(i, length, {
        const KEYS keys = K(where)(first_lanes(n), O(keys)(E(load)(row + i, n)), best);
        tied = (tied & (keys >= worst)) - ((keys <= worst) & convert(first_lanes(n), KEYS));
        best = K(larger)(keys, best), worst = K(smaller)(keys, worst);
    });
    const KEYS last = across(K(smaller), worst);
    return (O(range)){across(K(larger), best)[0], last[0], across(K(add), tied & (worst == last))[0]};
}

// Leaves in `bins` the distance of each key from the best, and counts those.
static NOINLINE void O(count)(const ELEMENT *row, i64 length, KEY best, i32 *bins, i32 *counts) {
    FOR_LANES(i, length, {
        store_i32(bins + i, convert(best - O(keys)(E(load)(row + i, n)), vi32), n);
    });
    for (i64 i = 0; i < length; i++) counts[bins[i]]++;
}

static void O(sort_by_counting)(
    const ELEMENT *row, i64 length, KEY best, i64 keys, i32 *bins, i32 *positions, int threads) {
    i32 *const starts = bins + length;
    __builtin_memset(starts, 0, threads * keys * sizeof(i32));
    IN_STRETCHES(threads, length,
        O(count)(row + begin, end - begin, best, bins + begin, starts + stretch * keys))
    for (i64 key = 0, total = 0; key < keys; key++)
        for (i32 *start = starts + key; start < starts + threads * keys; start += keys)
            total += *start, *start = total - *start;
    IN_STRETCHES(threads, length,
        i32 *const next = starts + stretch * keys;
        for (i64 i = begin; i < end; i++) positions[next[bins[i]]++] = i)
}

// Moves what ties for last to the end of the results, and the others to `rest` and `places`.
static NOINLINE void O(set_ties_aside)(
    const ELEMENT *row, i64 length, O(range) range, ELEMENT *values, i32 *positions,
    ELEMENT *rest, i32 *places) {
    i64 front = 0, back = length - range.tied;
    FOR_LANES(i, length, {
        const VALUES v = E(load)(row + i, n);
        const vi32 here = LANE_NUMBERS + (i32)i;
        const unsigned all = (1 << n) - 1, ahead = bits(convert(O(keys)(v) > range.worst, vbool)) & all;
        if (ahead) {
            store_chosen(rest + front, v, ahead);
            store_chosen(places + front, here, ahead);
        }
        if (values) store_chosen(values + back, v, all ^ ahead);
        store_chosen(positions + back, here, all ^ ahead);
        front += __builtin_popcount(ahead), back += n - __builtin_popcount(ahead);
    });
}

typedef struct { KEY best; int dropped, shift; } O(packing);  // the bits below a word's, and a position's

INLINE vi64 O(words)(VALUES v, vi32 positions, O(packing) packing) {
    typedef VECTOR(uint64_t, LANES) wide;
    const wide distance = (wide)convert(packing.best - O(keys)(v), vi64) & -1ull >> (64 - 8 * sizeof(KEY));
    const vi64 kept = (vi64)(distance >> packing.dropped << packing.shift);
    return kept & WORD_MARK - 1 | WORD_MARK | convert(positions, vi64);
}

static NOINLINE void O(pack)(
    const ELEMENT *row, const i32 *places, i64 begin, i64 end, O(packing) packing, word *to) {
    FOR_LANES(step, end - begin, {
        const i64 i = begin + step;
        const vi32 here = places ? load_i32(places + i, n) : LANE_NUMBERS + (i32)i;
        store_i64(to + i, O(words)(E(load)(row + i, n), here, packing), n);
    });
}

// Words whose keys were cut short may tie. Each run of those is sorted by the next bits.
static void O(break_ties)(const ELEMENT *row, word *sorted, word *spare, i64 count, O(packing) packing) {
    packing.dropped = most(packing.dropped - (WORD_BITS - packing.shift), 0);
    for (i64 begin = 0, end; begin < count; begin = end) {
        for (end = begin + 1; end < count && !((sorted[end] ^ sorted[begin]) >> packing.shift);) end++;
        if (end - begin == 1) continue;
        for (i64 i = begin; i < end; i++) {
            const i32 position = sorted[i] & ((word)1 << packing.shift) - 1;
            sorted[i] = O(words)(E(splat)(row[position]), splat_i32(position), packing)[0];
        }
        sort_words(sorted + begin, spare, sorted + begin, end - begin, 0);
        if (packing.dropped) O(break_ties)(row, sorted + begin, spare, end - begin, packing);
    }
}

static NOINLINE void O(unpack)(const word *sorted, i64 count, int shift, i32 *positions) {
    FOR_LANES(i, count, {
        store_i32(positions + i, convert(load_i64(sorted + i, n), vi32) & (i32)((1u << shift) - 1), n);
    });
}

static NOINLINE void O(look_up)(const ELEMENT *row, const i32 *positions, i64 count, ELEMENT *values) {
    _Pragma("GCC unroll 4") for (i64 i = 0; i < count; i++) values[i] = row[positions[i]];
}

// `memory` holds 2 * (length + NETWORK) words. Both results have a vector of room past their end,
// and `values` may be NULL.
static void O(sort)(const ELEMENT *row, i64 length, word *memory, ELEMENT *values, i32 *positions) {
    const O(range) range = O(range_of)(row, length);
    const uint64_t span = (uint64_t)range.best - (uint64_t)range.worst;
    word *const spare = memory + length + NETWORK;
    const ELEMENT *rest = row;
    i32 *places = NULL;
    i64 count = length;
    if (2 * range.tied > length) {
        count -= range.tied;
        rest = (ELEMENT *)spare, places = (i32 *)(rest + count + LANES);
        O(set_ties_aside)(row, length, range, values, positions, (ELEMENT *)rest, places);
    }
    const int threads = threads_for_row(count);
    if (!places && span < least(MOST_COUNTED, length / threads)) {
        O(sort_by_counting)(row, length, range.best, span + 1, (i32 *)memory, positions, threads);
    } else {
        const int shift = 64 - __builtin_clzll(length), needed = 64 - __builtin_clzll(span | 1);
        const O(packing) packing = {range.best, most(needed + shift - WORD_BITS, 0), shift};
        IN_STRETCHES(threads, count, O(pack)(rest, places, begin, end, packing, memory))
        sort_words_on(threads, memory, spare, count);
        if (packing.dropped) O(break_ties)(row, memory, spare, count, packing);
        IN_STRETCHES(threads, count, O(unpack)(memory + begin, end - begin, shift, positions + begin))
    }
    if (!values) return;
    IN_STRETCHES(threads, count, O(look_up)(row, positions + begin, end - begin, values + begin))
}
