// Writes in which each lane has a place of its own, and the fill that comes before them.
#pragma once
#include "memory.h"

#define PUT_set(old, new) (new)
#define PUT_add(old, new) ((old) + (new))
#define PUT_mul(old, new) ((old) * (new))
#define PUT_or(old, new) ((old) | (new))
#define PUT_maximum(old, new) ((new) > (old) || (new) != (new) ? (new) : (old))
#define PUT_minimum(old, new) ((new) < (old) || (new) != (new) ? (new) : (old))

// The lanes take their turns in order, since two may meet. `chosen` has a bit for each.
#define scatter(name, combine, to, offsets, values, chosen)                                       \
    do {                                                                                          \
        name *const table = to, new[LANES];                                                       \
        const __auto_type at = offsets;                                                           \
        const unsigned lanes = chosen;                                                            \
        store_##name(new, values, LANES);                                                         \
        if (lanes == (1u << LANES) - 1) {                                                         \
            UNROLLED for (int i = 0; i < LANES; i++)                                              \
                table[at[i]] = PUT_##combine(table[at[i]], new[i]);                               \
        } else {                                                                                  \
            for (unsigned left = lanes; left; left &= left - 1) {                                 \
                const int i = __builtin_ctz(left);                                                \
                table[at[i]] = PUT_##combine(table[at[i]], new[i]);                               \
            }                                                                                     \
        }                                                                                         \
    } while (0)

#define fill(name, to, elements, vector, threads)                                                 \
    do {                                                                                          \
        const i64 count = elements;                                                               \
        const int team __attribute__((unused)) = count >= 1 << 16 ? threads : 1;                  \
        _Pragma("omp parallel for num_threads(team) if (team > 1)")                               \
        for (i64 start = 0; start < count; start += 1024)                                         \
            FOR_LANES(i, least(1024, count - start), store_##name(to + start + i, vector, n););   \
    } while (0)
