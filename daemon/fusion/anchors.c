/* Anchors are the nodes that shape a kernel. Each starts a group, and pointwise work joins the
 * group of the last anchor that it depends on, if it can be done at that group's own positions.
 *
 * Groups are ranked in the order that they start, and a node joins only the highest ranked group
 * among those that it depends on. So no group ever waits for a later one: there are no cycles. */
#include "daemon/fusion/planner.h"

#define MAX_MEMBERS 128
#define MAX_MEMBER_WEIGHT (MAX_KERNEL_WEIGHT / 4)
#define LOAD_COST 2
#define CHECK_COST 10   /* of an index, whose branch also keeps loads from overlapping */
#define LARGE_WINDOW 20 /* taps */
#define MAX_COST (1 << 20)

/* An anchor's group has rank 2 for the first, 4 for the second; maps take the ranks between. */
static struct group *latest_group(const struct planner *planner,
                                  const struct placement *placement) {
    return placement->latest ? planner->groups[placement->latest / 2 - 1] : NULL;
}

static void inherit(struct planner *planner, const struct node *node) {
    struct placement *placement = placement_of(planner, node);
    const struct traits *traits = traits_of_anchor(node);
    int64_t cost = node->primitive == NODE_SCALAR ? scalar_rules[node->scalar].cost : 0;
    for (int i = 0; i < node->operand_count; i++) {
        const struct node *operand = node->operands[i];
        const struct placement *source = placement_of(planner, operand);
        if (operand->varying == node->varying)
            placement->latest = MAX(placement->latest, source->latest);
        placement->pinned |= source->pinned && !(traits && traits->consumes_pinned);
        bool is_loaded = planner_must_load(planner, node, operand);
        cost += is_loaded ? LOAD_COST : source->cost;
        placement->slides |= source->slides && !is_loaded;
    }
    if (node->primitive == NODE_GATHER && node->gathering->checked)
        cost += CHECK_COST;
    if (node->primitive == NODE_VIEW &&
        storage_pays(node->operands[0], (int)cost, (double)size_estimate(node->count)))
        cost = LOAD_COST;
    if (node->primitive == NODE_SEARCH || node->primitive == NODE_STRETCH)
        cost *= SEARCH_TURNS;
    placement->pinned |= node->primitive == NODE_PRODUCTS;
    placement->slides |= node->primitive == NODE_WINDOW && node->window->taps >= LARGE_WINDOW &&
                         size_estimate(node->window->slide_extent) > 1 && !node_is_spread(node);
    placement->cost =
        (int)MIN(node->primitive == NODE_WINDOW ? (cost + 1) * node->window->taps : cost, MAX_COST);
}

/* Whether `node` reads its operands at the positions where the group has them. */
static bool is_aligned(const struct group *group, const struct node *node) {
    const struct node *anchor = group->anchor;
    if (node->primitive == NODE_SCALAR || node->primitive == NODE_STORE)
        return true;
    if (node_is_thin_product(node))
        return node_is_thin_product(anchor) && !group->twin &&
               node->contraction == anchor->contraction && node->operands[0] == anchor->operands[0];
    if (!traits_of(group->kind)->shares_rows)
        return false;
    if (node->primitive == NODE_VIEW)
        return SAME(node->operands[0]->count, anchor->reduction->row_count) &&
               node->layout == INTERN(node->builder, anchor->reduction->broadcast);
    return node->primitive == anchor->primitive && node->reduction == anchor->reduction;
}

/* NULL if there is none. */
static const char *find_obstacle(const struct planner *planner, const struct group *group,
                                 const struct node *node) {
    if (!is_aligned(group, node))
        return traits_of_anchor(node) ? "the next operator needs a kernel of another shape"
                                      : "its result is read at other positions";
    for (int i = 0; i < node->operand_count; i++) {
        const struct node *operand = node->operands[i];
        const struct placement *source = placement_of(planner, operand);
        if (operand->varying != node->varying || source->latest != group->rank)
            continue;
        if (source->home != group)
            return "its result is read at other positions";
        if (operand->primitive == NODE_STORE)
            return "its result must be stored";
    }
    if (group->size >= MAX_MEMBERS || group->weight >= MAX_MEMBER_WEIGHT ||
        group->buffers + MAX_OPERANDS > planner->max_buffers / 2)
        return "it is as large as one kernel may be";
    return NULL;
}

/* Until all of its users have joined too, a member counts as a buffer that the group writes. */
static void join(struct planner *planner, struct group *group, const struct node *node) {
    struct placement *placement = placement_of(planner, node);
    placement->home = group;
    placement->latest = group->rank;
    if (node != group->anchor && node_is_thin_product(node))
        group->twin = node;
    group->size++;
    group->weight += bulk_weight(node);
    group->buffers++;
    for (int i = 0; i < node->operand_count; i++) {
        struct placement *source = placement_of(planner, node->operands[i]);
        if (source->home != group)
            group->buffers += node->operands[i]->primitive != NODE_LITERAL;
        else if (node->primitive != NODE_VIEW)
            group->buffers -= --source->users == 0;
    }
}

static bool is_slice(const struct node *node) {
    return node->primitive == NODE_VIEW && node_is_spread(node->operands[0]) &&
           size_estimate(node->count) < size_estimate(node->operands[0]->count);
}

/* The node that a chain of pointwise work and slices starts from. */
static const struct node *stem_of(const struct node *node) {
    for (int depth = 0; depth < MAX_MEMBERS && (node->primitive == NODE_SCALAR || is_slice(node));
         depth++)
        node = node->operands[node->operand_count > 1 && SAME(node->operands[0]->count, 1)];
    return node;
}

/* The same for the second operand, if there is one. */
static const struct node *other_stem_of(const struct node *node) {
    bool has_two = node->primitive == NODE_SCALAR && node->operand_count == 2;
    return stem_of(has_two && SAME(node->operands[1]->count, node->count) ? node->operands[1]
                                                                          : node);
}

static bool have_one_stem(const struct node *a, const struct node *b) {
    return stem_of(a) == stem_of(b) || other_stem_of(a) == stem_of(b) ||
           stem_of(a) == other_stem_of(b);
}

/* Reductions of one tensor, such as its sum and its sum of squares, share a pass over it. Two thin
 * products of it share their positions, so that one can gate the other. */
static struct group *find_sibling(const struct planner *planner, const struct node *node) {
    const struct traits *traits = traits_of_anchor(node);
    bool may_share = (traits && traits->shares_rows) || node_is_thin_product(node);
    if (!may_share || planner->group_count == 0 || planner->builder.stores_all)
        return NULL;
    struct group *last = planner->groups[planner->group_count - 1];
    bool related = last->anchor->varying == node->varying &&
                   have_one_stem(last->anchor->operands[0], node->operands[0]);
    return related && !find_obstacle(planner, last, node) ? last : NULL;
}

static struct group *start_group(struct planner *planner, const struct node *anchor) {
    enum unit_kind kind = traits_kind(traits_of_anchor(anchor));
    struct group *group = planner_add_group(planner, kind, anchor, 2 * (planner->group_count + 1));
    group->anchor = anchor;
    return group;
}

void anchors_grow(struct planner *planner) {
    for (size_t id = 0; id < planner->builder.node_count; id++) {
        const struct node *node = planner->builder.nodes[id];
        const struct placement *placement = &planner->placements[id];
        if (!placement->needed)
            continue;
        inherit(planner, node);

        struct group *group =
            placement->pinned || placement->in_place ? NULL : latest_group(planner, placement);
        const char *obstacle = group ? find_obstacle(planner, group, node) : NULL;
        if (obstacle) {
            group->ended = group->ended ? group->ended : obstacle;
            group = NULL;
        }
        if (!group)
            group = find_sibling(planner, node);
        if (!group && traits_of_anchor(node))
            group = start_group(planner, node);
        if (group)
            join(planner, group, node);
    }
}
