// Top-k, in the order of `order.h`.

// Pool sizes, in keys. The emitter reserves memory by the same formulas.
#define ROOM(k) (3 * (k) + 5 * LANES)
#define POOL(k) (2 * ROOM(k))

// The best one of each lane. With the lanes along the row, `fold` then finds the best of those.

typedef struct { KEYS key, tag; } O(best);

INLINE O(best) O(best_start)(void) { return (O(best)){K(splat)(SIGN), {0}}; }

INLINE void O(best_add)(O(best) *best, VALUES v, vi32 positions, int n) {
    KEYS key = K(where)(first_lanes(n), O(keys)(v), K(splat)(SIGN));
    best->tag = K(pick)(key, best->key, O(tags)(v, convert(positions, KEYS)), best->tag);
    best->key = K(larger)(key, best->key);
}

INLINE void O(best_fold)(O(best) *best) {
    KEYS key = across(K(larger), best->key);
    KEYS tied = K(blend)(best->key == key, best->tag & ~SIGN, K(splat)(~SIGN));
    KEYS first = across(K(smaller), tied);
    *best = (O(best)){key, first | across(K(smaller), best->tag & SIGN & (tied == first))};
}

// An insertion network, for short rows, one in each lane: `ranks` holds the best k, in order.

INLINE void O(clear)(O(best) *ranks, const int k) {
    UNROLLED for (int i = 0; i < k; i++) ranks[i] = O(best_start)();
}

INLINE void O(insert)(O(best) *ranks, const int k, VALUES v, i64 position) {
    const KEYS key = O(keys)(v), tag = O(tags)(v, K(splat)(position));
    O(best) displaced = {key, tag};
    UNROLLED for (int i = 0; i < k; i++) {
        const O(best) old = ranks[i];
        KEYS claim = key;
#ifndef NAN_FIRST
        if (position <= i) claim = K(splat)(~SIGN);  // an integer may be as low as an empty rank
#endif
        ranks[i].key = K(larger)(displaced.key, old.key);
        ranks[i].tag = K(pick)(claim, old.key, displaced.tag, old.tag);
        displaced = (O(best)){K(smaller)(key, old.key), K(pick)(claim, old.key, old.tag, tag)};
    }
}

// Both results have a whole vector for each rank, `stride` apart.
INLINE void O(write_ranks)(O(best) *ranks, const int k, ELEMENT *values, i32 *positions, i64 stride) {
    UNROLLED for (int i = 0; i < k; i++) {
        E(store)(values + i * stride, O(values)(ranks[i].key, ranks[i].tag), LANES);
        store_i32(positions + i * stride, O(positions)(ranks[i].tag), LANES);
    }
}

// The same where no position is wanted. It compares the values themselves, and only counts NaN.

typedef struct { VALUES ranks[16]; KEYS numbers; i64 length; } O(leaders);

INLINE void O(leaders_clear)(O(leaders) *all, const int k) {
    UNROLLED for (int i = 0; i < k; i++) all->ranks[i] = E(splat)(WORST_VALUE);
    all->numbers = (KEYS){0}, all->length = 0;
}

INLINE void O(leaders_insert)(O(leaders) *all, const int k, VALUES v) {
    VALUES *const ranks = all->ranks;
    UNROLLED for (int i = k - 1; i >= 0; i--) {
        ranks[i] = O(better)(v, ranks[i]);
        if (i == 0) break;
        const VALUES above = ranks[i - 1];
        ranks[i] = E(blend)(LARGEST ? v > above : v < above, above, ranks[i]);
    }
    all->numbers -= v == v, all->length++;
}

INLINE void O(leaders_write)(O(leaders) *all, const int k, ELEMENT *values, i64 stride) {
    VALUES *const ranks = all->ranks;
#ifdef NAN_FIRST
    const VALUES nan = E(splat)(__builtin_nan(""));
    UNROLLED for (int i = 0; i < k; i++) {
        const KEYS is_nan = NAN_FIRST ? all->numbers < (KEY)(all->length - i) : all->numbers <= i;
        UNROLLED for (int j = k - 1; NAN_FIRST && j > i; j--)
            ranks[j] = E(blend)(is_nan, ranks[j - 1], ranks[j]);
        ranks[i] = E(blend)(is_nan, nan, ranks[i]);
    }
#endif
    UNROLLED for (int i = 0; i < k; i++) E(store)(values + i * stride, ranks[i], LANES);
}

// A pool, for long rows: it gathers whatever passes its bar, and when it is full, it keeps the
// best and raises the bar. So even ascending rows cost a bounded amount of work per element.

typedef struct {
    KEY *keys;  // ROOM(k) of them, and then their tags
    i64 count, k;
    ELEMENT bar;
} O(pool);

INLINE O(pool) O(pool_start)(KEY *memory, i64 k) {
    return (O(pool)){memory, 0, k, O(bar)(K(splat)(SIGN))[0]};
}

static NOINLINE void O(pool_thin)(O(pool) *pool) {
    const i64 k = pool->k;
    KEY floor;
    pool->count = K(keep_best)(pool->keys, pool->keys + ROOM(k), pool->count, k, k + k / 4, &floor);
    // What comes later loses ties.
    pool->bar = O(bar)(K(splat)(floor + (floor != ~SIGN)))[0];
}

INLINE bool O(pool_is_full)(const O(pool) *pool) { return pool->count > ROOM(pool->k) - 2 * LANES; }

INLINE void O(pool_append)(O(pool) *pool, KEYS keys, KEYS tags, unsigned lanes) {
    KEY *to = pool->keys, *tags_to = to + ROOM(pool->k);
    i64 count = pool->count;
    if (lanes == (1 << LANES) - 1) {
        K(store)(to + count, keys, LANES);
        K(store)(tags_to + count, tags, LANES);
        count += LANES;
    } else {
        for (; lanes; lanes &= lanes - 1, count++) {
            to[count] = keys[__builtin_ctz(lanes)];
            tags_to[count] = tags[__builtin_ctz(lanes)];
        }
    }
    pool->count = count;
    if (O(pool_is_full)(pool)) O(pool_thin)(pool);
}

// Offers `n` elements of one row, which start at `position`.
INLINE void O(pool_add)(O(pool) *pool, VALUES v, i64 position, int n) {
    unsigned passing = O(passing)(v, E(splat)(pool->bar)) & ((1 << n) - 1);
    if (__builtin_expect(passing, 0)) {
        KEYS positions = convert(LANE_NUMBERS + (i32)position, KEYS);
        O(pool_append)(pool, O(keys)(v), O(tags)(v, positions), passing);
    }
}

// Writes the best k in order. Both results have a vector of room past their end.
static void O(pool_finish)(O(pool) *pool, ELEMENT *values, i32 *positions) {
    const i64 k = pool->k, few = 2 * LANES + 32, counted = 12 * LANES / (sizeof(KEY) / 4);
    KEY *keys = pool->keys, *tags = keys + ROOM(k), floor;
    i64 count = pool->count;
    if (count > k + k / 2 && count > least(few, ROOM(k) / 2))
        count = K(keep_best)(keys, tags, count, k, k + k / 8, &floor);
    KEY *sorted_keys = keys + count, *sorted_tags = tags + count;
    if (count <= counted) {
        K(sort_by_counting)(keys, tags, count, sorted_keys, sorted_tags);
    } else if (!K(sort_by_radix)(keys, tags, count, sorted_keys, sorted_tags)) {
        sorted_keys = keys, sorted_tags = tags;
    }
    for (i64 i = 0; i < k; i += LANES) {
        KEYS tag = K(load)(sorted_tags + i, LANES);
        E(store)(values + i, O(values)(K(load)(sorted_keys + i, LANES), tag), LANES);
        store_i32(positions + i, O(positions)(tag), LANES);
    }
}

// A pool for each lane, when the lanes hold different rows.

typedef struct {
    VALUES bars;
    O(pool) pools[LANES];
} O(pools);

INLINE O(pools) O(pools_start)(KEY *memory, i64 k) {
    O(pools) all = {O(bar)(K(splat)(SIGN))};
    for (int i = 0; i < LANES; i++) all.pools[i] = O(pool_start)(memory + i * POOL(k), k);
    return all;
}

static NOINLINE void O(pools_append)(
    O(pools) *all, VALUES v, i64 position, unsigned lanes) {
    const KEYS keys = O(keys)(v), tags = O(tags)(v, K(splat)(position));
    for (; lanes; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        O(pool) *pool = &all->pools[lane];
        pool->keys[pool->count] = keys[lane];
        pool->keys[pool->count++ + ROOM(pool->k)] = tags[lane];
        if (O(pool_is_full)(pool)) {
            O(pool_thin)(pool);
            all->bars[lane] = pool->bar;
        }
    }
}

INLINE void O(pools_add)(O(pools) *all, VALUES v, i64 position, int n) {
    unsigned passing = O(passing)(v, all->bars) & ((1 << n) - 1);
    if (__builtin_expect(passing, 0)) O(pools_append)(all, v, position, passing);
}

INLINE void O(pools_finish)(O(pools) *all, ELEMENT *values, i32 *positions, i64 stride, int n) {
    for (int i = 0; i < n; i++)
        O(pool_finish)(&all->pools[i], values + i * stride, positions + i * stride);
}

// A row that is at hand is read twice. The best of each of 2k groups are different elements, so
// the k-th of those is a bar from the start, which not many more than k elements pass.

#define ROUNDS 8  // streams through the row at a time

INLINE ELEMENT O(first_bar)(const ELEMENT *row, i64 length, i64 k, KEY *bests) {
    const i64 groups = (2 * k + LANES - 1) / LANES * LANES, rounds = length / groups;
    // The groups interleave, so that each has its share of a sorted row's best.
    for (i64 first = 0; first < rounds; first += ROUNDS) {
        const i64 count = least(ROUNDS, rounds - first);
        for (i64 group = 0; group < groups; group += LANES) {
            const ELEMENT *from = row + first * groups + group;
            VALUES best = first ? (VALUES)K(load)(bests + group, LANES) : E(splat)(WORST_VALUE);
            if (count == ROUNDS)
                UNROLLED for (int i = 0; i < ROUNDS; i++)
                    best = O(better)(E(load)(from + i * groups, LANES), best);
            else
                for (int i = 0; i < count; i++)
                    best = O(better)(E(load)(from + i * groups, LANES), best);
            K(store)(bests + group, first + count == rounds ? O(keys)(best) : (KEYS)best, LANES);
        }
    }
    return O(bar)(K(splat)(K(find_floor)(bests, groups, k, k + k / 8 + 1)))[0];
}

// Turns the positions at the end of the tags, from `start` on, into candidates.
INLINE void O(pool_fetch)(O(pool) *pool, const ELEMENT *row, i64 start) {
    KEY *keys = pool->keys, *tags = keys + ROOM(pool->k);
    for (i64 i = start; i < pool->count; i++) __builtin_memcpy(keys + i, row + tags[i], sizeof(KEY));
    for (i64 i = start; i < pool->count; i += LANES) {
        VALUES v = (VALUES)K(load)(keys + i, LANES);
        K(store)(keys + i, O(keys)(v), LANES);
        K(store)(tags + i, O(tags)(v, K(load)(tags + i, LANES)), LANES);
    }
}

// A bit for each of up to 4 vectors' elements, which is set if that passes the bar.
INLINE uint64_t O(passing_from)(const ELEMENT *from, i64 count, VALUES bar) {
    uint64_t passing = 0;
    if (count >= 4 * LANES)
        UNROLLED for (int i = 0; i < 4 * LANES; i += LANES)
            passing |= (uint64_t)O(passing)(E(load)(from + i, LANES), bar) << i;
    else
        FOR_LANES(i, count, {
            passing |= (uint64_t)(O(passing)(E(load)(from + i, n), bar) & (1 << n) - 1) << i;
        });
    return passing;
}

static __attribute__((unused)) void O(of_row)(
    const ELEMENT *row, i64 length, i64 k, KEY *memory, ELEMENT *values, i32 *positions) {
    O(pool) pool = O(pool_start)(memory, k);
    if (length >= 4 * k + 2 * LANES) pool.bar = O(first_bar)(row, length, k, memory);
    KEY *tags = memory + ROOM(k);
    i64 fetched = 0, count = 0;
    VALUES bar = E(splat)(pool.bar);
    for (i64 start = 0; start < length; start += 4 * LANES) {
        uint64_t passing = O(passing_from)(row + start, length - start, bar);
        UNROLLED for (int i = 0; i < 4 * LANES; i += 64 / sizeof(ELEMENT))
            __builtin_prefetch(row + length + start + i);  // most often the next row
        if (__builtin_expect(count + __builtin_popcountll(passing) > ROOM(k) - LANES, 0)) {
            pool.count = count;
            O(pool_fetch)(&pool, row, fetched);
            O(pool_thin)(&pool);
            fetched = count = pool.count, bar = E(splat)(pool.bar);
        }
        count += store_places(tags + count, start, passing);
    }
    pool.count = count;
    O(pool_fetch)(&pool, row, fetched);
    O(pool_finish)(&pool, values, positions);
}
