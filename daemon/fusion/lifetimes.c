/* An auxiliary buffer lives from the unit that writes it to the last that reads it. Each takes the
 * first gap in the arena that is free for it. */
#include "daemon/fusion/planner.h"

#define ALIGNMENT 256

struct block {
    uint64_t start, end;
    size_t last_unit;
    struct block *next; /* at a higher address */
};

static uint64_t claim(struct arena *arena, struct block **blocks, size_t unit, size_t last_unit,
                      uint64_t bytes) {
    uint64_t start = 0;
    while (*blocks) {
        struct block *block = *blocks;
        if (block->last_unit < unit) {
            *blocks = block->next;
        } else if (block->start - start >= bytes) {
            break;
        } else {
            start = block->end;
            blocks = &block->next;
        }
    }
    struct block claimed = {start, 0, last_unit, *blocks};
    if (__builtin_add_overflow(start, bytes, &claimed.end))
        arena_fail(arena, GPUFUSE_ERROR_LIMIT, "the intermediate tensors pass 2^64 bytes");
    *blocks = arena_copy(arena, &claimed, sizeof claimed);
    return start;
}

void lifetimes_pack(struct planner *planner) {
    struct plan *plan = planner->plan;
    size_t *last_units = NEW_ARRAY(planner->arena, size_t, plan->buffer_count);
    for (size_t unit = 0; unit < plan->unit_count; unit++)
        for (size_t i = 0; i < plan->units[unit].access_count; i++)
            last_units[plan->units[unit].accesses[i].buffer] = unit;

    struct block *blocks = NULL;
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
                claim(planner->arena, &blocks, unit, last_units[access.buffer], bytes);
            plan->arena_bytes = MAX(plan->arena_bytes, buffer->arena_offset + bytes);
        }
    }
}
