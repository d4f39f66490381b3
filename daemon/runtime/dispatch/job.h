/* What the device thread is asked to do. A job is some transfers, a routine with the parcels
 * that it needs, and more transfers; a stream is jobs that take effect in order. A job borrows
 * everything that it points to. */
#pragma once

#include "daemon/runtime/build/launcher.h"

/* Of clients' jobs, since the start. A batch counts here if its jobs shared their launches. */
struct dispatch_counts {
    _Atomic uint64_t launches, batches, batched_jobs;
};

/* What the device thread works with. All that it points to must outlive the scheduler. */
struct dispatch_context {
    const struct device *device;
    const struct settings *settings;
    struct allocator *allocator;
    struct dispatch_counts *counts;
    struct watchdog *watchdog;
    struct trace *trace;
};

enum priority { PRIORITY_LOW, PRIORITY_NORMAL, PRIORITY_HIGH, PRIORITY_COUNT };

/* A user's claim on the device. It starts as zeros, and is the device thread's. */
struct share {
    int64_t time;
    int64_t floors[PRIORITY_COUNT]; /* the `time` of the stream last served at each priority */
};

enum stream_kind {
    STREAM_CLIENT,
    STREAM_CHORES,     /* work that a user's jobs wait for: clearing, uploading, preparing */
    STREAM_BACKGROUND, /* runs only while no other stream has work */
};

struct stream {
    enum stream_kind kind;
    enum priority priority;
    struct share *share;
    struct origin origin;
    const atomic_bool *abandoned; /* once true, jobs stop at their next slice; may be NULL */

    /* The device thread's; zeros to begin with. */
    struct list link, jobs;
    bool active, is_rested; /* the second: it came back with a whole head start */
    struct job *next;       /* the first job that has more to enqueue */
    struct device_queue *queue;
    size_t packet_count;
    size_t boarded_count; /* of its jobs in a batch; the others wait for that to end */
    size_t weight;        /* of a batch's own stream: how many jobs it stands for; else 0 */
    int64_t time;
};

enum transfer_kind { TRANSFER_UPLOAD, TRANSFER_DOWNLOAD, TRANSFER_COPY, TRANSFER_CLEAR };

/* In bytes, and never of none. */
struct transfer {
    enum transfer_kind kind;
    struct memory *memory;
    uint64_t offset, bytes;
    void *host; /* of an upload or a download */
    bool pinned;
    struct memory *source; /* of a copy */
    uint64_t source_offset;
};

/* An operand that lies in the host's memory, out of the kernels' reach: see staging.h. */
struct parcel {
    void *host;
    uint64_t bytes; /* never none */
    bool pinned;
    struct memory *memory; /* the job's own, until it is staged elsewhere */
    uint64_t offset;
    struct place *place;                  /* that staging fills in; NULL if no kernel uses it */
    uint64_t first_element, element_size; /* in bytes, the former from `host` */
    bool stays;                           /* of a batch form's: it is not worth copying */
};

/* The same job, as the plan for batches would run it. */
struct batch_form {
    struct routine *routine; /* NULL: there is no such plan, or the job is not one for it */
    const struct plan *plan;
    const struct place *places; /* that all jobs have in common */
    const int64_t *figures;
    /* One for each input and then each output; an empty one has no bytes. It has `memory` if
     * kernels can reach it where it lies, and `host` if it is shared. */
    const struct parcel *operands;
    struct memory *home; /* of the operands that are in place: they stay, and name no memory */
};

/* One launch, for all the jobs of a batch. */
struct shared_launch {
    uint64_t work_groups; /* the most of any job */
    int64_t bytes_moved;
    double guess;
};

enum job_state { JOB_WAITING, JOB_STARTED, JOB_WITHDRAWN };

struct job {
    struct stream *stream;
    const struct transfer *before, *after;
    size_t before_count, after_count;
    struct parcel *parcels; /* the first go up and the last come down; some may do both */
    size_t parcel_count, upload_count, download_count;
    struct routine *routine; /* may be NULL */
    struct place *places;
    bool may_fault;         /* the word at PLACE_FAULT is cleared, and read back */
    const int64_t *figures; /* NULL: those that its plan has at hand */
    struct batch_form batched;
    bool is_independent; /* of the jobs before it in its stream */
    const struct shared_launch
        *shared_launches;            /* for each launch, if it carries jobs that share them */
    size_t rows;                     /* how many those are */
    bool timed;                      /* by the device's clock; its stream must have no other job */
    void (*finish)(struct job *job); /* called on the device thread, in the stream's order */
    _Atomic enum job_state state;

    /* The outcome. `error.code` must be GPUFUSE_OK to begin with. */
    uint32_t fault;
    int64_t device_time; /* if `timed`, that of the routine alone */
    struct gpufuse_error error;

    /* The device thread's; zeros to begin with. */
    struct list link;
    int64_t submitted, estimate;
    size_t command, packet_count;
    uint64_t progress; /* through the command, in bytes or work-groups */
    bool enqueued, is_short;
};

/* Takes back a job that has not started. It still finishes in its turn, having done nothing. */
static inline bool job_withdraw(struct job *job) {
    enum job_state waiting = JOB_WAITING;
    return atomic_compare_exchange_strong(&job->state, &waiting, JOB_WITHDRAWN);
}
