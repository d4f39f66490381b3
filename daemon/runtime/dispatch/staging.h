/* Staging is the choice of where on the device a job's parcels lie. It is made once, as the job
 * starts, and tells the job's kernels by filling in its places.
 *
 * A job that runs by itself uses the memory that came with it, and has a transfer for each parcel.
 * The jobs of a batch lay theirs in a *hold*, which is one buffer:
 *
 *     | table, small inputs | fault words | small outputs | large parcels, arenas, scratch |
 *     |<------------ goes up ------------>|
 *                           |<------- comes down -------->|
 *
 * The first three parts have a likeness on the host, and move in one copy each way. A large parcel
 * has a transfer of its own, which takes less time than copying it through the likeness would. For
 * the device thread alone. */
#pragma once

#include "daemon/runtime/dispatch/job.h"

enum hold_part { HOLD_UP, HOLD_FAULTS, HOLD_DOWN, HOLD_REST, HOLD_PART_COUNT };

/* What some jobs need of a hold. */
struct room {
    uint64_t bytes[HOLD_PART_COUNT];
    size_t parcel_count;
};

/* A small output, to be copied from the likeness. */
struct delivery {
    const struct job *job;
    void *host;
    uint64_t offset, bytes;
};

/* Zeros to begin with. It keeps its lists' memory from one use to the next. */
struct hold {
    uint64_t large_bytes; /* a parcel of so many is large */
    struct memory *memory;
    char *likeness;
    uint64_t begins[HOLD_PART_COUNT], ends[HOLD_PART_COUNT];
    struct transfer *before, *after;
    struct delivery *deliveries;
    size_t before_count, after_count, delivery_count;
    struct buffer lists;
};

void room_add_parcel(struct room *room, const struct hold *hold, const struct parcel *parcel,
                     bool is_output);
void room_add_bytes(struct room *room, enum hold_part part, uint64_t bytes);
uint64_t room_in_likeness(const struct room *room);
uint64_t room_in_all(const struct room *room);

/* False if there is no memory for the lists. */
bool hold_reserve(struct hold *hold, const struct room *room);
void hold_start(struct hold *hold, const struct room *room, struct memory *memory, char *likeness);
/* These return an offset in bytes, or a place. A small input is copied now. */
uint64_t hold_take(struct hold *hold, enum hold_part part, uint64_t bytes);
struct place hold_take_fault_word(struct hold *hold);
struct place hold_take_parcel(struct hold *hold, const struct job *job, const struct parcel *parcel,
                              bool is_output);
/* Adds the likeness's own two transfers. */
void hold_close(struct hold *hold);

/* Takes the cache lines of the small outputs from the clients' cores. That is the slow part of
 * delivering them, and can be done while the device works. */
void hold_claim_outputs(const struct hold *hold);

/* Whether nothing but its parcels ties the job to its own memory, and none goes both ways. */
bool job_suits_holds(const struct job *job);
void job_stage_alone(struct job *job);

struct place parcel_place(const struct parcel *parcel, struct memory *memory, uint64_t offset);
struct transfer parcel_transfer(const struct parcel *parcel, enum transfer_kind kind);

static inline struct parcel *job_downloads(const struct job *job) {
    return job->parcels + (job->parcel_count - job->download_count);
}
