// Vectors of LANES elements, on the compiler's vector extensions.
//
// Every value of a kernel is such a vector. Half floats are held as f32, small integers as i32,
// and booleans as i32 masks of all ones or none. Single instructions are named only where the
// compiler would not find them: immintrin.h alone would take longer to build than most kernels.
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")
#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)
#define VECTOR(type, lanes) type __attribute__((vector_size(sizeof(type) * (lanes))))

#if defined(__AVX512BW__) && LANES >= 8
#define AVX512 1
#endif
#if defined(__AVX2__) && LANES >= 8
#define AVX 1
#endif

// The lanes of a 64-bit type that fill a register. Compilers shuffle lane by lane past that width.
#if LANES == 16 || AVX512
#define WIDE_LANES 8
#elif LANES == 8 || (LANES == 4 && defined(__AVX2__))
#define WIDE_LANES 4
#else
#define WIDE_LANES 2
#endif

typedef float f32;
typedef double f64;
typedef int8_t i8;
typedef uint8_t u8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;
typedef uint16_t f16, bf16;
typedef VECTOR(f32, LANES) vf32;
typedef VECTOR(f64, LANES) vf64;
typedef VECTOR(i32, LANES) vi32, vbool;
typedef VECTOR(i64, LANES) vi64;
typedef VECTOR(uint32_t, LANES) vu32;
typedef VECTOR(uint16_t, LANES) vu16;
typedef VECTOR(i16, LANES) vi16;
typedef VECTOR(i8, LANES) vi8;
typedef VECTOR(u8, LANES) vu8;

#define EACH_OF_2(f, x, i) f(x, i), f(x, i + 1)
#define EACH_OF_4(f, x, i) EACH_OF_2(f, x, i), EACH_OF_2(f, x, i + 2)
#define EACH_OF_8(f, x, i) EACH_OF_4(f, x, i), EACH_OF_4(f, x, i + 4)
#define EACH_OF_16(f, x, i) EACH_OF_8(f, x, i), EACH_OF_8(f, x, i + 8)
#define EACH_LANE(f, x) PASTE(EACH_OF_, LANES)(f, x, 0)
#define SAME(x, lane) (x)
#define FROM(x, lane) ((x) + (lane))
#define PARTNER(distance, lane) ((lane) ^ (distance))
#define ZIPPED(start, lane) ((start) + (lane) / 2 + (lane) % 2 * LANES)

#ifdef __clang__
#define shuffle(a, b, f, x) __builtin_shufflevector(a, b, EACH_LANE(f, x))
#else
#define shuffle(a, b, f, x)                                                                       \
    __builtin_shuffle(a, b, __builtin_choose_expr(                                                \
        sizeof(a) == sizeof(vi32), (vi32){EACH_LANE(f, x)}, (vi64){EACH_LANE(f, x)}))
#endif
#define convert(v, type) __builtin_convertvector(v, type)
#define spread(v) ((__typeof__((v) + 0)){EACH_LANE(SAME, (v)[0])})
#define LANE_NUMBERS ((vi32){EACH_LANE(FROM, 0)})

// Runs the body for each vector of a range, with `n` lanes in use: a constant, except at the end.
#define FOR_LANES(i, length, ...) FOR_LANES_FROM(i, 0, length, __VA_ARGS__)
#define FOR_LANES_FROM(i, start, length, ...)                                                     \
    do {                                                                                          \
        i64 i = start;                                                                            \
        for (; i + LANES <= (length); i += LANES) {                                               \
            const int n __attribute__((unused)) = LANES;                                          \
            __VA_ARGS__                                                                           \
        }                                                                                         \
        if (i < (length)) {                                                                       \
            const int n __attribute__((unused)) = (length) - i;                                   \
            __VA_ARGS__                                                                           \
        }                                                                                         \
    } while (0)

// The same in another order. Memory is fastest in several streams at once.
#define STREAMS 4
#define FOR_LANES_IN_STREAMS(i, length, ...)                                                      \
    do {                                                                                          \
        const i64 gap = (length) / (STREAMS * LANES) * LANES;                                     \
        for (i64 first = 0; first < gap; first += LANES)                                          \
            UNROLLED for (int stream = 0; stream < STREAMS; stream++) {                           \
                const i64 i = first + stream * gap;                                               \
                const int n __attribute__((unused)) = LANES;                                      \
                __VA_ARGS__                                                                       \
            }                                                                                     \
        FOR_LANES_FROM(i, STREAMS * gap, length, __VA_ARGS__);                                    \
    } while (0)

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE vbool first_lanes(int n) { return n == LANES ? ~(vbool){0} : LANE_NUMBERS < n; }

// One bit for each lane that is set.
INLINE unsigned bits(vbool mask) {
#if AVX512 && LANES == 16
    return __builtin_ia32_cvtd2mask512(mask);
#elif AVX
    return __builtin_ia32_movmskps256((vf32)mask);
#elif defined(__SSE2__) && LANES == 4
    return __builtin_ia32_movmskps((vf32)mask);
#else
    vi32 weighed = mask & (1 << LANE_NUMBERS);
    unsigned all = 0;
    UNROLLED for (int i = 0; i < LANES; i++) all += weighed[i];
    return all;
#endif
}

// Folds the lanes with `combine`, and leaves the result in all of them.
#define FOLD(v, combine, distance)                                                                \
    if (distance < LANES) v = combine(v, shuffle(v, v, PARTNER, distance % LANES))
#define across(combine, vector)                                                                   \
    ({                                                                                            \
        __auto_type folded = vector;                                                              \
        FOLD(folded, combine, 8);                                                                 \
        FOLD(folded, combine, 4);                                                                 \
        FOLD(folded, combine, 2);                                                                 \
        FOLD(folded, combine, 1);                                                                 \
        folded;                                                                                   \
    })

#define DEFINE_BASICS(T, MASK)                                                                    \
    INLINE v##T splat_##T(T x) { return (v##T){EACH_LANE(SAME, x)}; }                             \
    INLINE v##T add_##T(v##T a, v##T b) { return a + b; }                                         \
    INLINE v##T blend_##T(MASK m, v##T a, v##T b) { return (v##T)(m & (MASK)a | ~m & (MASK)b); }  \
    INLINE v##T where_##T(vbool m, v##T a, v##T b) { return blend_##T(convert(m, MASK), a, b); }
DEFINE_BASICS(f32, vi32)
DEFINE_BASICS(i32, vi32)
DEFINE_BASICS(f64, vi64)
DEFINE_BASICS(i64, vi64)

// A comparison of 64-bit vectors, half by half: compilers go lane by lane past a register's width.
#define compare_wide(a, op, b)                                                                    \
    ({                                                                                            \
        typedef VECTOR(__typeof__((a)[0]), LANES / 2) half;                                       \
        union { __typeof__((a) + (b)) whole; half halves[2]; } left = {a}, right = {b};           \
        vi32 low = (vi32)(left.halves[0] op right.halves[0]);                                     \
        vi32 high = (vi32)(left.halves[1] op right.halves[1]);                                    \
        shuffle(low, high, EVERY_OTHER, 0);                                                       \
    })
#define EVERY_OTHER(first, lane) ((first) + 2 * (lane))

// `larger` and `smaller` return `b` if either is NaN.
#define DEFINE_ORDER(T)                                                                           \
    INLINE v##T larger_##T(v##T a, v##T b) { return blend_##T(a > b, a, b); }                     \
    INLINE v##T smaller_##T(v##T a, v##T b) { return blend_##T(a < b, a, b); }
#define INSTRUCTION(name, T, text)                                                                \
    INLINE v##T name##_##T(v##T a, v##T b) {                                                      \
        v##T result;                                                                              \
        __asm__(text " %2, %1, %0" : "=v"(result) : "v"(a), "v"(b));                              \
        return result;                                                                            \
    }
#if AVX
INSTRUCTION(larger, f32, "vmaxps")
INSTRUCTION(smaller, f32, "vminps")
INSTRUCTION(larger, i32, "vpmaxsd")
INSTRUCTION(smaller, i32, "vpminsd")
#else
DEFINE_ORDER(f32)
DEFINE_ORDER(i32)
#endif
#if AVX512 && LANES == 8
INSTRUCTION(larger, f64, "vmaxpd")
INSTRUCTION(smaller, f64, "vminpd")
INSTRUCTION(larger, i64, "vpmaxsq")
INSTRUCTION(smaller, i64, "vpminsq")
#else
DEFINE_ORDER(f64)
DEFINE_ORDER(i64)
#endif

// a > b ? x : y. The compiler would take three instructions for each choice.
#define DEFINE_PICK(T)                                                                            \
    INLINE v##T pick_##T(v##T a, v##T b, v##T x, v##T y) { return blend_##T(a > b, x, y); }
#define DEFINE_MASKED_PICK(T, suffix)                                                             \
    INLINE v##T pick_##T(v##T a, v##T b, v##T x, v##T y) {                                        \
        uint16_t mask;                                                                            \
        __asm__("vpcmpgt" suffix " %2, %1, %0" : "=Yk"(mask) : "v"(a), "v"(b));                   \
        __asm__("vpblendm" suffix " %2, %1, %0%{%3%}" : "=v"(y) : "v"(y), "v"(x), "Yk"(mask));    \
        return y;                                                                                 \
    }
#if AVX512
DEFINE_MASKED_PICK(i32, "d")
#elif AVX
INLINE vi32 pick_i32(vi32 a, vi32 b, vi32 x, vi32 y) {
    __asm__("vblendvps %3, %2, %1, %0" : "=x"(y) : "x"(y), "x"(x), "x"(a > b));
    return y;
}
#else
DEFINE_PICK(i32)
#endif
#if AVX512 && LANES == 8
DEFINE_MASKED_PICK(i64, "q")
#else
DEFINE_PICK(i64)
#endif

// a * b + c, rounded once where the processor can.
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) {
#if AVX
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#elif defined(__aarch64__) && LANES == 4
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
#elif defined(__FMA__) || defined(__aarch64__)
    UNROLLED for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
#else
    c += a * b;
#endif
    return c;
}

INLINE vf64 fma_f64(vf64 a, vf64 b, vf64 c) {
#if (AVX512 && LANES == 8) || (defined(__FMA__) && LANES == 4)
    __asm__("vfmadd231pd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#elif defined(__FMA__) || defined(__aarch64__)
    UNROLLED for (int i = 0; i < LANES; i++) c[i] = __builtin_fma(a[i], b[i], c[i]);
#else
    c += a * b;
#endif
    return c;
}

INLINE vi32 fma_i32(vi32 a, vi32 b, vi32 c) { return a * b + c; }
INLINE vi64 fma_i64(vi64 a, vi64 b, vi64 c) { return a * b + c; }
