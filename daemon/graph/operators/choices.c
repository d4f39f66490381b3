/* Operators that keep what a mask chooses. They are done in two halves, in two stages: lower_count,
 * and then their own, which has the running count in place of the mask and captures the total. */
#include "daemon/graph/operators/lower.h"
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/primitives/order.h"

void lower_count(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct compaction chosen = tensor_compact(tensor_cast(x, GPUFUSE_BOOL));
    builder->out[0] = chosen.count;
    builder->out[1] = tensor_reshape(chosen.running, tensor_shape(x));
}

static struct tensor chosen_positions(struct builder *builder, struct tensor running) {
    struct tensor count = value_get(builder, builder->operation->captures[0]);
    return compaction_positions(tensor_reshape(running, SHAPE(tensor_count(running))),
                                operand_size(count, "the count", 0));
}

void lower_nonzero(struct builder *builder) {
    struct tensor x = builder->in[0], positions = chosen_positions(builder, x);
    struct size count = DIM(positions, 0), stride = SIZE(1);
    struct tensor rows[GPUFUSE_MAX_RANK];
    if (RANK(x) == 0 || SAME(count, 0)) {
        builder->out[0] =
            tensor_expand(tensor_number(builder, GPUFUSE_I64, 0), SHAPE(RANK(x), count));
        return;
    }
    /* Positions fit in 31 bits, where dividing is much cheaper. */
    positions = tensor_cast(tensor_reshape(positions, SHAPE(1, count)), GPUFUSE_I32);
    for (int axis = RANK(x); axis-- > 0; stride = TIMES(stride, DIM(x, axis))) {
        struct tensor at = positions;
        if (!SAME(stride, 1))
            at = APPLY(DIVIDE, at, tensor_size(builder, GPUFUSE_I32, stride));
        if (axis > 0)
            at = APPLY(REMAINDER, at, tensor_size(builder, GPUFUSE_I32, DIM(x, axis)));
        rows[axis] = tensor_cast(at, GPUFUSE_I64);
    }
    builder->out[0] = tensor_concat(rows, RANK(x), 0);
}

void lower_compress(struct builder *builder) {
    struct tensor x = builder->in[0], running = builder->in[1];
    operand_require_rank(running, "the condition", 1, 1);
    int axis = 0;
    if (attribute_is_given(builder, "axis"))
        axis = attribute_axis(builder, RANK(x));
    else
        x = tensor_reshape(x, SHAPE(tensor_count(x)));
    struct tensor positions = chosen_positions(builder, running);
    struct shape shape = tensor_shape(x);
    shape.dims[axis] = DIM(positions, 0);
    if (SAME(shape_count(shape), 0)) {
        builder->out[0] = tensor_expand(tensor_number(builder, tensor_dtype(x), 0), shape);
        return;
    }
    REQUIRE(builder, !SAME(DIM(x, axis), 0), "the condition chooses from an empty axis");
    positions = tensor_expand(tensor_along(positions, axis, RANK(x)), shape);
    builder->out[0] = tensor_gather(x, axis, positions, IS_LESS(DIM(x, axis), DIM(running, 0)));
}
