// A tile of a matrix product, on FACTOR elements. One factor is a panel whose columns fill the
// lanes; the other has STORED elements, which are read one at a time, wherever they lie.
//
// A sum runs through the depth in stretches, each from zero, since one long chain of additions
// loses digits. The stretches are added in turn, as in a BLAS.
#pragma once
#include "memory.h"

#define F(name) PASTE(name##_, FACTOR)
#define FACTORS PASTE(v, FACTOR)
#define STRETCH 512
#define LINE (64 / (i64)sizeof(STORED))

#ifdef PAIRED
// One instruction multiplies two bfloat16 steps of the depth, which share a lane.
#define STEP 2
INLINE vf32 scalar_at(const bf16 *from) { return (vf32)repeat_i32((const i32 *)from); }
INLINE vf32 multiply_add(vf32 a, vf32 b, vf32 c) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}

// Moves each odd row of a panel of bfloat16 values into the empty halves of the row before.
static void pair_rows(f32 *panel, i64 stride, i64 depth, i64 columns) {
    for (f32 *row = panel; row < panel + depth * stride; row += 2 * stride)
        for (i64 i = 0; i < columns; i += LANES) {
            vu32 even = (vu32)load_f32(row + i, LANES), odd = (vu32)load_f32(row + stride + i, LANES);
            store_f32(row + i, (vf32)(even >> 16 | odd & 0xffff0000), LANES);
        }
}
#else
#define STEP 1
#define scalar_at PASTE(repeat_, FACTOR)
#define multiply_add PASTE(fma_, FACTOR)
#endif

typedef struct {
    FACTOR *sums;
    i64 sums_stride;
    const STORED *scalars;
    i64 row_stride, depth_stride;
    const FACTOR *panel;
    i64 panel_stride;
    i64 depth;
    bool resumes;  // whether the sums hold the result of the depth before
} product;

// The sums of `rows` rows and `vectors` vectors of columns, all held in registers.
INLINE void multiply_stretch(const product p, i64 row, i64 column, const int rows, const int vectors) {
    FACTOR *sums = p.sums + row * p.sums_stride + column;
    const STORED *scalars = p.scalars + row * p.row_stride;
    const FACTOR *panel = p.panel + column;
    FACTORS held[16][4], columns[4];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) held[i][j] = (FACTORS){0};
    for (i64 line = 0; line < p.depth; line += LINE) {
        if (p.depth_stride == 1)
            UNROLLED for (int i = 0; i < rows; i++)
                __builtin_prefetch(scalars + (rows + i) * p.row_stride);
        _Pragma("GCC unroll 1") for (i64 left = least(LINE, p.depth - line); left; left -= STEP) {
            UNROLLED for (int j = 0; j < vectors; j++) columns[j] = F(load)(panel + j * LANES, LANES);
            UNROLLED for (int i = 0; i < rows; i++) {
                const FACTORS scalar = scalar_at(scalars + i * p.row_stride);
                UNROLLED for (int j = 0; j < vectors; j++)
                    held[i][j] = multiply_add(scalar, columns[j], held[i][j]);
            }
            scalars += STEP * p.depth_stride, panel += STEP * p.panel_stride;
        }
    }
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) {
            FACTOR *to = sums + i * p.sums_stride + j * LANES;
            F(store)(to, p.resumes ? F(load)(to, LANES) + held[i][j] : held[i][j], LANES);
        }
}

INLINE void multiply_block(const product p, i64 row, i64 column, const int rows, const int vectors) {
    for (i64 done = 0; done < p.depth; done += STRETCH) {
        product part = p;
        part.scalars += done * p.depth_stride, part.panel += done * p.panel_stride;
        part.depth = least(STRETCH, p.depth - done), part.resumes |= done > 0;
        multiply_stretch(part, row, column, rows, vectors);
    }
}

INLINE void multiply_rows(const product p, i64 row, i64 columns, const int rows, const int vectors) {
    i64 column = 0;
    for (; column + (vectors - 1) * LANES < columns; column += vectors * LANES)
        multiply_block(p, row, column, rows, vectors);
    if (vectors > 2 && column + LANES < columns) {
        multiply_block(p, row, column, rows, 2);
        column += 2 * LANES;
    }
    if (vectors > 1 && column < columns) multiply_block(p, row, column, rows, 1);
}

// The panel and the sums are padded to whole vectors.
INLINE void multiply(const product p, i64 rows, i64 columns, const int block_rows, const int width) {
    const int vectors = width / LANES;
    i64 row = 0;
    for (; row + block_rows <= rows; row += block_rows)
        multiply_rows(p, row, columns, block_rows, vectors);
    if (block_rows > 4)
        for (; row + 4 <= rows; row += 4) multiply_rows(p, row, columns, 4, vectors);
    for (; row < rows; row++) multiply_rows(p, row, columns, 1, vectors);
}

#undef F
#undef FACTORS
