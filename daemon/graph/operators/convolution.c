/* A convolution is a matrix product: a row for each window, with channels as its fastest axis,
 * times the filters. Its result thus has channels last in memory, and is handed on as a transposed
 * view. Where each filter reads one channel there is no product worth tiling, only a window. */
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/operators/winograd.h"

#define MANY_FILTERS 256
#define TINY_GROUP 4 /* channels, or filters */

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

static bool is_window(struct tensor filters) {
    return SAME(DIM(filters, 2), 1) && (!SAME(DIM(filters, 0), 1) || SAME(DIM(filters, 1), 1));
}

/* Whether each line of a window is whole vectors in memory, as in the patches of a picture. */
static bool has_whole_lines(const struct sliding *sliding, struct tensor x) {
    int last = sliding->rank - 1;
    return SAME(x.layout.strides[2 + last], 1) && SAME(sliding->dilations.dims[last], 1) &&
           SURELY_DIVIDES(4, sliding->taps.dims[last]) &&
           SURELY_DIVIDES(4, sliding->strides.dims[last]);
}

/* NULL unless the input has its channels last, and its windows are more than its own rows. */
static const struct unfolding *describe_windows(const struct sliding *sliding, struct tensor x,
                                                struct size channels) {
    struct layout pixels = tensor_move_axis(x, 1, RANK(x) - 1).layout;
    struct shape ones = shape_filled(sliding->rank, 1);
    bool is_pointwise = shape_same(sliding->taps, ones) && shape_same(sliding->strides, ones) &&
                        shape_same(sliding->steps, sliding->lengths);
    struct size count = TIMES(DIM(x, 0), shape_count(sliding->lengths));
    if (is_pointwise || has_whole_lines(sliding, x) || SAME(tensor_count(x), 0) ||
        !layout_reshape(&pixels, SHAPE(count, DIM(x, 1))) || !SAME(pixels.strides[1], 1) ||
        !SURELY_AT_MOST(DIM(x, 1), pixels.strides[0]))
        return NULL;
    struct unfolding windows = {.source = x.node,
                                .offset = pixels.offset,
                                .pitch = pixels.strides[0],
                                .samples = DIM(x, 0),
                                .channels = channels,
                                .lengths = sliding->lengths,
                                .taps = sliding->taps,
                                .strides = sliding->strides,
                                .dilations = sliding->dilations,
                                .before = sliding->before,
                                .steps = sliding->steps};
    return INTERN(x.node->builder, windows);
}

/* On a GPU they would leave most of any tile empty, and be fetched in crumbs. */
static bool has_tiny_groups(const struct sliding *sliding, struct tensor x, struct tensor filters) {
    struct size terms = TIMES(shape_count(sliding->taps), DIM(filters, 2));
    return x.node->builder->packs_channels && dtype_is_float(tensor_dtype(x)) &&
           SAME(x.layout.strides[1], 1) && SURELY_AT_MOST(TINY_GROUP, DIM(filters, 0)) &&
           SURELY_AT_MOST(DIM(filters, 1), TINY_GROUP) &&
           SURELY_AT_MOST(DIM(filters, 2), TINY_GROUP) && SURELY_AT_MOST(terms, MAX_TAPS);
}

/* As one window, whose terms are [sample, step..., group, filter, tap..., channel]. */
static struct tensor convolve_directly(const struct sliding *sliding, struct tensor x,
                                       struct tensor filters) {
    int rank = sliding->rank, last = 2 * rank + 2;
    struct size groups = DIM(filters, 0), n = DIM(filters, 1), channels = DIM(filters, 2);
    struct tensor windows = split_groups(sliding_unfold(sliding, x, 0), 1, size_pin(groups));
    windows = tensor_move_axis(tensor_move_axis(windows, 2, last), 1, rank + 1);
    struct shape shape = shape_insert(tensor_shape(windows), rank + 2, n);
    windows = tensor_reshape(windows, shape_insert(tensor_shape(windows), rank + 2, SIZE(1)));
    windows = tensor_of(tensor_settle(tensor_expand(windows, shape)), shape);

    filters =
        tensor_reshape(filters, SHAPE(TIMES(groups, n), channels, shape_count(sliding->taps)));
    filters = tensor_move_axis(tensor_repack(filters, AXES(2, 1, 0)), 1, 2);
    filters = tensor_reshape(filters, shape_part(shape, rank + 1, (int)shape.rank));
    struct tensor y = tensor_window(APPLY(MULTIPLY, windows, filters), SCALAR_ADD, rank + 1, 1);
    y = tensor_reshape(y, shape_join(shape_part(shape, 0, rank + 1), SHAPE(TIMES(groups, n))));
    return tensor_move_axis(y, rank + 1, 1);
}

/* `filters` is [group, filter, channel, tap...]. */
static struct tensor convolve(const struct sliding *sliding, struct tensor x,
                              struct tensor filters) {
    int64_t groups = size_pin(DIM(filters, 0));
    struct size n = DIM(filters, 1), channels = DIM(filters, 2);
    if (is_window(filters))
        return sliding_reduce(sliding, tensor_repeat(x, 1, n), SCALAR_ADD, &filters);
    if (has_tiny_groups(sliding, x, filters))
        return convolve_directly(sliding, x, filters);

    struct shape places = shape_join(SHAPE(DIM(x, 0)), sliding->steps);
    struct tensor windows = split_groups(sliding_unfold(sliding, tensor_factor(x), 0), 1, groups);
    struct size m = shape_count(places), k = TIMES(shape_count(sliding->taps), channels);
    int channel_place = has_whole_lines(sliding, x) ? 0 : sliding->rank; /* among the taps */
    windows =
        tensor_move_axis(tensor_move_axis(windows, 1, 0), 2, 2 + sliding->rank + channel_place);
    windows = tensor_reshape(windows, SHAPE(groups, m, k));
    filters = tensor_move_axis(tensor_factor(filters), 2, 2 + channel_place);
    filters = tensor_reshape(tensor_move_axis(filters, 1, RANK(filters) - 1), SHAPE(groups, k, n));

    struct tensor y = tensor_contract_windows(
        windows, filters, describe_windows(sliding, tensor_factor(x), channels));
    y = tensor_reshape(y, shape_join(places, SHAPE(TIMES(groups, n))));
    return tensor_move_axis(y, RANK(y) - 1, 1);
}

static struct tensor add_bias(struct tensor y, struct tensor bias) {
    if (!bias.node)
        return y;
    return APPLY(ADD, y, tensor_along(operand_vector(bias, "the bias", DIM(y, 1)), 1, RANK(y)));
}

/* Of a tensor whose axis 2 has the channels of one group. */
static struct tensor pad_channels(struct tensor x, struct size channels) {
    struct shape none = shape_filled(RANK(x), 0), after = none;
    after.dims[2] = MINUS(channels, DIM(x, 2));
    return tensor_pad(x, none, after, PAD_CONSTANT,
                      tensor_number(x.node->builder, tensor_dtype(x), 0));
}

/* Windows that overlap read each element many times, and so do many filters. It then pays to copy
 * the input first to a form that moves in vectors: channels last, and each group's filled up with
 * zeros. A vector never spans two taps. */
static void pack_channels(const struct sliding *sliding, struct tensor *x, struct tensor *filters) {
    struct size given = DIM(*filters, 2), groups = DIM(*filters, 0);
    int64_t taps = size_estimate(shape_count(sliding->taps));
    int lanes = SURELY_AT_MOST(given, 4) && taps % 2 == 1 ? 4 : 8;
    struct size channels = TIMES(OVER_UP(given, lanes), lanes);
    bool is_whole = SAME(channels, given);
    bool overlap = (double)taps * (double)size_estimate(shape_count(sliding->steps)) >
                   2 * (double)size_estimate(shape_count(sliding->lengths));
    bool pays = overlap || (is_whole && size_estimate(DIM(*filters, 1)) >= MANY_FILTERS);
    struct tensor factor = tensor_factor(*x);
    if (!x->node->builder->packs_channels || !dtype_is_half(tensor_dtype(factor)) || !pays ||
        SAME(given, 1) || SAME(tensor_count(*x), 0) || (is_whole && SAME(x->layout.strides[1], 1)))
        return;

    int last = RANK(*x);
    factor = pad_channels(split_groups(factor, 1, size_pin(groups)), channels);
    factor = tensor_store(tensor_move_axis(tensor_move_axis(factor, 2, last), 1, last - 1));
    struct shape places = shape_part(tensor_shape(factor), 0, last - 1);
    factor = tensor_reshape(factor, shape_join(places, SHAPE(TIMES(groups, channels))));
    *x = tensor_move_axis(factor, last - 1, 1);
    *filters = pad_channels(tensor_factor(*filters), channels);
}

static struct sliding fit_weights(struct tensor x, struct tensor weights) {
    struct builder *builder = x.node->builder;
    struct sliding sliding = sliding_fit(x, read_taps(builder, x, weights), false);
    int64_t groups = attribute_integer(builder, "group");
    REQUIRE(builder, IS_EQUAL(DIM(x, 1), TIMES(DIM(weights, 1), groups)),
            "the input %s has %" PRId64 " channels in a group, but the weights %s expect %" PRId64,
            SHAPE_TEXT(x), DIM(x, 1).at_hand / groups, SHAPE_TEXT(weights),
            DIM(weights, 1).at_hand);
    return sliding;
}

void lower_convolution(struct builder *builder) {
    struct tensor x = builder->in[0], weights = builder->in[1];
    struct sliding sliding = fit_weights(x, weights);
    weights = split_groups(weights, 0, attribute_integer(builder, "group"));
    pack_channels(&sliding, &x, &weights);
    struct tensor y = winograd_pays(&sliding, x, weights) ? winograd_convolve(&sliding, x, weights)
                                                          : convolve(&sliding, x, weights);
    builder->out[0] = add_bias(y, builder->in[2]);
}

/* A matrix step can pad only with zeros, so the padding is stored, with the channels last. */
struct tensor convolution_of_bytes(struct tensor x, struct tensor fill, struct tensor weights) {
    struct sliding sliding = fit_weights(x, weights);
    x = tensor_pad(x, shape_join(SHAPE(0, 0), sliding.before),
                   shape_join(SHAPE(0, 0), sliding.after), PAD_CONSTANT, fill);
    sliding.lengths = shape_part(tensor_shape(x), 2, RANK(x));
    sliding.before = sliding.after = shape_filled(sliding.rank, 0);
    weights = split_groups(weights, 0, attribute_integer(x.node->builder, "group"));
    if (is_window(weights))
        return convolve(&sliding, tensor_cast(x, GPUFUSE_I32), tensor_cast(weights, GPUFUSE_I32));
    if (!SAME(tensor_count(x), 0))
        x = tensor_store_along(x, 1);
    return convolve(&sliding, x, weights);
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

/* Sets `steps` to the size of the result, and `before` to how much is cut from its start. */
static void fit_transposed(struct builder *builder, struct sliding *sliding) {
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
        sliding->before.dims[i] = cut;
        sliding->steps.dims[i] = size;
    }
}

/* Of a transposed convolution with stride s, results s * q + r have phase r. They come of taps r,
 * r + s and so on alone, so a phase is a plain convolution, and phases with equally many taps are
 * more filters of the same one. */
struct phasing {
    struct sliding whole;
    struct tensor x, bias;
    bool channels_last;
};

/* `filters` is [group, phase..., filter, channel, tap...]. Gives [batch, group, phase...,
 * filter, step...]. */
static struct tensor convolve_phases(const struct phasing *phasing, struct tensor filters) {
    struct builder *builder = filters.node->builder;
    struct sliding sliding = phasing->whole;
    int rank = sliding.rank;
    struct shape results = shape_part(tensor_shape(filters), 0, rank + 2);
    sliding.taps = shape_part(tensor_shape(filters), rank + 3, RANK(filters));
    for (int i = 0; i < rank; i++) {
        struct size stride = sliding.strides.dims[i], cut = sliding.before.dims[i];
        sliding.steps.dims[i] = OVER_UP(PLUS(MODULO(cut, stride), sliding.steps.dims[i]), stride);
        sliding.before.dims[i] = MINUS(sliding_span(&sliding, i), PLUS(OVER(cut, stride), 1));
        sliding.strides.dims[i] = SIZE(1);
    }
    struct shape shape = shape_join(shape_join(SHAPE(DIM(phasing->x, 0)), results), sliding.steps);
    struct tensor y = tensor_expand(tensor_number(builder, result_dtype(builder), 0), shape);
    if (!SAME(shape_count(sliding.taps), 0)) {
        struct shape each = SHAPE(results.dims[0], shape_count(shape_part(results, 1, rank + 2)),
                                  DIM(filters, rank + 2));
        filters = tensor_reshape(filters, shape_join(each, sliding.taps));
        y = tensor_reshape(convolve(&sliding, phasing->x, filters), shape);
    }
    if (phasing->bias.node) {
        struct shape along = shape_filled(RANK(y), 1);
        along.dims[1] = results.dims[0];
        along.dims[rank + 2] = results.dims[rank + 1];
        y = APPLY(ADD, y, tensor_reshape(phasing->bias, along));
    }
    return tensor_keep(y, result_dtype(builder));
}

/* Along `axis`: so many phases from `first` on, with so many taps each, the last tap first. */
static struct tensor take_phases(struct tensor filters, const struct sliding *whole, int axis,
                                 int64_t first, int64_t phases, int64_t taps) {
    int tap_axis = whole->rank + 3 + axis;
    filters.layout.strides[1 + axis] = filters.layout.strides[tap_axis];
    DIM(filters, 1 + axis) = SIZE(phases);
    int64_t stride = size_pin(whole->strides.dims[axis]);
    return tensor_slice(filters, tap_axis, SIZE(first + (taps - 1) * stride), SIZE(taps), -stride);
}

/* If a stride does not divide the taps, the first phases have one more. */
static struct tensor split_phases(const struct phasing *phasing, struct tensor filters, int axis) {
    const struct sliding *whole = &phasing->whole;
    if (axis == whole->rank)
        return convolve_phases(phasing, filters);
    int64_t stride = size_pin(whole->strides.dims[axis]), taps = size_pin(whole->taps.dims[axis]);
    int64_t longer = taps % stride;
    struct tensor parts[2];
    parts[1] = split_phases(
        phasing, take_phases(filters, whole, axis, longer, stride - longer, taps / stride),
        axis + 1);
    if (longer == 0)
        return parts[1];
    parts[0] = split_phases(
        phasing, take_phases(filters, whole, axis, 0, longer, taps / stride + 1), axis + 1);
    return tensor_concat(parts, 2, 2 + axis);
}

/* From [batch, group, phase..., filter, step...]. */
static struct tensor merge_phases(const struct phasing *phasing, struct tensor y) {
    const struct sliding *whole = &phasing->whole;
    int rank = whole->rank, channel = phasing->channels_last ? rank + 1 : 1;
    struct axes order = AXES(0);
    struct shape shape = SHAPE(DIM(y, 0));
    for (int place = 1, axis = 0; place < rank + 2; place++) {
        int outer = place == channel ? 1 : rank + 3 + axis;
        int inner = place == channel ? rank + 2 : 2 + axis++;
        order.axis[order.count++] = outer;
        order.axis[order.count++] = inner;
        shape = shape_join(shape, SHAPE(TIMES(DIM(y, outer), DIM(y, inner))));
    }
    y = tensor_move_axis(tensor_reshape(tensor_permute(y, order), shape), channel, 1);
    for (int i = 0; i < rank; i++)
        y = tensor_slice(y, 2 + i, MODULO(whole->before.dims[i], whole->strides.dims[i]),
                         whole->steps.dims[i], 1);
    return y;
}

/* The phases of dilated taps are irregular, so there the stride becomes zeros in the input. */
static struct tensor spread_dilated_axes(struct sliding *sliding, struct tensor x) {
    struct shape spacing = shape_filled(sliding->rank, 1);
    for (int i = 0; i < sliding->rank; i++) {
        if (!IS_EQUAL(sliding->dilations.dims[i], 1)) {
            spacing.dims[i] = sliding->strides.dims[i];
            sliding->strides.dims[i] = SIZE(1);
        }
    }
    return SAME(shape_count(spacing), 1) ? x : interleave_zeros(tensor_factor(x), spacing);
}

void lower_transposed_convolution(struct builder *builder) {
    struct tensor x = builder->in[0], weights = builder->in[1], bias = builder->in[2];
    struct sliding sliding = sliding_read(x, read_taps(builder, x, weights));
    REQUIRE(builder, IS_EQUAL(DIM(x, 1), DIM(weights, 0)),
            "the input %s and the weights %s differ in their channels", SHAPE_TEXT(x),
            SHAPE_TEXT(weights));
    fit_transposed(builder, &sliding);
    int64_t groups = attribute_integer(builder, "group");
    if (bias.node)
        bias = operand_vector(bias, "the bias", TIMES(DIM(weights, 1), groups));
    struct tensor filters = tensor_move_axis(split_groups(weights, 0, groups), 2, 1);
    pack_channels(&sliding, &x, &filters);
    x = spread_dilated_axes(&sliding, x);

    struct phasing phasing = {.whole = sliding,
                              .x = x,
                              .bias = bias,
                              .channels_last = !is_window(filters) || SAME(x.layout.strides[1], 1)};
    struct shape shape = shape_join(SHAPE(groups), shape_filled(sliding.rank, 1));
    shape = shape_join(shape, shape_part(tensor_shape(filters), 1, RANK(filters)));
    builder->out[0] =
        merge_phases(&phasing, split_phases(&phasing, tensor_reshape(filters, shape), 0));
}
