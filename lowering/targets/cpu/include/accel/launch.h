// A launch's status and its scratch memory.
#pragma once
#include <sys/mman.h>

#include "vector.h"

enum { DONE, OUT_OF_RANGE, OUT_OF_MEMORY, NEEDS_THE_THREADS = 4 };

#define CACHE_LINE 64

// AddressSanitizer sees one allocation, so it is told of a gap after each array.
#ifdef __SANITIZE_ADDRESS__
void __asan_poison_memory_region(const volatile void *, size_t);
#define GAP 256
#define MOST_KEPT 0  // or the gaps of one launch would lie in the arrays of the next
#else
#define __asan_poison_memory_region(start, size)
#define GAP 0
#define MOST_KEPT (128 << 20)  // bytes of a block, from one call to the next
#endif

#define BYTES(type, count) ((sizeof(type) * (count) + GAP + CACHE_LINE - 1) & -CACHE_LINE)
#define TAKE(scratch, type, count)                                                                \
    ({                                                                                            \
        type *const taken = (type *)scratch;                                                      \
        __asan_poison_memory_region(taken + (count), GAP);                                        \
        scratch += BYTES(type, count);                                                            \
        taken;                                                                                    \
    })

// For memory that is about to be written whole. A fresh small page costs more to fault in than to
// fill, and a large one also spares the TLB. Linux gives them to whoever asks, or to all, or to none.
#define HUGE_PAGE (2 << 20)
INLINE void prefer_huge_pages(void *start, i64 bytes) {
#ifdef MADV_HUGEPAGE
    const i64 first = ((i64)start + HUGE_PAGE - 1) & -HUGE_PAGE;
    const i64 end = ((i64)start + bytes) & -HUGE_PAGE;
    if (bytes >= HUGE_PAGE && first < end) madvise((void *)first, end - first, MADV_HUGEPAGE);
#endif
}

// Memory that outlives a launch, since fresh pages can cost more than the work that is done in them.
typedef struct {
    char *start;
    i64 bytes;
} block;

INLINE void release(block *memory) {
    free(memory->start);
    *memory = (block){0};
}

// What the block held is lost.
static NOINLINE bool reserve(block *memory, i64 bytes) {
    if (bytes <= memory->bytes && MOST_KEPT) return true;
    release(memory);
    const i64 unit = MOST_KEPT && bytes >= HUGE_PAGE / 4 ? HUGE_PAGE : CACHE_LINE;
    bytes = (bytes + unit - 1) & -unit;
    if (posix_memalign((void **)&memory->start, unit, bytes)) return false;
    prefer_huge_pages(memory->start, bytes);
    memory->bytes = bytes;
    return true;
}

#ifdef _OPENMP
int omp_get_thread_num(void);
INLINE int thread_number(void) { return omp_get_thread_num(); }
#else
INLINE int thread_number(void) { return 0; }
#endif
