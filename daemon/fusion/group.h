/* Groups: which kernel computes each node, and which nodes reach memory.
 *
 * A node is one of three things. A *member* of a group is computed by that group's kernel alone:
 * an anchor (a reduction, a scan, a contraction, attention), or pointwise work on its result. A
 * node with a buffer is stored by its home group and loaded by all others. Any other node is
 * *inlined*: each kernel that needs it computes it on the spot. */
#pragma once

#include "daemon/fusion/traits.h"

#define NO_BUFFER SIZE_MAX

/* How a kernel comes from a position of its own to that of a node: through nodes that move
 * elements. Routes are interned. One with no `from` is a position among `count` elements. */
struct route {
    const struct route *from;
    const struct node *node;
    struct size count;
    int64_t operand; /* of `node` */
};

/* A node, as a kernel reaches it. */
struct reach {
    const struct node *node;
    const struct route *route;
};

struct sink {
    const struct node *node;
    size_t buffer;
    const struct layout *scatter; /* from the node's positions to the buffer's; NULL if the same */
    const struct node *whole;     /* if the node is only appended or reordered to make it */
    /* If the node chooses between what the buffer holds and something new: that choice, and which
     * of its operands is new. Nothing else need be stored. */
    const struct node *choice;
    int new_operand;
    bool overwrites; /* the choice is that of a state's tensor: see carried.c */
};

/* What its buffer holds in the end. */
static inline const struct node *sink_result(const struct sink *sink) {
    return sink->whole ? sink->whole : sink->node;
}

/* An axis of a flat run of elements. */
struct axis {
    struct size stride, extent;
};

struct group {
    size_t id;
    enum unit_kind kind;
    enum stage stage;
    size_t rank;               /* groups read only from those of a lower rank */
    const struct node *anchor; /* NULL in a map or a window */
    const char *ended;         /* why it grew no further */
    struct group *sibling;     /* a product of the same left factor, done by the same kernel */
    const struct node *twin;   /* a second thin product, of the anchor's left factor and sizes */
    struct group *prologue;    /* a small group that each work-group does first: see riders.c */

    const struct node **nodes; /* all that it computes, users before their operands */
    struct reach *loads, *windows;
    struct sink *sinks;
    size_t node_count, load_count, window_count, sink_count;
    bool in_place; /* it writes over a buffer that it reads */
    bool is_early; /* a later group overwrites a state's tensor, and no earlier one does */

    /* Against the limits of one kernel. */
    int buffers, size, weight;
    double work;

    /* What traversal.c found. Work-items gain by going along `down`, if its extent is not 0. */
    struct axis down;
    struct size columns;  /* the next axis's extent, if a window slides along that too; or 1 */
    struct reach *turned; /* the loads that are contiguous along `down` */
    size_t turned_count;
    bool depth_is_fast[3]; /* for each factor: in memory, the axis that is summed over is fastest */

    const struct placement *placements; /* by node id */
};

/* What some nodes take of a kernel's limits. */
struct bulk {
    int size;   /* nodes, as often as each is written */
    int weight; /* the same, by the time that each takes to build */
    int buffers;
};

struct placement {
    struct group *home;
    size_t buffer;

    /* Working state. */
    bool needed;      /* by some output */
    size_t users;     /* those that have not joined its home */
    size_t latest;    /* the rank of the last anchor that it depends on, in its own stage */
    int cost;         /* of computing one element inline, in additions */
    bool slides;      /* inline, it has large windows that overlap */
    bool pinned;      /* it depends on NODE_PRODUCTS, so it cannot be stored */
    bool cut;         /* it is stored, to keep its users' kernels within bounds */
    struct bulk bulk; /* of its cone, at most: see bulk.c */
    size_t walk;      /* the last one that met it */
    int cone_users;   /* in that walk */
    struct use *uses;
    size_t use_count;
    const struct sink *in_place;   /* if it is such an output: how it is to be stored (carried.c) */
    size_t *outputs, output_count; /* the ports whose value it is */
};

/* Whether `group` takes the node from memory. */
static inline bool group_loads(const struct group *group, const struct node *node) {
    const struct placement *placement = &group->placements[node->id];
    return placement->buffer != NO_BUFFER && placement->home != group;
}

/* A product's right factor, but for a view of it. */
static inline const struct node *group_weights(const struct group *group) {
    const struct node *factor = group->anchor->operands[1];
    return factor->primitive == NODE_VIEW && !group_loads(group, factor) ? factor->operands[0]
                                                                         : factor;
}

static inline int group_sibling_count(const struct group *group) {
    return 1 + (group->sibling ? group_sibling_count(group->sibling) : 0);
}

static inline bool group_checks_indices(const struct group *group) {
    for (size_t i = 0; i < group->node_count; i++)
        if (group->nodes[i]->primitive == NODE_GATHER && group->nodes[i]->gathering->checked)
            return true;
    return false;
}

static inline bool group_owns(const struct group *group, const struct node *node) {
    return group->placements[node->id].home == group;
}
