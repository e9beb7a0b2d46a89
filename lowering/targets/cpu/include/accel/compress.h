// Moves the chosen lanes of a vector to its front, in their order.
#pragma once
#include "vector.h"

#ifdef __AVX2__
// For each choice of 8 lanes, 4 bits for each: the chosen lanes, and then the others.
#define CHOSEN_BEFORE(choice, i) __builtin_popcount((choice) & ((1 << i) - 1))
#define MOVED(choice, i)                                                                          \
    i##u << 4 * ((choice) >> i & 1 ? CHOSEN_BEFORE(choice, i) : i + __builtin_popcount((choice) >> i))
#define PARTED(high, low)                                                                         \
    MOVED(high + low, 1) | MOVED(high + low, 2) | MOVED(high + low, 3) | MOVED(high + low, 4)     \
        | MOVED(high + low, 5) | MOVED(high + low, 6) | MOVED(high + low, 7)
#define PARTED_16(high) EACH_OF_16(PARTED, high, 0)
#define PARTED_64(high) PARTED_16(high), PARTED_16(high + 16), PARTED_16(high + 32), PARTED_16(high + 48)
static const uint32_t parted_lanes[256] = {PARTED_64(0), PARTED_64(64), PARTED_64(128), PARTED_64(192)};

typedef VECTOR(uint32_t, 8) eight_lanes;

INLINE eight_lanes parted(eight_lanes v, unsigned choice) {
    const eight_lanes sources = parted_lanes[choice] >> (eight_lanes){0, 4, 8, 12, 16, 20, 24, 28};
    __asm__("vpermd %2, %1, %0" : "=x"(v) : "x"(sources), "x"(v));
    return v;
}
#endif

// Stores the places of the bits that are set, counted from `start`, and returns their number. The
// first few are written whether they exist or not, since a branch on each would be a coin toss.
#define store_places(to, start, set)                                                              \
    ({                                                                                            \
        uint64_t left = set;                                                                      \
        const int places = __builtin_popcountll(left);                                            \
        int done = 0;                                                                             \
        do {                                                                                      \
            UNROLLED for (int i = 0; i < 2 + LANES / 6; i++, left &= left - 1)                    \
                (to)[done++] = (start) + lowest_bit(left);                                        \
        } while (__builtin_expect(left != 0, 0));                                                 \
        places;                                                                                   \
    })

// Of no bits it is any number.
INLINE int lowest_bit(uint64_t word) {
#ifdef __BMI__
    return __builtin_ia32_tzcnt_u64(word);
#else
    return __builtin_ctzll(word | 1ull << 63);
#endif
}

// Stores the chosen lanes one after another. It may write a whole vector.
#define store_chosen(to, vector, choice)                                                          \
    do {                                                                                          \
        const __auto_type lanes_ = vector;                                                        \
        store_chosen_bytes(to, &lanes_, sizeof lanes_[0], choice);                                \
    } while (0)

INLINE void store_chosen_bytes(void *to, const void *vector, const int size, unsigned choice) {
#if AVX512
    if (size * LANES == 64) {
        VECTOR(i32, 16) v;
        __builtin_memcpy(&v, vector, 64);
        if (size == 4) __asm__("vpcompressd %0, %0%{%1%}" : "+v"(v) : "Yk"((uint16_t)choice));
        else __asm__("vpcompressq %0, %0%{%1%}" : "+v"(v) : "Yk"((uint16_t)choice));
        __builtin_memcpy(to, &v, 64);
        return;
    }
#endif
#if AVX && LANES == 8
    if (size == 4) {
        eight_lanes v;
        __builtin_memcpy(&v, vector, 32);
        v = parted(v, choice);
        __builtin_memcpy(to, &v, 32);
        return;
    }
#endif
    UNROLLED for (int i = 0; i < LANES; i++) {
        __builtin_memcpy(to, (const char *)vector + i * size, size);
        to = (char *)to + (choice >> i & 1) * size;
    }
}
