/* A convoy is brief jobs, of any clients, that run together while the device has nothing else. The
 * driver's calls cost more than such jobs do, so they share all but their launches: their inputs go
 * up in one copy and their outputs come down in one, through the convoy's own memory, and the
 * device thread waits for them once, with no event.
 *
 * A job that is alone has nobody to share copies with. If it is one small map it does without them:
 * its kernel reads and writes the hatch, which is the host's memory. */
#pragma once

#include "daemon/base/clock.h"
#include "daemon/runtime/dispatch/device_queue.h"

#define CONVOY_JOBS 64
#define BRIEF_TIME (40 * MICROSECOND)

struct convoy {
    struct device_queue *queue;
    struct memory memory; /* half for the way up, and half for the way down */
    struct pin pin;       /* its likeness on the host */
    struct pin hatch;
    struct memory hatch_memory; /* the same buffer, as places name it */

    struct job *jobs[CONVOY_JOBS];
    int64_t estimates[CONVOY_JOBS];
    size_t count;
    int64_t estimate; /* of them all */
};

/* `convoy` starts as zeros, and is to be closed even if opening fails. */
bool convoy_open(struct convoy *convoy, struct device_queue *queue, struct gpufuse_error *error);
void convoy_close(struct convoy *convoy);

bool convoy_accepts(const struct convoy *convoy, const struct job *job);
/* The job then counts as enqueued. Returns its estimate. */
int64_t convoy_add(struct convoy *convoy, struct job *job);

/* The queue must be idle. Returns how many jobs have ended; they stay in `jobs` until the next is
 * added, each with its share of the time. */
size_t convoy_run(struct convoy *convoy);
