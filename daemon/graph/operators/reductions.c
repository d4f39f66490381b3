/* Operators that combine the elements along some axes. Their formulas are in operators.def. */
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/primitives/order.h"

static struct tensor drop_reduced(struct builder *builder, struct tensor x, axis_set axes) {
    if (attribute_integer(builder, "keepdims"))
        return x;
    return tensor_reshape(x, shape_without(tensor_shape(x), axes));
}

static struct tensor reduce(struct builder *builder, struct tensor x) {
    struct shape listed = operand_list(builder->in[1], "the axes", (struct shape){0});
    axis_set axes = axes_as_set(builder, listed, RANK(x));
    if (listed.rank == 0 && !attribute_integer(builder, "noop_with_empty_axes"))
        axes = AXES_BETWEEN(0, RANK(x));
    return drop_reduced(builder, FORMULA(axes, builder->operation->rule->formula, x), axes);
}

void lower_reduce(struct builder *builder) {
    builder->out[0] = reduce(builder, builder->in[0]);
}

/* Roots and logarithms of integers are taken in f32, and truncated. */
void lower_reduce_reals(struct builder *builder) {
    struct tensor x = builder->in[0];
    if (dtype_is_float(tensor_dtype(x)))
        builder->out[0] = reduce(builder, x);
    else
        builder->out[0] =
            tensor_cast(reduce(builder, tensor_cast(x, GPUFUSE_F32)), tensor_dtype(x));
}

/* How many of a rank's last bits tell nothing of the element. */
static int spare_bits(enum gpufuse_dtype dtype) {
    return dtype == GPUFUSE_F16 ? 13 : dtype == GPUFUSE_BF16 ? 16 : 0;
}

/* In one pass: the greatest of words that hold an element's rank, and below it its place. */
static struct tensor find_by_rank(struct tensor x, int axis, bool least, bool last) {
    bool is_real = dtype_is_float(tensor_dtype(x));
    struct tensor ranks = tensor_rank(least && is_real ? APPLY(NEGATE, x) : x); /* NaN stays best */
    struct tensor places = tensor_coordinate(x.node->builder, tensor_shape(x), axis);
    const char *tie = last ? "a" : "not(a)";
    places = POINTWISE(tie, tensor_cast(places, GPUFUSE_U32));
    int room = 1 << spare_bits(tensor_dtype(x));
    if (room > 1 && CAN_ASSUME_AT_MOST(DIM(x, axis), room)) {
        struct tensor mask = tensor_number(x.node->builder, GPUFUSE_U32, room - 1);
        struct tensor word =
            FORMULA(1U << axis, "greatest(or(and(a, not(c)), and(b, c)))", ranks, places, mask);
        return tensor_cast(APPLY(AND, POINTWISE(tie, word), mask), GPUFUSE_I64);
    }
    struct tensor word =
        FORMULA(1U << axis, "greatest(or(shift_left(a, 32), b))",
                tensor_cast(least && !is_real ? APPLY(NOT, ranks) : ranks, GPUFUSE_U64),
                tensor_cast(places, GPUFUSE_U64));
    return tensor_cast(POINTWISE(tie, tensor_cast(word, GPUFUSE_U32)), GPUFUSE_I64);
}

/* The formula marks the best elements, and a second reduction finds the first or the last mark. */
static struct tensor find_by_marks(struct tensor x, int axis, bool last) {
    struct builder *builder = x.node->builder;
    struct tensor best = FORMULA(1U << axis, builder->operation->rule->formula, x);
    return FORMULA(1U << axis, last ? "greatest(where(b, a, 0))" : "least(where(b, a, c - 1))",
                   tensor_coordinate(builder, tensor_shape(x), axis), best,
                   tensor_size(builder, GPUFUSE_I64, DIM(x, axis)));
}

static void lower_argument(struct builder *builder, bool least) {
    struct tensor x = tensor_round(builder->in[0]);
    int axis = attribute_axis(builder, RANK(x));
    REQUIRE(builder, IS_LESS(0, DIM(x, axis)), "axis %d of %s has no element to choose", axis,
            SHAPE_TEXT(x));
    bool last = attribute_integer(builder, "select_last_index");
    bool fits_word =
        dtype_size(tensor_dtype(x)) <= 4 && CAN_ASSUME_AT_MOST(DIM(x, axis), INT32_MAX);
    x = fits_word ? find_by_rank(x, axis, least, last) : find_by_marks(x, axis, last);
    builder->out[0] = drop_reduced(builder, x, 1U << axis);
}

void lower_argument_of_greatest(struct builder *builder) {
    lower_argument(builder, false);
}

void lower_argument_of_least(struct builder *builder) {
    lower_argument(builder, true);
}

void lower_cumulative_sum(struct builder *builder) {
    struct tensor x = builder->in[0], given = operand_scalar(builder->in[1], "the axis");
    int axis = axis_resolve(builder, operand_element(given, "the axis", 0).integer, RANK(x));
    builder->out[0] = tensor_scan(x, axis, attribute_integer(builder, "exclusive"),
                                  attribute_integer(builder, "reverse"));
}

void lower_along_axis(struct builder *builder) {
    struct tensor x = builder->in[0];
    builder->out[0] =
        FORMULA(1U << attribute_axis(builder, RANK(x)), builder->operation->rule->formula, x);
}
