/* A lane is an in-order OpenCL queue, and the batches in flight on it. A batch is a run of one
 * job's commands with an event on the last; a long command is cut into slices, a batch each.
 *
 * A stream keeps to one lane while it has anything in flight, so no event ever waits for another,
 * and one client's copies overlap another's kernels. Lanes are the device thread's alone. */
#pragma once

#include "daemon/runtime/device/pin.h"
#include "daemon/runtime/dispatch/command.h"

#define LANE_DEPTH 32

struct batch {
    struct job *job;
    cl_event event;
    int64_t enqueued_at;
    double guess;             /* nanoseconds, from counts of bytes and operations alone */
    int64_t estimate;         /* the same, corrected by experience */
    size_t first, last;       /* its commands */
    struct launch *probation; /* on its first run, alone on the lane */
    bool ends_command, has_callback;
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

/* Whether the lane can take the job's next batch now. */
bool lane_accepts(const struct lane *lane, const struct job *job);

/* Enqueues the job's next batch, with slices of about `slice` nanoseconds. NULL if the driver
 * refused: then the job has failed, and nothing of the batch is still running. */
struct batch *lane_enqueue(struct lane *lane, struct job *job, int64_t slice);
void lane_flush(struct lane *lane);

/* Fails the job, and waits for the queue: which both keeps the job's memory safe to free, and tells
 * a passing refusal from a lost device. */
void lane_fail(struct lane *lane, struct job *job, cl_int status, const char *what);

/* The oldest batch in flight; NULL if there is none. */
struct batch *lane_oldest(struct lane *lane);

/* Whether that batch has ended. If it failed, so has its job. */
bool lane_poll(struct lane *lane);

/* Removes the batch that ended, which had the device from `start` to `end`. */
void lane_retire(struct lane *lane, int64_t start, int64_t end);
