/* Bounds the bulk of a kernel: its text, the time to build it, and its arguments.
 *
 * A node's *cone* is all that inlining it would bring into a kernel. Going forwards, a cone that
 * has outgrown a kernel is cut just below its top, where that leaves least. So each piece is nearly
 * as large as it may be, where cutting from the outputs would leave a fringe of tiny kernels.
 *
 * The sum over a node's operands counts twice what they share, but it is enough to know that most
 * cones fit. Only the others are walked, and the next sums leave out what that walk has seen. */
#include "daemon/fusion/planner.h"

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

/* The nodes that a walk has yet to take are bits of `planner->waiting`, by their ids. */
static bool wait_for(struct planner *planner, size_t id) {
    uint64_t before = planner->waiting[id / 64];
    planner->waiting[id / 64] |= UINT64_C(1) << id % 64;
    return planner->waiting[id / 64] != before;
}

/* The last of them, which is not after `from`. */
static const struct node *take_last(struct planner *planner, size_t from) {
    size_t word = from / 64;
    while (!planner->waiting[word])
        word--;
    int bit = 63 - __builtin_clzll(planner->waiting[word]);
    planner->waiting[word] ^= UINT64_C(1) << bit;
    return planner->builder.nodes[64 * word + bit];
}

/* Nodes are inlined from the last to the first, and each may be a buffer until its turn. */
struct bulk bulk_measure(struct planner *planner, const struct group *group,
                         const struct node *top) {
    size_t node_count = planner->builder.node_count;
    if (!planner->cone) {
        planner->cone = NEW_ARRAY(planner->arena, const struct node *, node_count);
        planner->waiting = NEW_ARRAY(planner->arena, uint64_t, node_count / 64 + 1);
    }
    struct bulk bulk = {.buffers = 1};
    const struct node *node = top;
    planner->cone_count = 0;
    planner->walk++;
    for (int buffers = 1, waiting = wait_for(planner, top->id); waiting > 0; waiting--) {
        node = planner->cone[planner->cone_count++] = take_last(planner, node->id);
        struct bulk own = own_bulk(node);
        bulk.size += own.size;
        bulk.weight += own.weight;
        buffers--;
        for (int i = 0; i < node->operand_count; i++) {
            const struct node *operand = node->operands[i];
            struct placement *placement = placement_of(planner, operand);
            if (operand->primitive == NODE_LITERAL ||
                (group && storage_has_asked(planner, group, operand)))
                continue;
            if (placement->walk != planner->walk) {
                placement->walk = planner->walk;
                placement->cone_users = 0;
                buffers++;
            }
            if (!ends_cone(planner, node, operand)) {
                placement->cone_users++;
                waiting += wait_for(planner, operand->id);
            }
        }
        bulk.buffers = MAX(bulk.buffers, buffers);
    }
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

/* Has the node's operands lose a user in the cone that was walked last, or with a `change` of 1 has
 * them regain it; and so on down from those that had no other. They change `bulk` likewise. */
static void shed(struct planner *planner, const struct node *node, int change, struct bulk *bulk) {
    bulk->size += change * own_bulk(node).size;
    bulk->weight += change * own_bulk(node).weight;
    for (int i = 0; i < node->operand_count; i++) {
        const struct node *operand = node->operands[i];
        if (operand->primitive == NODE_LITERAL || ends_cone(planner, node, operand))
            continue;
        int *users = &placement_of(planner, operand)->cone_users;
        *users += change;
        if (*users == (change > 0))
            shed(planner, operand, change, bulk);
    }
}

/* The share of a kernel that the cone of `top`, which was walked last, takes without `node`. A cut
 * adds at most one buffer, so the cone is walked again only where buffers may decide. */
static double share_without(struct planner *planner, const struct node *top,
                            const struct node *node) {
    struct bulk bulk = placement_of(planner, top)->bulk;
    shed(planner, node, -1, &bulk);
    struct bulk least = {bulk.size, bulk.weight, 0},
                most = {bulk.size, bulk.weight, bulk.buffers + 1};
    shed(planner, node, 1, &bulk);
    if (share_of(planner, least) == share_of(planner, most))
        return share_of(planner, most);
    placement_of(planner, node)->cut = true;
    double share = share_of(planner, bulk_measure(planner, NULL, top));
    placement_of(planner, node)->cut = false;
    bulk_measure(planner, NULL, top);
    return share;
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
            double rest = share_without(planner, top, node);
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
