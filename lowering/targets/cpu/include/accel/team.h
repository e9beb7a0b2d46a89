// How threads share a launch's tasks.
//
// Each starts on a stretch of its own, in which neighbours share a panel or a stream of memory, and
// then helps with the others'. Nobody waits for a thread that has not begun.
#pragma once
#include <time.h>

#include "launch.h"

// Waking the threads costs about as much as this many elements. It is all or one, because OpenMP
// ends the threads that a smaller team leaves out, and torch would have to start them again.
#define WORTH_THREADS (1 << 13)
#define MOST_SPINS (1 << 14)  // about a millisecond, after which a thread naps between looks

#define ALONE_IN_LINE __attribute__((aligned(CACHE_LINE)))
#define READ(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define ADD_TO(x, amount) __atomic_fetch_add(&(x), amount, __ATOMIC_SEQ_CST)

typedef struct {
    i64 next, end;
} ALONE_IN_LINE task_range;

typedef struct job job;
struct job {
    int (*take_part)(const i64 *given, const job *job, int thread);
    const i64 *given;
    i64 tasks, elements, scratch_bytes;
    int threads;
    task_range *ranges;
    char *scratch;
};

// A gathered team stays in one parallel region, and is handed one job after another.
typedef struct {
    int threads;
    block *scratch;
    bool was_wanted, is_gathered;
    ALONE_IN_LINE i64 turn;  // odd while a job is open, and negative once there are no more
    const job *current;
    ALONE_IN_LINE int at_work, status;
} thread_team;

typedef int launcher(const i64 *given, thread_team *team);

// Takes an eighth of what is left, so that the last pieces are small.
static NOINLINE task_range claim_tasks(const job *job, int thread) {
    for (int i = 0; i < job->threads; i++) {
        task_range *const range = &job->ranges[(thread + i) % job->threads];
        const i64 left = range->end - READ(range->next);
        if (left <= 0) continue;
        const i64 count = job->threads > 1 ? (left + 7) / 8 : left;
        const i64 first = ADD_TO(range->next, count);
        if (first < range->end) return (task_range){first, least(first + count, range->end)};
    }
    return (task_range){0, 0};
}

#define FOR_TASKS(task, job, thread)                                                              \
    for (task_range claimed; (claimed = claim_tasks(job, thread)).end;)                           \
        for (i64 task = claimed.next, last_task = claimed.end; task < last_task; task++)

INLINE void wait_a_little(int *spins) {
    if (++*spins > MOST_SPINS) {
        *spins = MOST_SPINS;
        nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// What all threads of a gathered team but the first do.
static void serve(thread_team *team, int thread) {
    for (i64 served = 0, turn;;) {
        int spins = 0;
        while ((turn = READ(team->turn)) == served || turn % 2 == 0) wait_a_little(&spins);
        if (turn < 0) return;
        ADD_TO(team->at_work, 1);
        if (READ(team->turn) == turn) {  // or the job has ended meanwhile
            const job *const job = team->current;
            const int status = job->take_part(job->given, job, thread);
            if (status) __atomic_fetch_or(&team->status, status, __ATOMIC_SEQ_CST);
        }
        ADD_TO(team->at_work, -1);
        served = turn;
    }
}

INLINE int lead(thread_team *team, const job *job) {
    team->current = job;
    ADD_TO(team->turn, 1);
    const int status = job->take_part(job->given, job, 0);
    ADD_TO(team->turn, 1);
    for (int spins = 0; READ(team->at_work);) wait_a_little(&spins);
    return status | team->status;
}

INLINE void dismiss(thread_team *team) { __atomic_store_n(&team->turn, -1, __ATOMIC_SEQ_CST); }

static NOINLINE int share_out(thread_team *team, job job) {
    const int threads = job.tasks > 1 && job.elements >= WORTH_THREADS ? team->threads : 1;
    if (!reserve(team->scratch, job.scratch_bytes * threads)) return OUT_OF_MEMORY;
    task_range ranges[threads];
    for (int i = 0; i < threads; i++)
        ranges[i] = (task_range){job.tasks * i / threads, job.tasks * (i + 1) / threads};
    job.threads = threads, job.ranges = ranges, job.scratch = team->scratch->start;
    if (threads == 1) return job.take_part(job.given, &job, 0);
    if (team->is_gathered) return lead(team, &job);
    team->was_wanted = true;
    int status = DONE;
#pragma omp parallel num_threads(threads) reduction(| : status)
    status = job.take_part(job.given, &job, thread_number());
    return status;
}

INLINE int launch_alone(launcher *launch, const i64 *given, int threads) {
    block scratch = {0};
    const int status = launch(given, &(thread_team){threads, &scratch});
    release(&scratch);
    return status;
}
