/* A device queue is an in-order OpenCL queue, and the packets in flight on it. A packet is a run of
 * one job's commands with an event on the last; a long command is cut into slices, a packet each.
 *
 * A stream keeps to one queue while it has anything in flight, so no event ever waits for another,
 * and one client's copies overlap another's kernels. Queues are the device thread's alone. */
#pragma once

#include "daemon/base/workers.h"
#include "daemon/runtime/device/pin.h"
#include "daemon/runtime/dispatch/command.h"

#define DEVICE_QUEUE_DEPTH 32
#define MAX_BATCH_JOBS 256

struct packet {
    struct job *job;
    cl_event event;
    int64_t enqueued_at;
    double guess;             /* nanoseconds, from counts of bytes and operations alone */
    int64_t estimate;         /* the same, corrected by experience */
    size_t first, last;       /* its commands */
    struct launch *probation; /* on its first run, alone on the queue */
    bool shows_pace; /* a probe's slice, but not its first, in which a driver may compile */
    bool ends_command, has_callback;
};

struct device_queue {
    const struct dispatch_context *context;
    cl_command_queue handle;
    cl_mem counters; /* for its convoys, if the target has those */
    struct watch *watch;
    struct key on_probation; /* names that launch, for the watch */
    struct pin fault_words;  /* one for each packet */
    struct packet packets[DEVICE_QUEUE_DEPTH];
    size_t head, count;
    bool unflushed;

    /* Intel's CPU runtime leaves one core to the thread that waits for it, so there one does. */
    struct workers *waiter;
    struct task wait;
    atomic_bool will_wait;
};

bool device_queue_open(struct device_queue *queue, const struct dispatch_context *context,
                       bool profiled, struct gpufuse_error *error);
void device_queue_close(struct device_queue *queue);

/* Whether the queue can take the job's next packet now. */
bool device_queue_accepts(const struct device_queue *queue, const struct job *job);

/* Enqueues the job's next packet, with slices of about `slice` nanoseconds. NULL if the driver
 * refused: then the job has failed, and nothing of the packet is still running. */
struct packet *device_queue_enqueue(struct device_queue *queue, struct job *job, int64_t slice);
void device_queue_flush(struct device_queue *queue);

/* Fails the job, and waits for the queue: which both keeps the job's memory safe to free, and tells
 * a passing refusal from a lost device. */
void device_queue_fail(struct device_queue *queue, struct job *job, cl_int status,
                       const char *what);

/* The oldest packet in flight; NULL if there is none. */
struct packet *device_queue_oldest(struct device_queue *queue);

/* Whether that packet has ended. If it failed, so has its job. */
bool device_queue_poll(struct device_queue *queue);

/* Removes the packet that ended, which had the device from `start` to `end`. */
void device_queue_retire(struct device_queue *queue, int64_t start, int64_t end);
