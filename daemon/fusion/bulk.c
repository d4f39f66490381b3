/* Bounds the bulk of a kernel: its text, the time to build it, and its arguments.
 *
 * A node's *cone* is all that inlining it would bring into a kernel. Going forwards, a cone that
 * has outgrown a kernel is cut just below its top, where that leaves least. So each piece is nearly
 * as large as it may be, where cutting from the outputs would leave a fringe of tiny kernels.
 *
 * The sum over a node's operands counts twice what they share, but it is enough to know that most
 * cones fit. Only the others are walked, and the next sums leave out what that walk has seen. */
#include "daemon/fusion/planner.h"

#include <stdlib.h>

/* Weights are in additions' worth of a compiler's time, which grows faster than a kernel does. */
#define TRIGONOMETRY_WEIGHT 32 /* a long reduction of the angle, inlined for each lane */
#define CHECKED_GATHER_WEIGHT 24
#define CONCAT_WEIGHT 10 /* it nests a block, and C promises only 127 levels of them */
#define MOVE_WEIGHT 4

#define CUT_DEPTH 3 /* below the top of a cone */

int bulk_weight(const struct node *node) {
    switch (node->primitive) {
    case NODE_SCALAR:
        if (node->scalar == SCALAR_SIN || node->scalar == SCALAR_COS || node->scalar == SCALAR_TAN)
            return TRIGONOMETRY_WEIGHT;
        return MAX(scalar_rules[node->scalar].cost / 4, 1);
    case NODE_GATHER:
        return node->gathering->checked ? CHECKED_GATHER_WEIGHT : MOVE_WEIGHT;
    case NODE_SEARCH:
    case NODE_STRETCH:
    case NODE_CONCAT:
        return CONCAT_WEIGHT;
    case NODE_PAD:
        return node->padding->mode == PAD_CONSTANT ? MOVE_WEIGHT : 2 * MOVE_WEIGHT;
    case NODE_VIEW: /* strides could not compose the two, so there is a division between them */
        return node->operands[0]->primitive == NODE_VIEW ? MOVE_WEIGHT : 1;
    default:
        return 1;
    }
}

static struct bulk own_bulk(const struct node *node) {
    int copies = node->primitive == NODE_WINDOW ? (int)node->window->taps : 1;
    return (struct bulk){.size = copies, .weight = copies * bulk_weight(node)};
}

/* Whether the cone of `user` ends above `node`. A window's operand is weighed when its turn comes,
 * since it is often better stored. */
static bool ends_cone(const struct planner *planner, const struct node *user,
                      const struct node *node) {
    return planner_must_load(planner, user, node) || placement_of(planner, node)->cut ||
           user->primitive == NODE_WINDOW;
}

static int compare_later_first(const void *left, const void *right) {
    size_t a = (*(const struct node *const *)left)->id,
           b = (*(const struct node *const *)right)->id;
    return (a < b) - (a > b);
}

/* True the first time that a walk meets the node, unless `group` has asked for it already. */
static bool visit(struct planner *planner, const struct group *group, const struct node *node) {
    struct placement *placement = placement_of(planner, node);
    bool unseen = node->primitive != NODE_LITERAL && placement->walk != planner->walk;
    placement->walk = planner->walk;
    return unseen && !(group && storage_has_asked(planner, group, node));
}

/* Nodes are inlined from the last to the first, and each may be a buffer until its turn. */
static int most_buffers(struct planner *planner, const struct group *group, size_t count) {
    qsort(planner->cone, count, sizeof *planner->cone, compare_later_first);
    planner->walk++;
    int buffers = 1, most = 1;
    for (size_t i = 0; i < count; i++) {
        buffers--;
        for (int j = 0; j < planner->cone[i]->operand_count; j++)
            buffers += visit(planner, group, planner->cone[i]->operands[j]);
        most = MAX(most, buffers);
    }
    return most;
}

struct bulk bulk_measure(struct planner *planner, const struct group *group,
                         const struct node *top) {
    if (!planner->cone)
        planner->cone = NEW_ARRAY(planner->arena, const struct node *, planner->builder.node_count);
    struct bulk bulk = {0};
    size_t count = 0;
    planner->cone[count++] = top;
    planner->walk++;
    for (size_t i = 0; i < count; i++) {
        const struct node *node = planner->cone[i];
        bulk.size += own_bulk(node).size;
        bulk.weight += own_bulk(node).weight;
        for (int j = 0; j < node->operand_count; j++)
            if (!ends_cone(planner, node, node->operands[j]) &&
                visit(planner, group, node->operands[j]))
                planner->cone[count++] = node->operands[j];
    }
    planner->cone_count = count;
    bulk.buffers = most_buffers(planner, group, count);
    return bulk;
}

struct bulk bulk_alone(const struct node *node) {
    struct bulk bulk = own_bulk(node);
    for (int i = 0; i < node->operand_count; i++)
        bulk.buffers += node->operands[i]->primitive != NODE_LITERAL;
    return bulk;
}

/* The cone that was walked last, and the nodes that have been put on top of it since. */
struct known_cone {
    const struct node *top;
    size_t number;
    size_t *numbers; /* by node: of the last such cone that had it */
};

static void known_cone_start(struct known_cone *known, const struct planner *planner,
                             const struct node *top) {
    known->top = top;
    known->number++;
    for (size_t i = 0; i < planner->cone_count; i++)
        known->numbers[planner->cone[i]->id] = known->number;
}

/* False if the node is not on top of it. */
static bool known_cone_extend(struct known_cone *known, const struct planner *planner,
                              const struct node *node) {
    for (int i = 0; i < node->operand_count; i++)
        if (node->operands[i] == known->top && !ends_cone(planner, node, known->top)) {
            known->top = node;
            known->numbers[node->id] = known->number;
            return true;
        }
    return false;
}

static void bulk_add(struct bulk *bulk, struct bulk more) {
    bulk->size += more.size;
    bulk->weight += more.weight;
    bulk->buffers += MAX(more.buffers - 1, 0);
}

static struct bulk estimate(const struct planner *planner, const struct node *node,
                            struct known_cone *known) {
    struct bulk bulk = bulk_alone(node);
    const struct node *below = known->top;
    bool extends = known_cone_extend(known, planner, node);
    if (extends)
        bulk_add(&bulk, placement_of(planner, below)->bulk);
    for (int i = 0; i < node->operand_count; i++) {
        const struct node *operand = node->operands[i];
        bool is_counted = extends && known->numbers[operand->id] == known->number;
        if (!is_counted && operand->primitive != NODE_LITERAL && !ends_cone(planner, node, operand))
            bulk_add(&bulk, placement_of(planner, operand)->bulk);
    }
    return bulk;
}

/* Of one kernel, which also has a result to write. */
static double share_of(const struct planner *planner, struct bulk bulk) {
    return MAX(MAX((double)bulk.size / MAX_KERNEL_SIZE, (double)bulk.weight / MAX_KERNEL_WEIGHT),
               (double)(bulk.buffers + 1) / planner->max_buffers);
}

struct cut {
    const struct node *node;
    double rest; /* the share of a kernel that the cone takes without it */
};

/* Tries the operands of `user`, and theirs. A broadcast is not stored, since its source is smaller.
 */
static void try_cuts(struct planner *planner, const struct node *top, const struct node *user,
                     int depth, struct cut *best) {
    for (int i = 0; i < user->operand_count && depth > 0; i++) {
        const struct node *node = user->operands[i];
        if (node_is_leaf(node) || ends_cone(planner, user, node))
            continue;
        bool broadcasts = node->primitive == NODE_VIEW &&
                          size_estimate(node->count) > size_estimate(node->operands[0]->count);
        if (!broadcasts) {
            placement_of(planner, node)->cut = true;
            double rest = share_of(planner, bulk_measure(planner, NULL, top));
            placement_of(planner, node)->cut = false;
            if (!best->node || rest < best->rest)
                *best = (struct cut){.node = node, .rest = rest};
        }
        try_cuts(planner, top, node, depth - !broadcasts, best);
    }
}

/* False if there is nothing to cut. */
static bool cut_cone(struct planner *planner, const struct node *top) {
    struct cut best = {0};
    try_cuts(planner, top, top, CUT_DEPTH, &best);
    if (best.node)
        placement_of(planner, best.node)->cut = true;
    return best.node != NULL;
}

void bulk_bound(struct planner *planner) {
    struct known_cone known = {.numbers =
                                   NEW_ARRAY(planner->arena, size_t, planner->builder.node_count)};
    for (size_t id = 0; id < planner->builder.node_count; id++) {
        const struct node *node = planner->builder.nodes[id];
        struct placement *placement = &planner->placements[id];
        if (!placement->needed || placement->home || placement->pinned)
            continue;
        placement->bulk = estimate(planner, node, &known);
        if (share_of(planner, placement->bulk) <= 1)
            continue;
        do
            placement->bulk = bulk_measure(planner, NULL, node);
        while (share_of(planner, placement->bulk) > 1 && cut_cone(planner, node));
        known_cone_start(&known, planner, node);
    }
}
