// The first element, in the order of `order.h`, at which the running sum of weights passes a budget.
//
// A quickselect: each round weighs what comes before a pivot and what ties with it, and keeps only
// the side on which the budget runs out. Without weights each counts 1. Sums are in f64.
#include "compress.h"

#define SAMPLES 15
#define STRETCH (32 * LANES)  // of weights that are added in their own type

typedef struct { f64 before, tied; } O(weights);

// One of a few keys from all over the row. It has about `share` of them before it.
static KEY O(pivot)(const ELEMENT *row, i64 length, f64 share, uint64_t *random) {
    KEY keys[SAMPLES];
    for (int i = 0; i < SAMPLES; i++) {
        *random = *random * 6364136223846793005 + 1442695040888963407;
        keys[i] = O(keys)(E(splat)(row[(*random >> 32) * length >> 32]))[0];
    }
    const int wanted = least(share * SAMPLES, SAMPLES - 1);
    KEY pivot = ~SIGN;
    for (int i = 0; i < SAMPLES; i++) {
        int reaching = 0;
        UNROLLED for (int j = 0; j < SAMPLES; j++) reaching += keys[j] > keys[i];
        if (reaching <= wanted && keys[i] < pivot) pivot = keys[i];
    }
    return pivot;
}

INLINE O(weights) O(weigh)(const ELEMENT *row, const ELEMENT *weights, i64 length, KEY pivot) {
    O(weights) sums = {0, 0};
    vf64 before = {0}, tied = {0};
    for (i64 start = 0; start < length; start += STRETCH) {
        VALUES ahead = {0}, level = {0};
        FOR_LANES(i, least(STRETCH, length - start), {
            const KEYS keys = O(keys)(E(load)(row + start + i, n));
            const VALUES weight = weights ? E(load)(weights + start + i, n)
                : E(where)(first_lanes(n), E(splat)(1), E(splat)(0));
            ahead += (VALUES)((KEYS)weight & (keys > pivot));
            level += (VALUES)((KEYS)weight & (keys == pivot));
        });
        before += convert(ahead, vf64), tied += convert(level, vf64);
    }
    for (int i = 0; i < LANES; i++) sums.before += before[i], sums.tied += tied[i];
    return sums;
}

// Keeps those before the pivot, or those after it. Returns how many.
INLINE i64 O(keep_side)(
    const ELEMENT *row, const ELEMENT *weights, i64 length, KEY pivot, bool is_before,
    ELEMENT *kept, ELEMENT *kept_weights) {
    const KEY flip = is_before ? 0 : -1;
    i64 count = 0;
    FOR_LANES(i, length, {
        const VALUES v = E(load)(row + i, n);
        const unsigned choice = bits(convert((O(keys)(v) ^ flip) > (pivot ^ flip), vbool)) & (1 << n) - 1;
        store_chosen(kept + count, v, choice);
        if (weights) store_chosen(kept_weights + count, E(load)(weights + i, n), choice);
        count += __builtin_popcount(choice);
    });
    return count;
}

INLINE bool O(passes)(f64 sum, f64 budget, bool is_weighed) {
    return (is_weighed ? (ELEMENT)sum : sum) > budget;
}

// How far into the row to take a pivot: a little past the likely place, seen from the nearer end,
// so that the side to keep is a short one.
INLINE f64 O(aim)(f64 likely) {
    if (likely > 0.4 && likely < 0.6) return 0.5;
    return likely > 0.5 ? (likely < 1 ? likely : 1) - 0.1 : (likely > 0 ? likely : 0) + 0.1;
}

// Spends the weights of the elements with this key. If rounding leaves them short, the last stands.
INLINE i64 O(among_ties)(
    const ELEMENT *row, const ELEMENT *weights, i64 length, KEY key, f64 spent, f64 budget) {
    i64 position = 0;
    FOR_LANES(i, length, {
        unsigned ties = bits(convert(O(keys)(E(load)(row + i, n)) == key, vbool));
        for (ties &= (1 << n) - 1; ties; ties &= ties - 1) {
            position = i + __builtin_ctz(ties);
            spent += weights ? weights[position] : 1;
            if (O(passes)(spent, budget, weights)) return position;
        }
    });
    return position;
}

// `memory` holds 2 * (length + LANES) elements.
INLINE void O(cut_off)(
    const ELEMENT *row, const ELEMENT *weights, i64 length, f64 budget, ELEMENT *memory,
    ELEMENT *value, i32 *position) {
    const ELEMENT *left = row, *left_weights = weights;
    ELEMENT *const kept_weights = memory + length + LANES;
    uint64_t random = 1;
    f64 spent = 0;
    KEY found = 0;
    bool is_found = false;
    for (i64 count = length; count; left = memory, left_weights = kept_weights) {
        // Weight tends to lie with the largest values.
        const f64 likely = !weights ? (budget - spent) / count : count < length ? 0.5 : !LARGEST;
        const KEY pivot = O(pivot)(left, count, O(aim)(likely), &random);
        if (!weights) left_weights = NULL;
        const O(weights) sums = O(weigh)(left, left_weights, count, pivot);
        const bool is_before = O(passes)(spent + sums.before, budget, weights);
        if (O(passes)(spent + sums.before + sums.tied, budget, weights)) {
            found = pivot, is_found = true;
            if (!is_before) {
                spent += sums.before;
                break;
            }
        } else {
            spent += sums.before + sums.tied;
        }
        count = O(keep_side)(left, left_weights, count, pivot, is_before, memory, kept_weights);
    }
    *position = is_found ? O(among_ties)(row, weights, length, found, spent, budget) : length;
    *value = is_found ? row[*position] : LAST_VALUE;
}

static __attribute__((unused)) NOINLINE void O(at_rank)(
    const ELEMENT *row, i64 length, i32 rank, ELEMENT *memory, ELEMENT *value, i32 *position) {
    O(cut_off)(row, NULL, length, rank, memory, value, position);
}

static __attribute__((unused, nonnull)) NOINLINE void O(at_weight)(
    const ELEMENT *row, const ELEMENT *weights, i64 length, ELEMENT budget, ELEMENT *memory,
    ELEMENT *value, i32 *position) {
    O(cut_off)(row, weights, length, budget, memory, value, position);
}
