#include "daemon/graph/operators/lower.h"

#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/operators/table.h"
#include "daemon/graph/workload/dimensions.h"

#include <assert.h>

/* No signature has more letters on either side, so a lowering may look at any of its operands. */
#define SIGNATURE_LETTERS 8
#define MAX_SHAPING_PORT 65536
#define MAX_SLICED_DEPTH 8 /* operations between a product and its slice */

static struct tensor tensor_of_elements(struct builder *builder, enum gpufuse_dtype dtype,
                                        struct shape shape, const struct shape *elements) {
    struct known known[MAX_AXES];
    for (int i = 0; i < elements->rank; i++)
        known[i] = known_of_size(dtype, elements->dims[i]);
    size_pin(shape_count(shape));
    return tensor_of(node_of_known(builder, dtype, elements->rank, known, true), shape);
}

static struct tensor rows_first(struct node *node, struct shape shape, int row_axis) {
    struct tensor x = tensor_of(node, shape);
    if (row_axis == 0)
        return x;
    return tensor_move_axis(tensor_of(node, tensor_shape(tensor_move_axis(x, row_axis, 0))), 0,
                            row_axis);
}

/* `leaf` says which port it is. */
static struct tensor lower_port(struct builder *builder, const struct graph_port *port,
                                struct node leaf, struct shape shape, const void *elements) {
    leaf.dtype = port->dtype;
    leaf.count = builder_count(builder, shape);
    if (!port->sets_shape || SAME(leaf.count, 0))
        return rows_first(node_make(builder, leaf), shape,
                          leaf.primitive == NODE_INPUT ? builder->inputs[leaf.port].row_axis : 0);
    if (leaf.count.at_hand > MAX_SHAPING_PORT)
        arena_fail(builder->arena, GPUFUSE_ERROR_LIMIT,
                   "'%.200s' decides a shape, so it may have at most %d elements", port->name,
                   MAX_SHAPING_PORT);
    REQUIRE(builder, elements, "'%.200s' decides a shape, so planning needs its elements",
            port->name);
    return tensor_from_data(builder, port->dtype, shape, elements, true);
}

void value_set(struct builder *builder, const struct graph_value *value, struct tensor x) {
    builder->tensors[value->id] = arena_copy(builder->arena, &x, sizeof x);
}

struct tensor value_get(struct builder *builder, const struct graph_value *value) {
    const struct inline_tensor *contents = &value->contents;
    if (value->origin != VALUE_INLINE)
        return *builder->tensors[value->id];
    return tensor_from_data(builder, contents->dtype, shape_from_public(&contents->shape),
                            contents->data, false);
}

static void port_set(struct builder *builder, const struct graph_port *port, struct tensor x) {
    const struct graph_value *value = port->value;
    if (port->is_packed)
        x = tensor_of(tensor_unpack(x, 4, dtype_unpacked(value->dtype)).node,
                      shape_from_public(&value->contents.shape));
    value_set(builder, value, x);
}

static void lower_ports(struct builder *builder, const struct binding *inputs,
                        const struct shape *shapes, const void *const *constants) {
    const struct graph *graph = builder->graph;
    for (size_t i = 0; i < graph->input_count; i++) {
        const struct graph_port *port = &graph->inputs[i];
        struct shape shape = shapes ? shapes[i] : shape_from_public(&inputs[i].shape);
        const struct shape *elements = shapes ? &shapes[graph->input_count + i] : NULL;
        struct node leaf = {.primitive = NODE_INPUT, .port = i};
        port_set(builder, port,
                 elements && elements->rank > 0
                     ? tensor_of_elements(builder, port->dtype, shape, elements)
                     : lower_port(builder, port, leaf, shape, inputs[i].elements));
    }
    for (size_t i = 0; i < graph->constant_count; i++) {
        const struct graph_port *port = &graph->constants[i];
        const void *elements = port->data || !constants ? port->data : constants[i];
        struct node leaf = {.primitive = NODE_CONSTANT, .port = i};
        port_set(builder, port,
                 lower_port(builder, port, leaf, shape_from_public(&port->shape), elements));
    }
}

static void define_result(struct builder *builder, const struct graph_value *value,
                          struct tensor x) {
    if (RANK(x) > GPUFUSE_MAX_RANK)
        arena_fail(builder->arena, GPUFUSE_ERROR_LIMIT, "the result has rank %d; the most is %d",
                   RANK(x), GPUFUSE_MAX_RANK);
    int64_t limit = builder->graph->element_limit;
    if (limit && IS_LESS(limit, tensor_count(x)))
        arena_fail(builder->arena, GPUFUSE_ERROR_LIMIT,
                   "the data gives it the shape %s, but [daemon] computed_elements is %" PRId64,
                   SHAPE_TEXT(x), limit);
    enum gpufuse_dtype dtype = dtype_unpacked(value->dtype);
    assert(dtype_widened(tensor_dtype(x)) == dtype_widened(dtype));
    if (SAME(tensor_count(x), 0))
        x = tensor_expand(tensor_number(builder, dtype, 0), tensor_shape(x));
    if (x.node->sizes && !tensor_count(x).formula) /* it may be only a part of a shape */
        x = tensor_of(tensor_settle(x), tensor_shape(x));
    x = tensor_keep(x, dtype);
    if (builder->stores_all && !node_is_known(x.node))
        x = tensor_store(x);
    value_set(builder, value, x);
}

/* The product that a value comes of, if nothing else reads it or anything on the way. */
static const struct operation *find_sole_product(const struct builder *builder,
                                                 const struct graph_value *value) {
    for (int depth = 0; depth < MAX_SLICED_DEPTH; depth++) {
        const struct operation *producer = value && value->readers == 1 ? value->producer : NULL;
        if (!producer || producer->input_count == 0)
            return NULL;
        if (producer->rule->lower == lower_matmul || producer->rule->lower == lower_gemm)
            return producer;
        value = producer->inputs[0];
        const struct tensor *first = value ? builder->tensors[value->id] : NULL;
        if (producer->input_count > 1 && !(first && first->node->anchored))
            value = producer->inputs[1];
    }
    return NULL;
}

static void narrow_slice(struct builder *builder) {
    const struct operation *operation = builder->operation;
    struct tensor x = builder->out[0];
    if (operation->output_count != 1 || x.node != builder->in[0].node || !x.node ||
        !x.node->anchored || 4 * size_estimate(tensor_count(x)) > 3 * size_estimate(x.node->count))
        return;
    const struct operation *product = find_sole_product(builder, operation->inputs[0]);
    if (product)
        builder->out[0] = tensor_narrow(x, product);
}

static void lower_operation(struct builder *builder, const struct operation *operation) {
    builder->operation = operation;
    for (size_t i = 0; i < MAX(operation->input_count, SIGNATURE_LETTERS); i++) {
        builder->in[i].node = NULL;
        if (i < operation->input_count && operation->inputs[i])
            builder->in[i] = value_get(builder, operation->inputs[i]);
    }
    if (operation->rule->lower)
        operation->rule->lower(builder);
    else
        builder->out[0] =
            formula_apply(0, operation->rule->formula, builder->in, operation->input_count);
    narrow_slice(builder);
    for (size_t i = 0; i < operation->output_count; i++)
        if (operation->outputs[i])
            define_result(builder, operation->outputs[i], builder->out[i]);
}

void block_lower(struct builder *builder, const struct graph_block *block) {
    const struct operation *around = builder->operation;
    for (size_t i = 0; i < block->operation_count; i++)
        lower_operation(builder, block->operations[i]);
    builder->operation = around;
}

struct tensor *graph_lower(struct builder *builder, const struct binding *inputs,
                           const struct shape *shapes, const void *const *constants) {
    const struct graph *graph = builder->graph;
    REQUIRE(builder, !graph->script,
            "the workload has stages, and only a job can tell their sizes");
    dimensions_check(builder->arena, graph, inputs);
    size_t most = SIGNATURE_LETTERS;
    for (size_t i = 0; i < graph->operation_count; i++)
        most = MAX(most, MAX(graph->operations[i].input_count, graph->operations[i].output_count));
    builder->in = NEW_ARRAY(builder->arena, struct tensor, most);
    builder->out = NEW_ARRAY(builder->arena, struct tensor, most);
    builder->tensors = NEW_ARRAY(builder->arena, struct tensor *, graph->value_count);

    builder->inputs = inputs;
    lower_ports(builder, inputs, shapes, constants);
    block_lower(builder, graph->body);

    struct tensor *results = NEW_ARRAY(builder->arena, struct tensor, graph->output_count);
    for (size_t i = 0; i < graph->output_count; i++) {
        results[i] = value_get(builder, graph->results[i]);
        if (graph->outputs[i].is_packed)
            results[i] = tensor_pack_halves(results[i]);
    }
    return results;
}

struct shape_query {
    struct builder builder;
    const struct binding *inputs;
    const void *const *constants;
    struct gpufuse_shape *shapes;
};

static void answer_query(void *context) {
    struct shape_query *query = context;
    const struct tensor *results =
        graph_lower(&query->builder, query->inputs, NULL, query->constants);
    for (size_t i = 0; i < query->builder.graph->output_count; i++)
        query->shapes[i] = shape_in(tensor_shape(results[i]), NULL);
}

bool graph_output_shapes(const struct graph *graph, const struct binding *inputs,
                         const void *const *constants, struct gpufuse_shape *shapes,
                         struct gpufuse_error *error) {
    struct shape_query query = {.builder = {.arena = arena_new(error), .graph = graph},
                                .inputs = inputs,
                                .constants = constants,
                                .shapes = shapes};
    if (!query.builder.arena)
        return false;
    bool done = arena_run(query.builder.arena, answer_query, &query, error);
    if (query.builder.operation)
        operation_blame(query.builder.operation, error);
    arena_free(query.builder.arena);
    return done;
}
