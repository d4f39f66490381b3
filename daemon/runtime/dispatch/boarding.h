/* Who goes in which batch. The job whose turn it is takes along those that are ready to go with it,
 * in the order of their turns, up to a limit of jobs, of time and of memory.
 *
 * A batch's launches cost the same whatever it holds. So while one is under way, its *followers*
 * (jobs that could have been in it) gather for the next; and when it has landed on a GPU, they wait
 * a moment for its own clients, the *regulars*. Nobody else waits on an idle device.
 *
 * A brief job that needs the result of one in a batch, as the choice of a token does, is its
 * *trailer*: it goes right behind the batch on the same queue. */
#pragma once

#include "daemon/base/clock.h"
#include "daemon/runtime/dispatch/batch.h"

#define BRIEF_TIME (40 * MICROSECOND)

enum device_load { DEVICE_IDLE, DEVICE_NEARLY_IDLE, DEVICE_BUSY };

enum boarding {
    BOARDING_NONE,    /* the job goes by itself, in packets */
    BOARDING_LATER,   /* it should wait for the device to be idle */
    BOARDING_BRIEF,   /* it is in a batch that is to be run */
    BOARDING_CARRIED, /* it is in one that is to be sent */
};

/* For any thread. Whether its launches are so short that it would gain by sharing them. */
bool routine_is_worth_batching(const struct routine *routine, const int64_t *figures,
                               const struct device *device);

/* The stream whose turn it is, leaving out followers that should wait. NULL if there is none. */
struct stream *boarding_choose(struct batches *batches, int64_t now);
/* While it does, boarding_choose may change its mind with no news. */
bool boarding_awaits_regulars(const struct batches *batches, int64_t now);

/* A stream whose next job is a trailer, and its queue; or NULL. */
struct stream *boarding_find_trailer(struct batches *batches, struct device_queue **queue);

/* `job` is the next of that stream. The jobs of `*batch` count as enqueued. */
enum boarding boarding_try(struct batches *batches, struct job *job, enum device_load load,
                           struct batch **batch);
