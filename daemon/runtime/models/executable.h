/* An executable is a plan made ready to run: its kernels built, its tables uploaded and its prepare
 * units done. Once finished it never changes; what the tuner finds goes into a new one.
 *
 * A run unit takes the kernel that the tuner chose, now or in the cache, and otherwise the general
 * one with the default schedule, which other plans have most likely built already. */
#pragma once

#include "daemon/runtime/models/eviction.h"
#include "daemon/runtime/models/model.h"

/* A kernel for a unit. All zeros is no choice. */
struct choice {
    enum tier tier;
    struct schedule schedule;
};

struct executable_order {
    struct model *model;
    const struct plan_request *request;
    const struct choice *choices; /* by unit; may be NULL */
    bool wants_convoys;           /* they take long to build, so no job should wait for them */
    enum urgency urgency;
    struct origin origin;
};

struct executable {
    atomic_size_t references;
    struct model *model;
    struct plan *plan;
    struct routine *routine; /* a launcher for each run unit */
    /* The same with convoys, or NULL. A plan for batches has only one routine, with any convoys. */
    struct routine *in_convoys;
    bool lacks_convoys;    /* it could have them, but its order did not want them */
    uint64_t jobs_without; /* the event loop's */
    bool is_tuned;         /* each has had its kernel chosen */

    struct weight_set weight_set; /* that its run units read; a job must pin it */

    /* A job's table of places starts as a copy of this, taken while it holds a pin. What is left to
     * set is the inputs, the outputs, the auxiliary buffers, the scratch and the fault word. */
    struct place *pinned_places;
    size_t place_count;

    /* Private to executable.c. */
    struct weight **weights;     /* by buffer: the tables, and the prepared ones */
    struct convoys *convoys;     /* until it is finished, as are the launchers */
    struct launcher **launchers; /* by unit, and then by convoy */
    size_t launcher_count;
    size_t built_count; /* of those that are known to wait for no build */
    struct task freeing, recalling;
    _Atomic int64_t next_recall; /* a time */
};

/* Blocks. The target and the constants of `request` are filled in here. */
struct plan *model_plan(const struct model *model, struct plan_request request,
                        struct gpufuse_error *error);

/* Plans, and starts the builds. Asked for a class that a job waits for, it makes a plan for that
 * job's shape if the shape has been tuned. */
struct executable *executable_start(const struct executable_order *order,
                                    struct gpufuse_error *error);
/* For any thread. Has `notice` told when one more build has ended; false if they all have. */
bool executable_notify(struct executable *executable, struct program_notice *notice);
/* Blocks: for the builds, if they have not ended, and for the device. */
bool executable_finish(struct executable *executable, struct gpufuse_error *error);

/* For the event loop. Has its weights brought back in the background, for jobs that can do without
 * it meanwhile. That may evict others, so it happens once a second at most. */
void executable_recall(struct executable *executable);

/* For any thread. Accepts NULL. */
void executable_release(struct executable *executable);
