#include "daemon/graph/operators/resize_regular.h"

struct size regular_size(struct regular_axis axis, struct size length) {
    return OVER(TIMES(length, axis.above), axis.below);
}

static struct tensor whole(struct builder *builder, int64_t number) {
    return tensor_number(builder, GPUFUSE_U32, (double)number);
}

static struct tensor coordinates(struct builder *builder, struct shape shape, int axis) {
    return tensor_cast(tensor_coordinate(builder, shape, axis), GPUFUSE_U32);
}

/* Of each result's place plus 1, which is never negative. */
static struct tensor numerators(struct builder *builder, struct shape shape, int place,
                                struct regular_axis axis) {
    return POINTWISE("a * b + c", coordinates(builder, shape, place),
                     whole(builder, 2 * axis.below), whole(builder, axis.shift + 2 * axis.above));
}

struct tensor regular_take(struct tensor x, int place, struct regular_axis axis, int taps) {
    struct builder *builder = x.node->builder;
    struct shape shape = tensor_shape(x);
    shape.dims[place] = regular_size(axis, DIM(x, place));
    struct tensor next =
        APPLY(DIVIDE, numerators(builder, shape, place, axis), whole(builder, 2 * axis.above));
    if (taps > 1)
        next = APPLY(ADD, next, coordinates(builder, shape, RANK(x) - 1));
    struct tensor indices = POINTWISE("min(max(a, 1), b) - 1", tensor_cast(next, GPUFUSE_I32),
                                      tensor_size(builder, GPUFUSE_I32, DIM(x, place)));
    return tensor_gather(x, place, tensor_expand(indices, shape), false);
}

struct tensor regular_weights(struct tensor taken, int place, struct regular_axis axis) {
    struct builder *builder = taken.node->builder;
    struct shape shape = tensor_shape(taken);
    struct tensor parts = POINTWISE(
        "r = a - a / b * b; where(equal(c, 0), b - r, r)", numerators(builder, shape, place, axis),
        whole(builder, 2 * axis.above), coordinates(builder, shape, RANK(taken) - 1));
    enum gpufuse_dtype dtype = dtype_widened(tensor_dtype(taken));
    return APPLY(MULTIPLY, tensor_cast(parts, dtype),
                 tensor_number(builder, dtype, 0.5 / (double)axis.above));
}
