#include "daemon/graph/operators/sliding.h"

#include <math.h>
#include <string.h>

#define LEAST_SEPARATED_TAPS 36
#define BLOCK_TAPS 16
#define RUN_LANES 8

/* With every size under 2^31, no product of two overflows. */
static struct shape checked(struct builder *builder, const char *name, struct shape list,
                            int least) {
    for (int i = 0; i < list.rank; i++)
        REQUIRE(builder, !IS_LESS(list.dims[i], least) && !IS_LESS(INT32_MAX, list.dims[i]),
                "'%s' is %s, but each entry must be from %d to 2^31 - 1", name,
                shape_text(builder->arena, list), least);
    return list;
}

static struct shape read_sizes(struct builder *builder, const char *name, int count, int least) {
    return checked(builder, name, attribute_tuple(builder, name, shape_filled(count, least)),
                   least);
}

static enum auto_pad read_auto_pad(const struct builder *builder) {
    return attribute_is_given(builder, "auto_pad") ? attribute_integer(builder, "auto_pad")
                                                   : AUTO_PAD_NOTSET;
}

struct sliding sliding_read(struct tensor x, struct shape taps) {
    struct builder *builder = x.node->builder;
    int rank = RANK(x) - 2;
    struct sliding sliding = {.rank = rank, .lengths = shape_part(tensor_shape(x), 2, RANK(x))};
    sliding.taps = checked(builder, "kernel_shape", taps, 1);
    sliding.strides = read_sizes(builder, "strides", rank, 1);
    sliding.dilations = read_sizes(builder, "dilations", rank, 1);
    struct shape pads = read_sizes(builder, "pads", 2 * rank, 0);
    REQUIRE(builder,
            read_auto_pad(builder) == AUTO_PAD_NOTSET ||
                shape_equal(pads, shape_filled(2 * rank, 0)),
            "'pads' and 'auto_pad' cannot both be set");
    sliding.before = shape_part(pads, 0, rank);
    sliding.after = shape_part(pads, rank, 2 * rank);
    sliding.steps = shape_filled(rank, 0);
    return sliding;
}

struct size sliding_span(const struct sliding *sliding, int axis) {
    return PLUS(TIMES(MINUS(sliding->taps.dims[axis], 1), sliding->dilations.dims[axis]), 1);
}

struct size sliding_reach(const struct sliding *sliding, int axis) {
    return PLUS(TIMES(MINUS(sliding->steps.dims[axis], 1), sliding->strides.dims[axis]),
                sliding_span(sliding, axis));
}

struct sliding sliding_fit(struct tensor x, struct shape taps, bool ceil_mode) {
    struct builder *builder = x.node->builder;
    struct sliding sliding = sliding_read(x, taps);
    enum auto_pad mode = read_auto_pad(builder);
    for (int i = 0; i < sliding.rank; i++) {
        struct size length = sliding.lengths.dims[i], stride = sliding.strides.dims[i];
        struct size span = sliding_span(&sliding, i), *steps = &sliding.steps.dims[i];
        if (mode == AUTO_PAD_SAME_UPPER || mode == AUTO_PAD_SAME_LOWER) {
            *steps = OVER_UP(length, stride);
            struct size padding = GREATER(MINUS(sliding_reach(&sliding, i), length), 0);
            sliding.before.dims[i] = OVER(PLUS(padding, mode == AUTO_PAD_SAME_LOWER), 2);
            sliding.after.dims[i] = MINUS(padding, sliding.before.dims[i]);
            continue;
        }
        struct size end = PLUS(sliding.before.dims[i], length);
        struct size room = MINUS(PLUS(end, sliding.after.dims[i]), span);
        struct size last = ceil_mode ? OVER_UP(room, stride) : OVER(room, stride);
        REQUIRE(builder, !IS_LESS(last, 0), "a window of %" PRId64 " does not fit axis %d of %s",
                span.at_hand, i + 2, SHAPE_TEXT(x));
        bool starts_outside = ceil_mode && !IS_LESS(TIMES(last, stride), end);
        *steps = PLUS(last, !starts_outside);
    }
    return sliding;
}

struct tensor sliding_unfold(const struct sliding *sliding, struct tensor x, double fill) {
    struct builder *builder = x.node->builder;
    struct shape before = shape_join(SHAPE(0, 0), sliding->before), after = before;
    for (int i = 0; i < sliding->rank; i++) {
        struct size excess =
            MINUS(sliding_reach(sliding, i), PLUS(before.dims[2 + i], DIM(x, 2 + i)));
        /* Where the excess differs between jobs, the padding that was asked for is most often
         * enough. */
        struct size asked = sliding->after.dims[i];
        bool asked_will_do = excess.formula && CAN_ASSUME_AT_MOST(excess, asked);
        after.dims[2 + i] = asked_will_do ? asked : GREATER(excess, 0);
    }
    x = tensor_pad(x, before, after, PAD_CONSTANT, tensor_number(builder, tensor_dtype(x), fill));

    for (int i = 0; i < sliding->rank; i++) {
        int step_axis = 2 + i, tap_axis = (int)x.layout.shape.rank++;
        x.layout.strides[tap_axis] = x.layout.strides[step_axis];
        x = tensor_slice(x, step_axis, SIZE(0), sliding->steps.dims[i],
                         size_pin(sliding->strides.dims[i]));
        x = tensor_slice(x, tap_axis, SIZE(0), sliding->taps.dims[i],
                         size_pin(sliding->dilations.dims[i]));
    }
    builder_count(builder, tensor_shape(x));
    return x;
}

/* The slowest spatial axis, as a place in `order`, if neighbouring windows along it overlap. */
static int find_slide(const struct sliding *sliding, struct axes order) {
    for (int place = 0; place < order.count; place++) {
        int axis = order.axis[place] - 2;
        if (axis >= 0)
            return !SURELY_AT_MOST(sliding_span(sliding, axis), sliding->strides.dims[axis]) ? place
                                                                                             : -1;
    }
    return -1;
}

/* How many axes of taps are looped over, outside the results. Where large windows overlap, vectors
 * are best laid across the results, and only the last axis is unrolled. */
static int count_looped_axes(const struct sliding *sliding) {
    struct size taps = shape_count(sliding->taps), last = sliding->taps.dims[sliding->rank - 1];
    if (SURELY_AT_MOST(taps, MAX_TAPS) || size_estimate(shape_count(sliding->steps)) <
                                              size_estimate(shape_count(sliding->lengths)) / 16)
        return 0;
    return sliding->rank - SURELY_AT_MOST(last, MAX_TAPS / 2);
}

static bool is_worth_separating(const struct sliding *sliding) {
    int64_t taps = size_estimate(shape_count(sliding->taps));
    return taps >= LEAST_SEPARATED_TAPS && size_estimate(sliding->taps.dims[0]) < taps &&
           size_estimate(sliding->taps.dims[0]) > 1 &&
           (double)size_estimate(shape_count(sliding->steps)) * (double)taps >=
               8 * (double)size_estimate(shape_count(sliding->lengths));
}

/* The window stands still along this axis, which has so many elements. */
static void hold_still(struct sliding *sliding, int axis, struct size length) {
    sliding->lengths.dims[axis] = sliding->steps.dims[axis] = length;
    sliding->taps.dims[axis] = sliding->strides.dims[axis] = sliding->dilations.dims[axis] =
        SIZE(1);
    sliding->before.dims[axis] = sliding->after.dims[axis] = SIZE(0);
}

/* A pool over a box is one along its first axis, and then one along the others. */
static struct tensor reduce_separately(const struct sliding *sliding, struct tensor x,
                                       enum scalar scalar) {
    struct sliding first = *sliding, others = *sliding;
    for (int axis = 1; axis < sliding->rank; axis++)
        hold_still(&first, axis, sliding->lengths.dims[axis]);
    hold_still(&others, 0, sliding->steps.dims[0]);
    return sliding_reduce(&others, sliding_reduce(&first, x, scalar, NULL), scalar, NULL);
}

/* Terms to combine: [result..., tap...], with the results in the order that they have in memory. */
struct terms {
    struct tensor elements, weights; /* the latter may have no node */
    enum scalar scalar;
    int rank, slide;
    bool runs; /* results along the last axis share their taps */
};

/* The first `looped` axes of taps are a loop, and the others a window. */
static struct tensor combine_terms(struct terms terms, int looped) {
    struct axes nesting = axes_in_order(RANK(terms.elements));
    for (int i = 0; i < looped + terms.rank; i++)
        nesting.axis[i] = i < looped ? terms.rank + i : i - looped;
    struct tensor x = tensor_permute(terms.elements, nesting);
    x = tensor_of(tensor_settle(x), tensor_shape(x));
    if (terms.weights.node)
        x = APPLY(MULTIPLY, x, tensor_permute(terms.weights, nesting));
    x = (terms.runs ? tensor_running_window : tensor_window)(
        x, terms.scalar, RANK(x) - terms.rank - looped, looped ? -1 : terms.slide);
    return tensor_reshape(tensor_reduce(x, terms.scalar, AXES_BETWEEN(0, looped)),
                          shape_part(tensor_shape(x), looped, RANK(x)));
}

/* Along the last axis: so many blocks from `first` on, which are an axis of their own. */
static struct tensor take_blocks(struct tensor x, int64_t first, int64_t blocks, int64_t length) {
    int last = RANK(x) - 1;
    if (!x.node)
        return x;
    x = tensor_slice(x, last, SIZE(first), SIZE(blocks * length), 1);
    return tensor_reshape(x,
                          shape_join(shape_part(tensor_shape(x), 0, last), SHAPE(blocks, length)));
}

static struct tensor combine_blocks(struct terms terms, int64_t first, int64_t blocks,
                                    int64_t length) {
    terms.elements = take_blocks(terms.elements, first, blocks, length);
    terms.weights = take_blocks(terms.weights, first, blocks, length);
    return combine_terms(terms, RANK(terms.elements) - terms.rank - 1);
}

/* A line of taps that is too long to unroll is a loop over blocks, and a shorter one at its end. */
static struct tensor combine_long_lines(struct terms terms, int64_t taps) {
    int64_t rest = taps % BLOCK_TAPS;
    struct tensor y = combine_blocks(terms, 0, taps / BLOCK_TAPS, BLOCK_TAPS);
    if (rest == 0)
        return y;
    return tensor_apply(terms.scalar,
                        (struct tensor[]){y, combine_blocks(terms, taps - rest, 1, rest)});
}

/* `windows` has the shape of the terms, with the input's order of axes. */
static struct tensor spread_weights(struct tensor weights, struct tensor windows, int rank,
                                    bool channels_last) {
    struct shape taps = shape_part(tensor_shape(windows), rank, RANK(windows));
    weights = tensor_reshape(weights, SHAPE(DIM(windows, 1), shape_count(taps)));
    if (channels_last)
        weights = tensor_repack(weights, AXES(1, 0));
    struct shape shape = shape_join(shape_filled(rank, 1), taps);
    shape.dims[1] = DIM(windows, 1);
    return tensor_reshape(weights, shape);
}

/* Rows of whole vectors share their loads, which with many taps is worth a copy of the result. */
static struct tensor reduce_whole_runs(struct sliding sliding, struct tensor x, enum scalar scalar,
                                       const struct tensor *weights) {
    struct size *steps = &sliding.steps.dims[sliding.rank - 1], wanted = *steps;
    *steps = TIMES(OVER_UP(wanted, RUN_LANES), RUN_LANES);
    struct tensor y = tensor_store(sliding_reduce(&sliding, x, scalar, weights));
    return tensor_slice(y, RANK(y) - 1, SIZE(0), wanted, 1);
}

struct tensor sliding_reduce(const struct sliding *sliding, struct tensor x, enum scalar scalar,
                             const struct tensor *weights) {
    if (!weights && is_worth_separating(sliding))
        return reduce_separately(sliding, x, scalar);
    int rank = RANK(x), last = sliding->rank - 1;
    struct axes order = tensor_leading_order(&x, 1);
    struct size line = sliding->taps.dims[last];
    bool runs = x.node->builder->packs_channels && order.axis[rank - 1] == rank - 1 &&
                !line.formula && SAME(sliding->dilations.dims[last], 1) &&
                !SURELY_AT_MOST(line, sliding->strides.dims[last]) &&
                size_estimate(sliding->steps.dims[last]) >= RUN_LANES;
    if (runs && line.at_hand >= BLOCK_TAPS / 2 &&
        !SURELY_DIVIDES(RUN_LANES, sliding->steps.dims[last]))
        return reduce_whole_runs(*sliding, x, scalar, weights);

    struct axes nesting = axes_in_order(rank + sliding->rank);
    memcpy(nesting.axis, order.axis, (size_t)rank * sizeof *order.axis);
    struct tensor windows = sliding_unfold(sliding, x, scalar == SCALAR_MAX ? -INFINITY : 0);
    struct terms terms = {.elements = tensor_permute(windows, nesting),
                          .scalar = scalar,
                          .rank = rank,
                          .slide = find_slide(sliding, order),
                          .runs = runs};
    if (weights)
        terms.weights = tensor_permute(
            spread_weights(*weights, windows, rank, order.axis[rank - 1] == 1), nesting);
    int looped = count_looped_axes(sliding);
    bool is_long = terms.runs && looped == sliding->rank;
    return tensor_unpermute(
        is_long ? combine_long_lines(terms, line.at_hand) : combine_terms(terms, looped), order);
}

struct tensor sliding_along(struct tensor x, int axis, struct size count, int64_t taps,
                            int64_t dilation) {
    int tap_axis = (int)x.layout.shape.rank++;
    x.layout.strides[tap_axis] = x.layout.strides[axis];
    x = tensor_slice(tensor_slice(x, axis, SIZE(0), count, 1), tap_axis, SIZE(0), SIZE(taps),
                     dilation);
    builder_count(x.node->builder, tensor_shape(x));
    return x;
}
