#include "daemon/fusion/planner.h"
#include "daemon/graph/operators/lower.h"
#include "proto/error.h"

#include <stdlib.h>

/* A buffer takes two arguments, of 8 bytes each. Some are kept for sizes and scalars. */
#define BUFFER_ARGUMENT_BYTES 16
#define SPARE_BUFFERS 20
#define MAX_BUFFERS 120

struct group *planner_add_group(struct planner *planner, enum unit_kind kind,
                                const struct node *first, size_t rank) {
    struct group *group = NEW(planner->arena, struct group);
    *group = (struct group){kind, first->varying ? STAGE_RUN : STAGE_PREPARE, rank,
                            .placements = planner->placements};
    APPEND(planner->arena, planner->groups, planner->group_count, group);
    return group;
}

static void check_output(struct planner *planner, size_t port, struct tensor result) {
    const struct binding *binding = &planner->request->outputs[port];
    struct shape shape = shape_from_public(&binding->shape);
    if (binding->dtype != tensor_dtype(result) || !shape_equal(shape, tensor_shape(result)))
        arena_refuse(planner->arena, "output '%.200s' is %s %s, but its tensor is %s %s",
                     planner->plan->graph->outputs[port].name, dtype_name(tensor_dtype(result)),
                     shape_text(planner->arena, tensor_shape(result)), dtype_name(binding->dtype),
                     shape_text(planner->arena, shape));
}

/* A literal stands for any number of elements, but an output's node must know how many. */
static struct node *spread(struct builder *builder, struct node *node, int64_t count) {
    if (node->count == count)
        return node;
    node = arena_copy(builder->arena, node, sizeof *node);
    node->count = count;
    node->id = builder->node_count;
    APPEND(builder->arena, builder->nodes, builder->node_count, node);
    return node;
}

/* The node of each output; NULL for an empty one. */
static struct node **lower(struct planner *planner) {
    const struct plan_request *request = planner->request;
    struct plan *plan = planner->plan;
    size_t count = plan->graph->output_count;
    const struct tensor *results =
        graph_lower(&planner->builder, request->inputs, request->constants);
    struct node **nodes = NEW_ARRAY(planner->arena, struct node *, count);
    plan->output_shapes = NEW_ARRAY(planner->arena, struct gpufuse_shape, count);
    for (size_t port = 0; port < count; port++) {
        struct tensor result = results[port];
        plan->output_shapes[port] = shape_to_public(tensor_shape(result));
        if (request->outputs)
            check_output(planner, port, result);
        int64_t elements = shape_count(tensor_shape(result));
        if (elements > 0)
            nodes[port] = spread(&planner->builder, tensor_settle(result), elements);
    }
    return nodes;
}

/* There is a spare placement for each output, which overlaps.c may use. */
static void start_placements(struct planner *planner, struct node *const *outputs) {
    size_t output_count = planner->plan->graph->output_count;
    size_t count = planner->builder.node_count + output_count;
    planner->placements = NEW_ARRAY(planner->arena, struct placement, count);
    for (size_t id = 0; id < count; id++)
        planner->placements[id].buffer = NO_BUFFER;
    for (size_t port = 0; port < output_count; port++) {
        struct placement *placement = outputs[port] ? placement_of(planner, outputs[port]) : NULL;
        if (placement)
            APPEND(planner->arena, placement->outputs, placement->output_count, port);
    }
}

static int compare_groups(const void *left, const void *right) {
    const struct group *a = *(struct group *const *)left, *b = *(struct group *const *)right;
    if (a->stage != b->stage)
        return a->stage == STAGE_PREPARE ? -1 : 1;
    if (a->rank != b->rank)
        return a->rank < b->rank ? -1 : 1;
    size_t a_id = a->sinks[0].node->id, b_id = b->sinks[0].node->id;
    if (a_id != b_id)
        return a_id < b_id ? -1 : 1;
    return a->sinks[0].buffer < b->sinks[0].buffer ? -1 : 1;
}

static void order_groups(struct planner *planner) {
    if (planner->group_count > 1)
        qsort(planner->groups, planner->group_count, sizeof *planner->groups, compare_groups);
}

static void add_access(struct planner *planner, struct unit *unit, struct unit_access access) {
    for (size_t i = 0; i < unit->access_count; i++)
        if (unit->accesses[i].buffer == access.buffer)
            return;
    const struct plan_buffer *buffer = &planner->plan->buffers[access.buffer];
    unit->bytes_moved += (uint64_t)buffer->count * dtype_size(buffer->dtype);
    APPEND(planner->arena, unit->accesses, unit->access_count, access);
}

static void add_work(struct planner *planner, struct unit *unit, const struct group *group) {
    unit->work += (uint64_t)MIN(group->work, 1e18);
    for (size_t i = group->load_count; i-- > 0;)
        add_access(
            planner, unit,
            (struct unit_access){placement_of(planner, group->loads[i].node)->buffer, false});
    for (size_t i = 0; i < group->sink_count; i++)
        add_access(planner, unit, (struct unit_access){group->sinks[i].buffer, true});
    for (size_t i = 0; i < group->node_count; i++)
        planner->plan->may_fault |=
            group->nodes[i]->primitive == NODE_GATHER && group->nodes[i]->gathering->checked;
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
    if (group->kind == UNIT_MAP && group->window_count > 0)
        group->kind = UNIT_WINDOW;
    if (!group->ended)
        group->ended = reason_to_end(planner, group);
    traversal_choose(planner, group);

    struct unit unit = {group->kind, group->stage, .group = group};
    for (const struct group *each = group; each; each = each->sibling)
        add_work(planner, &unit, each);
    APPEND(planner->arena, plan->units, plan->unit_count, unit);
}

static void run_passes(void *context) {
    struct planner *planner = context;
    const struct target *target = planner->request->target;
    const struct graph *graph = planner->builder.graph;
    if (graph->uses_f64 && !target->has_f64)
        arena_fail(planner->arena, GPUFUSE_ERROR_UNSUPPORTED, "this device has no f64");
    planner->plan = NEW(planner->arena, struct plan);
    *planner->plan = (struct plan){graph, *target, .arena = planner->arena};

    start_placements(planner, lower(planner));
    anchors_grow(planner);
    demands_settle(planner);
    order_groups(planner);
    overlaps_resolve(planner);
    siblings_merge(planner);
    for (size_t i = 0; i < planner->group_count; i++)
        add_unit(planner, planner->groups[i]);
    lifetimes_pack(planner);
}

struct plan *plan_build(const struct graph *graph, const struct plan_request *request,
                        struct gpufuse_error *error) {
    struct arena *arena = arena_new(error);
    if (!arena)
        return NULL;
    const struct target *target = request->target;
    size_t buffers = target->argument_bytes / BUFFER_ARGUMENT_BYTES - SPARE_BUFFERS;
    struct planner planner = {
        .arena = arena,
        .request = request,
        .builder = {arena, graph, .weights_by_depth = target->matrix != MATRIX_PORTABLE,
                    .packs_channels = target->packs_channels, .stores_all = !graph->fuse},
        .max_buffers = (int)MIN(buffers, MAX_BUFFERS),
    };
    if (arena_run(arena, run_passes, &planner, error))
        return planner.plan;
    if (planner.builder.operation)
        operation_blame(planner.builder.operation, error);
    arena_free(arena);
    return NULL;
}

void plan_free(struct plan *plan) {
    if (plan)
        arena_free(plan->arena);
}

size_t plan_host_bytes(const struct plan *plan) {
    return arena_bytes(plan->arena);
}

/* The fault word is one more than the operator's place in the workload. */
void plan_describe_fault(const struct plan *plan, uint32_t fault, struct gpufuse_error *error) {
    error_set(error, GPUFUSE_ERROR_INDEX, "an index is out of range");
    if (fault - 1 < plan->graph->operation_count)
        operation_blame(&plan->graph->operations[fault - 1], error);
}

const char *unit_kind_name(enum unit_kind kind) {
    static const char *const names[] = {"map", "reduce", "contraction", "window", "attention"};
    return names[kind];
}
