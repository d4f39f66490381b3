/* The first pass: the graph becomes nodes, and each node gets its placement. */
#include "daemon/fusion/planner.h"
#include "daemon/graph/operators/lower.h"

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

static void count_users(struct planner *planner) {
    for (size_t id = planner->builder.node_count; id-- > 0;) {
        const struct node *node = planner->builder.nodes[id];
        struct placement *placement = &planner->placements[id];
        placement->users += placement->output_count;
        placement->needed = placement->users > 0;
        for (int i = 0; i < node->operand_count && placement->needed; i++)
            placement_of(planner, node->operands[i])->users++;
    }
}

void nodes_lower(struct planner *planner) {
    start_placements(planner, lower(planner));
    count_users(planner);
}
