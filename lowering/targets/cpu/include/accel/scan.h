// Scans. Each keeps a total: `start`, and then for each vector either `along`, if the lanes are
// neighbours in one row, or `next`, if each has a row of its own. Both return the running results.
#pragma once
#include "functions.h"
#include "memory.h"

#ifdef __clang__
#define shuffle_of(lanes, a, b, f, x) __builtin_shufflevector(a, b, PASTE(EACH_OF_, lanes)(f, x, 0))
#else
#define shuffle_of(lanes, a, b, f, x)                                                             \
    __builtin_shuffle(a, b, __builtin_choose_expr(sizeof((a)[0]) == 4,                            \
        (VECTOR(i32, lanes)){PASTE(EACH_OF_, lanes)(f, x, 0)},                                    \
        (VECTOR(i64, lanes)){PASTE(EACH_OF_, lanes)(f, x, 0)}))
#endif
// Each lane gets what lies `distance` before it in `v`, or else a lane of `filler`.
#define delayed(lanes, filler, v, distance) shuffle_of(lanes, filler, v, FROM, lanes - (distance) % lanes)
#define last_lane(lanes, v) shuffle_of(lanes, v, v, SAME, lanes - 1)

#define chosen(mask, a, b)                                                                        \
    (__typeof__(a))((mask) & (__typeof__(mask))(a) | ~(mask) & (__typeof__(mask))(b))
#define ADD(a, b) ((a) + (b))
#define MAXIMUM(a, b) chosen(((a) > (b)) | ((a) != (a)), a, b)
#define MINIMUM(a, b) chosen(((a) < (b)) | ((a) != (a)), a, b)

#define DOUBLING(lanes, combine, distance)                                                        \
    if (distance < lanes) {                                                                       \
        const part earlier = delayed(lanes, none, x, distance);                                   \
        x = combine(earlier, x);                                                                  \
    }

#define DEFINE_SCAN(op, T, lanes, combine, identity)                                              \
    typedef VECTOR(T, lanes) op##_##T##_part;                                                     \
    typedef struct { op##_##T##_part parts[LANES / lanes]; } running_##op##_##T;                  \
    INLINE running_##op##_##T running_##op##_##T##_start(void) {                                  \
        running_##op##_##T total;                                                                 \
        UNROLLED for (int i = 0; i < LANES / lanes; i++)                                          \
            total.parts[i] = (op##_##T##_part){PASTE(EACH_OF_, lanes)(SAME, identity, 0)};        \
        return total;                                                                             \
    }                                                                                             \
    INLINE v##T running_##op##_##T##_next(running_##op##_##T *total, v##T v) {                    \
        union { v##T whole; op##_##T##_part parts[LANES / lanes]; } all = {v};                    \
        UNROLLED for (int i = 0; i < LANES / lanes; i++)                                          \
            total->parts[i] = all.parts[i] = combine(total->parts[i], all.parts[i]);              \
        return all.whole;                                                                         \
    }                                                                                             \
    INLINE v##T running_##op##_##T##_along(running_##op##_##T *total, v##T v) {                   \
        typedef op##_##T##_part part;                                                             \
        const part none = running_##op##_##T##_start().parts[0];                                  \
        union { v##T whole; part parts[LANES / lanes]; } all = {v};                               \
        UNROLLED for (int i = 0; i < LANES / lanes; i++) {                                        \
            part x = all.parts[i];                                                                \
            DOUBLING(lanes, combine, 1)                                                           \
            DOUBLING(lanes, combine, 2)                                                           \
            DOUBLING(lanes, combine, 4)                                                           \
            DOUBLING(lanes, combine, 8)                                                           \
            const part last = last_lane(lanes, x);                                                \
            all.parts[i] = combine(total->parts[0], x);                                           \
            total->parts[0] = combine(total->parts[0], last);                                     \
        }                                                                                         \
        return all.whole;                                                                         \
    }

// One factor after another, since a product of later ones alone might overflow.
#define DEFINE_PRODUCT_SCAN(T)                                                                    \
    typedef struct { v##T rows; T row; } running_mul_##T;                                         \
    INLINE running_mul_##T running_mul_##T##_start(void) { return (running_mul_##T){splat_##T(1), 1}; } \
    INLINE v##T running_mul_##T##_next(running_mul_##T *total, v##T v) { return total->rows *= v; } \
    INLINE v##T running_mul_##T##_along(running_mul_##T *total, v##T v) {                         \
        T running[LANES];                                                                         \
        UNROLLED for (int i = 0; i < LANES; i++) running[i] = total->row *= v[i];                 \
        return (v##T){EACH_LANE(ELEMENT_AT, running)};                                            \
    }

#define DEFINE_SCANS(T, lanes, lowest, highest)                                                   \
    DEFINE_SCAN(add, T, lanes, ADD, 0)                                                            \
    DEFINE_SCAN(maximum, T, lanes, MAXIMUM, lowest)                                               \
    DEFINE_SCAN(minimum, T, lanes, MINIMUM, highest)                                              \
    DEFINE_PRODUCT_SCAN(T)
DEFINE_SCANS(f32, LANES, -__builtin_inff(), __builtin_inff())
DEFINE_SCANS(f64, WIDE_LANES, -__builtin_inf(), __builtin_inf())
DEFINE_SCANS(i32, LANES, INT32_MIN, INT32_MAX)
DEFINE_SCANS(i64, WIDE_LANES, INT64_MIN, INT64_MAX)

// The logarithm of a sum of exponentials is held as a peak, and the sum relative to that.
#define WIDEST_GAP 80  // past which the lesser sum is lost anyway, and to underflow is slow
#define DOUBLING_PAIR(T, distance)                                                                \
    if (distance < LANES)                                                                         \
        x = both_##T(x, (running_logaddexp_##T){                                                  \
            delayed(LANES, none.peak, x.peak, distance), delayed(LANES, none.sum, x.sum, distance)});
#define DEFINE_LOG_SCAN(T)                                                                        \
    typedef struct { v##T peak, sum; } running_logaddexp_##T;                                     \
    INLINE running_logaddexp_##T running_logaddexp_##T##_start(void) {                            \
        return (running_logaddexp_##T){splat_##T(-__builtin_inf()), {0}};                         \
    }                                                                                             \
    INLINE running_logaddexp_##T both_##T(running_logaddexp_##T a, running_logaddexp_##T b) {     \
        const v##T apart = smaller_##T(abs_##T(a.peak - b.peak), splat_##T(WIDEST_GAP));          \
        const v##T gap = blend_##T(a.peak == b.peak, splat_##T(0), apart);                        \
        const v##T high = blend_##T(a.peak > b.peak, a.sum, b.sum);                               \
        const v##T low = blend_##T(a.peak > b.peak, b.sum, a.sum);                                \
        return (running_logaddexp_##T){MAXIMUM(a.peak, b.peak), high + low * exp_##T(-gap)};      \
    }                                                                                             \
    INLINE v##T running_logaddexp_##T##_next(running_logaddexp_##T *total, v##T v) {              \
        *total = both_##T(*total, (running_logaddexp_##T){v, splat_##T(1)});                      \
        return total->peak + log_##T(total->sum);                                                 \
    }                                                                                             \
    INLINE v##T running_logaddexp_##T##_along(running_logaddexp_##T *total, v##T v) {             \
        const running_logaddexp_##T none = running_logaddexp_##T##_start();                       \
        running_logaddexp_##T x = {v, splat_##T(1)};                                              \
        DOUBLING_PAIR(T, 1)                                                                       \
        DOUBLING_PAIR(T, 2)                                                                       \
        DOUBLING_PAIR(T, 4)                                                                       \
        DOUBLING_PAIR(T, 8)                                                                       \
        x = both_##T(*total, x);                                                                  \
        *total = (running_logaddexp_##T){last_lane(LANES, x.peak), last_lane(LANES, x.sum)};      \
        return x.peak + log_##T(x.sum);                                                           \
    }
DEFINE_LOG_SCAN(f32)
DEFINE_LOG_SCAN(f64)
