/* The executables at hand; the least recently used make way for others.
 *
 * Jobs of a workload that differ only in their variables (fusion/plan.h) are *kin*. An executable
 * for one shape is found by its key. One for a class is among those of its kin, newest first, and
 * is found by working out the job's figures: that lowers nothing and asks no database. */
#pragma once

#include "daemon/runtime/models/executable.h"
#include "proto/buffer.h"

struct workload;

struct plans {
    const struct settings *settings;
    struct table table, kin;
    struct list by_use;
    size_t host_bytes;
    struct buffer variables;
};

/* An executable, and what a job needs to run it. Zeros to begin with. */
struct fitting {
    struct executable *executable; /* a reference */
    const int64_t *figures;
    enum fit fit;
    bool is_pinned; /* the executable's weights are on the device, and stay there */
    uint64_t *jobs; /* a count that stays with the executable; good until the plans next change */
    struct buffer room;
};

/* A job may use the executable's places only once this has succeeded. It never blocks. */
bool fitting_try_pin(struct fitting *fitting);
void fitting_unpin(struct fitting *fitting);

/* A convoy is never sliced, so a job that may be far larger than the plan's own takes none. */
struct routine *fitting_routine(const struct fitting *fitting);

/* Lets go of the executable and the pin, but keeps the room. */
void fitting_clear(struct fitting *fitting);

struct key plans_shape_key(const struct workload *workload, const struct plan_request *request);
struct key plans_kin_key(const struct workload *workload, const struct plan_request *request);

/* The one that suits best: for a class, that is one for the very shape if there is any. A job of a
 * reproducible workload takes none that merely serves. For batches it is the newest that serves, so
 * that jobs of all sizes come together. */
bool plans_find(struct workload *workload, const struct plan_request *request,
                struct fitting *found);

/* Takes a reference of its own, if memory allows, in place of any that was made for an equal
 * request.
 */
void plans_add(struct workload *workload, const struct plan_request *request,
               struct executable *executable);

void plans_forget(struct workload *workload);
void plans_close(struct plans *plans);
