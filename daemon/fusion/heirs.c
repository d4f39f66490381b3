/* A kernel that replaces some rows of a tensor which nothing reads afterwards writes only those.
 * Its result is the tensor's *heir*: a buffer of its own, at the same place in the arena. */
#include "daemon/fusion/planner.h"

#define LEAST_ELEMENTS (1 << 16) /* fewer are copied as soon, by a kernel that others share */

static void note_reads(const struct planner *planner, const struct group *group, size_t place,
                       size_t *last_readers) {
    for (; group; group = group->sibling) {
        note_reads(planner, group->prologue, place, last_readers);
        for (size_t i = 0; i < group->load_count; i++)
            last_readers[placement_of(planner, group->loads[i].node)->buffer] = place;
    }
}

/* Whether all the lanes of a vector choose alike. A tally has no vectors. */
static bool chooses_rows(const struct group *group, const struct node *choice) {
    const struct node *condition = choice->operands[0];
    if (group->anchor)
        return group->kind == UNIT_TALLY;
    return group->window_count == 0 && condition->primitive == NODE_VIEW &&
           SAME(condition->layout->strides[condition->layout->shape.rank - 1], 0);
}

static bool reads_only_its_own(const struct planner *planner, const struct group *group,
                               size_t buffer) {
    for (size_t i = 0; i < group->load_count; i++)
        if (placement_of(planner, group->loads[i].node)->buffer == buffer &&
            group->loads[i].route->from)
            return false;
    return true;
}

static void find_donor(struct planner *planner, size_t place, const size_t *last_readers) {
    struct group *group = planner->groups[place];
    struct sink *sink = group->sinks;
    struct plan_buffer *buffers = planner->plan->buffers, *heir = &buffers[sink->buffer];
    const struct node *choice = sink_find_choice(group, sink);
    if (group->sink_count > 1 || heir->role != BUFFER_AUXILIARY || sink->scatter || !choice ||
        size_estimate(heir->count) < LEAST_ELEMENTS || !chooses_rows(group, choice))
        return;
    for (int old = 1; old <= 2 && !heir->donor; old++) {
        size_t index = placement_of(planner, choice->operands[old])->buffer;
        if (!group_loads(group, choice->operands[old]) || buffers[index].role != BUFFER_AUXILIARY ||
            buffers[index].dtype != heir->dtype || !SAME(buffers[index].count, heir->count) ||
            last_readers[index] != place || !reads_only_its_own(planner, group, index))
            continue;
        heir->donor = &buffers[index];
        heir->aliased = buffers[index].aliased = group->in_place = true;
        sink->choice = choice;
        sink->new_operand = 3 - old;
    }
}

void heirs_find(struct planner *planner) {
    size_t *last_readers = NEW_ARRAY(planner->arena, size_t, planner->plan->buffer_count);
    for (size_t place = 0; place < planner->group_count; place++)
        note_reads(planner, planner->groups[place], place, last_readers);
    for (size_t place = 0; place < planner->group_count; place++)
        find_donor(planner, place, last_readers);
}
