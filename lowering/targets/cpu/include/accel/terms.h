// What a product adds to a vector of sums at each step, other than a plain multiplication.
// `product/terms.py` says when each is used.
#pragma once
#include "functions.h"
#include "panel.h"

#ifdef __x86_64__
#define DEFINE_TERM(name, T, text)                                                                \
    INLINE v##T name(v##T scalar, v##T column, v##T sums) {                                       \
        __asm__(text " %2, %1, %0" : "+v"(sums) : "v"(column), "v"(scalar));                      \
        return sums;                                                                              \
    }
DEFINE_TERM(add_bf16_pairs, f32, "vdpbf16ps")
DEFINE_TERM(add_i8_quads, i32, "vpdpbusd")

// That instruction wants unsigned columns, so the panel holds them 128 too large.
INLINE void remove_offset(const product p, i64 rows, i64 columns) {
    for (i64 row = 0; row < rows; row++) {
        const i32 *scalars = (const i32 *)((const i8 *)p.scalars + row * p.row_stride);
        vi32 excess = {0};
        FOR_LANES(step, p.depth / 4, {
            excess = add_i8_quads(load_i32(scalars + step, n), splat_i32(0x80808080), excess);
        });
        excess = across(add_i32, excess);
        i32 *sums = (i32 *)p.sums + row * p.sums_stride;
        for (i64 column = 0; column < columns; column += LANES)
            store_i32(sums + column, load_i32(sums + column, LANES) - excess, LANES);
    }
}

// Makes a row of bytes into scalars for the term below.
INLINE void widen_row(i16 *to, const i8 *from, i64 length, i64 ahead) {
    i64 i = 0;
    for (; i + 2 * LANES <= length; i += 2 * LANES) {
        vi32 wide;
        __asm__("vpmovsxbw %1, %0" : "=v"(wide) : "m"(*(const i8(*)[2 * LANES])(from + i)));
        store_i32((i32 *)(to + i), wide, LANES);
        __builtin_prefetch(from + i + ahead, 0, 2);
    }
    for (; i < length; i++) to[i] = from[i];
}

INLINE vi32 add_i16_pairs(vi32 scalar, vi32 column, vi32 sums) {
    vi32 term;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sums), "=&v"(term) : "v"(column), "v"(scalar));
    return sums;
}
#endif

// Or the compiler would regroup the additions of integers, and run out of registers.
#if AVX
#define IN_REGISTER(v) __asm__("" : "+v"(v))
#else
#define IN_REGISTER(v)
#endif

#define DEFINE_COUNT(name, op)                                                                    \
    INLINE vi32 add_##name##_bits(vi32 scalar, vi32 column, vi32 sums) {                          \
        sums += partial_counts(scalar op column);                                                 \
        IN_REGISTER(sums);                                                                        \
        return sums;                                                                              \
    }
DEFINE_COUNT(xor, ^)
DEFINE_COUNT(and, &)
DEFINE_COUNT(or, |)
