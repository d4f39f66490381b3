/* Quantised numbers: the way to and from them, their packing, and their exact products. */
#include "daemon/graph/operators/lowerings.h"

/* Lines a scale or a zero point up with `x`: one in all, one along an axis, or one for a block. */
static struct tensor spread(struct tensor parameter, const char *what, struct tensor x) {
    struct builder *builder = x.node->builder;
    int64_t block = attribute_integer(builder, "block_size");
    REQUIRE(builder, block >= 0, "'block_size' must not be negative");
    if (block == 0 && IS_EQUAL(tensor_count(parameter), 1))
        return operand_scalar(parameter, what);
    int axis = attribute_axis(builder, RANK(x));
    if (block == 0)
        return tensor_along(operand_vector(parameter, what, DIM(x, axis)), axis, RANK(x));

    struct shape blocks = tensor_shape(x);
    block = MIN(block, MAX_ELEMENTS);
    if (IS_LESS(DIM(x, axis), block))
        block = MAX(size_pin(DIM(x, axis)), 1);
    blocks.dims[axis] = OVER_UP(DIM(x, axis), block);
    REQUIRE(builder, shape_equal(tensor_shape(parameter), blocks),
            "%s has shape %s, but %s was expected", what, SHAPE_TEXT(parameter),
            shape_text(builder->arena, blocks));
    return tensor_slice(tensor_repeat(parameter, axis, SIZE(block)), axis, SIZE(0), DIM(x, axis),
                        1);
}

void lower_quantize(struct builder *builder) {
    struct tensor x = builder->in[0], zero = builder->in[2];
    enum gpufuse_dtype dtype = result_dtype(builder);
    REQUIRE(builder, !dtype_is_float(dtype) && dtype != GPUFUSE_BOOL,
            "the result must be an integer, not %s", dtype_name(dtype));
    REQUIRE(builder, !zero.node || tensor_dtype(zero) == dtype,
            "the zero point is %s, but 'output_dtype' is %s", dtype_name(tensor_dtype(zero)),
            dtype_name(dtype));
    struct tensor scale = spread(builder->in[1], "the scale", x);
    if (tensor_dtype(x) == GPUFUSE_F64)
        scale = operand_like(scale, x);
    struct tensor level = POINTWISE("rint(a / b)", operand_like(x, scale), scale);
    if (zero.node)
        level = APPLY(ADD, level, operand_like(spread(zero, "the zero point", x), level));
    builder->out[0] = result_cast(level);
}

void lower_dequantize(struct builder *builder) {
    struct tensor x = builder->in[0], zero = builder->in[2];
    struct tensor scale = spread(builder->in[1], "the scale", x);
    enum gpufuse_dtype dtype = result_dtype(builder);
    REQUIRE(builder, dtype_is_float(tensor_dtype(scale)) && dtype_is_float(dtype),
            "the scale and the result must have floating types");
    if (zero.node) {
        enum gpufuse_dtype exact = dtype_size(tensor_dtype(x)) < 4 ? GPUFUSE_I32 : GPUFUSE_I64;
        zero = tensor_cast(spread(zero, "the zero point", x), exact);
        x = APPLY(SUBTRACT, tensor_cast(x, exact), zero);
    }
    struct tensor y = APPLY(MULTIPLY, operand_like(x, scale), scale);
    builder->out[0] = tensor_cast(y, dtype_widened(dtype));
}

/* The range is widened to hold 0, and an empty one gets a scale of 1. */
void lower_dynamic_quantize(struct builder *builder) {
    struct tensor x = builder->in[0];
    axis_set all = AXES_BETWEEN(0, RANK(x));
    struct tensor low = FORMULA(all, "min(least(a), 0)", x);
    struct tensor scale =
        FORMULA(all, "r = max(greatest(a), 0) - b; where(equal(r, 0), 1, r / 255)", x, low);
    struct tensor zero = tensor_cast(POINTWISE("rint(-a / b)", low, scale), GPUFUSE_U8);
    builder->out[1] = scale = tensor_cast(operand_scalar(scale, "the scale"), GPUFUSE_F32);
    builder->out[2] = zero = operand_scalar(zero, "the zero point");
    x = POINTWISE("rint(a / b) + c", x, operand_like(scale, x), operand_like(zero, x));
    builder->out[0] = tensor_cast(x, GPUFUSE_U8);
}

/* A factor as i8, which is what matrix steps take, and the i32 that then stands for its zero. */
struct levels {
    struct tensor x, zero;
};

static struct levels centre(struct tensor x, struct tensor zero) {
    struct builder *builder = x.node->builder;
    REQUIRE(builder, tensor_dtype(x) == GPUFUSE_I8 || tensor_dtype(x) == GPUFUSE_U8,
            "the factors must be u8 or i8, not %s", dtype_name(tensor_dtype(x)));
    zero = zero.node ? tensor_cast(zero, GPUFUSE_I32) : tensor_number(builder, GPUFUSE_I32, 0);
    if (tensor_dtype(x) == GPUFUSE_U8) {
        x = tensor_cast(POINTWISE("xor(a, 128)", x), GPUFUSE_I8);
        zero = POINTWISE("a - 128", zero);
    }
    bool is_nought = node_is_number(zero.node) && zero.node->value.integer == 0;
    return (struct levels){x, is_nought ? (struct tensor){0} : zero};
}

/* `x` summed along the axis of the product, where `zero` may not vary. */
static struct tensor sums_of(struct levels levels, int axis) {
    struct tensor sums = tensor_reduce(tensor_cast(levels.x, GPUFUSE_I32), SCALAR_ADD, 1U << axis);
    if (levels.zero.node)
        tensor_expand(levels.zero, tensor_shape(sums));
    return sums;
}

/* The zero points are taken out of the sums afterwards, so that the product is one of bytes. */
void lower_integer_matmul(struct builder *builder) {
    struct levels a = centre(builder->in[0], builder->in[2]),
                  b = centre(builder->in[1], builder->in[3]);
    operand_require_rank(a.x, "the left side", 1, GPUFUSE_MAX_RANK);
    operand_require_rank(b.x, "the right side", 1, GPUFUSE_MAX_RANK);
    bool is_row = RANK(a.x) == 1, is_column = RANK(b.x) == 1;
    a.x = is_row ? tensor_along(a.x, 1, 2) : a.x;
    b.x = is_column ? tensor_along(b.x, 0, 2) : b.x;
    if (a.zero.node && RANK(a.zero) == 1)
        a.zero = tensor_along(a.zero, 0, 2);
    struct tensor y = product_multiply_wide(a.x, b.x);
    struct tensor rows = sums_of(a, RANK(a.x) - 1), columns = sums_of(b, RANK(b.x) - 2);
    if (b.zero.node) {
        y = POINTWISE("a - b * c", y, rows, b.zero);
        columns = POINTWISE("a - b * c", columns, b.zero,
                            tensor_size(builder, GPUFUSE_I32, DIM(b.x, RANK(b.x) - 2)));
    }
    if (a.zero.node)
        y = POINTWISE("a - b * c", y, a.zero, columns);
    axis_set added = (axis_set)is_row << (RANK(y) - 2) | (axis_set)is_column << (RANK(y) - 1);
    builder->out[0] = tensor_reshape(y, shape_without(tensor_shape(y), added));
}

/* Likewise. The input is padded with its zero point, so that every window has all its taps. */
void lower_integer_convolution(struct builder *builder) {
    struct levels a = centre(builder->in[0], builder->in[2]),
                  w = centre(builder->in[1], builder->in[3]);
    struct tensor zero = a.zero.node ? operand_scalar(a.zero, "the zero point")
                                     : tensor_number(builder, GPUFUSE_I32, 0);
    struct tensor fill = tensor_cast(zero, GPUFUSE_I8), y = convolution_of_bytes(a.x, fill, w.x);
    struct tensor weights = tensor_cast(w.x, GPUFUSE_I32);
    if (w.zero.node) {
        w.zero = IS_EQUAL(tensor_count(w.zero), 1)
                     ? tensor_reshape(w.zero, SHAPE(1))
                     : operand_vector(w.zero, "the zero point", DIM(y, 1));
        int64_t groups = attribute_integer(builder, "group");
        struct shape filters = tensor_shape(w.x);
        filters.dims[0] = SIZE(groups);
        struct tensor ones = tensor_expand(tensor_number(builder, GPUFUSE_I8, 1), filters);
        struct tensor sums = convolution_of_bytes(a.x, fill, ones);
        y = POINTWISE("a - b * c", y, tensor_repeat(sums, 1, OVER(DIM(y, 1), groups)),
                      tensor_along(w.zero, 1, RANK(y)));
        weights = APPLY(SUBTRACT, weights, tensor_along(w.zero, 0, RANK(y)));
    }
    struct tensor totals = tensor_reduce(weights, SCALAR_ADD, AXES_BETWEEN(1, RANK(y)));
    builder->out[0] =
        a.zero.node ? POINTWISE("a - b * c", y, tensor_move_axis(totals, 0, 1), zero) : y;
}

static int read_bits(struct builder *builder) {
    int64_t bits = attribute_integer(builder, "bits");
    REQUIRE(builder, bits >= 1 && bits <= 8, "'bits' must be from 1 to 8");
    return (int)bits;
}

/* Reads the last axis as one run of bits, `from` in each element, and cuts `count` of `to` from it.
 */
static struct tensor regroup_bits(struct tensor x, int from, int to, struct size count) {
    struct builder *builder = x.node->builder;
    struct shape rows = shape_part(tensor_shape(x), 0, RANK(x) - 1);
    struct size total = TIMES(DIM(x, rows.rank), from);
    x = tensor_reshape(tensor_cast(x, GPUFUSE_U32), shape_join(tensor_shape(x), SHAPE(1)));
    x = POINTWISE("and(shift_right(a, b), 1)", x,
                  operand_like(tensor_coordinate(builder, SHAPE(from), 0), x));
    struct shape none = shape_filled((int)rows.rank + 1, 0), after = none;
    after.dims[rows.rank] = MINUS(TIMES(count, to), total);
    x = tensor_pad(tensor_reshape(x, shape_join(rows, SHAPE(total))), none, after, PAD_CONSTANT,
                   tensor_number(builder, GPUFUSE_U32, 0));
    x = APPLY(SHIFT_LEFT, tensor_reshape(x, shape_join(rows, SHAPE(count, to))),
              operand_like(tensor_coordinate(builder, SHAPE(to), 0), x));
    return tensor_window(x, SCALAR_ADD, 1, -1);
}

static int word_bits(struct builder *builder, enum gpufuse_dtype dtype) {
    REQUIRE(builder, dtype == GPUFUSE_U8 || dtype == GPUFUSE_U32,
            "the words must be u8 or u32, not %s", dtype_name(dtype));
    return 8 * (int)dtype_size(dtype);
}

void lower_pack(struct builder *builder) {
    struct tensor x = builder->in[0];
    int axis = attribute_axis(builder, RANK(x)), last = RANK(x) - 1;
    int bits = read_bits(builder), word = word_bits(builder, result_dtype(builder));
    x = regroup_bits(tensor_move_axis(x, axis, last), bits, word,
                     OVER_UP(TIMES(DIM(x, axis), bits), word));
    builder->out[0] = tensor_move_axis(tensor_cast(x, result_dtype(builder)), last, axis);
}

void lower_unpack(struct builder *builder) {
    struct tensor x = builder->in[0];
    int axis = attribute_axis(builder, RANK(x)), last = RANK(x) - 1;
    int bits = read_bits(builder), word = word_bits(builder, tensor_dtype(x));
    struct size count = operand_size(operand_scalar(builder->in[1], "the count"), "the count", 0);
    REQUIRE(builder,
            !IS_LESS(count, 0) && !IS_LESS(MAX_ELEMENTS, count) &&
                IS_EQUAL(DIM(x, axis), OVER_UP(TIMES(count, bits), word)),
            "axis %d of %s does not hold %" PRId64 " codes of %d bits", axis, SHAPE_TEXT(x),
            count.at_hand, bits);
    x = tensor_move_axis(x, axis, last);
    if (word == 8 && word % bits == 0)
        x = tensor_slice(tensor_unpack(x, bits, GPUFUSE_U8), last, SIZE(0), count, 1);
    else
        x = tensor_cast(regroup_bits(x, word, bits, count), GPUFUSE_U8);
    builder->out[0] = tensor_move_axis(x, last, axis);
}
