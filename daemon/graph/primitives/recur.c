/* Recurrences. What happens in a turn is ordinary pointwise work, on two tensors that stand for
 * what only the recurrence's kernel has. */
#include "daemon/graph/primitives/tensor.h"

#define PANEL 16 /* columns, which a CPU sums at once */

struct tensor tensor_of_turn(struct builder *builder, enum turn_value which,
                             enum gpufuse_dtype dtype, struct shape shape) {
    struct node draft = {.primitive = NODE_PRODUCTS,
                         .dtype = dtype_widened(dtype),
                         .count = builder_count(builder, shape),
                         .port = which};
    return tensor_of(node_make(builder, draft), shape);
}

/* Every turn reads all the weights, so it pays to put them in order even for one job. */
static struct tensor order_weights(struct tensor weights) {
    if (weights.node->builder->panel_bytes && !weights.node->unpacking &&
        SURELY_DIVIDES(PANEL, DIM(weights, 2))) {
        struct shape panels =
            SHAPE(DIM(weights, 0), DIM(weights, 1), OVER(DIM(weights, 2), PANEL), PANEL);
        struct axes order = AXES(0, 2, 1, 3);
        weights = tensor_permute(tensor_reshape(weights, panels), order);
        return tensor_unpermute(tensor_store(weights), order);
    }
    bool is_in_order = layout_is_identity(&weights.layout, weights.node->count);
    return is_in_order || weights.node->unpacking ? tensor_repack(weights, AXES(0, 1, 2))
                                                  : tensor_store(weights);
}

struct tensor tensor_recur(struct tensor weights, struct tensor first, struct tensor next) {
    struct builder *builder = next.node->builder;
    struct recurrence sizes = {.turns = DIM(next, 0),
                               .sets = DIM(next, 1),
                               .samples = DIM(next, 2),
                               .state = DIM(next, 3),
                               .depth = DIM(weights, 1),
                               .width = DIM(weights, 2)};
    if (!IS_EQUAL(sizes.depth, 0)) {
        sizes.gates = size_pin(OVER(sizes.width, sizes.depth));
        sizes.parts = size_pin(OVER(sizes.state, sizes.depth));
    }
    struct node draft = {.primitive = NODE_RECURRENCE,
                         .dtype = dtype_widened(tensor_dtype(next)),
                         .count = tensor_count(next),
                         .recurrence = INTERN(builder, sizes)};
    draft.operands[0] = tensor_settle(order_weights(weights));
    draft.operands[1] = tensor_settle(first);
    draft.operands[2] = tensor_settle(next);
    return tensor_of(node_make(builder, draft), tensor_shape(next));
}
