/* A convoy is small units that follow one another, done by one launch. That spares the host a call
 * for each, and the device the gaps between them.
 *
 * Each of their kernels is a *leg*, and each of its work-groups a *ticket*. The convoy's own
 * work-groups draw tickets in order from a counter, and begin one once all those of the legs before
 * it are done. So they wait only for work that has started, and need not all fit on the device.
 * While they wait, their weights are on the way.
 *
 * The work-groups that draw from one counter are a *crew*. In a batch each job has a crew of its
 * own, and its own number of tickets; but jobs that are stacked have one between them.
 *
 * Legs with the same source and helpers share a *body*, and a table says what each gives it. All
 * the convoys of a plan have one source. A convoy is never sliced, so it is short. */
#pragma once

#include "daemon/kernels/kernel.h"

#define CONVOY_COUNTER_BYTES 256 /* of a crew */

struct convoy {
    size_t first, count;   /* of the plan's units */
    struct unit whole;     /* their sums; it has no group */
    struct kernel_set set; /* one kernel, and no arena */
};

struct convoys {
    struct convoy *list; /* in order */
    size_t count;

    struct arena *arena; /* private to the compiler */
};

/* Whether convoys_write is likely to find any. It costs little. */
bool plan_suits_convoys(const struct plan *plan);

/* For a plan that suits them. NULL on failure. Like any writing, it may add guards to the plan. */
struct convoys *convoys_write(const struct plan *plan, struct gpufuse_error *error);
void convoys_free(struct convoys *convoys);
