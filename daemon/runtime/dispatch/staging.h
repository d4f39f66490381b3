/* Staging is the choice of where on the device a job's parcels lie. It is made once, as the job
 * starts, and tells the job's kernels by filling in its places.
 *
 * A job that runs by itself uses the memory that came with it, and has a transfer for each parcel.
 * Jobs that run together lay theirs side by side in holds, which move whole. For the device thread
 * alone. */
#pragma once

#include "daemon/runtime/dispatch/job.h"

/* A stretch of a buffer that jobs have in common, filled from `begin` on. */
struct hold {
    struct memory *memory;
    char *host; /* the likeness of the whole buffer */
    uint64_t begin, bytes;
};

/* Whether nothing but its parcels ties the job to its own memory, and none goes both ways. */
bool job_suits_holds(const struct job *job);
/* What its parcels would take of a hold. */
uint64_t job_upload_room(const struct job *job);
uint64_t job_download_room(const struct job *job);

void job_stage_alone(struct job *job);
/* Copies its inputs into `up`. The holds must have the room, and may be one and the same. */
void job_stage_in_holds(struct job *job, struct hold *up, struct hold *down);

/* Takes the cache lines of its outputs from the client's core. That is the slow part of unloading,
 * and can be done while the device works. */
void job_claim_outputs(const struct job *job);
/* Copies its outputs from the likeness of the buffer that they were staged in. */
void job_unload(const struct job *job, const char *host);

struct transfer parcel_transfer(const struct parcel *parcel, enum transfer_kind kind);
struct transfer hold_transfer(const struct hold *hold, enum transfer_kind kind);

static inline struct parcel *job_downloads(const struct job *job) {
    return job->parcels + (job->parcel_count - job->download_count);
}
