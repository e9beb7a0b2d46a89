// A tile of a product with only a few columns, as in a decoding step. Those would leave most lanes
// empty, so here the lanes run along the depth, and the large factor is read once, at the speed of
// memory. It has STORED elements; the few columns and the sums are f32.
#pragma once
#include "memory.h"

typedef struct {
    f32 *sums;  // with the rows side by side
    i64 sums_stride;
    const STORED *scalars;
    i64 row_stride;
    const f32 *panel;  // with the depth side by side
    i64 panel_stride;
    i64 depth;
} product;

#define STRETCH (512 * LANES)  // of the depth, summed from zero so that no digits are lost
#define ODD(x, lane) (2 * (lane) + 1)

// The sum of the lanes of each of LANES vectors.
INLINE vf32 sum_each(vf32 *v) {
    UNROLLED for (int count = LANES / 2; count; count /= 2)
        UNROLLED for (int i = 0; i < count; i++)
            v[i] = shuffle(v[2 * i], v[2 * i + 1], EVEN, 0) + shuffle(v[2 * i], v[2 * i + 1], ODD, 0);
    return v[0];
}

// A block has as many sums as a vector has lanes. At the edges it repeats the last row or column.
INLINE void multiply(const product p, i64 rows, i64 columns, const int height, const int width) {
    for (i64 row = 0; row < rows; row += height) {
        for (i64 column = 0; column < columns; column += width) {
            vf32 sums = {0};
            for (i64 done = 0; done < p.depth; done += STRETCH) {
                vf32 held[LANES] = {{0}};
                FOR_LANES(step, least(STRETCH, p.depth - done), {
                    UNROLLED for (int i = 0; i < height; i++) {
                        const STORED *from =
                            p.scalars + least(row + i, rows - 1) * p.row_stride + done + step;
                        const vf32 large = PASTE(load_, STORED)(from, n);
                        __builtin_prefetch(from + 2 * height * p.row_stride, 0, 2);
                        UNROLLED for (int j = 0; j < width; j++) {
                            const f32 *few = p.panel + least(column + j, columns - 1) * p.panel_stride;
                            vf32 *sum = &held[j * height + i];
                            *sum = fma_f32(large, load_f32(few + done + step, n), *sum);
                        }
                    }
                });
                sums += sum_each(held);
            }
            UNROLLED for (int j = 0; j < width; j++) {
                f32 *to = p.sums + least(column + j, columns - 1) * p.sums_stride + row;
                __builtin_memcpy(to, (const f32 *)&sums + j * height, height * sizeof(f32));
            }
        }
    }
}
