// Sorts words that all differ, smallest first: a quicksort in vectors, down to a network.
//
// A word has WORD_BITS bits under WORD_MARK. That makes it a normal positive f64 with the same
// order, whose minimum is one instruction where that of an i64 is not. Arrays of words have
// NETWORK words of room past their end.
#pragma once
#include "compress.h"

#if defined(__AVX512BW__)
#define WIDTH 8
#elif defined(__AVX2__)
#define WIDTH 4
#else
#define WIDTH 2
#endif
#define NETWORK (16 * WIDTH)
#define WORD_BITS 61
#define WORD_MARK ((word)1 << WORD_BITS)

typedef i64 word;
typedef VECTOR(word, WIDTH) __attribute__((aligned(8), may_alias)) words;

#define EACH_WORD(f, x) PASTE(EACH_OF_, WIDTH)(f, x, 0)
#ifdef __clang__
#define shuffle_words(a, b, f, x) __builtin_shufflevector(a, b, EACH_WORD(f, x))
#else
#define shuffle_words(a, b, f, x) __builtin_shuffle(a, b, (words){EACH_WORD(f, x)})
#endif
#define SECOND_IF(bit, lane) ((lane) + ((lane) & (bit) ? WIDTH : 0))

INLINE void order_pair(words *low, words *high) {
    const words a = *low, b = *high;
#ifdef __AVX2__
    __asm__("vminpd %2, %1, %0" : "=v"(*low) : "v"(a), "v"(b));
    __asm__("vmaxpd %2, %1, %0" : "=v"(*high) : "v"(a), "v"(b));
#else
    const words swap = (a ^ b) & ((VECTOR(f64, WIDTH))b < (VECTOR(f64, WIDTH))a);
    *low = a ^ swap, *high = b ^ swap;
#endif
}

// The stages of a bitonic merge that compare rows less than `span` apart.
INLINE void merge_rows(words *v, const int rows, const int span) {
    UNROLLED for (int distance = 8; distance; distance /= 2)
        UNROLLED for (int i = 0; i < rows; i++)
            if (distance < span && !(i & distance)) order_pair(v + i, v + i + distance);
}

#define MERGE_LANES(distance)                                                                     \
    UNROLLED for (int i = 0; i < rows; i++) {                                                     \
        words other = shuffle_words(v[i], v[i], PARTNER, (distance) % WIDTH);                     \
        order_pair(v + i, &other);                                                                \
        v[i] = shuffle_words(v[i], other, SECOND_IF, distance);                                   \
    }

// Merges the sorted columns into runs of `lanes` columns.
#define MERGE_COLUMNS(lanes)                                                                      \
    if (lanes <= WIDTH) {                                                                         \
        UNROLLED for (int i = 0; i < rows / 2; i++) {                                             \
            words *const mirror = v + rows - 1 - i;                                               \
            words low = v[i], high = shuffle_words(*mirror, *mirror, PARTNER, (lanes - 1) % WIDTH); \
            order_pair(&low, &high);                                                              \
            v[i] = shuffle_words(low, high, SECOND_IF, lanes / 2);                                \
            high = shuffle_words(high, low, SECOND_IF, lanes / 2);                                \
            *mirror = shuffle_words(high, high, PARTNER, (lanes - 1) % WIDTH);                    \
        }                                                                                         \
        if (lanes > 4) MERGE_LANES(2)                                                             \
        if (lanes > 2) MERGE_LANES(1)                                                             \
        merge_rows(v, rows, rows);                                                                \
    }

// A bitonic network that runs down the columns first, so that few of its stages cross lanes.
INLINE void sort_in_registers(const word *from, word *to, i64 count, const int rows) {
    words v[16], next[16];
    UNROLLED for (int i = 0; i < rows; i++) {
        const words is_past = (words){EACH_WORD(FROM, i * WIDTH + 1)} > count;
        v[i] = ((const words *)from)[i] & ~is_past | is_past & 2 * WORD_MARK;
    }
    UNROLLED for (int span = 1; span < rows; span *= 2) {
        UNROLLED for (int i = 0; i < rows; i++)
            if (!(i & span)) order_pair(v + i, v + (i ^ (2 * span - 1)));
        merge_rows(v, rows, span);
    }
    MERGE_COLUMNS(2)
    MERGE_COLUMNS(4)
    MERGE_COLUMNS(8)
    UNROLLED for (int round = 1; round < WIDTH; round *= 2) {
        UNROLLED for (int i = 0; i < rows / 2; i++) {
            next[i] = shuffle_words(v[2 * i], v[2 * i + 1], EVERY_OTHER, 0);
            next[i + rows / 2] = shuffle_words(v[2 * i], v[2 * i + 1], EVERY_OTHER, 1);
        }
        UNROLLED for (int i = 0; i < rows; i++) v[i] = next[i];
    }
    words sorted[16];
    UNROLLED for (int i = 0; i < rows; i++) sorted[i] = v[i];
    __builtin_memcpy(to, sorted, count * sizeof(word));
}

static NOINLINE void sort_few_words(const word *from, word *to, i64 count) {
    if (count <= NETWORK / 2) sort_in_registers(from, to, count, 8);
    else sort_in_registers(from, to, count, 16);
}

// Puts the words below the pivot at the front of `to` and the others behind. Returns how many.
static NOINLINE i64 part_words(const word *from, word *to, i64 count, word pivot) {
    word *front = to, *back = to + count;
    const word *const end = from + count;
#if WIDTH > 2
    const word *const vectors = from + count % WIDTH;
#else
    const word *const vectors = end;
#endif
    for (; from < vectors; from++) {
        const bool is_below = (*front = back[-1] = *from) < pivot;
        front += is_below, back -= !is_below;
    }
#if WIDTH > 2
    // The gap is a whole number of vectors, so the two stores either miss each other or coincide.
    for (; from < end; from += WIDTH) {
        words v = *(const words *)from;
#if WIDTH == 8
        const unsigned choice = __builtin_ia32_cmpq512_mask(
            (VECTOR(long long, 8))v, (VECTOR(long long, 8)){EACH_WORD(SAME, pivot)}, 1, -1);
        const VECTOR(uint32_t, 16) sources = parted_lanes[choice]
            >> (VECTOR(uint32_t, 16)){0, 0, 4, 0, 8, 0, 12, 0, 16, 0, 20, 0, 24, 0, 28, 0};
        __asm__("vpermq %2, %1, %0" : "=v"(v) : "v"(sources), "v"(v));
        const i64 below = __builtin_popcount(choice);
#else
        const unsigned choice = __builtin_ia32_movmskps256((VECTOR(f32, 8))(v < pivot));
        v = (words)parted((eight_lanes)v, choice);
        const i64 below = (unsigned)__builtin_popcount(choice) / 2;
#endif
        *(words *)front = *(words *)(back - WIDTH) = v;
        front += below, back -= WIDTH - below;
    }
#endif
    return front - to;
}

INLINE word median_of_three(const word *first, i64 step) {
    const word a = first[0], b = first[step], c = first[2 * step];
    return most(least(a, b), least(most(a, b), c));
}

INLINE word pivot_of(const word *from, i64 count, int depth) {
    if (depth > 48) {  // the samples keep misleading, but a range can only be halved so often
        word low = from[0], high = low;
        for (i64 i = 1; i < count; i++) low = least(low, from[i]), high = most(high, from[i]);
        return high - (high - low) / 2;
    }
    const i64 step = count / 9;
    word medians[3];
    UNROLLED for (int i = 0; i < 3; i++) medians[i] = median_of_three(from + step / 2 + i * step, 3 * step);
    return median_of_three(medians, 1);
}

// Goes back and forth between `from` and `spare`. The result is in `to`, which is one of them.
static void sort_words(word *from, word *spare, word *to, i64 count, int depth) {
    while (count > NETWORK) {
        const i64 below = part_words(from, spare, count, pivot_of(from, count, depth++));
        sort_words(spare, from, to, below, depth);
        word *const rest = spare + below;
        spare = from + below, from = rest, to += below, count -= below;
    }
    sort_few_words(from, to, count);
}

// The same within a team, whose threads take pieces of up to `grain` words.
static void sort_words_in_tasks(word *from, word *spare, word *to, i64 count, i64 grain, int depth) {
    if (count <= grain) return sort_words(from, spare, to, count, depth);
    const i64 below = part_words(from, spare, count, pivot_of(from, count, depth));
#pragma omp task
    sort_words_in_tasks(spare, from, to, below, grain, depth + 1);
    sort_words_in_tasks(spare + below, from + below, to + below, count - below, grain, depth + 1);
}

// A long row that is the kernel's only task takes all the threads.
INLINE int threads_for_row(i64 length) {
#ifdef _OPENMP
    int omp_in_parallel(void), omp_get_max_threads(void);
    if (length >= 1 << 14 && !omp_in_parallel()) return omp_get_max_threads();
#endif
    return 1;
}

// Runs the body for each thread's stretch of a row, from `begin` to `end`.
#define IN_STRETCHES(threads, length, ...)                                                        \
    if (threads == 1) {                                                                           \
        const i64 stretch = 0, begin = 0, end = length;                                           \
        __VA_ARGS__;                                                                              \
    } else                                                                                        \
        _Pragma("omp parallel for") for (i64 stretch = 0; stretch < threads; stretch++) {         \
            const i64 begin = length * stretch / threads, end = length * (stretch + 1) / threads; \
            __VA_ARGS__;                                                                          \
        }

static void sort_words_on(int threads, word *all, word *spare, i64 count) {
    if (threads == 1) return sort_words(all, spare, all, count, 0);
#pragma omp parallel
#pragma omp single
    sort_words_in_tasks(all, spare, all, count, most(count / (8 * threads), 2048), 0);
}
