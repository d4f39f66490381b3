/* Pools: the greatest or the mean of each window. */
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/operators/sliding.h"

#include <math.h>

static struct sliding read_pool(struct builder *builder) {
    struct tensor x = builder->in[0];
    operand_require_rank(x, "the input", 3, GPUFUSE_MAX_RANK);
    struct shape taps = attribute_tuple(builder, "kernel_shape", shape_filled(RANK(x) - 2, 1));
    return sliding_fit(x, taps, attribute_integer(builder, "ceil_mode"));
}

static struct tensor numbered(struct builder *builder, struct shape shape) {
    return tensor_reshape(tensor_coordinate(builder, SHAPE(shape_count(shape)), 0), shape);
}

/* Turns row-major positions in `shape` into ones where space is column-major. */
static struct tensor column_major(struct tensor places, struct shape shape) {
    struct axes order = axes_in_order((int)shape.rank);
    for (int i = 2; i < shape.rank; i++)
        order.axis[i] = order.count + 1 - i;
    struct tensor turned =
        tensor_permute(numbered(places.node->builder, shape_pick(shape, order)), order);
    return tensor_reshape(
        tensor_gather(tensor_along(turned, 0, 1), 0, tensor_along(places, 0, 1), false),
        tensor_shape(places));
}

/* The position in `x` of the first tap that equals its window's greatest. */
static struct tensor find_greatest(const struct sliding *sliding, struct tensor x,
                                   struct tensor greatest) {
    struct builder *builder = x.node->builder;
    REQUIRE(builder, !SAME(tensor_count(x), 0) || SAME(tensor_count(greatest), 0),
            "an empty input has no indices to give");
    struct shape shape = tensor_shape(greatest);
    greatest = tensor_reshape(greatest, shape_join(shape, shape_filled(sliding->rank, 1)));
    struct tensor best =
        POINTWISE("or(equal(a, b), isnan(a))", sliding_unfold(sliding, x, -INFINITY), greatest);
    struct tensor places = sliding_unfold(sliding, numbered(builder, tensor_shape(x)), INFINITY);
    struct tensor last = tensor_size(builder, GPUFUSE_I64, MINUS(tensor_count(x), 1));
    places = POINTWISE("where(b, min(a, c), c)", places, best, last);
    places = tensor_window(places, SCALAR_MIN, sliding->rank, -1);
    return attribute_integer(builder, "storage_order") ? column_major(places, tensor_shape(x))
                                                       : places;
}

void lower_max_pool(struct builder *builder) {
    struct sliding sliding = read_pool(builder);
    bool wants_places = result_is_wanted(builder, 1);
    struct tensor x = wants_places ? tensor_round(builder->in[0]) : builder->in[0];
    builder->out[0] = sliding_reduce(&sliding, x, SCALAR_MAX, NULL);
    if (wants_places)
        builder->out[1] = find_greatest(&sliding, x, builder->out[0]);
}

/* How many of a window's taps lie before `edge`, where the window starts at `start`. */
static struct tensor taps_before(const struct sliding *sliding, int axis, struct tensor start,
                                 struct size edge) {
    struct builder *builder = start.node->builder;
    return POINTWISE("(min(max(b - a, 0), c) + d - 1) / d", start,
                     tensor_size(builder, GPUFUSE_I64, edge),
                     tensor_size(builder, GPUFUSE_I64, sliding_span(sliding, axis)),
                     tensor_size(builder, GPUFUSE_I64, sliding->dilations.dims[axis]));
}

/* How many taps along `axis` count for each window. */
static struct tensor tap_counts(struct builder *builder, const struct sliding *sliding, int axis) {
    enum gpufuse_dtype dtype = dtype_widened(result_dtype(builder));
    struct size low = sliding->before.dims[axis], high = PLUS(low, sliding->lengths.dims[axis]);
    if (attribute_integer(builder, "count_include_pad")) {
        low = SIZE(0);
        high = PLUS(high, sliding->after.dims[axis]);
    }
    if (SAME(low, 0) && CAN_ASSUME_AT_MOST(sliding_reach(sliding, axis), high))
        return tensor_size(builder, dtype, sliding->taps.dims[axis]);
    struct tensor start = APPLY(MULTIPLY, tensor_coordinate(builder, sliding->steps, axis),
                                tensor_size(builder, GPUFUSE_I64, sliding->strides.dims[axis]));
    struct tensor counts = APPLY(SUBTRACT, taps_before(sliding, axis, start, high),
                                 taps_before(sliding, axis, start, low));
    return tensor_cast(counts, dtype);
}

void lower_average_pool(struct builder *builder) {
    struct sliding sliding = read_pool(builder);
    struct tensor sums = sliding_reduce(&sliding, builder->in[0], SCALAR_ADD, NULL);
    struct tensor counts = tap_counts(builder, &sliding, 0);
    for (int axis = 1; axis < sliding.rank; axis++)
        counts = APPLY(MULTIPLY, counts, tap_counts(builder, &sliding, axis));
    builder->out[0] = APPLY(DIVIDE, sums, counts);
}

void lower_global_pool(struct builder *builder) {
    struct tensor x = builder->in[0];
    operand_require_rank(x, "the input", 2, GPUFUSE_MAX_RANK);
    builder->out[0] = FORMULA(AXES_BETWEEN(2, RANK(x)), builder->operation->rule->formula, x);
}

/* With no window, it is the whole picture. */
void lower_norm_pool(struct builder *builder) {
    struct tensor x = builder->in[0];
    operand_require_rank(x, "the input", 2, GPUFUSE_MAX_RANK);
    double order = attribute_real(builder, "p");
    REQUIRE(builder, order > 0, "'p' must be positive");
    struct tensor p = tensor_parameter(builder, tensor_dtype(x), order);
    x = POINTWISE(order == 1 ? "abs(a)" : order == 2 ? "a * a" : "pow(abs(a), b)", x, p);
    if (attribute_is_given(builder, "kernel_shape")) {
        struct sliding sliding = read_pool(builder);
        x = sliding_reduce(&sliding, x, SCALAR_ADD, NULL);
    } else {
        x = tensor_reduce(x, SCALAR_ADD, AXES_BETWEEN(2, RANK(x)));
    }
    builder->out[0] = POINTWISE(order == 1 ? "a" : order == 2 ? "sqrt(a)" : "pow(a, 1 / b)", x, p);
}
