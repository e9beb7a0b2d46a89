// Selection among candidates, each an integer key, larger for better, and a tag. Candidates are
// kept in the order of their positions, so that ties go to the earliest.
//
// Included once for each KEY type in use. Arrays of keys have a vector of room past their end.
#include "compress.h"
#include "memory.h"

#define K(name) PASTE(name##_, KEY)
#define KEYS PASTE(v, KEY)
#define WORST_KEY ((KEY)((uint64_t)1 << (8 * sizeof(KEY) - 1)))

INLINE i64 K(count_from)(const KEY *keys, i64 count, KEY floor) {
    KEYS passed = {0};
    for (i64 i = 0; i < count; i += LANES) passed -= K(load)(keys + i, LANES) >= floor;
    return across(K(add), passed)[0];
}

// A floor that at least k of the keys reach, and at most `enough` unless the k-th is tied.
static KEY K(find_floor)(KEY *keys, i64 count, i64 k, i64 enough) {
    K(store)(keys + count, K(splat)(keys[0]), LANES);
    KEYS lowest = K(splat)(keys[0]), highest = lowest;
    for (i64 i = 0; i < count; i += LANES) {
        lowest = K(smaller)(lowest, K(load)(keys + i, LANES));
        highest = K(larger)(highest, K(load)(keys + i, LANES));
    }
    K(store)(keys + count, K(splat)(WORST_KEY), LANES);
    KEY low = across(K(smaller), lowest)[0], high = across(K(larger), highest)[0];
    for (i64 reaching = count; reaching > enough && low < high;) {
        KEY middle = high - (KEY)(((uint64_t)high - (uint64_t)low) / 2);
        i64 passed = K(count_from)(keys, count, middle);
        KEY holds = -(passed >= k);  // as a mask, because a branch would be a coin toss
        low += (middle - low) & holds;
        reaching += (passed - reaching) & holds;
        high += (middle - 1 - high) & ~holds;
    }
    return low;
}

// Keeps between k and `enough` of the best candidates. Returns how many, and sets their floor.
static i64 K(keep_best)(KEY *keys, KEY *tags, i64 count, i64 k, i64 enough, KEY *floor) {
    const KEY bar = *floor = K(find_floor)(keys, count, k, enough);
    i64 kept = 0;
    if (bar != WORST_KEY && K(count_from)(keys, count, bar) <= enough) {  // so all ties may stay
        for (i64 i = 0; i < count; i += LANES) {
            const KEYS some = K(load)(keys + i, LANES), their_tags = K(load)(tags + i, LANES);
            const unsigned choice = bits(convert(some >= bar, vbool));
            store_chosen(keys + kept, some, choice);
            store_chosen(tags + kept, their_tags, choice);
            kept += __builtin_popcount(choice);
        }
        return kept;
    }
    i64 ties = k - (bar == ~WORST_KEY ? 0 : K(count_from)(keys, count, bar + 1));
    for (i64 i = 0; i < count; i++) {
        KEY key = keys[kept] = keys[i];
        tags[kept] = tags[i];
        ties -= key == bar;
        kept += (key > bar) | (key == bar) & (ties >= 0);
    }
    return kept;
}

// Sorts few candidates with no branch: the place of each is the number that beat it.
static void K(sort_by_counting)(
    const KEY *keys, const KEY *tags, i64 count, KEY *sorted_keys, KEY *sorted_tags) {
    for (i64 start = 0; start < count; start += LANES) {
        const i64 end = least(start + LANES, count);
        KEYS mine = K(load)(keys + start, LANES), places = K(splat)(end);
        KEYS position = convert(LANE_NUMBERS, KEYS) + (KEY)start;
        _Pragma("GCC unroll 4") for (i64 i = 0; i < start; i++) places += mine > keys[i];
        for (i64 i = start; i < end; i++)
            places += (mine > keys[i]) | (mine == keys[i]) & (position <= (KEY)i);
        _Pragma("GCC unroll 4") for (i64 i = end; i < count; i++) places -= mine < keys[i];
        for (i64 i = start; i < end; i++) {
            sorted_keys[places[i - start]] = keys[i];
            sorted_tags[places[i - start]] = tags[i];
        }
    }
}

// Sorts many candidates a byte at a time, back and forth between the two pairs of arrays.
// Returns whether they ended in the other pair.
static bool K(sort_by_radix)(KEY *keys, KEY *tags, i64 count, KEY *other_keys, KEY *other_tags) {
    KEY best = keys[0];
    uint64_t differing = 0;
    for (i64 i = 0; i < count; i++) best = keys[i] > best ? keys[i] : best;
    for (i64 i = 0; i < count; i++) differing |= (uint64_t)best - (uint64_t)keys[i];
    bool moved = false;
    for (unsigned shift = 0; shift < 8 * sizeof(KEY); shift += 8) {
        if (!(u8)(differing >> shift)) continue;
        const KEY *from_keys = moved ? other_keys : keys, *from_tags = moved ? other_tags : tags;
        KEY *to_keys = moved ? keys : other_keys, *to_tags = moved ? tags : other_tags;
#define DIGIT(key) (u8)(((uint64_t)best - (uint64_t)(key)) >> shift)
        uint32_t starts[256] = {0}, total = 0;
        for (i64 i = 0; i < count; i++) starts[DIGIT(from_keys[i])]++;
        for (int digit = 0; digit < 256; digit++) {
            total += starts[digit];
            starts[digit] = total - starts[digit];
        }
        for (i64 i = 0; i < count; i++) {
            uint32_t place = starts[DIGIT(from_keys[i])]++;
            to_keys[place] = from_keys[i];
            to_tags[place] = from_tags[i];
        }
#undef DIGIT
        moved = !moved;
    }
    return moved;
}

#undef K
#undef KEYS
#undef WORST_KEY
#undef KEY
