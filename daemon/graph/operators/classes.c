/* Operators on the numbers of classes: marks at their places, and the losses. */
#include "daemon/graph/operators/lowerings.h"

enum { LOSS_MEAN, LOSS_SUM, LOSS_EACH };

void lower_one_hot(struct builder *builder) {
    struct tensor indices = builder->in[0],
                  values = operand_vector(builder->in[2], "the pair of values", SIZE(2));
    struct tensor depth = tensor_cast(operand_scalar(builder->in[1], "the depth"), GPUFUSE_I64);
    int axis = attribute_axis(builder, RANK(indices) + 1);
    struct size count = operand_size(depth, "the depth", 0);
    REQUIRE(builder, !IS_LESS(count, 0), "the depth must not be negative");
    struct shape shape = tensor_shape(indices);
    indices = tensor_reshape(tensor_cast(indices, GPUFUSE_I64), shape_insert(shape, axis, SIZE(1)));
    struct tensor hot =
        POINTWISE("equal(where(a < 0, a + c, a), b)", indices,
                  tensor_coordinate(builder, shape_insert(shape, axis, count), axis),
                  tensor_size(builder, GPUFUSE_I64, count));
    builder->out[0] = APPLY(WHERE, hot, tensor_slice(values, 0, SIZE(1), SIZE(1), 1),
                            tensor_slice(values, 0, SIZE(0), SIZE(1), 1));
}

void lower_eye(struct builder *builder) {
    struct shape shape = tensor_shape(builder->in[0]);
    operand_require_rank(builder->in[0], "the input", 2, 2);
    struct tensor on_diagonal =
        POINTWISE("equal(b - a, c)", tensor_coordinate(builder, shape, 0),
                  tensor_coordinate(builder, shape, 1),
                  tensor_size(builder, GPUFUSE_I64, SIZE(attribute_integer(builder, "k"))));
    builder->out[0] = tensor_cast(on_diagonal, result_dtype(builder));
}

/* The place of the first greatest element along `axis`, where a NaN wins. */
static struct tensor first_greatest(struct tensor x, int axis) {
    struct builder *builder = x.node->builder;
    return FORMULA(1U << axis, "least(where(or(equal(b, greatest(b)), isnan(b)), a, c - 1))",
                   tensor_coordinate(builder, tensor_shape(x), axis), tensor_round(x),
                   tensor_size(builder, GPUFUSE_I64, DIM(x, axis)));
}

void lower_hardmax(struct builder *builder) {
    struct tensor x = builder->in[0];
    int axis = attribute_axis(builder, RANK(x));
    struct tensor hot =
        APPLY(EQUAL, tensor_coordinate(builder, tensor_shape(x), axis), first_greatest(x, axis));
    builder->out[0] = tensor_cast(hot, tensor_dtype(x));
}

/* The formula makes logarithms of probabilities of the scores. */
void lower_loss(struct builder *builder) {
    struct tensor x = builder->in[0], classes = tensor_cast(builder->in[1], GPUFUSE_I64),
                  weights = builder->in[2];
    operand_require_rank(x, "the input", 2, GPUFUSE_MAX_RANK);
    struct shape shape = shape_without(tensor_shape(x), 1U << 1);
    operand_shaped(classes, "the tensor of classes", shape);
    builder->out[1] = x = FORMULA(1U << 1, builder->operation->rule->formula, x);

    struct tensor counts = tensor_expand(tensor_number(builder, GPUFUSE_BOOL, 1), shape);
    if (attribute_is_given(builder, "ignore_index")) {
        struct size ignored = SIZE(attribute_integer(builder, "ignore_index"));
        counts = POINTWISE("not(equal(a, b))", classes, tensor_size(builder, GPUFUSE_I64, ignored));
        classes = POINTWISE("where(b, a, 0)", classes, counts);
    }
    struct tensor weight =
        weights.node
            ? operand_pick(operand_vector(weights, "the list of weights", DIM(x, 1)), 0, classes)
            : tensor_number(builder, tensor_dtype(x), 1);
    x = tensor_gather(x, 1, tensor_reshape(classes, shape_insert(shape, 1, SIZE(1))), true);
    struct tensor loss = POINTWISE("where(c, -a * b, 0)", tensor_reshape(x, shape), weight, counts);
    int64_t reduction = attribute_integer(builder, "reduction");
    if (reduction != LOSS_EACH) {
        const char *total = reduction == LOSS_SUM ? "sum(a)" : "sum(a) / sum(where(c, b, 0))";
        loss = operand_scalar(FORMULA(AXES_BETWEEN(0, shape.rank), total, loss, weight, counts),
                              "the loss");
    }
    builder->out[0] = loss;
}
