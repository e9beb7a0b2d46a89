// A tile of a matrix product, included once for each kind of product in a kernel:
//
//   PRODUCT  begins the names
//   FACTOR   the type of the sums, and of the lanes of the panel
//   STORED   the type of the scalars, which are read a lane's worth at a time wherever they lie
//   ADD      adds the term of a scalar and a vector of the panel to a vector of sums
//   TOTAL    makes numbers of those sums
//   STRETCH  how many steps they take from zero. One long chain of additions would lose digits.
//   MEND     if it is defined, puts the finished sums right
//   ENTRIES  if it is defined, each step has a table of so many rows, of which a scalar names one
#include "terms.h"

#define P(name) PASTE(PRODUCT, _##name)
#define F(name) PASTE(name##_, FACTOR)
#define FACTORS PASTE(v, FACTOR)

// One step of a block of sums that registers hold.
#ifdef ENTRIES
#define STEP 1
INLINE void P(step)(FACTORS held[][4], const product p, const STORED *scalars, const FACTOR *panel,
                    const i64 *starts, const int rows, const int vectors) {
    UNROLLED for (int i = 0; i < rows; i++) {
        const FACTOR *entry = panel + scalars[starts[i]] * (p.panel_stride / ENTRIES);
        UNROLLED for (int j = 0; j < vectors; j++) {
            held[i][j] += F(load)(entry + j * LANES, LANES);
            IN_REGISTER(held[i][j]);
        }
    }
}
#else
#define STEP (i64)(sizeof(FACTOR) / sizeof(STORED))  // of the depth, in each lane
INLINE void P(step)(FACTORS held[][4], const product p, const STORED *scalars, const FACTOR *panel,
                    const i64 *starts, const int rows, const int vectors) {
    FACTORS columns[4];
    UNROLLED for (int j = 0; j < vectors; j++)
        columns[j] = F(load)(panel + j * vector_stride(p), LANES);
    UNROLLED for (int i = 0; i < rows; i++) {
        const FACTORS scalar = F(repeat)((const FACTOR *)(scalars + starts[i]));
        UNROLLED for (int j = 0; j < vectors; j++) held[i][j] = ADD(scalar, columns[j], held[i][j]);
    }
}
#endif

// Only the usual shapes of block are unrolled, which keeps the build short.
INLINE void P(block)(const product p, i64 row, streams *ahead, const int rows, const int vectors,
                     const bool is_usual) {
    FACTOR *const sums = (FACTOR *)p.sums + !p.is_filtered * row * p.sums_stride;
    const STORED *scalars = (const STORED *)p.scalars + !p.is_filtered * row * p.row_stride;
    i64 starts[16];
    UNROLLED for (int i = 0; i < rows; i++) starts[i] = row_from(p, row, i) * p.row_stride;
    const FACTOR *panel = p.panel;
    const char *early = ahead->next;
    const i64 stride = STEP * p.depth_stride;
    if (p.result_size && !p.resumes)
        UNROLLED for (int i = 0; i < rows; i++) fetch_result(p, row + i, vectors * LANES);
    if (p.fetches_sums)
        UNROLLED for (int i = 0; i < rows; i++)
            __builtin_prefetch(sums + i * p.sums_stride + vectors * LANES, 1);
    FACTORS held[16][4];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) held[i][j] = (FACTORS){0};
    i64 left = p.depth;
    for (; is_usual && left >= TURN; left -= TURN) {
        const i64 stream = (uint64_t)left / TURN % STREAMS;
        UNROLLED for (int i = 0; i < p.bytes_ahead; i += 64)
            __builtin_prefetch(early + stream * ahead->gap + i, 0, 2);
        early += (p.bytes_ahead + STREAMS - 1) / STREAMS;
        // Scalars that lie along the rows are asked for a whole depth ahead. Otherwise the next
        // block's rows take turns, so that each is asked for once in a line.
        const STORED *further = scalars + aside(p.row_stride * sizeof(STORED)) / sizeof(STORED);
        if (p.fetches_scalars && p.row_stride == 1)
            UNROLLED for (int i = 0; i < TURN; i++)
                __builtin_prefetch(scalars + (p.depth + i) * stride, 0, 2);
        else if (p.fetches_scalars)
            UNROLLED for (int i = 0; i < (rows + STREAMS - 1) / STREAMS; i++)
                __builtin_prefetch(
                    further + row_from(p, row, rows + STREAMS * i + stream) * p.row_stride, 0, 2);
        UNROLLED for (int i = 0; i < TURN; i++, scalars += stride, panel += p.panel_stride)
            P(step)(held, p, scalars, panel, starts, rows, vectors);
    }
    _Pragma("GCC unroll 1") for (; left; left--, scalars += stride, panel += p.panel_stride)
        P(step)(held, p, scalars, panel, starts, rows, vectors);
    ahead->next = early;
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) {
            FACTOR *to = sums + row_from(p, row, i) * p.sums_stride + j * LANES;
            const FACTORS total = TOTAL(held[i][j]);
            F(store)(to, p.resumes ? F(load)(to, LANES) + total : total, LANES);
        }
}

INLINE void P(strip)(const product p, streams ahead, i64 rows, const int height,
                     const int vectors, const bool is_usual) {
    i64 row = 0;
    for (; row + height <= rows; row += height) P(block)(p, row, &ahead, height, vectors, is_usual);
    if (__builtin_constant_p(rows)) {
        if (row < rows) P(block)(p, row, &ahead, rows % height, vectors, is_usual);
        return;
    }
    if (height > 4)
        for (; row + 4 <= rows; row += 4) P(block)(p, row, &ahead, 4, vectors, false);
    for (; row < rows; row++) P(block)(p, row, &ahead, 1, vectors, false);
}

// `p.depth` counts steps here.
INLINE void P(stretches)(const product p, i64 rows, i64 column, i64 columns, const int height,
                         const int vectors, const int width) {
    const i64 longest = p.stretch ? p.stretch : STRETCH;
    const i64 count = (p.depth + longest - 1) / longest, within = p.is_run ? 0 : column % width;
    const i64 stretch = ((p.depth + count - 1) / count + TURN - 1) / TURN * TURN;
    const FACTOR *panel = (const FACTOR *)p.panel + (column - within) * p.column_stride + within;
    for (i64 done = 0; done < p.depth; done += stretch) {
        product part = p;
        part.sums = (FACTOR *)p.sums + column, part.result += column * p.result_column;
        part.scalars = (const STORED *)p.scalars + done * STEP * p.depth_stride;
        part.panel = panel + done * p.panel_stride;
        part.depth = least(stretch, p.depth - done), part.resumes |= done > 0;
        const streams ahead =
            streams_ahead(p, column, columns, width, done, part.depth, sizeof(FACTOR));
        FACTORS near[SHALLOW * 4];
        if (p.copies_strips) {
            const FACTOR *from = part.panel;
            for (i64 step = 0; step < part.depth; step++, from += p.panel_stride)
                UNROLLED for (int j = 0; j < vectors; j++)
                    near[step * vectors + j] = F(load)(from + j * LANES, LANES);
            part.panel = near, part.panel_stride = vectors * LANES;
        }
        P(strip)(part, ahead, rows, height, vectors, p.is_run || vectors * LANES == width);
    }
}

// The panel and the sums are padded to whole vectors.
INLINE void P(multiply)(product p, i64 rows, i64 columns, const int height, const int width) {
    const int vectors = width / LANES;
    // A run starts with a whole vector, and then puts back the lanes of the run before.
    p.sums = (FACTOR *)p.sums - p.skew, columns += p.skew;
    p.panel = (const FACTOR *)p.panel - p.skew * p.column_stride;
    FACTORS before[p.is_run ? rows : 1];
    for (i64 row = 0; p.skew && row < rows; row++)
        before[row] = F(load)((FACTOR *)p.sums + row * p.sums_stride, LANES);

    product in_steps = p;
    in_steps.depth /= STEP;
    i32 listed[p.is_filtered ? rows + LISTED_AHEAD : 1];
    const i64 wanted = p.is_filtered ? list_rows(p, listed, rows, height) : rows;
    in_steps.listed = listed;
    i64 column = 0;
    for (; columns - column > width - LANES; column += width)
        P(stretches)(in_steps, wanted, column, columns, height, vectors, width);
    if (vectors > 2 && columns - column > LANES) {
        P(stretches)(in_steps, wanted, column, columns, height, 2, width);
        column += 2 * LANES;
    }
    const bool is_low = height * vectors == 12 || height == 6;  // for enough sums to be in flight
    if (vectors > 1 && column < columns)
        P(stretches)(in_steps, wanted, column, columns, is_low ? 12 : height, 1, width);
#ifdef MEND
    MEND(p, rows, columns);
#endif

    for (i64 row = 0; p.skew && row < rows; row++) {
        FACTOR *first = (FACTOR *)p.sums + row * p.sums_stride;
        F(store)(first, F(where)(first_lanes(p.skew), before[row], F(load)(first, LANES)), LANES);
    }
}

#undef P
#undef F
#undef FACTORS
#undef STEP
#undef PRODUCT
#undef FACTOR
#undef STORED
#undef ADD
#undef TOTAL
#undef STRETCH
#undef MEND
#undef ENTRIES
