/* The device thread: it alone enqueues jobs and notices their ends.
 *
 * OpenCL cannot take work back, so the choice of who goes next is put off: the device's queues hold
 * only enough to keep it busy, and fair_shares.h says whose packet is next.
 *
 * While short jobs are in flight the thread polls their events, since a driver's callback takes
 * several times as long as such a job. Otherwise it sleeps. */
#pragma once

#include "daemon/runtime/dispatch/job.h"

struct scheduler *scheduler_create(const struct dispatch_context *context,
                                   struct gpufuse_error *error);

/* Every job must have finished. */
void scheduler_free(struct scheduler *scheduler);

/* From any thread. */
void scheduler_submit(struct scheduler *scheduler, struct job *job);

/* Makes it look again at withdrawn jobs and abandoned streams. */
void scheduler_wake(struct scheduler *scheduler);

/* For how long a thread that expects more work may poll for it, in nanoseconds. */
int64_t scheduler_spin_time(const struct scheduler *scheduler);

/* Whether it is polling for a job that should end within moments. */
bool scheduler_awaits_short_job(struct scheduler *scheduler);

/* Whether the device thread has been round its loop since the last call. */
bool scheduler_answers(struct scheduler *scheduler);

/* Submits a copy of `job` and waits for it. `device_time` may be NULL. */
bool scheduler_run(struct scheduler *scheduler, const struct job *job, int64_t *device_time,
                   struct gpufuse_error *error);

/* The same, for a job of one transfer. */
bool scheduler_transfer(struct scheduler *scheduler, struct stream *stream,
                        const struct transfer *transfer, struct gpufuse_error *error);
