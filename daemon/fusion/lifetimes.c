/* An auxiliary buffer lives from the unit that writes it to the last that reads it. Each takes the
 * first gap in the arena that is free for it. */
#include "daemon/fusion/planner.h"

#define ALIGNMENT 256

/* A stretch of the arena, held until a unit has run. */
struct lease {
    uint64_t start, end;
    size_t last_unit;
    struct lease *next; /* at a higher address */
};

static uint64_t claim(struct arena *arena, struct lease **leases, size_t unit, size_t last_unit,
                      uint64_t bytes) {
    uint64_t start = 0;
    while (*leases) {
        struct lease *lease = *leases;
        if (lease->last_unit < unit) {
            *leases = lease->next;
        } else if (lease->start - start >= bytes) {
            break;
        } else {
            start = lease->end;
            leases = &lease->next;
        }
    }
    struct lease claimed = {.start = start, .last_unit = last_unit, .next = *leases};
    if (__builtin_add_overflow(start, bytes, &claimed.end))
        arena_fail(arena, GPUFUSE_ERROR_LIMIT, "the intermediate tensors pass 2^64 bytes");
    *leases = arena_copy(arena, &claimed, sizeof claimed);
    return start;
}

size_t *lifetimes_last_units(const struct planner *planner) {
    const struct plan *plan = planner->plan;
    size_t *last_units = NEW_ARRAY(planner->arena, size_t, plan->buffer_count);
    for (size_t unit = 0; unit < plan->unit_count; unit++)
        for (size_t i = 0; i < plan->units[unit].access_count; i++)
            last_units[plan->units[unit].accesses[i].buffer] = unit;
    return last_units;
}

void lifetimes_pack(struct planner *planner) {
    struct plan *plan = planner->plan;
    const size_t *last_units = lifetimes_last_units(planner);
    struct lease *leases = NULL;
    for (size_t unit = 0; unit < plan->unit_count; unit++) {
        for (size_t i = 0; i < plan->units[unit].access_count; i++) {
            struct unit_access access = plan->units[unit].accesses[i];
            struct plan_buffer *buffer = &plan->buffers[access.buffer];
            if (!access.writes || buffer->role != BUFFER_AUXILIARY)
                continue;
            uint64_t bytes =
                ALIGNMENT *
                divide_up(buffer->count * (int64_t)dtype_size(buffer->dtype), ALIGNMENT);
            buffer->arena_offset =
                claim(planner->arena, &leases, unit, last_units[access.buffer], bytes);
            plan->arena_bytes = MAX(plan->arena_bytes, buffer->arena_offset + bytes);
        }
    }
}
