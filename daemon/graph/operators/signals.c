/* Fourier transforms, and the windows and filters that go with them. */
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/primitives/fourier.h"

#include <math.h>

static struct size read_size(struct tensor x, const char *what, int least) {
    struct size size = operand_size(operand_scalar(x, what), what, 0);
    REQUIRE(x.node->builder, !IS_LESS(size, least) && !IS_LESS(MAX_ELEMENTS, size),
            "%s is %" PRId64 ", but must be from %d to 2^56", what, size.at_hand, least);
    return size;
}

static void require_pairs(struct tensor x) {
    struct size parts = DIM(x, RANK(x) - 1);
    REQUIRE(x.node->builder, IS_EQUAL(parts, 1) || IS_EQUAL(parts, 2),
            "the last axis of %s must be 1, for reals, or 2, for complex numbers", SHAPE_TEXT(x));
}

/* [rows, any, parts], cut or padded with zeros to `length`. */
static struct tensor fit_rows(struct tensor x, struct size length) {
    return tensor_pad(x, SHAPE(0, 0, 0), SHAPE(0, MINUS(length, DIM(x, 1)), 0), PAD_CONSTANT,
                      tensor_number(x.node->builder, tensor_dtype(x), 0));
}

/* The whole spectrum of a real signal, from its lower half. */
static struct complex_tensor mirror(struct tensor pairs, struct size length) {
    struct builder *builder = pairs.node->builder;
    struct shape shape = SHAPE(DIM(pairs, 0), length);
    struct complex_tensor half = complex_of_pairs(fit_rows(pairs, PLUS(OVER(length, 2), 1)));
    struct tensor place = tensor_coordinate(builder, shape, 1);
    struct tensor opposite = APPLY(SUBTRACT, tensor_size(builder, GPUFUSE_I64, length), place);
    struct tensor source = tensor_expand(APPLY(MIN, place, opposite), shape);
    return (struct complex_tensor){
        .real = tensor_gather(half.real, 1, source, false),
        .imaginary = POINTWISE(
            "where(b, 0, where(c < d, a, -a))", tensor_gather(half.imaginary, 1, source, false),
            POINTWISE("or(equal(a, 0), equal(a, b))", place, opposite), place, opposite)};
}

/* The inverse is the conjugate of the transform of the conjugate, scaled. */
static struct tensor transform_back(struct complex_tensor x) {
    struct builder *builder = x.real.node->builder;
    struct size length = DIM(x.real, 1);
    x.imaginary = APPLY(NEGATE, x.imaginary);
    struct tensor y = tensor_fourier(x, length);
    return POINTWISE("where(b, a, -a) / c", y, tensor_is_real_part(builder),
                     tensor_size(builder, tensor_dtype(y), length));
}

/* Along the last axis but one. */
static struct tensor transform(struct tensor x, struct size length, bool inverse, bool one_sided) {
    struct shape outer = shape_part(tensor_shape(x), 0, RANK(x) - 2);
    struct size kept = one_sided && !inverse ? PLUS(OVER(length, 2), 1) : length;
    struct shape shape = shape_join(outer, SHAPE(kept, one_sided && inverse ? 1 : 2));
    if (IS_EQUAL(tensor_count(x), 0))
        return tensor_expand(tensor_number(x.node->builder, tensor_dtype(x), 0), shape);
    x = tensor_reshape(x, SHAPE(shape_count(outer), DIM(x, RANK(x) - 2), DIM(x, RANK(x) - 1)));
    if (!inverse)
        x = tensor_fourier(complex_of_pairs(fit_rows(x, length)), kept);
    else if (!one_sided)
        x = transform_back(complex_of_pairs(fit_rows(x, length)));
    else
        x = tensor_slice(transform_back(mirror(x, length)), 2, SIZE(0), SIZE(1), 1);
    return tensor_reshape(x, shape);
}

void lower_fourier(struct builder *builder) {
    struct tensor x = builder->in[0], given = builder->in[2];
    operand_require_rank(x, "the signal", 2, GPUFUSE_MAX_RANK);
    require_pairs(x);
    int last = RANK(x) - 2, axis = last;
    if (given.node)
        axis = axis_resolve(
            builder, operand_element(operand_scalar(given, "the axis"), "the axis", 0).integer,
            RANK(x));
    REQUIRE(builder, axis <= last, "the last axis holds the parts of a number, and is no signal");
    bool inverse = attribute_integer(builder, "inverse");
    bool one_sided = attribute_integer(builder, "onesided");
    struct size length = builder->in[1].node    ? read_size(builder->in[1], "the length", 1)
                         : inverse && one_sided ? TIMES(MINUS(DIM(x, axis), 1), 2)
                                                : DIM(x, axis);
    REQUIRE(builder, IS_LESS(0, length), "axis %d of %s is too short to transform", axis,
            SHAPE_TEXT(x));
    x = transform(tensor_move_axis(x, axis, last), length, inverse, one_sided);
    builder->out[0] = tensor_move_axis(x, last, axis);
}

/* The frames are a view in which they overlap. */
void lower_short_fourier(struct builder *builder) {
    struct tensor x = builder->in[0], window = builder->in[2];
    operand_require_rank(x, "the signal", 2, 3);
    if (RANK(x) == 2)
        x = tensor_reshape(x, shape_join(tensor_shape(x), SHAPE(1)));
    require_pairs(x);
    struct size hop = read_size(builder->in[1], "the frame step", 1);
    struct size length = builder->in[3].node ? read_size(builder->in[3], "the frame length", 1)
                         : window.node       ? tensor_count(window)
                                             : DIM(x, 1);
    REQUIRE(builder, IS_LESS(0, length) && !IS_LESS(DIM(x, 1), length),
            "the signal %s has no frame of %" PRId64 " samples", SHAPE_TEXT(x), length.at_hand);
    struct size frames = PLUS(OVER(MINUS(DIM(x, 1), length), hop), 1);
    const struct size *strides = x.layout.strides;
    struct tensor framed = {
        .node = x.node,
        .layout = {.shape = SHAPE(DIM(x, 0), frames, length, DIM(x, 2)),
                   .strides = {strides[0], SAME(frames, 1) ? SIZE(0) : TIMES(strides[1], hop),
                               strides[1], strides[2]},
                   .offset = x.layout.offset}};
    builder_count(builder, tensor_shape(framed));
    if (window.node)
        framed = APPLY(MULTIPLY, framed,
                       tensor_along(operand_vector(window, "the window", length), 2, 4));
    builder->out[0] = transform(framed, length, false, attribute_integer(builder, "onesided"));
}

/* The formula has the angle for `a`. */
void lower_cosine_window(struct builder *builder) {
    enum gpufuse_dtype dtype = result_dtype(builder) == GPUFUSE_F64 ? GPUFUSE_F64 : GPUFUSE_F32;
    struct size length = read_size(builder->in[0], "the size", 0);
    struct size period = MINUS(length, !attribute_integer(builder, "periodic"));
    struct tensor angle =
        POINTWISE("a / b * c", tensor_cast(tensor_coordinate(builder, SHAPE(length), 0), dtype),
                  tensor_size(builder, dtype, period), tensor_number(builder, dtype, 2 * M_PI));
    builder->out[0] =
        tensor_cast(POINTWISE(builder->operation->rule->formula, angle), result_dtype(builder));
}

static double read_mel(struct tensor hertz, const char *what) {
    return log1p(operand_real(operand_scalar(hertz, what), what, 0) / 700);
}

/* A triangle for each band. Their corners are evenly spaced in mels, and rounded down to bins. */
void lower_mel_weights(struct builder *builder) {
    int64_t bands = size_pin(read_size(builder->in[0], "the number of bands", 0));
    int64_t length = size_pin(read_size(builder->in[1], "the length", 0)), bins = length / 2 + 1;
    double rate = (double)size_pin(read_size(builder->in[2], "the sample rate", 1));
    double low = read_mel(builder->in[3], "the lower edge");
    double high = read_mel(builder->in[4], "the upper edge");
    union element *weights =
        builder_table(builder, builder_count(builder, SHAPE(bins, bands)).at_hand);
    enum gpufuse_dtype dtype = result_dtype(builder);
    for (int64_t band = 0; band < bands; band++) {
        int64_t corners[3];
        for (int i = 0; i < 3; i++) {
            double mel = low + (high - low) / (double)(bands + 2) * (double)(band + i);
            double bin = floor((double)(length + 1) * 700 * expm1(mel) / rate);
            REQUIRE(builder, low <= high && bin >= 0 && bin < (double)(bins + (i == 2)),
                    "the edges must ascend from 0 to half the sample rate");
            corners[i] = (int64_t)bin;
        }
        weights[corners[1] * bands + band] = element_of(dtype, 1);
        for (int64_t bin = corners[0] + 1; bin < corners[2]; bin++) {
            int64_t foot = corners[bin < corners[1] ? 0 : 2];
            weights[bin * bands + band] =
                element_of(dtype, (double)(bin - foot) / (double)(corners[1] - foot));
        }
    }
    builder->out[0] = tensor_table(builder, dtype, SHAPE(bins, bands), weights);
}
