/* Random operators. An element's bits are a function of its position, its operator and the job's
 * seed, so they are pointwise work like any other, and may be computed twice.
 *
 * Devices differ in the last bits of their logarithms, sines, roots and quotients. So that a seed
 * gives the same values on them all, the normal distribution uses sums and products alone. */
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/primitives/order.h"

#include <math.h>

/* A u64 for each element. Operators that give the same `seed` attribute draw the same. */
static struct tensor draw_bits(struct builder *builder, struct shape shape) {
    union element stream = {.integer = (int64_t)builder->operation->index};
    if (attribute_is_given(builder, "seed")) {
        union element named = {.real = attribute_real(builder, "seed")};
        stream.integer = ~scalar_evaluate(SCALAR_BITS, GPUFUSE_F64, GPUFUSE_U64, &named).integer;
    }
    struct tensor places = tensor_coordinate(builder, SHAPE(builder_count(builder, shape)), 0);
    struct node *seed = node_make(
        builder, (struct node){.primitive = NODE_SEED, .dtype = GPUFUSE_U64, .count = SIZE(1)});
    return tensor_reshape(APPLY(RANDOM, tensor_cast(places, GPUFUSE_U64),
                                {.node = node_literal(builder, GPUFUSE_U64, stream, true)},
                                {.node = seed}),
                          shape);
}

/* From 0 to just below 1, in steps that `dtype` holds exactly. */
static struct tensor draw_fractions(struct builder *builder, struct shape shape,
                                    enum gpufuse_dtype dtype) {
    static const int all_digits[DTYPE_COUNT] = {
        [GPUFUSE_BF16] = 8, [GPUFUSE_F16] = 11, [GPUFUSE_F32] = 24, [GPUFUSE_F64] = 53};
    int digits = all_digits[dtype];
    struct tensor whole = APPLY(SHIFT_RIGHT, draw_bits(builder, shape),
                                tensor_number(builder, GPUFUSE_U64, 64 - digits));
    if (digits < 32)
        whole = tensor_cast(whole, GPUFUSE_U32);
    return APPLY(MULTIPLY, tensor_cast(whole, dtype_widened(dtype)),
                 tensor_number(builder, dtype, ldexp(1, -digits)));
}

static struct shape result_shape(struct builder *builder) {
    REQUIRE(builder, dtype_is_float(result_dtype(builder)),
            "the result would be %s: give a floating 'dtype'", dtype_name(result_dtype(builder)));
    if (builder->in[0].node)
        return tensor_shape(builder->in[0]);
    struct shape shape = attribute_list(builder, "shape", (struct shape){0});
    for (int i = 0; i < shape.rank; i++)
        REQUIRE(builder, !IS_LESS(shape.dims[i], 0), "'shape' has a negative entry");
    return shape;
}

/* What rounds up to the upper bound becomes the lower. */
void lower_uniform(struct builder *builder) {
    enum gpufuse_dtype dtype = result_dtype(builder);
    struct tensor u = draw_fractions(builder, result_shape(builder), dtype);
    struct tensor y = tensor_cast(POINTWISE("low + a * (high - low)", u), dtype);
    builder->out[0] = POINTWISE("where(equal(a, high), low, a)", y);
}

/* Of an f32 from 2^-33 to 1. It is 2^e * m, with m near 1, and the logarithm of m is a series in
 * (m - 1) / (m + 1). Newton's method finds that quotient. */
static struct tensor plain_logarithm(struct tensor x) {
    struct tensor bits = APPLY(BITS, x);
    struct tensor biased = POINTWISE("shift_right(a + 4913933, 23)", bits);
    return POINTWISE("d = a + 1; r = 0.9855 - 0.2391 * d; r = r * (2 - d * r); r = r * (2 - d * r);"
                     "r = r * (2 - d * r); s = (a - 1) * r; q = s * s; (b - 127) * 0.69314718056 +"
                     "s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9)))))",
                     POINTWISE("bits(a - shift_left(b - 127, 23))", bits, biased),
                     tensor_cast(biased, GPUFUSE_F32));
}

/* Halving the exponent guesses the inverse root, and Newton's method mends it. */
static struct tensor plain_root(struct tensor x) {
    struct tensor inverse = POINTWISE("bits(1597463007 - shift_right(a, 1))", APPLY(BITS, x));
    for (int i = 0; i < 3; i++)
        inverse = POINTWISE("b * (1.5 - 0.5 * a * b * b)", x, inverse);
    return APPLY(MULTIPLY, x, inverse);
}

/* Within a quarter turn of 0. */
static struct tensor plain_sine(struct tensor x) {
    return POINTWISE("q = a * a; a + a * q * (-1 / 6 + q * (1 / 120 + q * (-1 / 5040 +"
                     "q * (1 / 362880 + q * (-1 / 39916800)))))",
                     x);
}

/* Box and Muller's method: one half of the bits gives a radius, and the other an angle. */
void lower_normal(struct builder *builder) {
    enum gpufuse_dtype dtype = dtype_widened(result_dtype(builder));
    struct tensor bits = draw_bits(builder, result_shape(builder));
    struct tensor high = tensor_cast(POINTWISE("shift_right(a, 32)", bits), GPUFUSE_U32);
    struct tensor u = POINTWISE("(a + 0.5) * (1 / 4294967296)", tensor_cast(high, GPUFUSE_F32));
    struct tensor radius = plain_root(POINTWISE("abs(2 * a)", plain_logarithm(u)));
    struct tensor angle = APPLY(MULTIPLY, tensor_cast(tensor_cast(bits, GPUFUSE_I32), dtype),
                                tensor_number(builder, dtype, M_PI * 0x1p-32));
    builder->out[0] =
        POINTWISE("a * b * scale + mean", plain_sine(angle), tensor_cast(radius, dtype));
}

static struct tensor draw_fractions_like(struct tensor x) {
    struct builder *builder = x.node->builder;
    REQUIRE(builder, dtype_is_float(tensor_dtype(x)), "probabilities must have a floating type");
    return draw_fractions(builder, tensor_shape(x), dtype_widened(tensor_dtype(x)));
}

void lower_bernoulli(struct builder *builder) {
    struct tensor p = builder->in[0];
    builder->out[0] = tensor_cast(APPLY(LESS, draw_fractions_like(p), p), result_dtype(builder));
}

/* The weights are whole numbers, so their running sums ascend, and a class of none is never drawn.
 */
void lower_multinomial(struct builder *builder) {
    struct tensor x = builder->in[0];
    enum gpufuse_dtype dtype = result_dtype(builder);
    int64_t samples = attribute_integer(builder, "sample_size");
    operand_require_rank(x, "the input", 2, 2);
    REQUIRE(builder, dtype == GPUFUSE_I32 || dtype == GPUFUSE_I64, "'dtype' must be i32 or i64");
    REQUIRE(builder, samples >= 0, "'sample_size' must not be negative");
    REQUIRE(builder, IS_LESS(0, DIM(x, 1)), "the input %s has no class to draw", SHAPE_TEXT(x));
    struct shape shape = SHAPE(DIM(x, 0), samples);
    struct size last = MINUS(DIM(x, 1), 1);
    builder->out[0] = tensor_expand(tensor_number(builder, dtype, 0), shape);
    if (IS_EQUAL(last, 0))
        return;
    struct tensor weights = FORMULA(1U << 1, "exp(a - greatest(a)) * 4294967296", x);
    struct tensor sums = tensor_scan(tensor_cast(weights, GPUFUSE_U64), 1, false, false);
    struct tensor keys = POINTWISE("fmod(a, b) + 1", draw_bits(builder, shape),
                                   tensor_slice(sums, 1, last, SIZE(1), 1));
    builder->out[0] =
        tensor_cast(tensor_search(tensor_slice(sums, 1, SIZE(0), last, 1), 1, keys), dtype);
}

static double read_number(struct tensor x, const char *what, double otherwise) {
    return x.node ? operand_real(operand_scalar(x, what), what, 0) : otherwise;
}

void lower_dropout(struct builder *builder) {
    struct tensor x = builder->in[0];
    bool trains = read_number(builder->in[2], "training_mode", 0) != 0;
    double ratio = trains ? read_number(builder->in[1], "the ratio", 0.5) : 0;
    REQUIRE(builder, ratio >= 0 && ratio < 1, "the ratio must be from 0 to below 1");
    builder->out[0] = x;
    builder->out[1] = tensor_expand(tensor_number(builder, GPUFUSE_BOOL, 1), tensor_shape(x));
    if (ratio == 0)
        return;
    builder->out[1] =
        APPLY(AT_MOST, tensor_parameter(builder, tensor_dtype(x), ratio), draw_fractions_like(x));
    builder->out[0] = POINTWISE("where(b, a * c, 0)", x, builder->out[1],
                                tensor_parameter(builder, tensor_dtype(x), 1 / (1 - ratio)));
}
