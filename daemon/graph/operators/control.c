/* An If that planning settles, and a loop that it unrolls: their operations fuse with those around.
 * Any other is left to a script, and never lowered (graph/stages/knowledge.c). */
#include "daemon/graph/operators/lower.h"
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/stages/knowledge.h"

void lower_if(struct builder *builder) {
    const struct operation *operation = builder->operation;
    struct tensor condition = operand_scalar(builder->in[0], "the condition");
    bool holds = operand_element(condition, "the condition", 0).integer;
    const struct graph_block *branch = operation->blocks[holds ? 0 : 1];
    block_lower(builder, branch);
    for (size_t i = 0; i < operation->output_count; i++)
        builder->out[i] = value_get(builder, branch->results[i]);
}

/* With the scanned axis first, and in the order of the turns. */
static struct tensor scanned_rows(struct builder *builder, size_t place, int64_t turns) {
    const struct operation *scan = builder->operation;
    struct tensor x = value_get(builder, scan->inputs[scan->carried_count + place]);
    int axis =
        axis_resolve(builder, operation_attribute_entry(scan, "scan_input_axes", place), RANK(x));
    REQUIRE(builder, IS_EQUAL(DIM(x, axis), turns), "the scanned inputs must be of one length");
    x = tensor_move_axis(x, axis, 0);
    return operation_attribute_entry(scan, "scan_input_directions", place) ? tensor_flip(x, 0) : x;
}

static void begin_turn(struct builder *builder, const struct tensor *carried, int64_t turn,
                       int64_t turns) {
    const struct operation *loop = builder->operation;
    const struct graph_block *body = loop->blocks[0];
    size_t first = loop_first_parameter(loop), first_scanned = first + loop->carried_count;
    if (first) {
        value_set(builder, body->parameters[0],
                  tensor_parameter(builder, GPUFUSE_I64, (double)turn));
        value_set(builder, body->parameters[1], tensor_number(builder, GPUFUSE_BOOL, 1));
    }
    for (size_t i = 0; i < loop->carried_count; i++)
        value_set(builder, body->parameters[first + i], carried[i]);
    for (size_t i = first_scanned; i < body->parameter_count; i++) {
        struct tensor rows = scanned_rows(builder, i - first_scanned, turns);
        value_set(builder, body->parameters[i],
                  tensor_reshape(tensor_slice(rows, 0, SIZE(turn), SIZE(1), 1),
                                 shape_without(tensor_shape(rows), 1)));
    }
}

static struct tensor stack(struct builder *builder, size_t place, struct tensor *rows,
                           int64_t turns) {
    const struct operation *loop = builder->operation;
    struct shape shape = tensor_shape(rows[0]);
    for (int64_t turn = 0; turn < turns; turn++) {
        REQUIRE(builder, shape_equal(tensor_shape(rows[turn]), shape),
                "a stacked output has shape %s in one turn, and %s in another",
                shape_text(builder->arena, shape), SHAPE_TEXT(rows[turn]));
        rows[turn] = tensor_reshape(rows[turn], shape_insert(shape, 0, SIZE(1)));
    }
    struct tensor x = tensor_concat(rows, (size_t)turns, 0);
    if (operation_attribute_entry(loop, "scan_output_directions", place))
        x = tensor_flip(x, 0);
    int64_t axis = operation_attribute_entry(loop, "scan_output_axes", place);
    return tensor_move_axis(x, 0, axis_resolve(builder, axis, RANK(x)));
}

void lower_loop(struct builder *builder) {
    const struct operation *loop = builder->operation;
    const struct graph_block *body = loop->blocks[0];
    struct graph_value *const *results = body->results + loop_first_result(loop);
    int64_t turns = loop_stated_turns(builder->graph->whole, loop);
    size_t count = loop->carried_count, stacked = loop->output_count - count;
    struct tensor *carried = NEW_ARRAY(builder->arena, struct tensor, count);
    struct tensor *rows = NEW_ARRAY(builder->arena, struct tensor, stacked * turns);
    for (size_t i = 0; i < count; i++)
        carried[i] = builder->in[loop_first_parameter(loop) + i];
    for (int64_t turn = 0; turn < turns; turn++) {
        begin_turn(builder, carried, turn, turns);
        block_lower(builder, body);
        for (size_t i = 0; i < count; i++)
            carried[i] = value_get(builder, results[i]);
        for (size_t i = 0; i < stacked; i++)
            rows[i * turns + turn] = value_get(builder, results[count + i]);
    }
    for (size_t i = 0; i < count; i++)
        builder->out[i] = carried[i];
    for (size_t i = 0; i < stacked; i++)
        builder->out[count + i] = stack(builder, i, rows + i * turns, turns);
}
