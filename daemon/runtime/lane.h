/* A lane is an in-order OpenCL queue, and the batches in flight on it. A batch is a run of one
 * job's commands with an event on the last; a long command is cut into slices, a batch each.
 * An event costs as much as a command, so brief jobs that go together share the last one's.
 *
 * A stream keeps to one lane while it has anything in flight, so no event ever waits for another,
 * and one client's copies overlap another's kernels. Lanes are the device thread's alone. */
#pragma once

#include "daemon/runtime/job.h"

#define LANE_DEPTH 32

struct batch {
    struct job *job;
    cl_event event; /* NULL if a later batch's stands for it */
    int64_t enqueued_at;
    double guess;             /* nanoseconds, from counts of bytes and operations alone */
    int64_t estimate;         /* the same, corrected by experience */
    size_t first, last;       /* its commands */
    struct launch *probation; /* on its first run, alone on the lane */
    bool ends_command, is_full, has_callback, has_ended;
};

struct lane {
    struct runtime *runtime;
    cl_command_queue queue;
    struct watch *watch;
    struct pin fault_words; /* one for each batch */
    struct batch batches[LANE_DEPTH];
    size_t head, count;
    bool unflushed;
};

bool lane_open(struct lane *lane, struct runtime *runtime, bool profiled,
               struct gpufuse_error *error);
void lane_close(struct lane *lane);

/* How long the whole job should take. */
double job_estimate(const struct job *job, const struct device *device);
bool job_is_empty(const struct job *job);
/* Whether it is one batch, and over in about the time that it takes to enqueue. */
bool job_is_brief(const struct job *job, const struct runtime *runtime);

/* Whether the lane can take the job's next batch now. */
bool lane_accepts(const struct lane *lane, const struct job *job);

/* Enqueues the job's next batch, with slices of about `slice` nanoseconds. NULL if the driver
 * refused: then the job has failed, and nothing of the batch is still running. With `leave_open`
 * it gets no event, and the lane stays *open* until a batch that has one, or the flush. */
struct batch *lane_enqueue(struct lane *lane, struct job *job, int64_t slice, bool leave_open);
bool lane_is_open(const struct lane *lane);
void lane_flush(struct lane *lane);
/* Flushes, and waits until all its batches have ended. */
void lane_finish(struct lane *lane);

/* The oldest batch in flight; NULL if there is none. */
struct batch *lane_oldest(struct lane *lane);

/* The batch whose event will tell that the oldest has ended. */
struct batch *lane_herald(struct lane *lane);

/* Whether the oldest batch has ended. If it failed, so has its job. */
bool lane_poll(struct lane *lane);

/* Removes the batch that ended, which had the device from `start` to `end`. */
void lane_retire(struct lane *lane, int64_t start, int64_t end);
