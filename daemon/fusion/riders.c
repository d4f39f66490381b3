/* A small kernel costs its launch and little else, so it rides in another where it can.
 *
 * Maps that follow one another and need nothing of each other become one. The norm or the map that
 * makes the left factor of a thin product becomes its *prologue*: each work-group makes the factor
 * for itself, and the first also stores what others need. Where the
 * target allows, a tiny map is the prologue of attention for few queries in the same way. */
#include "daemon/fusion/few_rows.h"
#include "daemon/fusion/planner.h"

#define SMALL_MAP (1 << 19) /* elements */
#define SMALL_CPU_MAP (1 << 15)
#define MAX_PROLOGUE_WORK 48 /* additions, for each element */
#define MAX_PROLOGUE_SIZE 64
#define TINY_MAP (1 << 13)
#define MAX_REPEATS 128      /* work-groups that each do a whole map */
#define FARTHEST_PROLOGUE 16 /* groups before its product */

static bool reads_from(const struct group *reader, const struct group *maker) {
    bool reads = reader->prologue && reads_from(reader->prologue, maker);
    for (; reader; reader = reader->sibling)
        for (size_t i = 0; i < reader->load_count; i++)
            reads |= group_owns(maker, reader->loads[i].node);
    return reads;
}

static bool fit_together(const struct planner *planner, const struct group *rider,
                         const struct group *host) {
    struct bulk bulk = {.size = rider->size, .weight = rider->weight, .buffers = rider->buffers};
    for (; host; host = host->sibling) {
        bulk.size += host->size;
        bulk.weight += host->weight;
        bulk.buffers += host->buffers;
    }
    return bulk.size <= MAX_KERNEL_SIZE / 2 && bulk.weight <= MAX_KERNEL_WEIGHT / 2 &&
           bulk.buffers <= planner->max_buffers;
}

static bool is_alias(const struct plan_buffer *buffer, bool but_states) {
    return buffer->aliased && !(but_states && buffer->carriage);
}

/* Whether it reads or writes memory that is bound to both an input and an output. */
static bool touches_aliases(const struct planner *planner, const struct group *group,
                            bool but_states) {
    const struct plan_buffer *buffers = planner->plan->buffers;
    bool touches = false;
    for (size_t i = 0; i < group->load_count; i++)
        touches |=
            is_alias(&buffers[placement_of(planner, group->loads[i].node)->buffer], but_states);
    for (size_t i = 0; i < group->sink_count; i++)
        touches |= is_alias(&buffers[group->sinks[i].buffer], but_states);
    return touches;
}

/* What overwrites a state's tensor is its only reader, and stores little. */
static bool is_small_map(const struct planner *planner, const struct group *group) {
    int64_t most = planner->plan->target.packs_channels ? SMALL_MAP : SMALL_CPU_MAP;
    bool is_small = !group->anchor && group->window_count == 0 && group->stage == STAGE_RUN &&
                    group->rank != SIZE_MAX && !touches_aliases(planner, group, true);
    for (const struct sink *sink = group->sinks; sink < group->sinks + group->sink_count; sink++)
        is_small &= sink->overwrites || size_estimate(sink->node->count) <= most;
    return is_small;
}

static void absorb(struct planner *planner, struct group *host, const struct group *map) {
    for (size_t i = 0; i < map->node_count; i++) {
        APPEND(planner->arena, host->nodes, host->node_count, map->nodes[i]);
        if (group_owns(map, map->nodes[i]))
            placement_of(planner, map->nodes[i])->home = host;
    }
    for (size_t i = 0; i < map->load_count; i++)
        APPEND(planner->arena, host->loads, host->load_count, map->loads[i]);
    for (size_t i = 0; i < map->sink_count; i++) {
        APPEND(planner->arena, host->sinks, host->sink_count, map->sinks[i]);
        if (map->sinks[i].whole)
            placement_of(planner, map->sinks[i].whole)->home = host;
    }
    host->in_place |= map->in_place;
    host->buffers += map->buffers;
    host->size += map->size;
    host->weight += map->weight;
    host->work += map->work;
}

/* A fault that comes before a state is overwritten leaves it whole, so it must stay there. */
static bool join_maps(struct planner *planner, struct group *host, const struct group *map) {
    bool can = is_small_map(planner, host) && is_small_map(planner, map) &&
               !reads_from(map, host) &&
               !(map->in_place && !host->in_place && group_checks_indices(host)) &&
               fit_together(planner, map, host);
    if (can)
        absorb(planner, host, map);
    return can;
}

/* Whether all its work is along the rows of the product's left factor. */
static bool has_rows_of(const struct group *group, const struct node *product) {
    if (group->kind == UNIT_REDUCE)
        return SAME(group->anchor->reduction->row_count, product->contraction->m) &&
               layout_is_identity(&group->anchor->reduction->columns, product->contraction->k);
    bool has = !group->anchor;
    for (size_t i = 0; i < group->sink_count; i++)
        has &= SAME(group->sinks[i].node->count, product->operands[0]->count);
    return has;
}

static bool computes(const struct group *group, const struct node *node) {
    for (size_t i = 0; i < group->node_count; i++)
        if (group->nodes[i] == node)
            return true;
    return false;
}

/* Whether the products need nothing of `maker` but their left factor. */
static bool read_only_factor(const struct group *first, const struct group *maker) {
    for (const struct group *group = first; group; group = group->sibling) {
        for (size_t i = 0; i < group->load_count; i++) {
            struct reach load = group->loads[i];
            if (group_owns(maker, load.node) && !node_is_thin_product(load.route->node))
                return false;
        }
    }
    return true;
}

static bool can_be_prologue(const struct planner *planner, const struct group *maker,
                            const struct group *host) {
    return maker->stage == STAGE_RUN && maker->window_count == 0 &&
           !touches_aliases(planner, maker, false) && fit_together(planner, maker, host);
}

static struct group *find_maker_of_factor(const struct planner *planner,
                                          const struct group *product) {
    const struct node *factor = product->anchor->operands[0];
    struct group *maker = placement_of(planner, factor)->home;
    bool suits = maker && maker->size <= MAX_PROLOGUE_SIZE && computes(maker, factor) &&
                 maker->work <= MAX_PROLOGUE_WORK * (double)size_estimate(factor->count) &&
                 thin_can_keep_rows(planner->plan, product) &&
                 has_rows_of(maker, product->anchor) && read_only_factor(product, maker);
    return suits ? maker : NULL;
}

/* The work-groups all write the same bits to the same places, and each then reads its own. */
static struct group *find_map_to_repeat(const struct planner *planner,
                                        const struct group *attention, size_t count) {
    const struct contraction *sizes = attention->anchor->contraction;
    struct group *map = count > 0 ? planner->groups[count - 1] : NULL;
    if (!planner->plan->target.repeats_writes || !map || map->anchor ||
        !attention_has_few_queries(attention) || attention_is_long(attention) ||
        size_estimate(TIMES(sizes->batch, sizes->m)) > MAX_REPEATS)
        return NULL;
    int64_t elements = 0;
    for (size_t i = 0; i < map->sink_count; i++)
        elements += size_estimate(map->sinks[i].node->count);
    return elements <= TINY_MAP ? map : NULL;
}

/* Takes it out of the `count` groups before the host, if it can. Returns how many are left. */
static size_t take_prologue(struct planner *planner, struct group *host, size_t count) {
    struct group **groups = planner->groups;
    struct group *maker = node_is_thin_product(host->anchor) ? find_maker_of_factor(planner, host)
                          : host->kind == UNIT_ATTENTION ? find_map_to_repeat(planner, host, count)
                                                         : NULL;
    if (!maker || !can_be_prologue(planner, maker, host))
        return count;
    for (size_t i = count; i-- > 0 && count - i <= FARTHEST_PROLOGUE;) {
        if (reads_from(groups[i], maker))
            break;
        if (groups[i] != maker)
            continue;
        for (; i + 1 < count; i++)
            groups[i] = groups[i + 1];
        host->prologue = maker;
        return count - 1;
    }
    return count;
}

/* A prologue adds in another order than its own kernel would, and its choice depends on bindings.
 */
void riders_merge(struct planner *planner) {
    if (planner->builder.stores_all)
        return;
    size_t kept = 0;
    for (size_t i = 0; i < planner->group_count; i++) {
        struct group *group = planner->groups[i];
        if (kept > 0 && join_maps(planner, planner->groups[kept - 1], group))
            continue;
        if (!planner->plan->graph->reproducible)
            kept = take_prologue(planner, group, kept);
        planner->groups[kept++] = group;
    }
    planner->group_count = kept;
}
