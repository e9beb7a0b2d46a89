// Reducers. Each keeps a result per lane: `start`, then `add` for each vector, then `lanes`.
#pragma once
#include "functions.h"

#define DEFINE_SUM(T)                                                                             \
    typedef v##T sum_##T;                                                                         \
    INLINE sum_##T sum_##T##_start(void) { return (v##T){0}; }                                    \
    INLINE void sum_##T##_add(sum_##T *sum, v##T v) { *sum += v; }                                \
    INLINE v##T sum_##T##_lanes(sum_##T *sum) { return *sum; }
DEFINE_SUM(f32)
DEFINE_SUM(f64)
DEFINE_SUM(i32)
DEFINE_SUM(i64)

// A long sum of f32 would drift from eager's, which adds in a cascade. So does this, in two steps.
typedef struct { vf32 recent, earlier; int count; } long_sum_f32;
INLINE long_sum_f32 long_sum_f32_start(void) { return (long_sum_f32){{0}, {0}, 0}; }
INLINE void long_sum_f32_add(long_sum_f32 *sum, vf32 v) {
    sum->recent += v;
    if (__builtin_expect(++sum->count % 256 == 0, 0)) {
        // What the addition rounds away is carried over, unless the sum is no longer finite.
        vf32 total = sum->earlier + sum->recent, lost = sum->recent - (total - sum->earlier);
        sum->recent = where_f32(lost - lost == 0, lost, splat_f32(0));
        sum->earlier = total;
    }
}
INLINE vf32 long_sum_f32_lanes(long_sum_f32 *sum) { return sum->earlier + sum->recent; }

// Two sums take turns, so that an addition need not wait for the one before it.
#define DEFINE_PAIR(sum, T)                                                                       \
    typedef struct { sum now, next; } two_##sum;                                                  \
    INLINE two_##sum two_##sum##_start(void) { return (two_##sum){sum##_start(), sum##_start()}; }\
    INLINE void two_##sum##_add(two_##sum *two, v##T v) {                                         \
        sum##_add(&two->now, v);                                                                  \
        *two = (two_##sum){two->next, two->now};                                                  \
    }                                                                                             \
    INLINE v##T two_##sum##_lanes(two_##sum *two) {                                               \
        return sum##_lanes(&two->now) + sum##_lanes(&two->next);                                  \
    }
DEFINE_PAIR(sum_f32, f32)
DEFINE_PAIR(sum_f64, f64)
DEFINE_PAIR(long_sum_f32, f32)

// NaN is tracked beside the result, which keeps its test off the chain of dependent instructions.
#define DEFINE_EXTREME(name, T, BITS, better, worst)                                              \
    typedef struct { v##T best; BITS nan; } name##_##T;                                           \
    INLINE name##_##T name##_##T##_start(void) { return (name##_##T){splat_##T(worst), {0}}; }    \
    INLINE void name##_##T##_add(name##_##T *extreme, v##T v) {                                   \
        extreme->best = better##_##T(v, extreme->best);                                           \
        extreme->nan |= v != v;                                                                   \
    }                                                                                             \
    INLINE v##T name##_##T##_lanes(name##_##T *extreme) {                                         \
        return (v##T)((BITS)extreme->best | extreme->nan);                                        \
    }
DEFINE_EXTREME(max, f32, vi32, larger, -__builtin_inff())
DEFINE_EXTREME(max, f64, vi64, larger, -__builtin_inf())
DEFINE_EXTREME(max, i32, vi32, larger, INT32_MIN)
DEFINE_EXTREME(max, i64, vi64, larger, INT64_MIN)
DEFINE_EXTREME(min, f32, vi32, smaller, __builtin_inff())
DEFINE_EXTREME(min, f64, vi64, smaller, __builtin_inf())
DEFINE_EXTREME(min, i32, vi32, smaller, INT32_MAX)
DEFINE_EXTREME(min, i64, vi64, smaller, INT64_MAX)
