// Several launches in one call. Every kernel has this routine, so none needs another library.
//
// Saved functions hold it, so later releases must go on calling it as it is declared here.
#pragma once
#include "launch.h"

// What one caller at a time uses, and leaves to the next.
typedef struct {
    block scratch, buffers;
    i64 failed;  // the number of the launch that gave the status
} workspace;

typedef int launcher(const i64 *arguments, int threads, block *scratch);

// The table has the numbers of launches, of given values and of buffers. Then it has each launch's
// address, its number of arguments and, for each of those, the place of a value and what to add.
// The given values are addresses and sizes. After them come the buffers' sizes in bytes, in whose
// places the launches find the buffers' addresses.
int run_launches(const i64 *table, const i64 *values, int threads, workspace *kept) {
    const i64 launches = *table++, given = *table++, buffers = *table++;
    i64 starts[buffers + 1];
    starts[0] = 0;
    for (i64 i = 0; i < buffers; i++) starts[i + 1] = starts[i] + BYTES(char, values[given + i]);
    kept->failed = 0;
    if (!reserve(&kept->buffers, starts[buffers])) return OUT_OF_MEMORY;
    int status = DONE;
    for (i64 number = 0; number < launches && status == DONE; number++) {
        launcher *const launch = (launcher *)*table++;
        const i64 count = *table++;
        i64 arguments[count];
        for (i64 i = 0; i < count; i++, table += 2) {
            const i64 place = table[0], buffer = place - given;
            const i64 value = buffer < 0 ? values[place] : (i64)kept->buffers.start + starts[buffer];
            arguments[i] = value + table[1];
        }
        status = launch(arguments, threads, &kept->scratch);
        kept->failed = number;
    }
    if (kept->buffers.bytes > MOST_KEPT) release(&kept->buffers);
    if (kept->scratch.bytes > MOST_KEPT) release(&kept->scratch);
    return status;
}
