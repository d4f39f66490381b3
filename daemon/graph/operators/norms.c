/* The normalisations. Variances are taken about the mean, so a large offset costs no accuracy. */
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/operators/sliding.h"

#define VARIANCE "d = a - mean(a); mean(d * d)"
#define INVERSE_DEVIATION "d = a - mean(a); 1 / sqrt(mean(d * d) + epsilon)"
#define STANDARDISED "d = a - mean(a); d * (1 / sqrt(mean(d * d) + epsilon))"
#define MANY_ELEMENTS (1 << 18) /* enough to pay for two more launches */

/* Scales and biases may be broadcast to `x`, but never the other way. */
static struct tensor fitted(struct tensor parameter, struct tensor x) {
    return tensor_expand(operand_like(parameter, x), tensor_shape(x));
}

static struct tensor per_channel(struct tensor parameter, const char *what, struct tensor x) {
    return tensor_along(operand_like(operand_vector(parameter, what, DIM(x, 1)), x), 1, RANK(x));
}

void lower_layer_norm(struct builder *builder) {
    struct tensor x = builder->in[0], bias = builder->in[2];
    axis_set axes = AXES_BETWEEN(attribute_axis(builder, RANK(x)), RANK(x));
    struct tensor y = APPLY(MULTIPLY, FORMULA(axes, STANDARDISED, x), fitted(builder->in[1], x));
    builder->out[0] = bias.node ? APPLY(ADD, y, fitted(bias, x)) : y;
    if (result_is_wanted(builder, 1))
        builder->out[1] = tensor_cast(tensor_mean(x, axes), GPUFUSE_F32);
    if (result_is_wanted(builder, 2))
        builder->out[2] = tensor_cast(FORMULA(axes, INVERSE_DEVIATION, x), GPUFUSE_F32);
}

void lower_rms_norm(struct builder *builder) {
    struct tensor x = builder->in[0], scale = builder->in[1];
    REQUIRE(builder, dtype_is_float(tensor_dtype(scale)), "the scale must have a floating type");
    axis_set axes = AXES_BETWEEN(attribute_axis(builder, RANK(x)), RANK(x));
    x = operand_like(FORMULA(axes, "a * (1 / sqrt(mean(a * a) + epsilon))", x), scale);
    builder->out[0] = APPLY(MULTIPLY, x, fitted(scale, x));
}

/* As [sample, group, channel, place], if its channels lie last, even where an exporter has joined
 * those two last axes. Otherwise it has no node. */
static struct tensor with_channels_last(struct tensor x, struct size groups) {
    struct size samples = DIM(x, 0);
    if (x.node->primitive == NODE_VIEW && layout_is_identity(&x.layout, x.node->count))
        x = (struct tensor){x.node->operands[0], *x.node->layout};
    struct layout layout = layout_collapse(&x.layout);
    int last = (int)layout.shape.rank - 1;
    if (last < 1 || !SAME(layout.strides[last - 1], 1) ||
        !SURELY_DIVIDES(groups, layout.shape.dims[last - 1]) ||
        !SAME(shape_count(shape_part(layout.shape, 0, last - 1)), samples))
        return (struct tensor){0};
    struct size channels = OVER(layout.shape.dims[last - 1], groups);
    return tensor_reshape(x, SHAPE(samples, groups, channels, layout.shape.dims[last]));
}

/* A group would be read in short pieces, so its moments are made from those of its channels. */
static struct tensor standardise_by_channels(struct tensor x) {
    struct tensor means = tensor_mean(x, 1U << 3), variances = FORMULA(1U << 3, VARIANCE, x);
    struct tensor mean = tensor_mean(means, 1U << 2);
    struct tensor inverse =
        FORMULA(1U << 2, "d = a - c; 1 / sqrt(mean(b + d * d) + epsilon)", means, variances, mean);
    return POINTWISE("(a - b) * c", x, mean, inverse);
}

static struct tensor standardise_groups(struct tensor x, struct size groups) {
    struct tensor pixels = size_estimate(tensor_count(x)) >= MANY_ELEMENTS
                               ? with_channels_last(x, groups)
                               : (struct tensor){0};
    if (pixels.node && !SAME(DIM(pixels, 2), 1))
        return standardise_by_channels(pixels);
    struct shape grouped = shape_insert(tensor_shape(x), 1, groups);
    grouped.dims[2] = OVER(grouped.dims[2], groups);
    return FORMULA(AXES_BETWEEN(2, grouped.rank), STANDARDISED, tensor_reshape(x, grouped));
}

static void normalise_groups(struct builder *builder, struct size groups) {
    struct tensor x = builder->in[0], y = standardise_groups(x, groups);
    struct tensor scale = per_channel(builder->in[1], "the scale", x);
    struct tensor bias = per_channel(builder->in[2], "the bias", x);
    builder->out[0] = POINTWISE("a * b + c", tensor_reshape(y, tensor_shape(x)), scale, bias);
}

void lower_instance_norm(struct builder *builder) {
    operand_require_rank(builder->in[0], "the input", 2, GPUFUSE_MAX_RANK);
    normalise_groups(builder, GREATER(DIM(builder->in[0], 1), 1));
}

void lower_group_norm(struct builder *builder) {
    struct tensor x = builder->in[0];
    int64_t groups = attribute_integer(builder, "num_groups");
    operand_require_rank(x, "the input", 2, GPUFUSE_MAX_RANK);
    REQUIRE(builder, groups > 0 && IS_MULTIPLE(DIM(x, 1), groups),
            "the channels of %s do not make %" PRId64 " equal groups", SHAPE_TEXT(x), groups);
    normalise_groups(builder, SIZE(groups));
}

static struct tensor running_average(struct tensor old, struct tensor current) {
    current = operand_like(tensor_reshape(current, tensor_shape(old)), old);
    return POINTWISE("a * momentum + b * (1 - momentum)", old, current);
}

void lower_batch_norm(struct builder *builder) {
    struct tensor x = builder->in[0];
    operand_require_rank(x, "the input", 1, GPUFUSE_MAX_RANK);
    REQUIRE(builder, dtype_is_float(tensor_dtype(builder->in[3])),
            "the mean and the variance must have a floating type");
    if (RANK(x) == 1)
        x = tensor_reshape(x, SHAPE(DIM(x, 0), 1));
    struct tensor scale = per_channel(builder->in[1], "the scale", x);
    struct tensor bias = per_channel(builder->in[2], "the bias", x);
    struct tensor mean = per_channel(builder->in[3], "the mean", x);
    struct tensor variance = per_channel(builder->in[4], "the variance", x);

    if (attribute_integer(builder, "training_mode")) {
        axis_set axes = AXES_BETWEEN(0, RANK(x)) & ~(1U << 1);
        struct tensor y = POINTWISE("a * b + c", FORMULA(axes, STANDARDISED, x), scale, bias);
        builder->out[0] = tensor_reshape(y, tensor_shape(builder->in[0]));
        builder->out[1] = running_average(builder->in[3], tensor_mean(x, axes));
        builder->out[2] = running_average(builder->in[4], FORMULA(axes, VARIANCE, x));
        return;
    }
    REQUIRE(builder, !result_is_wanted(builder, 1) && !result_is_wanted(builder, 2),
            "running statistics are outputs only in training_mode");
    scale = POINTWISE("a / sqrt(b + epsilon)", scale, variance);
    struct tensor shift = POINTWISE("a - b * c", bias, mean, scale);
    /* After a Conv this joins its kernel. Its weights stay as they are: times the scale, they might
     * be more or less than a half type can hold. */
    builder->out[0] =
        tensor_reshape(POINTWISE("a * b + c", x, scale, shift), tensor_shape(builder->in[0]));
}

void lower_unit_norm(struct builder *builder) {
    struct tensor x = builder->in[0];
    int64_t order = attribute_integer(builder, "p");
    REQUIRE(builder, order == 1 || order == 2, "'p' must be 1 or 2");
    struct tensor norm = FORMULA(1U << attribute_axis(builder, RANK(x)),
                                 order == 1 ? "sum(abs(a))" : "sqrt(sum(a * a))", x);
    builder->out[0] = POINTWISE("where(equal(b, 0), 0, a / b)", x, norm);
}

void lower_mean_variance_norm(struct builder *builder) {
    struct tensor x = builder->in[0];
    axis_set axes = axes_as_set(builder, attribute_list(builder, "axes", SHAPE(0, 2, 3)), RANK(x));
    builder->out[0] = FORMULA(axes ? axes : AXES_BETWEEN(0, RANK(x)),
                              "d = a - mean(a); d / (sqrt(mean(d * d)) + epsilon)", x);
}

void lower_local_response_norm(struct builder *builder) {
    struct tensor x = builder->in[0];
    operand_require_rank(x, "the input", 2, GPUFUSE_MAX_RANK);
    int64_t size = attribute_integer(builder, "size");
    REQUIRE(builder, size > 0 && size <= INT32_MAX, "'size' must be from 1 to 2^31 - 1");
    struct shape before = shape_filled(RANK(x), 0), after = before;
    before.dims[1] = SIZE((size - 1) / 2);
    after.dims[1] = SIZE(size / 2);
    struct tensor near =
        tensor_pad(x, before, after, PAD_CONSTANT, tensor_number(builder, tensor_dtype(x), 0));
    near = tensor_window(POINTWISE("a * a", sliding_along(near, 1, DIM(x, 1), size, 1)), SCALAR_ADD,
                         1, -1);
    builder->out[0] = POINTWISE("a / pow(bias + alpha / c * b, beta)", x, near,
                                tensor_size(builder, dtype_widened(tensor_dtype(x)), SIZE(size)));
}
