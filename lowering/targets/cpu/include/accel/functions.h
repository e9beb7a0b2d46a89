// Elementwise functions. A lane's result never depends on its neighbours, so a value that a kernel
// computes twice compares equal. The polynomials are minimax fits, within a few units in the last
// place.
#pragma once
#include "bits.h"
#include "vector.h"

#define BY_LANE(name, T, function)                                                                \
    INLINE v##T name##_##T(v##T x) {                                                              \
        for (int i = 0; i < LANES; i++) x[i] = function(x[i]);                                    \
        return x;                                                                                 \
    }
#define BY_PAIR(name, T, function)                                                                \
    INLINE v##T name##_##T(v##T x, v##T y) {                                                      \
        for (int i = 0; i < LANES; i++) x[i] = function(x[i], y[i]);                              \
        return x;                                                                                 \
    }
#define UNARY_INSTRUCTION(name, text)                                                             \
    INLINE vf32 name##_f32(vf32 x) {                                                              \
        __asm__(text " %0, %0" : "+v"(x));                                                        \
        return x;                                                                                 \
    }
#if AVX512
#define ROUNDING "vrndscaleps"
#else
#define ROUNDING "vroundps"
#endif

#if AVX
UNARY_INSTRUCTION(round, ROUNDING " $8,")
UNARY_INSTRUCTION(floor, ROUNDING " $9,")
UNARY_INSTRUCTION(ceil, ROUNDING " $10,")
UNARY_INSTRUCTION(trunc, ROUNDING " $11,")
UNARY_INSTRUCTION(sqrt, "vsqrtps")
#else
BY_LANE(round, f32, __builtin_rintf)
BY_LANE(floor, f32, __builtin_floorf)
BY_LANE(ceil, f32, __builtin_ceilf)
BY_LANE(trunc, f32, __builtin_truncf)
BY_LANE(sqrt, f32, __builtin_sqrtf)
#endif
BY_LANE(round, f64, __builtin_rint)
BY_LANE(floor, f64, __builtin_floor)
BY_LANE(ceil, f64, __builtin_ceil)
BY_LANE(trunc, f64, __builtin_trunc)
BY_LANE(sqrt, f64, __builtin_sqrt)
BY_LANE(log, f64, __builtin_log)
BY_LANE(tanh, f64, __builtin_tanh)
BY_LANE(erf, f64, __builtin_erf)
BY_LANE(sin, f64, __builtin_sin)
BY_LANE(cos, f64, __builtin_cos)
BY_PAIR(pow, f64, __builtin_pow)

// Of a number that is not negative. Lane by lane, a constant divisor becomes a multiplication.
INLINE vi32 quotient_i32(vi32 a, vi32 b) { return a / b; }
INLINE vi64 quotient_i64(vi64 a, vi64 b) {
    if (__builtin_constant_p(b[0]) && !(b[0] & (b[0] - 1))) return a >> __builtin_ctzll(b[0]);
    uint64_t lanes[LANES];
    __builtin_memcpy(lanes, &a, sizeof a);
    UNROLLED for (int i = 0; i < LANES; i++) lanes[i] /= (uint64_t)b[0];
    __builtin_memcpy(&a, lanes, sizeof a);
    return a;
}

// Division rounds towards minus infinity, as in Python. The divisor is positive.
#define DEFINE_INTEGER(T)                                                                         \
    INLINE v##T abs_##T(v##T x) { return larger_##T(x, -x); }                                     \
    INLINE v##T maximum_##T(v##T a, v##T b) { return larger_##T(a, b); }                          \
    INLINE v##T minimum_##T(v##T a, v##T b) { return smaller_##T(a, b); }                         \
    INLINE v##T floordiv_##T(v##T a, v##T b) {                                                    \
        v##T negative = a >> (8 * sizeof(T) - 1);                                                 \
        return quotient_##T(a ^ negative, b) ^ negative;                                          \
    }                                                                                             \
    INLINE v##T mod_##T(v##T a, v##T b) { return a - floordiv_##T(a, b) * b; }
DEFINE_INTEGER(i32)
DEFINE_INTEGER(i64)

// As fma, but it overwrites the first operand, so that a coefficient can stay in its register.
INLINE vf32 scale_add_f32(vf32 a, vf32 b, vf32 c) {
#if AVX
    __asm__("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
    return a;
#else
    return fma_f32(a, b, c);
#endif
}
#define scale_add_f64 fma_f64

#define DEFINE_FLOAT(T, BITS, MAGNITUDE)                                                          \
    INLINE v##T abs_##T(v##T x) { return (v##T)((BITS)x & MAGNITUDE); }                           \
    INLINE v##T copysign_##T(v##T x, v##T sign) {                                                 \
        return (v##T)((BITS)x & MAGNITUDE | (BITS)sign & ~MAGNITUDE);                             \
    }                                                                                             \
    INLINE v##T maximum_##T(v##T a, v##T b) { return blend_##T(b != b, b, larger_##T(b, a)); }    \
    INLINE v##T minimum_##T(v##T a, v##T b) { return blend_##T(b != b, b, smaller_##T(b, a)); }   \
    INLINE v##T clamp_##T(v##T x, T low, T high) {                                                \
        return smaller_##T(splat_##T(high), larger_##T(splat_##T(low), x));                       \
    }                                                                                             \
    INLINE v##T rsqrt_##T(v##T x) { return 1 / sqrt_##T(x); }                                     \
    INLINE v##T horner_##T(v##T x, const T *coefficients, int count) {                            \
        v##T sum = splat_##T(coefficients[0]);                                                    \
        UNROLLED for (int i = 1; i < count; i++)                                                  \
            sum = scale_add_##T(sum, x, splat_##T(coefficients[i]));                              \
        return sum;                                                                               \
    }
DEFINE_FLOAT(f32, vi32, INT32_MAX)
DEFINE_FLOAT(f64, vi64, INT64_MAX)

// The coefficients start with that of the highest power.
#define polynomial(T, x, ...)                                                                     \
    horner_##T(x, (const T[]){__VA_ARGS__}, sizeof((const T[]){__VA_ARGS__}) / sizeof(T))

// exp(x) = 2^n exp(r), for x from -104 to 89. No one float holds every such 2^n, so it takes two
// factors, unless `lift` is given: a number that brings n + lift between -127 and 126.
INLINE vf32 exp_within(vf32 x, const int lift) {
    // Adding it leaves a whole number in the low bits, with the bias of each factor's exponent.
    const vf32 shifter = splat_f32(0x1.8p23f + (lift ? 128 + lift : 254));
    vf32 shifted = fma_f32(x, splat_f32(1.44269504f), shifter), n = shifted - shifter;
    vf32 r = fma_f32(n, splat_f32(2.12194440e-4f), fma_f32(n, splat_f32(-0.693359375f), x));
#if AVX512
    const f32 unit = 1;
#else
    const f32 unit = lift ? __builtin_ldexpf(1, -1 - lift) : 1;
#endif
    vf32 y = polynomial(
        f32, r, 0.0013814558f * unit, 0.00836873613f * unit, 0.041668389f * unit,
        0.166665211f * unit, 0.49999994f * unit, unit, unit);
#if AVX512
    __asm__("vscalefps %1, %0, %0" : "+v"(y) : "v"(n));
    return y;
#else
    const vi32 power = (vi32)shifted << 23, half = (vi32)shifted >> 1 << 23;
    return lift ? y * (vf32)power : y * (vf32)half * (vf32)(power - half);
#endif
}

// These give the same bits.
INLINE vf32 exp_f32(vf32 x) { return exp_within(clamp_f32(x, -104, 89), 0); }
INLINE vf32 exp_of_negative(vf32 x) { return exp_within(larger_f32(splat_f32(-104), x), 64); }

// exp(x) for x <= 0, as a weight beside one of 1, which dwarfs the error that x brings into a small
// result. Those too small to count are 0: a subnormal number takes some processors a hundred cycles.
INLINE vf32 weight_f32(vf32 x) {
    const vf32 lowest = splat_f32(-115);
    vf32 power = x * 1.44269504f, fraction;
#if AVX512
    __asm__("vreduceps $9, %1, %0" : "=v"(fraction) : "v"(power));
#else
    const vf32 shifter = splat_f32(0x1.8p23f), bounded = larger_f32(lowest, power);
    const vf32 shifted = bounded - 0.5f + shifter;
    fraction = bounded - (shifted - shifter);
#endif
    vf32 y = polynomial(
        f32, fraction, 0.00186714449f, 0.00901699997f, 0.055799935f, 0.240164444f, 0.693151295f, 1);
#if AVX512
    uint16_t counts;
    __asm__("vcmpnltps %2, %1, %0" : "=Yk"(counts) : "v"(power), "v"(lowest));
    __asm__("vscalefps %1, %0, %0%{%2%}%{z%}" : "+v"(y) : "v"(power), "Yk"(counts));
    return y;
#else
    return y * (vf32)(((vi32)shifted + 127) << 23 & ~(power < lowest));
#endif
}

INLINE vf64 exp_f64(vf64 x) {
    x = clamp_f64(x, -746, 710);
    const vf64 shifter = splat_f64(0x1.8p52);
    vf64 shifted = fma_f64(x, splat_f64(1.4426950408889634), shifter), n = shifted - shifter;
    vf64 r = fma_f64(n, splat_f64(-0x1.62e42fee00000p-1), x);
    r = fma_f64(n, splat_f64(-0x1.a39ef35793c76p-33), r);
    vf64 y = polynomial(
        f64, r, 1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880,
        1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1, 1);
    vi64 power = (vi64)shifted - (vi64)shifter, half = power >> 1;
    return y * (vf64)((half + 1023) << 52) * (vf64)((power - half + 1023) << 52);
}

INLINE vf32 sigmoid_f32(vf32 x) { return 1 / (1 + exp_within(clamp_f32(-x, -80, 89), -4)); }
INLINE vf64 sigmoid_f64(vf64 x) { return 1 / (1 + exp_f64(-x)); }

// x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2.
INLINE vf32 log_f32(vf32 x) {
    const f32 infinity = __builtin_inff();
    vbool subnormal = x < 0x1p-126f;
    vi32 raw = (vi32)where_f32(subnormal, x * 0x1p23f, x), power = (raw - 0x3f3504f3) >> 23;
    vf32 f = (vf32)(raw - (power << 23)) - 1, n = convert(power - (subnormal & 23), vf32);
    vf32 tail = polynomial(
        f32, f, -0.0763442963f, 0.127615497f, -0.131601945f, 0.142017618f, -0.166233569f,
        0.200012267f, -0.250008225f, 0.333333313f, -0.5f);
    vf32 y = fma_f32(n, splat_f32(0.693147181f), fma_f32(f * f, tail, f));
    y = where_f32(x == 0, splat_f32(-infinity), where_f32(x < infinity, y, x));
    return where_f32(x < 0, splat_f32(__builtin_nanf("")), y);
}

// tanh and erf are quotients of polynomials, up to where they round to 1.
INLINE vf32 saturated(vf32 x, f32 limit, vf32 quotient) {
    return where_f32(abs_f32(x) >= limit, copysign_f32(splat_f32(1), x), clamp_f32(quotient, -1, 1));
}

INLINE vf32 tanh_f32(vf32 x) {
    vf32 s = x * x;
    vf32 p = polynomial(f32, s, 1.33547244e-08f, 2.06091318e-05f, 0.00349559146f, 0.133810282f, 1);
    vf32 q = polynomial(f32, s, 7.77658556e-07f, 0.000328563998f, 0.0258769952f, 0.467143446f, 1);
    return saturated(x, 9, x * p / q);
}

INLINE vf32 erf_f32(vf32 x) {
    vf32 s = x * x;
    vf32 p = polynomial(
        f32, s, 2.05008928e-06f, 0.000284883223f, 0.00376562751f, 0.0527487583f, 0.19040668f,
        1.12837911f);
    vf32 q = polynomial(
        f32, s, 3.80917591e-05f, 0.00116253854f, 0.0149692371f, 0.114109203f, 0.502076268f, 1);
    return saturated(x, 3.92f, x * p / q);
}

// sin(x + pi * turn), for a turn of 0 or 1/2. The argument is reduced in double precision.
INLINE vf32 sine(vf32 x, f32 turn, f32 (*exact)(f32)) {
    vf32 n = round_f32(x * 0.318309886f + turn);
    vf64 turns = convert(n - turn, vf64);
    vf64 reduced = convert(x, vf64) - turns * 0x1.921fb54p1 - turns * 0x1.10b4611a62633p-29;
    vf32 r = convert(reduced, vf32), s = r * r;
    vf32 y = r * polynomial(
        f32, s, -2.39073596e-08f, 2.75265188e-06f, -0.000198408918f, 0.00833333097f,
        -0.166666672f, 1);
    y = (vf32)((vi32)y ^ convert(n, vi32) << 31);
    for (unsigned huge = bits(abs_f32(x) > 0x1p18f); huge; huge &= huge - 1)
        y[__builtin_ctz(huge)] = exact(x[__builtin_ctz(huge)]);
    return where_f32((x == 0) & -(turn == 0), x, y);
}

f32 sinf(f32), cosf(f32);
INLINE vf32 sin_f32(vf32 x) { return sine(x, 0, sinf); }
INLINE vf32 cos_f32(vf32 x) { return sine(x, 0.5f, cosf); }

// Beyond 1 it is a right angle less the angle of the reciprocal.
INLINE vf32 atan_f32(vf32 x) {
    vbool is_steep = abs_f32(x) > 1;
    vf32 r = where_f32(is_steep, 1 / abs_f32(x), abs_f32(x)), s = r * r;
    vf32 tail = polynomial(
        f32, s, 0.0029206383f, -0.0163677149f, 0.0432115197f, -0.0755218565f, 0.106659919f,
        -0.142110527f, 0.199937731f, -0.333331525f);
    vf32 angle = fma_f32(r * s, tail, r);
    return copysign_f32(where_f32(is_steep, 1.57079637f - angle, angle), x);
}

// The sum of x^k / (2k + 1), for k below `terms`, which is even. Pairs shorten the chain of steps.
INLINE vf64 odd_reciprocals(vf64 x, int terms) {
    vf64 sum = x * (1. / (2 * terms - 1)) + 1. / (2 * terms - 3);
    UNROLLED for (int k = terms - 4; k >= 0; k -= 2)
        sum = sum * (x * x) + (x * (1. / (2 * k + 3)) + 1. / (2 * k + 1));
    return sum;
}

// From the nearest multiple of an eighth of a turn, where the series is short.
INLINE vf64 atan_f64(vf64 x) {
    vf64 a = abs_f64(x), one = splat_f64(1), eighth = splat_f64(0.7853981633974483);
    vbool is_flat = compare_wide(a, <, splat_f64(0.41421356237309503));
    vbool is_steep = compare_wide(a, >, splat_f64(2.414213562373095));
    vf64 r = where_f64(is_flat, a, where_f64(is_steep, -one, a - 1))
        / where_f64(is_flat, one, where_f64(is_steep, a, a + 1));
    vf64 start = where_f64(is_flat, splat_f64(0), where_f64(is_steep, 2 * eighth, eighth));
    return copysign_f64(start + r * odd_reciprocals(-r * r, 20), x);
}

// In double precision, since the exponent multiplies the logarithm's error. Exact powers stay so.
INLINE vf32 pow_f32(vf32 x, vf32 y) {
    const f32 infinity = __builtin_inff();
    vf32 size = abs_f32(x);
    vbool subnormal = size < 0x1p-126f;
    vi32 raw = (vi32)where_f32(subnormal, size * 0x1p23f, size), power = (raw - 0x3f3504f3) >> 23;
    vf32 n = where_f32(size < infinity, convert(power - (subnormal & 23), vf32), size);
    n = where_f32(size == 0, splat_f32(-infinity), n);
    vf64 m = convert((vf32)(raw - (power << 23)), vf64), t = (m - 1) / (m + 1);
    vf64 twos = convert(n, vf64) + t * odd_reciprocals(t * t, 6) * 2.8853900817779268;
    twos *= convert(y, vf64);
    vf32 whole = round_f32(clamp_f32(convert(twos, vf32), -200, 200));
    vf64 r = (twos - convert(whole, vf64)) * 0.6931471805599453, sum = splat_f64(1. / 40320);
    double factor = 1. / 40320;
    UNROLLED for (int k = 8; k > 0; k--) sum = sum * r + (factor *= k);
    vi32 all = convert(whole, vi32), half = all >> 1;
    vf32 result = where_f32(abs_f32(whole) == 200, splat_f32(1), convert(sum, vf32));
    result = result * (vf32)((half + 127) << 23) * (vf32)((all - half + 127) << 23);
    result = where_f32((y == 0) | ((size == 1) & (y == y)) | (x == 1), splat_f32(1), result);
    vbool is_whole = trunc_f32(y) == y, is_odd = is_whole & (trunc_f32(y * 0.5f) != y * 0.5f);
    result = where_f32(is_odd, copysign_f32(result, x), result);
    return where_f32((x < 0) & (size < infinity) & ~is_whole, splat_f32(__builtin_nanf("")), result);
}

// While the quotient is a whole number that the type holds, one fused step gives the exact rest.
// Rounding may have made the quotient one too large. The C library takes the other lanes.
#if defined(__FMA__) || defined(__aarch64__)
#define DEFINE_FMOD(T, LIMIT, exact)                                                              \
    INLINE v##T fmod_##T(v##T x, v##T y) {                                                        \
        v##T a = abs_##T(x), b = abs_##T(y), whole = trunc_##T(a / b);                            \
        v##T rest = fma_##T(-whole, b, a);                                                        \
        v##T result = copysign_##T(blend_##T(rest < 0, rest + b, rest), x);                       \
        vbool is_easy = convert((whole < LIMIT) & (rest == rest), vbool);                         \
        for (unsigned hard = bits(~is_easy); hard; hard &= hard - 1)                              \
            result[__builtin_ctz(hard)] = exact(x[__builtin_ctz(hard)], y[__builtin_ctz(hard)]);  \
        return result;                                                                            \
    }
DEFINE_FMOD(f32, 0x1p23f, __builtin_fmodf)
DEFINE_FMOD(f64, 0x1p52, __builtin_fmod)
#else
BY_PAIR(fmod, f32, __builtin_fmodf)
BY_PAIR(fmod, f64, __builtin_fmod)
#endif
