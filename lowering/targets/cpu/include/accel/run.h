// Several launches in one call. Every kernel has this routine, so none needs another library.
//
// Saved functions hold it, so later releases must go on calling it as it is declared here.
#pragma once
#include "team.h"

// What one caller at a time uses, and leaves to the next.
typedef struct {
    block scratch, buffers;
    i64 failed;  // the number of the launch that gave the status
} workspace;

typedef struct {
    const i64 *table;  // from the next launch on
    i64 done, launches;
    const i64 *values;
} progress;

static NOINLINE int launch_next(progress *run, thread_team *team) {
    launcher *const launch = (launcher *)run->table[0];
    const i64 count = run->table[1], *const places = run->table + 2;
    i64 given[count];
    for (i64 i = 0; i < count; i++) given[i] = run->values[places[2 * i]] + places[2 * i + 1];
    const int status = launch(given, team);
    if (status == DONE) run->table = places + 2 * count, run->done++;
    return status;
}

// Until the run ends, or comes to a kernel that starts threads of its own.
static int launch_gathered(progress *run, int threads, block *scratch) {
    thread_team team = {threads, scratch, .is_gathered = true};
    int status = DONE;
#pragma omp parallel num_threads(threads)
    if (thread_number()) {
        serve(&team, thread_number());
    } else {
        while (run->done < run->launches && status == DONE) status = launch_next(run, &team);
        dismiss(&team);
    }
    return status == NEEDS_THE_THREADS ? DONE : status;
}

// The table has the numbers of launches, of given values and of buffers. Then it has each launch's
// address, its number of arguments and, for each of those, the place of a value and what to add.
// The given values are addresses and sizes. After them come the buffers' sizes in bytes, in whose
// places the launches find the buffers' addresses.
int run_launches(const i64 *table, const i64 *given, int threads, workspace *kept) {
    const i64 launches = table[0], count = table[1], buffers = table[2];
    i64 values[count + buffers], bytes = 0;
    for (i64 i = 0; i < buffers; i++) bytes += BYTES(char, given[count + i]);
    kept->failed = 0;
    if (!reserve(&kept->buffers, bytes)) return OUT_OF_MEMORY;
    __builtin_memcpy(values, given, count * sizeof *given);
    for (i64 i = count, start = (i64)kept->buffers.start; i < count + buffers; i++)
        values[i] = start, start += BYTES(char, given[i]);
    progress run = {table + 3, 0, launches, values};
    int status = DONE;
    while (run.done < launches && status == DONE) {
        thread_team team = {threads, &kept->scratch};
        status = launch_next(&run, &team);
        if (team.was_wanted && run.done + 1 < launches && status == DONE)
            status = launch_gathered(&run, threads, &kept->scratch);
    }
    kept->failed = run.done;
    if (kept->buffers.bytes > MOST_KEPT) release(&kept->buffers);
    if (kept->scratch.bytes > MOST_KEPT) release(&kept->scratch);
    return status;
}
