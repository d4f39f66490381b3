/* The bytes that failed jobs were to have written, and that no job has written since. They are kept
 * exactly, as runs, each with the last of its failures to be reported.
 *
 * Recording never fails, and errs towards damage. A failure's view that needs more runs than there
 * is room for is kept whole, and only the same view or a dense one over it mends that. */
#pragma once

#include "daemon/server/objects/failure.h"
#include "proto/view.h"

#define MAX_DAMAGED_RUNS (1 << 20)

/* All zeros but for `total` is none. */
struct damage {
    size_t *total;            /* counts the runs of all that share the limit */
    struct damaged_run *runs; /* in order, and apart */
    size_t count;
    struct {
        struct failure *failure; /* NULL if all is in the runs */
        struct view view;
        struct extent extent;
    } rest;
};

/* Views and extents count from the storage's start. */
void damage_add(struct damage *damage, const struct view *view, struct extent extent,
                struct failure *failure);
void damage_mend(struct damage *damage, const struct view *view, struct extent extent);
void damage_clear(struct damage *damage);

/* A failure in the view that was not yet known at `moment`, or NULL. At 0, none was. */
const struct failure *damage_find(const struct damage *damage, const struct view *view,
                                  struct extent extent, uint64_t moment);

static inline bool damage_is_none(const struct damage *damage) {
    return damage->count == 0 && !damage->rest.failure;
}
