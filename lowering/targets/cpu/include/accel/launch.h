// Threads and their scratch memory.
#pragma once
#include "vector.h"

enum { DONE, OUT_OF_RANGE, OUT_OF_MEMORY };

#define CACHE_LINE 64
#define BYTES(type, count) ((sizeof(type) * (count) + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE)

INLINE void *take(char **scratch, i64 bytes) { return (*scratch += bytes) - bytes; }

#ifdef _OPENMP
int omp_get_thread_num(void);
INLINE int thread_number(void) { return omp_get_thread_num(); }
#else
INLINE int thread_number(void) { return 0; }
#endif

// Waking the threads costs about as much as a few thousand elements. It is all or one, because
// OpenMP ends the threads that a smaller team leaves out, and torch would have to start them again.
INLINE int threads_for(i64 elements, i64 tasks, int threads) {
    return tasks > 1 && elements >= 1 << 14 ? threads : 1;
}

// Neighbouring tasks share a panel, so they go out in runs, which are still short enough to even
// out tasks of different sizes.
INLINE i64 chunk_for(i64 tasks, int threads) { return (tasks + 8 * threads - 1) / (8 * threads); }
