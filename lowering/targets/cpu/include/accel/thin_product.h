// The sums of a product whose lanes run along the depth: a block of vectors, one for each result.
#pragma once
#include "memory.h"


#define DEFINE_BLOCK(T)                                                                           \
    /* Ends a stretch of the depth. */                                                            \
    INLINE void set_aside_##T(v##T *earlier, v##T *held, const int count) {                       \
        UNROLLED for (int i = 0; i < count; i++) earlier[i] += held[i], held[i] = (v##T){0};      \
    }                                                                                             \
    /* Leaves the sum of the lanes of the i-th vector in the i-th element of the array. */        \
    INLINE void sum_each_##T(v##T *v, const int count) {                                          \
        UNROLLED for (int merged = 1; merged < LANES; merged *= 2) {                              \
            const int left = (count + merged - 1) / merged;                                       \
            UNROLLED for (int i = 0; i < (left + 1) / 2; i++) {                                   \
                const v##T a = v[2 * i], b = v[least(2 * i + 1, left - 1)];                       \
                v[i] = shuffle(a, b, EVERY_OTHER, 0) + shuffle(a, b, EVERY_OTHER, 1);             \
            }                                                                                     \
        }                                                                                         \
    }                                                                                             \
    /* The first `rows` of each `height` results lie `gap` apart, for `columns` of them. */       \
    INLINE void store_block_##T(T *to, i64 gap, i64 stride, v##T *held, i64 rows, i64 columns,    \
                                const int height, const int width) {                              \
        sum_each_##T(held, height * width);                                                       \
        v##T totals[(16 + LANES - 1) / LANES];                                                    \
        UNROLLED for (int i = 0; i * LANES < height * width; i++) totals[i] = held[i];            \
        UNROLLED for (int j = 0; j < width; j++) {                                                \
            const T *from = (const T *)totals + j * height;                                       \
            if (j < columns && rows == height && gap == 1)                                        \
                __builtin_memcpy(to + j * stride, from, height * sizeof(T));                      \
            else if (j < columns)                                                                 \
                for (int i = 0; i < rows; i++) to[j * stride + i * gap] = from[i];                \
        }                                                                                         \
    }
DEFINE_BLOCK(f32)
DEFINE_BLOCK(i32)
