// Loads and stores for each element type, and the conversions between memory and vectors.
#pragma once
#include "vector.h"

#if AVX && !defined(__clang__)  // GCC would widen half a vector at a time
#define DEFINE_EXTEND(T, V, text)                                                                 \
    INLINE vi32 widen_##T(V narrow) {                                                             \
        vi32 wide;                                                                                \
        __asm__(text " %1, %0" : "=v"(wide) : "vm"(narrow));                                       \
        return wide;                                                                              \
    }
#else
#define DEFINE_EXTEND(T, V, text) INLINE vi32 widen_##T(V narrow) { return convert(narrow, vi32); }
#endif
DEFINE_EXTEND(u8, vu8, "vpmovzxbd")
DEFINE_EXTEND(i8, vi8, "vpmovsxbd")
DEFINE_EXTEND(u16, vu16, "vpmovzxwd")
DEFINE_EXTEND(i16, vi16, "vpmovsxwd")

INLINE vi16 narrow_i16(vi32 v) { return convert(v, vi16); }
#if AVX && !AVX512  // compilers take five instructions
INLINE vi8 narrow_i8(vi32 v) {
    __asm__("vpshufb %1, %0, %0" : "+x"(v) : "xm"(splat_i32(0x0c080400)));
    __asm__("vpermd %0, %1, %0" : "+x"(v) : "x"((vi32){0, 4}));
    vi8 narrow;
    __builtin_memcpy(&narrow, &v, sizeof narrow);
    return narrow;
}
#else
INLINE vi8 narrow_i8(vi32 v) { return convert(narrow_i16(v), vi8); }
#endif
INLINE vu8 narrow_u8(vi32 v) { return (vu8)narrow_i8(v); }
INLINE vi32 round_to_i16(vi32 v) { return v << 16 >> 16; }
INLINE vi32 round_to_i8(vi32 v) { return v << 24 >> 24; }
INLINE vi32 round_to_u8(vi32 v) { return v & 0xff; }

INLINE vbool widen_flag(vu8 v) { return widen_u8(v) != 0; }
INLINE vu8 narrow_flag(vbool v) { return narrow_u8(v & 1); }

INLINE vf32 round_to_bf16(vf32 v) {
    vu32 raw = (vu32)v;
    vu32 nearest = (raw + 0x7fff + (raw >> 16 & 1)) & 0xffff0000;
    return where_f32(v != v, splat_f32(__builtin_nanf("")), (vf32)nearest);
}
INLINE vf32 widen_bf16(vu16 v) { return (vf32)(widen_u16(v) << 16); }
INLINE vu16 narrow_rounded_bf16(vf32 v) { return (vu16)narrow_i16((vi32)v >> 16); }
INLINE vu16 narrow_bf16(vf32 v) { return narrow_rounded_bf16(round_to_bf16(v)); }

INLINE vf32 widen_f16(vu16 v) {
    vf32 wide;
#if AVX
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "vm"(v));
#else
    vi32 raw = widen_u16(v), magnitude = raw & 0x7fff;
    vi32 bias = where_i32(magnitude >= 0x7c00, splat_i32(224 << 23), splat_i32(112 << 23));
    vf32 normal = (vf32)((magnitude << 13) + bias), tiny = convert(magnitude, vf32) * 0x1p-24f;
    wide = (vf32)((vi32)where_f32(magnitude < 0x400, tiny, normal) | (raw & 0x8000) << 16);
#endif
    return wide;
}

INLINE vu16 narrow_f16(vf32 v) {
    vu16 narrow;
#if AVX
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(v));
#else
    vi32 magnitude = (vi32)v & 0x7fffffff;
    // Floats near 0.5 are as far apart as subnormal halves, so adding 0.5 does the rounding.
    vi32 tiny = (vi32)((vf32)magnitude + 0.5f) - (126 << 23);
    vi32 normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    vi32 raw = where_i32(magnitude < 113 << 23, tiny, smaller_i32(normal, splat_i32(0x7c00)));
    narrow = (vu16)narrow_i16(raw | (v != v) & 0x200 | (vi32)v >> 16 & 0x8000);
#endif
    return narrow;
}
INLINE vf32 round_to_f16(vf32 v) { return widen_f16(narrow_f16(v)); }

// The first `count` bytes, of at most 8. Two reads overlap where one would go too far.
#define BYTES_OF(T, from) ({ T part; __builtin_memcpy(&part, from, sizeof(T)); (uint64_t)part; })
#define BOTH_ENDS(T, from, count)                                                                 \
    (BYTES_OF(T, from) | BYTES_OF(T, from + count - sizeof(T)) << 8 * (count - sizeof(T)))
INLINE uint64_t read_word(const char *from, int count) {
    if (count >= 8) return BYTES_OF(uint64_t, from);
    if (count >= 4) return BOTH_ENDS(uint32_t, from, count);
    if (count >= 2) return BOTH_ENDS(uint16_t, from, count);
    return count > 0 ? BYTES_OF(u8, from) : 0;
}

// Moves the first `n` elements of a vector, and touches no memory past them. The vector is put
// together in registers: a load has to wait until several smaller stores have reached the cache.
INLINE void read_lanes(void *vector, const char *from, int n, int size) {
    const int count = n * size, whole = LANES * size;
#if defined(__AVX512BW__)
    UNROLLED for (int at = 0; at < whole; at += 64) {
        const VECTOR(char, 64) raw = __builtin_ia32_loaddquqi512_mask(
            (const void *)(from + at), (VECTOR(char, 64)){0},
            __builtin_ia32_bzhi_di(-1, most(count - at, 0)));
        __builtin_memcpy((char *)vector + at, &raw, least(whole, 64));
    }
    return;
#elif defined(__AVX2__)
    if (size >= 4) {
        UNROLLED for (int at = 0; at < whole; at += 32) {
            const VECTOR(i32, 8) ends = {4, 8, 12, 16, 20, 24, 28, 32};
            const VECTOR(i32, 8) raw =
                __builtin_ia32_maskloadd256((const void *)(from + at), ends <= count - at);
            __builtin_memcpy((char *)vector + at, &raw, least(whole, 32));
        }
        return;
    }
#endif
    UNROLLED for (int at = 0; at < whole; at += 16) {
        const VECTOR(uint64_t, 2) raw = {
            read_word(from + at, count - at), read_word(from + at + 8, count - at - 8)};
        __builtin_memcpy((char *)vector + at, &raw, least(whole, 16));
    }
}

INLINE void write_lanes(void *to, const void *vector, int n, int size) {
#if AVX512
    if (size * LANES <= 64 && !__builtin_constant_p(n)) {
        VECTOR(char, 64) raw = {0};
        __builtin_memcpy(&raw, vector, size * LANES);
        __builtin_ia32_storedquqi512_mask(to, raw, __builtin_ia32_bzhi_di(-1, n * size));
        return;
    }
#endif
    __builtin_memcpy(to, vector, n * size);
}

// What a lane gets if `n` are in use. To read the first element again takes no branch.
#define LANE_OF(n, lane, from, own, first)                                                        \
    (__builtin_constant_p(n) ? (lane < (n) ? from[own] : 0) : from[lane < (n) ? own : first])

// For elements of type T, packed in vectors of type PACKED, and held in vectors of type V.
#define DEFINE_MEMORY(name, T, PACKED, V, widen, narrow)                                          \
    typedef PACKED __attribute__((aligned(1), may_alias)) unaligned_##name;                       \
    INLINE V load_##name(const T *from, int n) {                                                  \
        if (n == LANES) return widen(*(const unaligned_##name *)from);                            \
        PACKED v;                                                                                 \
        read_lanes(&v, (const char *)from, n, sizeof(T));                                         \
        return widen(v);                                                                          \
    }                                                                                             \
    INLINE V repeat_##name(const T *from) { return widen((PACKED){EACH_LANE(SAME, *from)}); }     \
    INLINE V first_##name(const T *from) { return widen((PACKED){*from}); }                       \
    INLINE V pack_##name(const T *v) { return widen((PACKED){EACH_LANE(ELEMENT_AT, v)}); }        \
    INLINE V load_strided_##name(const T *from, i64 stride, int n) {                              \
        T v[LANES];                                                                               \
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = LANE_OF(n, i, from, i * stride, 0);       \
        return pack_##name(v);                                                                    \
    }                                                                                             \
    INLINE void store_##name(T *to, V value, int n) {                                             \
        PACKED v = narrow(value);                                                                 \
        if (n == LANES) *(unaligned_##name *)to = v;                                              \
        else write_lanes(to, &v, n, sizeof(T));                                                   \
    }                                                                                             \
    INLINE void store_strided_##name(T *to, i64 stride, V value, int n) {                         \
        PACKED v = narrow(value);                                                                 \
        for (int i = 0; i < n; i++) to[i * stride] = v[i];                                        \
    }
#define ELEMENT_AT(array, lane) array[lane]
DEFINE_MEMORY(f32, f32, vf32, vf32, , )
DEFINE_MEMORY(f64, f64, vf64, vf64, , )
DEFINE_MEMORY(i32, i32, vi32, vi32, , )
DEFINE_MEMORY(i64, i64, vi64, vi64, , )
DEFINE_MEMORY(f16, f16, vu16, vf32, widen_f16, narrow_f16)
DEFINE_MEMORY(bf16, bf16, vu16, vf32, widen_bf16, narrow_bf16)
DEFINE_MEMORY(rounded_bf16, bf16, vu16, vf32, widen_bf16, narrow_rounded_bf16)
DEFINE_MEMORY(i16, i16, vi16, vi32, widen_i16, narrow_i16)
DEFINE_MEMORY(i8, i8, vi8, vi32, widen_i8, narrow_i8)
DEFINE_MEMORY(u8, u8, vu8, vi32, widen_u8, narrow_u8)
typedef u8 flag;  // a bool in memory
DEFINE_MEMORY(flag, flag, vu8, vbool, widen_flag, narrow_flag)

// Element by element, which is as fast as a gather instruction on most processors. The offsets may
// be of either integer type.
#define gather(name, from, offsets, n)                                                            \
    ({                                                                                            \
        const name *const table = from;                                                           \
        const __auto_type at = offsets;                                                           \
        name found[LANES];                                                                        \
        UNROLLED for (int lane = 0; lane < LANES; lane++)                                         \
            found[lane] = LANE_OF(n, lane, table, at[lane], at[0]);                               \
        pack_##name(found);                                                                       \
    })

// From a table of at most 16 floats, such as the levels of a 4-bit weight. Registers hold it.
#if AVX && !defined(__clang__)
#define DEFINE_LOOK_UP(name)                                                                      \
    INLINE vf32 look_up_##name(const name *table, const int length, vi32 at) {                    \
        const vf32 low = load_##name(table, least(length, LANES));                                \
        if (length <= LANES) return __builtin_shuffle(low, at);                                   \
        return __builtin_shuffle(low, load_##name(table + LANES, length - LANES), at);            \
    }
#else
#define DEFINE_LOOK_UP(name)                                                                      \
    INLINE vf32 look_up_##name(const name *levels, const int length, vi32 places) {               \
        return gather(name, levels, places & (vi32)((vu32)places < (uint32_t)length), LANES);     \
    }
#endif
DEFINE_LOOK_UP(f32)
DEFINE_LOOK_UP(f16)
DEFINE_LOOK_UP(bf16)

// How many of the first `n` elements equal the very first.
#define run_length(elements, n)                                                                   \
    ({                                                                                            \
        i64 length = 1;                                                                           \
        while (length < (n) && (elements)[length] == (elements)[0]) length++;                     \
        length;                                                                                   \
    })

// Each round zips the vectors that are `apart`. With AVX2, a zip across the halves of a register takes
// three instructions, so the halves are turned by themselves and then exchanged.
#define ZIP_ROUND(a, b, apart, pattern, second)                                                   \
    UNROLLED for (int i = 0; i < LANES / 2; i++) {                                                \
        const int group = i / (apart) * 2 * (apart), at = group + i % (apart);                    \
        b[2 * i] = shuffle(a[at], a[at + (apart)], pattern, 0);                                   \
        b[2 * i + 1] = shuffle(a[at], a[at + (apart)], pattern, second);                          \
    }                                                                                             \
    UNROLLED for (int i = 0; i < LANES; i++) a[i] = b[i];
#if LANES == 8 && !AVX512
#define ZIPPED_IN_HALVES(start, lane) ((lane) / 4 * 4 + ZIPPED(start, (lane) % 4))
#define HALVES(start, lane) ((start) + (lane) % 4 + (lane) / 4 * LANES)
#define turn_square(a, b)                                                                         \
    ZIP_ROUND(a, b, 2, ZIPPED_IN_HALVES, 2)                                                       \
    ZIP_ROUND(a, b, 2, ZIPPED_IN_HALVES, 2)                                                       \
    ZIP_ROUND(a, b, 4, HALVES, 4)                                                                 \
    UNROLLED for (int i = 0; i < LANES; i++) a[i] = b[i % 4 * 2 + i / 4];
#else
#define turn_square(a, b)                                                                         \
    UNROLLED for (int round = 1; round < LANES; round *= 2) {                                     \
        ZIP_ROUND(a, b, LANES / 2, ZIPPED, LANES / 2)                                             \
    }
#endif

// Turns `rows` x `columns` elements round, a square of vectors at a time. The rows of `to` are
// padded to whole vectors.
#define DEFINE_TRANSPOSE(T, STORED, load)                                                         \
    static __attribute__((unused)) void transpose_##STORED(                                       \
        T *to, i64 to_stride, const STORED *from, i64 from_stride, i64 rows, i64 columns) {       \
        for (i64 row = 0; row < rows; row += LANES)                                               \
            FOR_LANES(column, columns, {                                                          \
                v##T a[LANES], b[LANES];                                                          \
                UNROLLED for (int i = 0; i < LANES; i++) {                                        \
                    const STORED *line = from + least(row + i, rows - 1) * from_stride + column;  \
                    __builtin_prefetch(line + LANES * from_stride, 0, 2);                         \
                    a[i] = load(line, n);                                                         \
                }                                                                                 \
                turn_square(a, b);                                                                \
                UNROLLED for (int i = 0; i < LANES; i++)                                          \
                    if (i < n) store_##T(to + (column + i) * to_stride + row, a[i], LANES);       \
            });                                                                                   \
    }
DEFINE_TRANSPOSE(f32, f32, load_f32)
DEFINE_TRANSPOSE(f32, f16, load_f16)
DEFINE_TRANSPOSE(f32, bf16, load_bf16)
DEFINE_TRANSPOSE(i32, i32, load_i32)
DEFINE_TRANSPOSE(i32, i8, load_i8)
#if WIDE_LANES == LANES
DEFINE_TRANSPOSE(f64, f64, load_f64)
DEFINE_TRANSPOSE(i64, i64, load_i64)
#else
#define DEFINE_PLAIN_TRANSPOSE(T)                                                                 \
    static __attribute__((unused)) void transpose_##T(                                            \
        T *to, i64 to_stride, const T *from, i64 from_stride, i64 rows, i64 columns) {            \
        for (i64 row = 0; row < rows; row += LANES)                                               \
            for (i64 column = 0; column < columns; column++)                                      \
                UNROLLED for (int i = 0; i < LANES; i++)                                          \
                    to[column * to_stride + row + i] =                                            \
                        from[least(row + i, rows - 1) * from_stride + column];                    \
    }
DEFINE_PLAIN_TRANSPOSE(f64)
DEFINE_PLAIN_TRANSPOSE(i64)
#endif

// A user's index. One that is out of range is reported, and reads as 0 meanwhile. With a branch,
// no address waits for the test.
INLINE i64 in_range(i64 index, i64 size, int *strayed) {
    if (__builtin_expect_with_probability((uint64_t)index < (uint64_t)size, 1, 1)) return index;
    *strayed = 1;
    return 0;
}

INLINE vi32 in_range_i32(vi32 index, i64 size, int n, int *strayed) {
    vbool fits = (index >= 0) & (index <= (i32)least(size - 1, INT32_MAX));
    *strayed |= bits(~fits & first_lanes(n));
    return index & fits;
}

INLINE vi64 in_range_i64(vi64 index, i64 size, int n, int *strayed) {
    vbool fits = compare_wide(index, >=, splat_i64(0)) & compare_wide(index, <, splat_i64(size));
    *strayed |= bits(~fits & first_lanes(n));
    return index & convert(fits, vi64);
}

// The same, for a size that fits in 32 bits.
INLINE vi32 narrowed_in_range(vi64 index, i64 size, int n, int *strayed) {
    const union { vi64 whole; vi32 halves[2]; } words = {index};
    const vi32 low = shuffle(words.halves[0], words.halves[1], EVERY_OTHER, 0);
    const vi32 high = shuffle(words.halves[0], words.halves[1], EVERY_OTHER, 1);
    const vbool strays = (high != 0) | ((vu32)low >= (uint32_t)size);
    if (__builtin_expect(!bits(strays), 1)) return low;
    *strayed |= bits(strays & first_lanes(n));
    return low & ~strays;
}
