/* The pointwise operators that need more than a formula. */
#include "daemon/graph/operators/lowerings.h"

/* Integers go through the formula in f32, and are truncated. */
void lower_reals(struct builder *builder) {
    struct tensor x = builder->in[0];
    const char *formula = builder->operation->rule->formula;
    builder->out[0] =
        dtype_is_float(tensor_dtype(x))
            ? POINTWISE(formula, x)
            : tensor_cast(POINTWISE(formula, tensor_cast(x, GPUFUSE_F32)), tensor_dtype(x));
}

/* The exponent is never narrowed, and the power wraps just as it would in the base's type. */
static struct tensor integer_power(struct tensor base, struct tensor exponent) {
    enum gpufuse_dtype dtype = tensor_dtype(base), wide = dtype;
    if (tensor_dtype(exponent) != dtype)
        wide = dtype_is_signed(tensor_dtype(exponent)) ? GPUFUSE_I64 : GPUFUSE_U64;
    return tensor_cast(APPLY(POWER, tensor_cast(base, wide), tensor_cast(exponent, wide)), dtype);
}

static struct tensor power(struct tensor base, struct tensor exponent) {
    if (dtype_is_float(tensor_dtype(base)))
        return APPLY(POWER, base, operand_like(exponent, base));
    if (!dtype_is_float(tensor_dtype(exponent)))
        return integer_power(base, exponent);
    /* A whole exponent must give the exact power, which a truncated pow() may miss by one. */
    struct tensor real = APPLY(POWER, operand_like(base, exponent), exponent);
    return POINTWISE("where(equal(a, floor(a)), b, c)", exponent,
                     integer_power(base, tensor_cast(exponent, GPUFUSE_I64)),
                     tensor_cast(real, tensor_dtype(base)));
}

void lower_power(struct builder *builder) {
    struct tensor base = builder->in[0], exponent = builder->in[1];
    double known = node_is_number(exponent.node)
                       ? element_real(tensor_dtype(exponent), exponent.node->value)
                       : 0;
    if (known == 1 || known == 2 || known == 3) {
        static const char *const products[] = {"a", "a * a", "a * a * a"};
        struct shape shape = builder_broadcast(builder, tensor_shape(base), tensor_shape(exponent));
        builder->out[0] = tensor_expand(POINTWISE(products[(int)known - 1], base), shape);
    } else {
        builder->out[0] = power(base, exponent);
    }
}

void lower_modulo(struct builder *builder) {
    struct tensor divisor = builder->in[1], rest = POINTWISE("fmod(a, b)", builder->in[0], divisor);
    if (!attribute_integer(builder, "fmod")) {
        rest =
            POINTWISE("where(and(not(equal(a, 0)), xor(a < 0, b < 0)), a + b, a)", rest, divisor);
        if (dtype_is_float(tensor_dtype(rest))) /* a zero has the divisor's sign too */
            rest = POINTWISE("where(b < 0, -abs(a), abs(a))", rest, divisor);
    }
    builder->out[0] = rest;
}

/* In pairs, so that a long sum stays accurate. */
static struct tensor combine(const char *formula, const struct tensor *operands, size_t count) {
    if (count == 1)
        return operands[0];
    size_t half = (count + 1) / 2;
    struct tensor left = combine(formula, operands, half);
    return POINTWISE(formula, left, combine(formula, operands + half, count - half));
}

void lower_variadic(struct builder *builder) {
    const struct operation *operation = builder->operation;
    builder->out[0] = combine(operation->rule->formula, builder->in, operation->input_count);
}

void lower_mean(struct builder *builder) {
    lower_variadic(builder);
    double count = (double)builder->operation->input_count;
    builder->out[0] =
        APPLY(DIVIDE, builder->out[0], tensor_number(builder, result_dtype(builder), count));
}

void lower_clip(struct builder *builder) {
    struct tensor x = builder->in[0], low = builder->in[1], high = builder->in[2];
    if (low.node)
        x = APPLY(MAX, x, operand_scalar(low, "the lower bound"));
    if (high.node)
        x = APPLY(MIN, x, operand_scalar(high, "the upper bound"));
    builder->out[0] = x;
}

void lower_gelu(struct builder *builder) {
    /* (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel in the tail. */
    const char *by_tanh =
        "quotient(a, 1 + rough_exp(a * (-1.595769121605731 - 0.07135481627260025 * a * a)))";
    builder->out[0] = POINTWISE(
        attribute_integer(builder, "approximate") ? by_tanh : "a * normal_cdf(a)", builder->in[0]);
}

void lower_gated_gelu(struct builder *builder) {
    lower_gelu(builder);
    builder->out[0] = APPLY(MULTIPLY, builder->out[0], builder->in[1]);
}

/* A half value must equal its stored copy, so both sides are rounded. */
void lower_comparison(struct builder *builder) {
    struct tensor left = tensor_round(builder->in[0]), right = tensor_round(builder->in[1]);
    builder->out[0] = POINTWISE(builder->operation->rule->formula, left, right);
}

void lower_is_infinite(struct builder *builder) {
    static const char *const formulas[2][2] = {{"a < a", "and(isinf(a), a > 0)"},
                                               {"and(isinf(a), a < 0)", "isinf(a)"}};
    bool negative = attribute_integer(builder, "detect_negative");
    bool positive = attribute_integer(builder, "detect_positive");
    builder->out[0] = POINTWISE(formulas[negative][positive], tensor_round(builder->in[0]));
}

/* Signed values are shifted as unsigned ones, where a negative count is too large. To shift ones in
 * from the left is to shift zeros into the complement. */
void lower_shift(struct builder *builder) {
    static const enum gpufuse_dtype by_size[] = {
        [1] = GPUFUSE_U8, [2] = GPUFUSE_U16, [4] = GPUFUSE_U32, [8] = GPUFUSE_U64};
    struct tensor x = builder->in[0];
    enum gpufuse_dtype dtype = tensor_dtype(x), plain = by_size[dtype_size(dtype)];
    struct tensor bits = tensor_cast(x, plain), count = tensor_cast(builder->in[1], plain), y;
    if (!attribute_integer(builder, "direction"))
        y = APPLY(SHIFT_LEFT, bits, count);
    else if (dtype == plain)
        y = APPLY(SHIFT_RIGHT, bits, count);
    else
        y = APPLY(WHERE, POINTWISE("a < 0", x),
                  APPLY(NOT, APPLY(SHIFT_RIGHT, APPLY(NOT, bits), count)),
                  APPLY(SHIFT_RIGHT, bits, count));
    builder->out[0] = tensor_cast(y, dtype);
}

void lower_cast(struct builder *builder) {
    builder->out[0] = result_cast(builder->in[0]);
}

void lower_fill(struct builder *builder) {
    struct tensor x = builder->in[0], value = operand_scalar(builder->in[1], "the value");
    struct shape before = attribute_tuple(builder, "starts", shape_filled(RANK(x), 0));
    struct shape window = attribute_tuple(builder, "ends", tensor_shape(x)), after = before;
    for (int i = 0; i < RANK(x); i++) {
        before.dims[i] = position_resolve(before.dims[i], DIM(x, i));
        struct size end = position_resolve(window.dims[i], DIM(x, i));
        window.dims[i] = IS_LESS(end, before.dims[i]) ? SIZE(0) : MINUS(end, before.dims[i]);
        after.dims[i] = MINUS(DIM(x, i), PLUS(before.dims[i], window.dims[i]));
    }
    if (shape_same(window, tensor_shape(x))) {
        builder->out[0] = tensor_expand(value, window);
        return;
    }
    struct tensor inside = tensor_expand(tensor_number(builder, GPUFUSE_BOOL, 1), window);
    inside =
        tensor_pad(inside, before, after, PAD_CONSTANT, tensor_number(builder, GPUFUSE_BOOL, 0));
    builder->out[0] = APPLY(WHERE, inside, value, x);
}
