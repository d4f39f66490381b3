/* Puts the groups in the order that they run, and makes a unit of each. */
#include "daemon/fusion/few_rows.h"
#include "daemon/fusion/planner.h"

#include <stdlib.h>

static int compare_groups(const void *left, const void *right) {
    const struct group *a = *(struct group *const *)left, *b = *(struct group *const *)right;
    if (a->stage != b->stage)
        return a->stage == STAGE_PREPARE ? -1 : 1;
    if (a->rank != b->rank)
        return a->rank < b->rank ? -1 : 1;
    size_t a_id = sink_result(a->sinks)->id, b_id = sink_result(b->sinks)->id;
    if (a_id != b_id)
        return a_id < b_id ? -1 : 1;
    return a->sinks[0].buffer < b->sinks[0].buffer ? -1 : 1;
}

void groups_order(struct planner *planner) {
    if (planner->group_count > 1)
        qsort(planner->groups, planner->group_count, sizeof *planner->groups, compare_groups);
}

static void add_access(struct planner *planner, struct unit *unit, struct unit_access access,
                       struct size count) {
    for (size_t i = 0; i < unit->access_count; i++)
        if (unit->accesses[i].buffer == access.buffer)
            return;
    const struct plan_buffer *buffer = &planner->plan->buffers[access.buffer];
    unit->bytes_moved = PLUS(unit->bytes_moved, TIMES(count, dtype_size(buffer->dtype)));
    APPEND(planner->arena, unit->accesses, unit->access_count, access);
}

static struct size volume_of(const struct group *group) {
    const struct node *anchor = group->anchor;
    if (!anchor)
        return group->sinks[0].node->count;
    return traits_of(group->kind)->factor_count > 0 ? TIMES(anchor->count, anchor->contraction->k)
                                                    : anchor->operands[0]->count;
}

double unit_work(const struct unit *unit, const int64_t *figures) {
    return unit->work * (double)size_in(unit->volume, figures) /
           (double)size_estimate(unit->volume);
}

/* A gather may pick little of a large table. */
static struct size elements_loaded(struct reach load) {
    const struct node *last = load.route->node;
    bool picks = last && last->primitive == NODE_GATHER && last->operands[0] == load.node &&
                 size_estimate(last->count) < size_estimate(load.node->count);
    return picks ? last->count : load.node->count;
}

static void add_work(struct planner *planner, struct unit *unit, const struct group *group) {
    unit->work += MIN(group->work, 1e18);
    for (size_t i = group->load_count; i-- > 0;)
        add_access(
            planner, unit,
            (struct unit_access){.buffer = placement_of(planner, group->loads[i].node)->buffer},
            elements_loaded(group->loads[i]));
    for (size_t i = 0; i < group->sink_count; i++)
        add_access(planner, unit,
                   (struct unit_access){.buffer = group->sinks[i].buffer, .writes = true},
                   group->sinks[i].node->count);
    planner->plan->may_fault |= group->anchor && planner->plan->target.cuts_loops;
    planner->plan->may_fault |= group_checks_indices(group);
}

static const char *reason_to_end(const struct planner *planner, const struct group *group) {
    if (group->stage == STAGE_PREPARE)
        return "its result depends on constants alone";
    for (size_t i = 0; i < group->sink_count; i++)
        if (planner->plan->buffers[group->sinks[i].buffer].role == BUFFER_OUTPUT)
            return "it reached the outputs";
    return "the work on its result goes with a later kernel";
}

static void add_unit(struct planner *planner, struct group *group) {
    struct plan *plan = planner->plan;
    if (!group->anchor && group->window_count > 0)
        group->kind = UNIT_WINDOW;
    if (!group->ended)
        group->ended = reason_to_end(planner, group);
    traversal_choose(planner, group);

    struct unit unit = {.kind = group->kind,
                        .stage = group->stage,
                        .can_stack = group_can_stack(plan, group),
                        .group = group};
    if (group->prologue)
        add_work(planner, &unit, group->prologue);
    for (const struct group *each = group; each; each = each->sibling)
        add_work(planner, &unit, each);
    size_keep(unit.bytes_moved);
    unit.volume = size_keep(volume_of(group));
    APPEND(planner->arena, plan->units, plan->unit_count, unit);
}

void units_make(struct planner *planner) {
    for (size_t i = 0; i < planner->group_count; i++)
        add_unit(planner, planner->groups[i]);
}
