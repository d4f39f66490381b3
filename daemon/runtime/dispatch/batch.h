/* A batch is jobs that were ready together, and go to the device as one. The driver's calls cost
 * more than small jobs do, so they share what they can: a hold (staging.h), and so their copies;
 * and if they are of one plan for batches, every launch.
 *
 * A batch is *sent* or *run*. One that is sent becomes a job itself, the *carrier*, in a stream of
 * its own, and is sliced, watched and charged as any other while the device thread goes on. One
 * that is run is of brief jobs on an idle device, each with its own launches: the thread waits for
 * them once, with no event. A small map that is alone needs no copy even then, since its kernel
 * reads and writes the *hatch*, which is the host's memory.
 *
 * boarding.h says who goes in which. For the device thread alone. */
#pragma once

#include "daemon/base/allocate.h"
#include "daemon/runtime/dispatch/device_queue.h"
#include "daemon/runtime/dispatch/fair_shares.h"
#include "daemon/runtime/dispatch/staging.h"

#define MAX_BATCHES 8
#define LIKENESS_BYTES (3 * MIB)
#define HATCH_BYTES (64 * KIB) /* both ways together */

struct batch {
    struct batches *batches;
    enum { BATCH_FREE, BATCH_SENT, BATCH_ENDED } state;
    struct pin likeness;

    /* As boarding leaves it. */
    struct job *jobs[MAX_BATCH_JOBS];
    int64_t estimates[MAX_BATCH_JOBS], estimate;
    size_t count, followers;
    bool shares_launches;
    struct room room;
    struct memory *memory; /* of the hold, if it is to be sent; charged to the user */
    struct buffer shared_launches;
    struct buffer places; /* for its routine, and twice as much room again as it has operands */

    struct hold hold;
    int64_t fault_words[MAX_BATCH_JOBS]; /* places in the likeness; -1: none */
    struct stream stream;
    struct job carrier;
};

/* The clients of a batch that has landed, who are likely to be back in a moment. */
struct regulars {
    const struct routine *routine; /* only to compare with; it may be gone */
    size_t count, back;
    bool have_states;
    int64_t awaited_until;
};

struct batches {
    const struct dispatch_context *context;
    cl_command_queue queue; /* for page-locking */
    struct fair_shares *shares;
    struct batch all[MAX_BATCHES + 1]; /* the last is never sent */
    struct regulars regulars[MAX_BATCHES];
    struct memory commons; /* the hold of one that is run */
    struct pin hatch;
    struct memory hatch_memory; /* the same buffer, as places name it */
};

/* `batches` starts as zeros, and is to be closed even if opening fails. */
bool batches_open(struct batches *batches, const struct device_queue *queue,
                  struct fair_shares *shares, struct gpufuse_error *error);
void batches_close(struct batches *batches);

void batch_send(struct batch *batch, int64_t now);
/* The queue must be idle. */
void batch_run(struct batch *batch, struct device_queue *queue);

/* Hands out the results of the batches that have ended, and settles their jobs' streams. False if
 * there were none. */
bool batches_land(struct batches *batches);

/* What a job takes of a hold, with its own launches and with shared ones. */
void room_add_job(struct room *room, const struct hold *hold, const struct job *job);
void room_add_form(struct room *room, const struct hold *hold, const struct batch_form *form);
bool job_suits_hatch(const struct job *job);

static inline size_t form_operand_count(const struct batch_form *form) {
    return form->plan->graph->input_count + form->plan->graph->output_count;
}

static inline size_t form_place_count(const struct batch_form *form) {
    return PLACE_BUFFERS + form->plan->buffer_count + form->plan->home_count;
}
