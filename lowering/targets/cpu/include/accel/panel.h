// What all products share: their operands, and the layouts of the panel.
//
// The panel is the factor whose columns fill the lanes. It lies either in rows, or in strips, each
// as wide as a block of sums and one unbroken stream through the depth.
#pragma once
#include "memory.h"

// GCC's allocator, working loop by loop, spills a block of sums that only just fits. Before release
// 12 this pragma forgets the command line, so it repeats what results depend on.
#ifndef __clang__
#pragma GCC optimize("ira-region=one", "fp-contract=off", "wrapv", "no-strict-aliasing")
#endif

#define TURN 4  // steps of the depth in each turn of the innermost loop
#define SHALLOW 16  // the most steps of a strip that is copied

typedef struct {
    void *sums;
    i64 sums_stride;
    const void *scalars;
    i64 row_stride, depth_stride;
    const void *panel;
    i64 panel_stride;   // from one step to the next
    i64 column_stride;  // 1 for rows. A strip starts at its first column times this.
    i64 depth;
    i64 stretch;  // of the depth, if it is shorter than the terms need
    bool is_run;  // of a grouped product, whose strips are one vector wide
    i64 skew;     // how far into a vector the run starts
    const i32 *flags;    // if it `is_filtered`: only the rows whose flag is `kept` need sums
    bool is_filtered, kept;
    const i32 *listed;   // the numbers of those rows
    const char *result;  // where the sums are bound for, if that is to be asked for early
    i64 result_row, result_column, result_size;  // its strides and its elements, in bytes
    bool resumes;          // whether the sums hold the result of the depth before
    bool fetches_scalars;  // of the next rows, early
    bool fetches_sums;     // of the next strip
    bool copies_strips;    // whose rows would evict one another from the first-level cache
    int bytes_ahead;       // of the panel, to ask for in each turn
} product;

INLINE i64 vector_stride(const product p) { return p.is_run ? LANES * p.column_stride : LANES; }

// How far a row of a block is from where the block starts. Listed rows count from the tile's first.
INLINE i64 row_from(const product p, i64 first, i64 i) {
    return p.is_filtered ? p.listed[first + i] : i;
}

// Lists the rows that are kept, and returns how many to multiply: others fill up the last block.
// The list goes on with the next tile's first rows, to ask for.
#define LISTED_AHEAD 32
INLINE i64 list_rows(const product p, i32 *listed, i64 rows, const int height) {
    i64 count = 0;
    for (i64 row = 0; row < rows; row++) listed[count] = row, count += (bool)p.flags[row] == p.kept;
    for (i64 row = 0; row < rows && count % height; row++)
        listed[count] = row, count += (bool)p.flags[row] != p.kept;
    for (int i = 0; i < LISTED_AHEAD; i++) listed[count + i] = rows + i;
    return count;
}

// What to ask for while a strip is multiplied.
typedef struct {
    const char *next;
    i64 gap;  // from one stream to the next, in bytes
} streams;

// `done` of the steps of `p` come before this stretch, and `length` are in it.
INLINE streams streams_ahead(const product p, i64 column, i64 columns, int width, i64 done,
                             i64 length, int size) {
    i64 start, gap = length * width / STREAMS;
    if (p.column_stride == 1) {  // the rows below, in the order of their addresses
        const i64 passed = column * length / STREAMS;
        start = (done + length + passed / columns) * p.panel_stride + passed % columns;
        gap = length / STREAMS * p.panel_stride;
    } else if (done + length < p.depth || p.depth == p.column_stride) {
        start = column * p.column_stride + (done + length) * width;
    } else {  // the next strip, or else the first again and deeper
        start = column + width < columns ? (column + width) * p.column_stride : p.depth * width;
    }
    return (streams){(const char *)p.panel + start * size, gap * size};
}

// Rows that are whole pages apart share a set of the first-level cache, which AMD's prefetches
// fill too. The next rows are then asked for this many bytes on, so as not to evict those in use.
INLINE i64 aside(i64 row_bytes) { return row_bytes % 4096 ? 0 : 256; }

// One row's share of the lines. If they run across the rows, each row takes another column.
INLINE void fetch_result(const product p, i64 row, const int width) {
    const int in_line = 64 / p.result_size;
    const i64 first = p.result_row == p.result_size ? (uint64_t)row % in_line : 0;
    UNROLLED for (int j = 0; j < width; j += in_line)
        __builtin_prefetch(p.result + row * p.result_row + (first + j) * p.result_column, 0, 2);
}

// Packs each `count` rows into one, whose lanes then hold that many steps of the depth.
// `shift` drops the empty half of a bfloat16, and `flip` makes bytes unsigned.
INLINE void interleave(void *panel, i64 rows, i64 width, int count, int shift, uint32_t flip) {
    const int bits = 32 / count;
    for (i64 row = 0; row < rows / count; row++)
        for (i64 column = 0; column < width; column += LANES) {
            vu32 packed = {0};
            UNROLLED for (int i = 0; i < count; i++) {
                const i32 *from = (i32 *)panel + (count * row + i) * width + column;
                packed |= ((vu32)load_i32(from, LANES) >> shift & (1u << bits) - 1) << bits * i;
            }
            store_i32((i32 *)panel + row * width + column, (vi32)(packed ^ flip), LANES);
        }
}
