/* Products of one tensor with several matrices of weights, such as a transformer's queries, keys
 * and values, share a kernel: one launch, and more tiles to fill the device. Each keeps its own
 * group, and so its own pointwise work and results. The later ones hang from the first. */
#include "daemon/fusion/planner.h"

#define MAX_SIBLINGS 4
#define MAX_SIZE 256 /* of all their groups */

static size_t count_loads(const struct group *group, const struct node *node) {
    size_t count = 0;
    for (size_t i = 0; i < group->load_count; i++)
        count += group->loads[i].node == node;
    return count;
}

/* A kernel of tiles switches between weights by their pointer. Any writes its results sooner. */
static bool may_have_siblings(const struct planner *planner, const struct group *group) {
    if (!traits_of(group->kind)->has_siblings || group->stage != STAGE_RUN)
        return false;
    const struct node *weights = group_weights(group);
    bool may = node_is_thin_product(group->anchor) ||
               (node_is_fixed(weights) && count_loads(group, weights) == 1);
    for (size_t i = 0; i < group->sink_count; i++)
        may &= !planner->plan->buffers[group->sinks[i].buffer].aliased;
    return may;
}

static bool is_ready_before(const struct planner *planner, const struct group *group,
                            const struct group *first) {
    for (size_t i = 0; i < group->load_count; i++) {
        const struct group *home = placement_of(planner, group->loads[i].node)->home;
        if (home && home->stage == STAGE_RUN && home->rank >= first->rank)
            return false;
    }
    return true;
}

static bool have_like_weights(const struct group *group, const struct group *first) {
    const struct node *weights = group_weights(first), *own = group_weights(group);
    return own->dtype == weights->dtype &&
           (node_is_thin_product(first->anchor) ||
            (SAME(own->count, weights->count) && count_loads(group, weights) == 0));
}

static bool can_join(const struct planner *planner, const struct group *group,
                     const struct group *first) {
    int buffers = group->buffers, size = group->size, weight = group->weight;
    for (const struct group *other = first; other; other = other->sibling) {
        buffers += other->buffers;
        size += other->size;
        weight += other->weight;
    }
    return group_sibling_count(first) < MAX_SIBLINGS && buffers <= planner->max_buffers &&
           size <= MAX_SIZE && weight <= MAX_KERNEL_WEIGHT && have_like_weights(group, first) &&
           is_ready_before(planner, group, first);
}

/* Whether products merge can depend on the bindings, and can change how their sums are split. */
void siblings_merge(struct planner *planner) {
    if (planner->builder.stores_all || planner->plan->graph->reproducible)
        return;
    struct map firsts = {0};
    size_t kept = 0;
    for (size_t i = 0; i < planner->group_count; i++) {
        struct group *group = planner->groups[kept++] = planner->groups[i];
        if (!may_have_siblings(planner, group))
            continue;
        const struct node *right = group->anchor->operands[1];
        const void *key[] = {group->anchor->operands[0], group->anchor->contraction,
                             right == group_weights(group) ? NULL : right->layout};
        if (node_is_thin_product(group->anchor)) { /* these may differ in all but their rows */
            key[1] = INTERN(right->builder, group->anchor->contraction->k);
            key[2] = NULL;
        }
        void **first = map_slot(planner->arena, &firsts, key, sizeof key);
        if (!*first || !can_join(planner, group, *first)) {
            *first = group;
            continue;
        }
        struct group *last = *first;
        while (last->sibling)
            last = last->sibling;
        last->sibling = group;
        kept--;
    }
    planner->group_count = kept;
}
