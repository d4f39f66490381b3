/* Operators that keep what a mask chooses. They are done in two halves, in two stages: lower_count,
 * and then their own. That has a ledger in place of the mask, and captures a list: the count, and
 * then the mask's dimensions. */
#include "daemon/graph/operators/lower.h"
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/primitives/order.h"

struct selection {
    struct size count;
    struct shape mask;
};

void lower_count(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct compaction chosen = tensor_compact(tensor_cast(x, GPUFUSE_BOOL));
    struct tensor list[1 + GPUFUSE_MAX_RANK] = {tensor_reshape(chosen.count, SHAPE(1))};
    for (int axis = 0; axis < RANK(x); axis++)
        list[1 + axis] = tensor_reshape(tensor_size(builder, GPUFUSE_I64, DIM(x, axis)), SHAPE(1));
    builder->out[0] = tensor_concat(list, 1 + RANK(x), 0);
    builder->out[1] = chosen.ledger;
}

static struct selection read_selection(struct builder *builder) {
    struct tensor list = value_get(builder, builder->operation->captures[0]);
    struct selection selection = {.count = operand_size(list, "the count", 0),
                                  .mask.rank = size_pin(tensor_count(list)) - 1};
    for (int axis = 0; axis < selection.mask.rank; axis++)
        selection.mask.dims[axis] = operand_size(list, "the mask's shape", 1 + axis);
    return selection;
}

void lower_nonzero(struct builder *builder) {
    struct selection selection = read_selection(builder);
    int rank = (int)selection.mask.rank;
    if (rank == 0 || IS_EQUAL(selection.count, 0)) {
        builder->out[0] =
            tensor_expand(tensor_number(builder, GPUFUSE_I64, 0), SHAPE(rank, selection.count));
        return;
    }
    struct tensor rows[GPUFUSE_MAX_RANK],
        rest = compaction_positions(builder->in[0], selection.count);
    rest = tensor_reshape(rank > 1 ? tensor_store(rest) : rest, SHAPE(1, selection.count));
    for (int axis = rank - 1; axis > 0; axis--) {
        struct tensor size =
            tensor_cast(tensor_size(builder, GPUFUSE_I64, selection.mask.dims[axis]), GPUFUSE_U32);
        rows[axis] = tensor_cast(POINTWISE("a - a / b * b", rest, size), GPUFUSE_I64);
        rest = APPLY(DIVIDE, rest, size);
    }
    rows[0] = tensor_cast(rest, GPUFUSE_I64);
    builder->out[0] = tensor_concat(rows, rank, 0);
}

void lower_compress(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct selection selection = read_selection(builder);
    operand_require_rank(tensor_expand(tensor_number(builder, GPUFUSE_BOOL, 0), selection.mask),
                         "the condition", 1, 1);
    int axis = 0;
    if (attribute_is_given(builder, "axis"))
        axis = attribute_axis(builder, RANK(x));
    else
        x = tensor_reshape(x, SHAPE(tensor_count(x)));
    struct shape shape = tensor_shape(x);
    shape.dims[axis] = selection.count;
    if (IS_EQUAL(selection.count, 0) || SAME(shape_count(shape), 0)) {
        builder->out[0] = tensor_expand(tensor_number(builder, tensor_dtype(x), 0), shape);
        return;
    }
    REQUIRE(builder, !SAME(DIM(x, axis), 0), "the condition chooses from an empty axis");
    struct tensor positions = compaction_positions(builder->in[1], selection.count);
    positions = tensor_expand(tensor_along(positions, axis, RANK(x)), shape);
    builder->out[0] =
        tensor_gather(x, axis, positions, IS_LESS(DIM(x, axis), selection.mask.dims[0]));
}
