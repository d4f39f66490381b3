/* The state of making one plan, and the passes that plan.c runs over it. */
#pragma once

#include "daemon/fusion/group.h"

#define BUFFER_ARGUMENT_BYTES 16 /* a pointer and an offset */

/* Bounds on the text of a kernel, and on the time to build it. */
#define MAX_KERNEL_SIZE 512
#define MAX_KERNEL_WEIGHT 1024

#define SEARCH_TURNS 16 /* a guess, for the loop of a search or of a stretch */

struct planner {
    struct arena *arena;
    struct plan *plan;
    const struct plan_request *request;
    struct builder builder;
    struct placement *placements;
    struct group **groups;
    size_t group_count;
    const char *pass; /* the current one */
    const struct shape *input_shapes;
    int max_buffers; /* of one kernel */

    struct map asked;         /* which groups need which nodes, and by which routes */
    const struct node **cone; /* room for the nodes of a walk */
    uint64_t *waiting;
    size_t cone_count, walk;
};

static inline struct placement *placement_of(const struct planner *planner,
                                             const struct node *node) {
    return &planner->placements[node->id];
}

/* Whether `user`, if it were inlined, would surely take `operand` from memory. */
static inline bool planner_must_load(const struct planner *planner, const struct node *user,
                                     const struct node *operand) {
    return placement_of(planner, operand)->home || placement_of(planner, operand)->in_place ||
           operand->primitive <= NODE_TABLE || operand->primitive == NODE_STORE ||
           (user->varying && node_is_fixed(operand));
}

struct group *planner_add_group(struct planner *planner, enum unit_kind kind,
                                const struct node *first, size_t rank);
/* The inputs' shapes in the plan's variables, with the guards of its class. */
struct shape *class_enter(struct planner *planner);
/* The same for the strides of a binding. `number` counts the inputs, and then the outputs. */
struct layout class_layout(const struct planner *planner, size_t number,
                           const struct binding *binding, struct shape shape);

/* A dense buffer for the elements of `node`. */
size_t planner_add_buffer(struct planner *planner, enum buffer_role role, const struct node *node);
/* The buffer that an input, a constant or a table comes in, or that an output goes to. */
size_t planner_add_source(struct planner *planner, const struct node *leaf);
size_t planner_add_output(struct planner *planner, size_t port, const struct node *node);

/* Finds the outputs that can lie in place. An empty output has no node. */
void carried_find(struct planner *planner, struct node *const *outputs);

/* The passes, in their order. */

/* Makes the nodes, and finds those that the outputs need. */
void nodes_lower(struct planner *planner);
/* Forwards: gives each anchor a group, and grows it over the work on its result. */
void anchors_grow(struct planner *planner);
/* Forwards: cuts the other work where it would outgrow a kernel. */
void bulk_bound(struct planner *planner);
/* Backwards: decides what is stored and what is inlined, and makes groups for the former. */
void storage_choose(struct planner *planner);
void groups_order(struct planner *planner);
/* With the groups in order: makes outputs wait where they would overwrite an input too soon. */
void overlaps_resolve(struct planner *planner);
/* Then: lets products of the same left factor share a kernel. */
void siblings_merge(struct planner *planner);
/* And small groups ride in the kernels of others. */
void riders_merge(struct planner *planner);
/* Then: lets a scatter write into the buffer of an operand that nothing reads afterwards. */
void heirs_find(struct planner *planner);
/* Then: marks the groups that run before anything is overwritten. */
void carried_mark_early(struct planner *planner);
void units_make(struct planner *planner);
/* Lets auxiliary buffers whose lives do not meet share the job's arena. */
void lifetimes_pack(struct planner *planner);

int bulk_weight(const struct node *node);
/* Of a node whose operands are all loaded. */
struct bulk bulk_alone(const struct node *node);
/* Of a node's cone, less what `group` needs anyway. `group` may be NULL. */
struct bulk bulk_measure(struct planner *planner, const struct group *group,
                         const struct node *top);
bool storage_has_asked(struct planner *planner, const struct group *group, const struct node *node);
/* The cost rule, for a node of that cost whose elements are needed so many times in all. */
bool storage_pays(const struct node *node, int cost, double evaluations);

/* The choice between two operands that a sink stores, if its own group makes it; else NULL. */
const struct node *sink_find_choice(const struct group *group, const struct sink *sink);

/* Finds the directions in which a group's operands lie in memory. */
void traversal_choose(struct planner *planner, struct group *group);
/* For each buffer, the last unit that touches it. */
size_t *lifetimes_last_units(const struct planner *planner);

const char *planner_dump(struct planner *planner);
void invariants_of_nodes(const struct planner *planner);
void invariants_of_anchors(const struct planner *planner);
void invariants_of_groups(const struct planner *planner);
void invariants_of_units(const struct planner *planner);
void invariants_of_arena(const struct planner *planner);
