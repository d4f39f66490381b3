/* An executable is a plan made ready to run: its kernels built, its tables uploaded and its prepare
 * units done. A run unit starts on the kernel that the cache says was tuned for its shape, and
 * otherwise on the general one, which other shapes have most likely built already. */
#pragma once

#include "daemon/runtime/models/model.h"

struct executable {
    atomic_size_t references;
    /* A reader keeps the plan but no device memory, so the tuner can finish what a client that has
     * left made hot. The references together count as one. */
    atomic_size_t readers;
    struct model *model;
    struct plan *plan;
    size_t first_run_unit;

    /* A job's table of places starts as a copy of this. What is left to set is the inputs, the
     * outputs, the auxiliary buffers, the scratch and the fault word. */
    struct place *places;
    size_t place_count;

    bool is_promoted; /* it has been given to the tuner */

    /* Private to executable.c. */
    struct weight **weights; /* by buffer: the tables, and the prepared ones */
    pthread_mutex_t lock;
    struct routine *routine;
    struct task freeing;
};

/* Blocks. The target and the constants of `request` are filled in here. */
struct plan *model_plan(const struct model *model, struct plan_request request,
                        struct gpufuse_error *error);

/* Blocks. Takes the plan, even on failure. */
struct executable *executable_create(struct model *model, struct plan *plan, struct origin origin,
                                     struct gpufuse_error *error);

/* The rest are for any thread. Accepts NULL. */
void executable_release(struct executable *executable);
void executable_stop_reading(struct executable *executable);

/* A reference to the best routine so far, which has a launcher for each run unit. */
struct routine *executable_routine(struct executable *executable);

/* Jobs from now on use `launcher` for the run unit `index`, counted from the first. */
bool executable_replace(struct executable *executable, size_t index, struct launcher *launcher,
                        struct gpufuse_error *error);
