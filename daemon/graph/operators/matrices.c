/* Linear algebra beyond the plain product. */
#include "daemon/graph/operators/lowerings.h"

#define MAX_ORDER 256 /* each row costs a kernel or two */

static struct tensor from_second(struct tensor x, int axis) {
    return tensor_slice(x, axis, SIZE(1), MINUS(DIM(x, axis), 1), 1);
}

static struct tensor first_of(struct tensor x, int axis) {
    return tensor_slice(x, axis, SIZE(0), SIZE(1), 1);
}

/* Gaussian elimination. The pivot's row leaves, and the first row takes its place. */
void lower_determinant(struct builder *builder) {
    struct tensor x = builder->in[0];
    operand_require_rank(x, "the input", 2, GPUFUSE_MAX_RANK);
    struct shape batch = shape_part(tensor_shape(x), 0, RANK(x) - 2);
    int64_t order = size_pin(DIM(x, RANK(x) - 1));
    REQUIRE(builder, IS_EQUAL(DIM(x, RANK(x) - 2), order) && order <= MAX_ORDER,
            "the matrices of %s must be square, with at most %d rows", SHAPE_TEXT(x), MAX_ORDER);
    x = tensor_reshape(x, SHAPE(shape_count(batch), order, order));
    struct tensor product =
        tensor_expand(tensor_number(builder, tensor_dtype(x), 1), SHAPE(DIM(x, 0), 1, 1));
    for (; order > 0; order--) {
        struct tensor rows = tensor_coordinate(builder, tensor_shape(x), 1);
        struct tensor best = FORMULA(1U << 1, "greatest(where(equal(b, greatest(b)), a, 0))", rows,
                                     APPLY(ABS, first_of(x, 2)));
        struct tensor row =
            tensor_gather(x, 1, tensor_expand(best, SHAPE(DIM(x, 0), 1, order)), false);
        struct tensor pivot = first_of(row, 2);
        product = POINTWISE("a * where(c, b, -b)", product, pivot, POINTWISE("equal(a, 0)", best));
        x = APPLY(WHERE, APPLY(EQUAL, from_second(rows, 1), best), first_of(x, 1),
                  from_second(x, 1));
        x = POINTWISE("a - where(equal(c, 0), 0, b / c) * d", from_second(x, 2), first_of(x, 2),
                      pivot, from_second(row, 2));
    }
    builder->out[0] = tensor_reshape(product, batch);
}

/* Each row reads the matrices that it chose, which are never copied. */
void lower_grouped_matmul(struct builder *builder) {
    struct tensor x = builder->in[0], weights = builder->in[1], chosen = builder->in[2],
                  bias = builder->in[3];
    operand_require_rank(weights, "the tensor of weights", 3, 3);
    operand_require_rank(chosen, "the tensor of indices", 2, 2);
    bool turns = attribute_integer(builder, "transB");
    struct size m = DIM(chosen, 0), k = DIM(weights, 1 + turns), n = DIM(weights, 2 - turns);
    operand_shaped(x, "the input", SHAPE(m, k));
    x = tensor_reshape(x, turns ? SHAPE(m, 1, 1, k) : SHAPE(m, 1, k, 1));
    struct tensor y = FORMULA(1U << (2 + turns), "sum(a * b)", operand_pick(weights, 0, chosen), x);
    y = tensor_reshape(y, SHAPE(m, DIM(chosen, 1), n));
    if (bias.node)
        y = APPLY(
            ADD, y,
            operand_pick(operand_shaped(bias, "the bias", SHAPE(DIM(weights, 0), n)), 0, chosen));
    builder->out[0] = y;
}
