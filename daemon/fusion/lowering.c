/* The first pass: the graph becomes nodes, and each node gets its placement. */
#include "daemon/fusion/planner.h"
#include "daemon/graph/operators/lower.h"

#include <string.h>

#define MAX_ROUNDS 4

static void check_output(struct planner *planner, size_t port, struct tensor result) {
    const struct binding *binding = &planner->request->outputs[port];
    struct gpufuse_shape at_hand = shape_in(tensor_shape(result), NULL);
    struct shape shape = shape_from_public(&binding->shape);
    if (binding->dtype != tensor_dtype(result) || !shape_same(shape, shape_from_public(&at_hand)))
        arena_refuse(planner->arena, "output '%.200s' is %s %s, but its tensor is %s %s",
                     planner->plan->graph->outputs[port].name, dtype_name(tensor_dtype(result)),
                     shape_text(planner->arena, tensor_shape(result)), dtype_name(binding->dtype),
                     shape_text(planner->arena, shape));
}

/* A literal stands for any number of elements, but an output's node must know how many. */
static struct node *spread(struct builder *builder, struct node *node, struct size count) {
    if (SAME(node->count, count))
        return node;
    node = arena_copy(builder->arena, node, sizeof *node);
    node->count = count;
    node->id = builder->node_count;
    APPEND(builder->arena, builder->nodes, builder->node_count, node);
    return node;
}

/* Returns whether any dimension is still free. */
static bool simplify_shapes(struct shape *shapes, size_t count) {
    bool has_formulas = false;
    for (struct shape *shape = shapes; shape < shapes + count; shape++) {
        for (int axis = 0; axis < shape->rank; axis++) {
            shape->dims[axis] = size_simplify(shape->dims[axis]);
            has_formulas |= shape->dims[axis].formula != NULL;
        }
    }
    return has_formulas;
}

/* Lowering may find that a mask is as long as the past and the present together, or pin a picture's
 * width. It then starts over knowing that, so that equal sizes look equal to patterns and fusion.
 */
static const struct tensor *lower_in_rounds(struct planner *planner) {
    const struct plan_request *request = planner->request;
    struct plan *plan = planner->plan;
    const struct builder unused = planner->builder;
    struct shape *shapes = class_enter(planner);
    planner->input_shapes = shapes;
    algebra_has_learnt(plan->algebra);
    for (int round = 1;; round++) {
        if (!simplify_shapes(shapes, 2 * plan->graph->input_count) &&
            algebra_check(plan->algebra, NULL)) {
            algebra_free(plan->algebra);
            plan->algebra = NULL;
            plan->scope = plan->scope == SCOPE_CLASS ? SCOPE_SHAPE : plan->scope;
        }
        planner->builder = unused;
        const struct tensor *results =
            graph_lower(&planner->builder, request->inputs, shapes, request->constants);
        if (round == MAX_ROUNDS || !algebra_has_learnt(plan->algebra)) {
            algebra_settle(plan->algebra);
            return results;
        }
    }
}

static bool job_gives_dimension(const struct planner *planner, const char *symbol) {
    const struct graph *graph = planner->plan->graph;
    for (size_t i = 0; symbol && i < graph->input_count; i++)
        for (int axis = 0; axis < graph->inputs[i].shape.rank; axis++)
            if (!planner->request->inputs[i].is_carried && graph->inputs[i].symbols[axis] &&
                strcmp(graph->inputs[i].symbols[axis], symbol) == 0)
                return true;
    return false;
}

/* An output that is empty along a dimension that the job gives, such as a batch's, could be the
 * input of no job like this one. Exporters mean by it that the state's tensor stays as it is. */
static struct tensor unless_placeholder(struct planner *planner, size_t port,
                                        struct tensor result) {
    const struct binding *binding = planner->request->outputs;
    if (!binding || !binding[port].is_carried)
        return result;
    const struct graph_port *input = &planner->plan->graph->inputs[binding[port].carries_on];
    struct tensor past = value_get(&planner->builder, input->value);
    bool is_alike = RANK(result) == RANK(past) && tensor_dtype(result) == tensor_dtype(past);
    for (int axis = 0; is_alike && axis < RANK(past); axis++)
        if (SAME(tensor_shape(result).dims[axis], 0) && !SAME(tensor_shape(past).dims[axis], 0) &&
            job_gives_dimension(planner, input->symbols[axis]))
            return past;
    return result;
}

/* The node of each output; NULL for an empty one. */
static struct node **lower(struct planner *planner) {
    const struct plan_request *request = planner->request;
    struct plan *plan = planner->plan;
    size_t count = plan->graph->output_count;
    const struct tensor *results = lower_in_rounds(planner);
    struct node **nodes = NEW_ARRAY(planner->arena, struct node *, count);
    plan->output_shapes = NEW_ARRAY(planner->arena, struct shape, count);
    for (size_t port = 0; port < count; port++) {
        struct tensor result = unless_placeholder(planner, port, results[port]);
        plan->output_shapes[port] = shape_keep(tensor_shape(result));
        if (request->outputs && !request->outputs[port].is_unbound)
            check_output(planner, port, result);
        int row_axis = request->outputs ? request->outputs[port].row_axis : 0;
        if (row_axis > 0 && row_axis < RANK(result))
            result = tensor_move_axis(result, row_axis, 0);
        struct size elements = tensor_count(result);
        if (!SAME(elements, 0))
            nodes[port] =
                spread(&planner->builder, node_for_device(tensor_settle(result)), elements);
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
    struct node *const *outputs = lower(planner);
    start_placements(planner, outputs);
    count_users(planner);
    carried_find(planner, outputs);
}
