/* What must hold after a pass, and after every later one. Builds with GPUFUSE_CHECK_PASSES check
 * it, so a fault is blamed on the pass that made it and not met as a wrong number. */
#include "daemon/fusion/planner.h"

#define ENSURE(condition, what, number)                                                            \
    ensure(planner, condition, #condition, what, (size_t)(number))

static void ensure(const struct planner *planner, bool holds, const char *condition,
                   const char *what, size_t number) {
    if (!holds)
        arena_fail(planner->arena, GPUFUSE_ERROR_UNSUPPORTED,
                   "a fault in the compiler: after the pass '%s', %s %zu breaks `%s`",
                   planner->pass, what, number, condition);
}

static bool has_elements(const struct node *node, struct size count) {
    return node->count.at_hand == count.at_hand || node->primitive == NODE_LITERAL;
}

static bool lies_within(const struct layout *layout, const struct node *source) {
    int64_t lowest = layout->offset.at_hand, highest = lowest;
    for (int i = 0; i < layout->shape.rank; i++)
        *(layout->strides[i].at_hand < 0 ? &lowest : &highest) +=
            layout->strides[i].at_hand * (layout->shape.dims[i].at_hand - 1);
    return source->primitive == NODE_LITERAL || (lowest >= 0 && highest < source->count.at_hand);
}

static bool counts_agree(const struct node *node) {
    struct node *const *operands = node->operands;
    switch (node->primitive) {
    case NODE_SCALAR:
        for (int i = 0; i < node->operand_count; i++)
            if (!has_elements(operands[i], node->count))
                return false;
        return node->operand_count == scalar_rules[node->scalar].arity;
    case NODE_STORE:
    case NODE_SCAN:
        return has_elements(operands[0], node->count);
    case NODE_VIEW:
        return has_elements(node, shape_count(node->layout->shape)) &&
               lies_within(node->layout, operands[0]);
    case NODE_PAD:
        return has_elements(node, shape_count(node->padding->padded)) &&
               has_elements(operands[0], shape_count(node->padding->source));
    case NODE_GATHER:
    case NODE_SEARCH:
    case NODE_STRETCH:
        return has_elements(operands[1], node->count);
    case NODE_UNPACK:
        return has_elements(operands[0], OVER(node->count, 8 / node->bits));
    case NODE_SORT:
    case NODE_TALLY:
    case NODE_FOURIER:
        return has_elements(operands[0], TIMES(node->ordering->rows, node->ordering->length));
    case NODE_RECURRENCE:
        return has_elements(operands[2], node->count);
    case NODE_WINDOW:
        return has_elements(operands[0], TIMES(node->count, node->window->taps));
    case NODE_REDUCE:
        return has_elements(operands[0], TIMES(node->count, node->reduction->length));
    default:
        return true;
    }
}

void invariants_of_nodes(const struct planner *planner) {
    for (size_t id = 0; id < planner->builder.node_count; id++) {
        const struct node *node = planner->builder.nodes[id];
        if (!planner->placements[id].needed)
            continue;
        ENSURE(node->id == id && node->count.at_hand > 0, "node", id);
        ENSURE(counts_agree(node), "node", id);
        for (int i = 0; i < node->operand_count; i++) {
            ENSURE(node->operands[i]->id < id, "node", id);
            ENSURE(node->varying || !node->operands[i]->varying, "node", id);
        }
    }
}

void invariants_of_anchors(const struct planner *planner) {
    for (size_t id = 0; id < planner->builder.node_count; id++) {
        const struct placement *placement = &planner->placements[id];
        const struct traits *traits = traits_of_anchor(planner->builder.nodes[id]);
        if (placement->needed && traits)
            ENSURE(placement->home && traits_of(placement->home->kind) == traits, "node", id);
        ENSURE(!placement->pinned || !placement->home, "node", id);
    }
}

/* Whatever a group computes has its operands at hand. `seen_by` is by node id. */
static void check_closed(const struct planner *planner, const struct group *group,
                         const struct group **seen_by) {
    if (group->prologue)
        check_closed(planner, group->prologue, seen_by);
    ENSURE(group->sink_count > 0, "group", group->id);
    for (size_t i = 0; i < group->load_count; i++) {
        ENSURE(group_loads(group, group->loads[i].node), "group", group->id);
        seen_by[group->loads[i].node->id] = group;
    }
    for (size_t i = group->node_count; i-- > 0;) {
        const struct node *node = group->nodes[i];
        for (int j = 0; j < node->operand_count; j++) {
            const struct node *operand = node->operands[j];
            ENSURE(operand->primitive == NODE_LITERAL || seen_by[operand->id] == group, "node",
                   node->id);
        }
        seen_by[node->id] = group;
    }
    for (size_t i = 0; i < group->sink_count; i++)
        ENSURE(SAME(planner->plan->buffers[group->sinks[i].buffer].count,
                    sink_result(&group->sinks[i])->count),
               "group", group->id);
}

void invariants_of_groups(const struct planner *planner) {
    const struct group **seen_by =
        NEW_ARRAY(planner->arena, const struct group *,
                  planner->builder.node_count + planner->plan->graph->output_count);
    for (size_t i = 0; i < planner->group_count; i++)
        for (const struct group *group = planner->groups[i]; group; group = group->sibling)
            check_closed(planner, group, seen_by);
}

static bool is_given(const struct plan_buffer *buffer) {
    return buffer->role == BUFFER_INPUT || buffer->role == BUFFER_CONSTANT ||
           buffer->role == BUFFER_TABLE;
}

/* Every buffer is given or written once, before it is read, and the prepare stage comes first. */
void invariants_of_units(const struct planner *planner) {
    const struct plan *plan = planner->plan;
    bool *written = NEW_ARRAY(planner->arena, bool, plan->buffer_count);
    for (size_t i = 0; i < plan->unit_count; i++) {
        const struct unit *unit = &plan->units[i];
        ENSURE(i == 0 || plan->units[i - 1].stage <= unit->stage, "unit", i);
        ENSURE(unit->access_count * BUFFER_ARGUMENT_BYTES < plan->target.argument_bytes, "unit", i);
        for (size_t j = 0; j < unit->access_count; j++) {
            struct unit_access access = unit->accesses[j];
            const struct plan_buffer *buffer = &plan->buffers[access.buffer];
            bool lasts = buffer->role >= BUFFER_CONSTANT && buffer->role <= BUFFER_PREPARED;
            ENSURE(access.writes != (is_given(buffer) || written[access.buffer]), "unit", i);
            ENSURE(unit->stage == STAGE_RUN || lasts, "unit", i);
            written[access.buffer] |= access.writes;
        }
    }
    for (size_t i = 0; i < plan->buffer_count; i++)
        ENSURE(is_given(&plan->buffers[i]) || written[i], "buffer", i);
}

static int64_t arena_end(const struct plan_buffer *buffer) {
    return buffer->arena_offset.at_hand +
           buffer->count.at_hand * (int64_t)dtype_size(buffer->dtype);
}

/* No auxiliary buffer is written over one that is still to be read. */
void invariants_of_arena(const struct planner *planner) {
    const struct plan *plan = planner->plan;
    size_t *last_units = lifetimes_last_units(planner);
    size_t *live = NEW_ARRAY(planner->arena, size_t, plan->buffer_count), live_count = 0;
    for (size_t unit = 0; unit < plan->unit_count; unit++) {
        for (size_t i = 0; i < plan->units[unit].access_count; i++) {
            struct unit_access access = plan->units[unit].accesses[i];
            const struct plan_buffer *buffer = &plan->buffers[access.buffer];
            if (!access.writes || buffer->role != BUFFER_AUXILIARY)
                continue;
            ENSURE(arena_end(buffer) <= plan->arena_bytes.at_hand, "buffer", access.buffer);
            for (size_t j = live_count; j-- > 0;) {
                const struct plan_buffer *other = &plan->buffers[live[j]];
                if (last_units[live[j]] < unit)
                    live[j] = live[--live_count];
                else if (other == buffer->donor)
                    ENSURE(last_units[live[j]] == unit, "buffer", access.buffer);
                else
                    ENSURE(arena_end(other) <= buffer->arena_offset.at_hand ||
                               arena_end(buffer) <= other->arena_offset.at_hand,
                           "buffer", access.buffer);
            }
            live[live_count++] = access.buffer;
        }
    }
}
