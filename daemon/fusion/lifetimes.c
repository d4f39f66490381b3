/* An auxiliary buffer lives from the unit that writes it to the last that reads it. Each takes the
 * first gap in the arena that is free for it, going by estimates. That decides only which lies
 * below which: in a job, each starts where the highest of those below it ends. */
#include "daemon/fusion/planner.h"

#include <stdlib.h>

#define ALIGNMENT 256

/* A stretch of the arena, held until a unit has run. */
struct lease {
    struct plan_buffer *buffer;
    struct size bytes;
    int64_t start, end; /* estimates */
    size_t last_unit;
    struct lease *next;   /* at a higher address, among those that are held */
    struct lease **above; /* all that have been its `next` */
    size_t above_count;
};

static void put_above(struct arena *arena, struct lease *lower, struct lease *upper) {
    if (lower && upper)
        APPEND(arena, lower->above, lower->above_count, upper);
}

static void claim(struct arena *arena, struct lease **leases, size_t unit, struct lease *claimed) {
    int64_t bytes = size_estimate(claimed->bytes);
    struct lease *below = NULL;
    while (*leases) {
        struct lease *lease = *leases;
        if (lease->last_unit < unit) {
            *leases = lease->next;
        } else if (lease->start - claimed->start >= bytes) {
            break;
        } else {
            below = lease;
            claimed->start = lease->end;
            leases = &lease->next;
        }
    }
    if (__builtin_add_overflow(claimed->start, bytes, &claimed->end))
        arena_fail(arena, GPUFUSE_ERROR_LIMIT, "the intermediate tensors pass 2^63 bytes");
    claimed->next = *leases;
    *leases = claimed;
    put_above(arena, below, claimed);
    put_above(arena, claimed, claimed->next);
}

size_t *lifetimes_last_units(const struct planner *planner) {
    const struct plan *plan = planner->plan;
    size_t *last_units = NEW_ARRAY(planner->arena, size_t, plan->buffer_count);
    for (size_t unit = 0; unit < plan->unit_count; unit++)
        for (size_t i = 0; i < plan->units[unit].access_count; i++)
            last_units[plan->units[unit].accesses[i].buffer] = unit;
    return last_units;
}

static int compare_leases(const void *left, const void *right) {
    const struct lease *a = *(struct lease *const *)left, *b = *(struct lease *const *)right;
    if (a->start != b->start)
        return a->start < b->start ? -1 : 1;
    return (a->buffer > b->buffer) - (a->buffer < b->buffer);
}

static void stack_up(struct planner *planner, struct lease **leases, size_t count) {
    struct plan *plan = planner->plan;
    if (count > 1)
        qsort(leases, count, sizeof *leases, compare_leases);
    for (size_t i = 0; i < count; i++) {
        struct size end = PLUS(size_keep(leases[i]->buffer->arena_offset), leases[i]->bytes);
        if (end.at_hand < 0)
            arena_fail(planner->arena, GPUFUSE_ERROR_LIMIT,
                       "the intermediate tensors pass 2^63 bytes");
        for (size_t j = 0; j < leases[i]->above_count; j++) {
            struct size *offset = &leases[i]->above[j]->buffer->arena_offset;
            *offset = GREATER(*offset, end);
        }
        if (leases[i]->above_count == 0)
            plan->arena_bytes = GREATER(plan->arena_bytes, end);
    }
    size_keep(plan->arena_bytes);
}

/* A buffer and its heirs have one lease. */
static const struct plan_buffer *first_donor(const struct plan_buffer *buffer) {
    while (buffer->donor)
        buffer = buffer->donor;
    return buffer;
}

void lifetimes_pack(struct planner *planner) {
    struct plan *plan = planner->plan;
    size_t *last_units = lifetimes_last_units(planner);
    for (size_t i = 0; i < plan->buffer_count; i++) {
        size_t *last = &last_units[first_donor(&plan->buffers[i]) - plan->buffers];
        *last = MAX(*last, last_units[i]);
    }
    struct lease *held = NULL, **all = NULL;
    size_t count = 0;
    for (size_t unit = 0; unit < plan->unit_count; unit++) {
        for (size_t i = 0; i < plan->units[unit].access_count; i++) {
            struct unit_access access = plan->units[unit].accesses[i];
            struct plan_buffer *buffer = &plan->buffers[access.buffer];
            if (!access.writes || buffer->role != BUFFER_AUXILIARY || buffer->donor)
                continue;
            struct size bytes = TIMES(buffer->count, dtype_size(buffer->dtype));
            struct lease *lease = NEW(planner->arena, struct lease);
            *lease = (struct lease){.buffer = buffer,
                                    .bytes = TIMES(OVER_UP(bytes, ALIGNMENT), ALIGNMENT),
                                    .last_unit = last_units[access.buffer]};
            claim(planner->arena, &held, unit, lease);
            APPEND(planner->arena, all, count, lease);
        }
    }
    stack_up(planner, all, count);
    for (size_t i = 0; i < plan->buffer_count; i++)
        plan->buffers[i].arena_offset = first_donor(&plan->buffers[i])->arena_offset;
}
