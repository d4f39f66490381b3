/* The buffers of a plan, and what it knows of the tensors bound to them. */
#include "daemon/fusion/planner.h"

size_t planner_add_buffer(struct planner *planner, enum buffer_role role, const struct node *node) {
    struct plan *plan = planner->plan;
    struct plan_buffer buffer = {
        .role = role, .dtype = node->dtype, .count = node->count, .highest = MINUS(node->count, 1)};
    return APPEND(planner->arena, plan->buffers, plan->buffer_count, buffer);
}

static void take_layout(struct planner *planner, struct plan_buffer *buffer,
                        const struct binding *binding) {
    buffer->unaligned = binding->unaligned;
    if (!binding->strided)
        return;
    bool is_input = buffer->role == BUFFER_INPUT;
    struct layout layout =
        is_input ? class_layout(planner, buffer->port, binding, planner->input_shapes[buffer->port])
                 : class_layout(planner, planner->plan->graph->input_count + buffer->port, binding,
                                planner->plan->output_shapes[buffer->port]);
    buffer->highest = SIZE(0);
    for (int i = 0; i < layout.shape.rank; i++) {
        struct size *end = IS_LESS(layout.strides[i], 0) ? &buffer->lowest : &buffer->highest;
        *end = PLUS(*end, TIMES(layout.strides[i], MINUS(layout.shape.dims[i], 1)));
    }
    layout = layout_collapse(&layout);
    if (!layout_is_identity(&layout, buffer->count))
        buffer->layout = arena_copy(planner->arena, &layout, sizeof layout);
}

static bool is_aliased(const struct plan_request *request, enum buffer_role role, size_t port) {
    for (size_t i = 0; i < request->overlap_count; i++)
        if (port ==
            (role == BUFFER_INPUT ? request->overlaps[i].input : request->overlaps[i].output))
            return true;
    return false;
}

static size_t add_port(struct planner *planner, enum buffer_role role, size_t port,
                       const struct node *node, const struct binding *bindings) {
    size_t index = planner_add_buffer(planner, role, node);
    struct plan_buffer *buffer = &planner->plan->buffers[index];
    const struct plan *plan = planner->plan;
    buffer->port = port;
    if (role != BUFFER_CONSTANT)
        buffer->carriage =
            plan->carriages[(role == BUFFER_OUTPUT ? plan->graph->input_count : 0) + port];
    if (bindings) {
        take_layout(planner, buffer, &bindings[port]);
        buffer->aliased =
            is_aliased(planner->request, role, port) || buffer->carriage == CARRIAGE_OVERWRITES;
    }
    return index;
}

size_t planner_add_source(struct planner *planner, const struct node *leaf) {
    if (leaf->primitive == NODE_INPUT)
        return add_port(planner, BUFFER_INPUT, leaf->port, leaf, planner->request->inputs);
    if (leaf->primitive == NODE_CONSTANT)
        return add_port(planner, BUFFER_CONSTANT, leaf->port, leaf, NULL);

    int64_t count = size_pin(leaf->count);
    void *data = arena_allocate(planner->arena, count, dtype_size(leaf->dtype));
    for (int64_t i = 0; i < count; i++)
        element_store(leaf->dtype, data, i, known_pin(node_element(leaf, SIZE(i))));
    size_t index = planner_add_buffer(planner, BUFFER_TABLE, leaf);
    planner->plan->buffers[index].data = data;
    return index;
}

size_t planner_add_output(struct planner *planner, size_t port, const struct node *node) {
    return add_port(planner, BUFFER_OUTPUT, port, node, planner->request->outputs);
}
