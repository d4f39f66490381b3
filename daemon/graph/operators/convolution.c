/* A convolution is a matrix product: a row for each window, with channels as its fastest axis,
 * times the filters. Its result thus has channels last in memory, and is handed on as a transposed
 * view. Where each filter reads one channel there is no product worth tiling, only a window. */
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/operators/sliding.h"

/* Checks what both kinds of convolution ask of their operands, and returns the window's shape. */
static struct shape read_taps(struct builder *builder, struct tensor x, struct tensor weights) {
    operand_require_rank(x, "the input", 3, GPUFUSE_MAX_RANK);
    operand_require_rank(weights, "the tensor of weights", RANK(x), RANK(x));
    int64_t groups = attribute_integer(builder, "group");
    REQUIRE(builder,
            groups > 0 && IS_MULTIPLE(DIM(x, 1), groups) && IS_MULTIPLE(DIM(weights, 0), groups),
            "the input %s and the weights %s do not make %" PRId64 " equal groups", SHAPE_TEXT(x),
            SHAPE_TEXT(weights), groups);
    struct shape taps = shape_part(tensor_shape(weights), 2, RANK(x));
    REQUIRE(builder, shape_equal(attribute_list(builder, "kernel_shape", taps), taps),
            "'kernel_shape' does not match the weights %s", SHAPE_TEXT(weights));
    return taps;
}

static struct tensor split_groups(struct tensor x, int axis, int64_t groups) {
    struct shape shape = shape_insert(tensor_shape(x), axis, SIZE(groups));
    shape.dims[axis + 1] = OVER(shape.dims[axis + 1], groups);
    return tensor_reshape(x, shape);
}

/* `filters` is [group, filter, channel, tap...]. */
static struct tensor convolve(const struct sliding *sliding, struct tensor x,
                              struct tensor filters) {
    int64_t groups = size_pin(DIM(filters, 0));
    struct size n = DIM(filters, 1), channels = DIM(filters, 2);
    if (groups > 1 && SAME(channels, 1))
        return sliding_reduce(sliding, tensor_repeat(x, 1, n), SCALAR_ADD, &filters);

    struct shape places = shape_join(SHAPE(DIM(x, 0)), sliding->steps);
    struct tensor windows = split_groups(sliding_unfold(sliding, tensor_factor(x), 0), 1, groups);
    struct size m = shape_count(places), k = TIMES(shape_count(sliding->taps), channels);
    windows = tensor_move_axis(tensor_move_axis(windows, 1, 0), 2, RANK(windows) - 1);
    windows = tensor_reshape(windows, SHAPE(groups, m, k));
    filters = tensor_move_axis(tensor_factor(filters), 2, RANK(filters) - 1);
    filters = tensor_reshape(tensor_move_axis(filters, 1, RANK(filters) - 1), SHAPE(groups, k, n));

    struct tensor y = tensor_contract(windows, filters, true);
    y = tensor_reshape(y, shape_join(places, SHAPE(TIMES(groups, n))));
    return tensor_move_axis(y, RANK(y) - 1, 1);
}

static struct tensor add_bias(struct tensor y, struct tensor bias) {
    if (!bias.node)
        return y;
    return APPLY(ADD, y, tensor_along(operand_vector(bias, "the bias", DIM(y, 1)), 1, RANK(y)));
}

static struct tensor pad_channels(struct tensor x, struct size channels) {
    struct shape none = shape_filled(RANK(x), 0), after = none;
    after.dims[1] = MINUS(channels, DIM(x, 1));
    return tensor_pad(x, none, after, PAD_CONSTANT,
                      tensor_number(x.node->builder, tensor_dtype(x), 0));
}

/* Windows that overlap read each element many times, so it pays to copy the input first to a form
 * that moves in vectors: channels last, and filled up with zeros. A vector never spans two taps. */
static struct tensor convolve_packed(const struct sliding *sliding, struct tensor x,
                                     struct tensor weights) {
    int64_t taps = size_estimate(shape_count(sliding->taps));
    int lanes = SURELY_AT_MOST(DIM(x, 1), 4) && taps % 2 == 1 ? 4 : 8;
    struct size channels = TIMES(OVER_UP(DIM(x, 1), lanes), lanes);
    bool overlap = (double)taps * (double)size_estimate(shape_count(sliding->steps)) >
                   2 * (double)size_estimate(shape_count(sliding->lengths));
    x = tensor_factor(x);
    if (dtype_is_half(tensor_dtype(x)) && overlap && !SAME(DIM(x, 1), 1) &&
        !SAME(tensor_count(x), 0) &&
        (!SAME(channels, DIM(x, 1)) || !SAME(x.layout.strides[1], 1))) {
        x = tensor_store(tensor_move_axis(pad_channels(x, channels), 1, RANK(x) - 1));
        x = tensor_move_axis(x, RANK(x) - 1, 1);
        weights = pad_channels(tensor_factor(weights), channels);
    }
    return convolve(sliding, x, split_groups(weights, 0, 1));
}

void lower_convolution(struct builder *builder) {
    struct tensor x = builder->in[0], weights = builder->in[1];
    struct sliding sliding = sliding_fit(x, read_taps(builder, x, weights), false);
    int64_t groups = attribute_integer(builder, "group");
    REQUIRE(builder, IS_EQUAL(DIM(x, 1), TIMES(DIM(weights, 1), groups)),
            "the input %s has %" PRId64 " channels in a group, but the weights %s expect %" PRId64,
            SHAPE_TEXT(x), DIM(x, 1).at_hand / groups, SHAPE_TEXT(weights),
            DIM(weights, 1).at_hand);
    struct tensor y = groups == 1 && builder->packs_channels
                          ? convolve_packed(&sliding, x, weights)
                          : convolve(&sliding, x, split_groups(weights, 0, groups));
    builder->out[0] = add_bias(y, builder->in[2]);
}

/* Puts stride - 1 zeros after each element, along each spatial axis. */
static struct tensor interleave_zeros(struct tensor x, struct shape strides) {
    struct axes order = tensor_leading_order(&x, 1);
    struct shape split = {0}, after = {0};
    strides = shape_pick(shape_join(SHAPE(1, 1), strides), order);
    x = tensor_permute(x, order);
    struct shape shape = tensor_shape(x);
    for (int i = 0; i < RANK(x); i++) {
        split = shape_join(split, SHAPE(DIM(x, i), 1));
        after = shape_join(after, SHAPE(0, MINUS(strides.dims[i], 1)));
    }
    x = tensor_pad(tensor_reshape(x, split), shape_filled((int)split.rank, 0), after, PAD_CONSTANT,
                   tensor_number(x.node->builder, tensor_dtype(x), 0));
    for (int i = 0; i < shape.rank; i++)
        shape.dims[i] = TIMES(shape.dims[i], strides.dims[i]);
    return tensor_unpermute(tensor_reshape(x, shape), order);
}

/* Makes `sliding` that of the plain convolution which, over the interleaved input, is the same. */
static void transpose_sliding(struct builder *builder, struct sliding *sliding) {
    enum auto_pad mode = attribute_integer(builder, "auto_pad");
    bool same = mode == AUTO_PAD_SAME_UPPER || mode == AUTO_PAD_SAME_LOWER;
    struct shape extra = attribute_tuple(builder, "output_padding", shape_filled(sliding->rank, 0));
    struct shape asked = attribute_list(builder, "output_shape", (struct shape){0});
    if (asked.rank == sliding->rank + 2)
        asked = shape_part(asked, 2, (int)asked.rank);
    REQUIRE(builder, asked.rank == 0 || asked.rank == sliding->rank,
            "'output_shape' must have an entry for each spatial axis");

    for (int i = 0; i < sliding->rank; i++) {
        struct size stride = sliding->strides.dims[i], span = sliding_span(sliding, i);
        struct size spread = TIMES(sliding->lengths.dims[i], stride);
        REQUIRE(builder, !IS_LESS(extra.dims[i], 0) && !IS_LESS(INT32_MAX, extra.dims[i]),
                "each entry of 'output_padding' must be from 0 to 2^31 - 1");
        struct size full = PLUS(MINUS(spread, stride), PLUS(span, extra.dims[i]));
        struct size cut = sliding->before.dims[i],
                    size = MINUS(full, PLUS(cut, sliding->after.dims[i]));
        if (asked.rank > 0 || same)
            size = asked.rank > 0 ? asked.dims[i] : spread;
        REQUIRE(builder, IS_LESS(0, size) && !IS_LESS(MAX_ELEMENTS, size),
                "axis %d of the result would have size %" PRId64, i + 2, size.at_hand);
        if (asked.rank > 0 || same) {
            struct size padding = GREATER(MINUS(full, size), 0), half = OVER(padding, 2);
            cut = mode == AUTO_PAD_SAME_UPPER ? half : MINUS(padding, half);
        }
        sliding->before.dims[i] = MINUS(span, PLUS(cut, 1));
        sliding->steps.dims[i] = size;
        sliding->strides.dims[i] = SIZE(1);
    }
}

void lower_transposed_convolution(struct builder *builder) {
    struct tensor x = builder->in[0], weights = builder->in[1];
    struct sliding sliding = sliding_read(x, read_taps(builder, x, weights));
    REQUIRE(builder, IS_EQUAL(DIM(x, 1), DIM(weights, 0)),
            "the input %s and the weights %s differ in their channels", SHAPE_TEXT(x),
            SHAPE_TEXT(weights));
    x = interleave_zeros(tensor_factor(x), sliding.strides);
    transpose_sliding(builder, &sliding);
    for (int axis = 2; axis < RANK(weights); axis++)
        weights = tensor_flip(weights, axis);
    weights = tensor_move_axis(split_groups(weights, 0, attribute_integer(builder, "group")), 2, 1);
    builder->out[0] = add_bias(convolve(&sliding, x, weights), builder->in[2]);
}
