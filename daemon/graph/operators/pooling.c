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
    struct shape order = shape_of_axes((int)shape.rank);
    for (int i = 2; i < shape.rank; i++)
        order.dims[i] = shape.rank + 1 - i;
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
    REQUIRE(builder, tensor_count(x) > 0 || tensor_count(greatest) == 0,
            "an empty input has no indices to give");
    struct shape shape = tensor_shape(greatest);
    greatest = tensor_reshape(greatest, shape_join(shape, shape_filled(sliding->rank, 1)));
    struct tensor best =
        POINTWISE("or(equal(a, b), isnan(a))", sliding_unfold(sliding, x, -INFINITY), greatest);
    struct tensor places = sliding_unfold(sliding, numbered(builder, tensor_shape(x)), INFINITY);
    struct tensor last = tensor_parameter(builder, GPUFUSE_I64, (double)(tensor_count(x) - 1));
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

/* How many taps along `axis` count for the window at `step`. */
static int64_t count_taps(const struct sliding *sliding, int axis, int64_t step, bool with_pads) {
    int64_t before = sliding->before.dims[axis], dilation = sliding->dilations.dims[axis];
    int64_t start = step * sliding->strides.dims[axis], span = sliding_span(sliding, axis);
    int64_t low = with_pads ? 0 : before;
    int64_t high =
        before + sliding->lengths.dims[axis] + (with_pads ? sliding->after.dims[axis] : 0);
    return divide_up(CLAMP(high - start, 0, span), dilation) -
           divide_up(CLAMP(low - start, 0, span), dilation);
}

static struct tensor tap_counts(struct builder *builder, const struct sliding *sliding, int axis) {
    enum gpufuse_dtype dtype = dtype_widened(result_dtype(builder));
    bool with_pads = attribute_integer(builder, "count_include_pad");
    int64_t steps = sliding->steps.dims[axis], taps = sliding->taps.dims[axis];
    if (count_taps(sliding, axis, 0, with_pads) == taps &&
        count_taps(sliding, axis, steps - 1, with_pads) == taps)
        return tensor_parameter(builder, dtype, (double)taps);
    union element *counts = builder_table(builder, steps);
    for (int64_t step = 0; step < steps; step++)
        counts[step] = element_of(dtype, (double)count_taps(sliding, axis, step, with_pads));
    return tensor_along(tensor_table(builder, dtype, SHAPE(steps), counts), axis, sliding->rank);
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
