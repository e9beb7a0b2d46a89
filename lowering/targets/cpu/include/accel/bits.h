// Population counts. `partial_counts` leaves at most 8 in each byte, so 31 of them can be added
// before `total_counts` gathers the bytes of each lane.
#pragma once
#include "vector.h"

#if AVX && defined(HAS_VPOPCNT)
INLINE vi32 partial_counts(vi32 word) {
    __asm__("vpopcntd %0, %0" : "+v"(word));
    return word;
}
INLINE vi32 total_counts(vi32 counts) { return counts; }
#elif AVX
INSTRUCTION(look_up_bytes, i32, "vpshufb")
INSTRUCTION(add_bytes, i32, "vpmaddubsw")
INSTRUCTION(add_halves, i32, "vpmaddwd")
#define COUNTS_OF_NIBBLES(x, lane) (0x02010100 + 0x01010101 * (((lane) & 1) + ((lane) >> 1 & 1)))
INLINE vi32 partial_counts(vi32 word) {
    const vi32 table = {EACH_LANE(COUNTS_OF_NIBBLES, 0)};
    const vi32 low = word & 0x0f0f0f0f, high = word >> 4 & 0x0f0f0f0f;
    return look_up_bytes_i32(table, low) + look_up_bytes_i32(table, high);
}
INLINE vi32 total_counts(vi32 counts) {
    return add_halves_i32(add_bytes_i32(counts, splat_i32(0x01010101)), splat_i32(0x00010001));
}
#else
INLINE vi32 partial_counts(vi32 word) {
    word -= word >> 1 & 0x55555555;
    word = (word & 0x33333333) + (word >> 2 & 0x33333333);
    return word + (word >> 4) & 0x0f0f0f0f;
}
INLINE vi32 total_counts(vi32 counts) {
    counts = (counts & 0x00ff00ff) + (counts >> 8 & 0x00ff00ff);
    return counts + (counts >> 16) & 0xffff;
}
#endif

INLINE vi32 popcount_i32(vi32 word) { return total_counts(partial_counts(word)); }
INLINE vi64 popcount_i64(vi64 word) {
    const vi32 low = convert(word, vi32), high = convert(word >> 32, vi32);
    return convert(total_counts(partial_counts(low) + partial_counts(high)), vi64);
}
