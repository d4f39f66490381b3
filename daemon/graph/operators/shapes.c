/* Operators that read a shape, make a tensor from one, or change nothing but a tensor's shape. */
#include "daemon/graph/operators/lowerings.h"

#include <math.h>

#define LAST_WHOLE_F32 (1 << 24) /* up to which it holds every integer */

static struct tensor tensor_of_sizes(struct builder *builder, struct shape sizes,
                                     struct shape shape) {
    struct known elements[MAX_AXES];
    for (int i = 0; i < sizes.rank; i++)
        elements[i] = known_of_size(GPUFUSE_I64, sizes.dims[i]);
    return tensor_of(node_of_known(builder, GPUFUSE_I64, sizes.rank, elements, false), shape);
}

static int read_bound(struct builder *builder, const char *name, int rank) {
    if (!attribute_is_given(builder, name))
        return rank;
    return (int)size_pin(position_resolve(SIZE(attribute_integer(builder, name)), SIZE(rank)));
}

void lower_shape(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct shape part = shape_part(tensor_shape(x), read_bound(builder, "start", RANK(x)),
                                   read_bound(builder, "end", RANK(x)));
    builder->out[0] = tensor_of_sizes(builder, part, SHAPE(part.rank));
}

void lower_size(struct builder *builder) {
    builder->out[0] = tensor_size(builder, GPUFUSE_I64, tensor_count(builder->in[0]));
}

/* Exact for integers, however large. More than MAX_ELEMENTS if it is endless. */
static int64_t range_length(enum gpufuse_dtype dtype, union element start, union element limit,
                            union element delta) {
    if (dtype_is_float(dtype)) {
        double length = ceil((limit.real - start.real) / delta.real);
        return length <= 0 ? 0 : (int64_t)fmin(length, 2.0 * MAX_ELEMENTS);
    }
    bool falls = dtype_is_signed(dtype) && delta.integer < 0;
    union element ends[] = {falls ? limit : start, falls ? start : limit};
    if (!scalar_evaluate(SCALAR_LESS, dtype, GPUFUSE_BOOL, ends).integer)
        return 0;
    uint64_t distance = (uint64_t)ends[1].integer - (uint64_t)ends[0].integer;
    uint64_t step = falls ? -(uint64_t)delta.integer : (uint64_t)delta.integer;
    return (int64_t)MIN((distance - 1) / step, MAX_ELEMENTS) + 1;
}

/* Whole numbers may be formulas, as the ends of a range of positions are. */
static struct size measure_range(struct tensor start, struct tensor limit, struct tensor delta) {
    enum gpufuse_dtype dtype = tensor_dtype(start);
    union element step = operand_element(delta, "the step", 0);
    if (!dtype_is_float(dtype) && step.integer > 0) {
        struct size from = operand_size(start, "the start", 0),
                    to = operand_size(limit, "the limit", 0);
        if (from.formula || to.formula)
            return IS_LESS(from, to) ? OVER_UP(MINUS(to, from), step.integer) : SIZE(0);
    }
    if (dtype_is_float(dtype) && step.real == 1 && operand_real(start, "the start", 0) == 0) {
        struct size to = operand_size(limit, "the limit", 0);
        if (to.formula && CAN_ASSUME_AT_MOST(to, LAST_WHOLE_F32))
            return IS_LESS(0, to) ? to : SIZE(0);
    }
    return SIZE(range_length(dtype, operand_element(start, "the start", 0),
                             operand_element(limit, "the limit", 0), step));
}

void lower_range(struct builder *builder) {
    struct tensor start = operand_scalar(builder->in[0], "the start");
    struct tensor limit = operand_scalar(builder->in[1], "the limit");
    struct tensor delta = operand_scalar(builder->in[2], "the step");
    REQUIRE(builder, operand_real(delta, "the step", 0) != 0, "the step must not be 0");
    struct shape shape = SHAPE(measure_range(start, limit, delta));
    struct tensor places = operand_like(tensor_coordinate(builder, shape, 0), start);
    builder->out[0] = POINTWISE("a + b * c", start, places, delta);
}

static struct tensor attribute_tensor(struct builder *builder, const struct attribute *attribute) {
    const struct inline_tensor *tensor = &attribute->tensor;
    if (attribute->kind == ATTRIBUTE_INT || attribute->kind == ATTRIBUTE_REAL) {
        enum gpufuse_dtype dtype = result_dtype(builder);
        struct node *node =
            node_literal(builder, dtype, element_fit(dtype, attribute->value), true);
        return tensor_of(node, (struct shape){0});
    }
    return tensor_from_data(builder, tensor->dtype, shape_from_public(&tensor->shape), tensor->data,
                            false);
}

void lower_constant(struct builder *builder) {
    const struct operation *operation = builder->operation;
    int given = 0;
    for (size_t i = 0; i < operation->attribute_count; i++) {
        if (operation->attributes[i].present) {
            builder->out[0] = attribute_tensor(builder, &operation->attributes[i]);
            given++;
        }
    }
    REQUIRE(builder, given == 1, "exactly one attribute must give the value, but %d do", given);
}

void lower_constant_of_shape(struct builder *builder) {
    const struct attribute *given = operation_attribute(builder->operation, "value");
    struct tensor value = given ? operand_scalar(attribute_tensor(builder, given), "the value")
                                : tensor_number(builder, GPUFUSE_F32, 0);
    builder->out[0] = tensor_expand(value, operand_shape(builder->in[0], "the shape"));
}

void lower_reshape(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct shape asked = operand_list(builder->in[1], "the shape", (struct shape){0});
    struct shape shape = asked;
    int free_axis = -1;
    for (int i = 0; i < shape.rank; i++) {
        if (IS_EQUAL(shape.dims[i], 0) && !attribute_integer(builder, "allowzero")) {
            REQUIRE(builder, i < RANK(x), "the 0 in %s copies an axis that %s lacks",
                    shape_text(builder->arena, asked), SHAPE_TEXT(x));
            shape.dims[i] = DIM(x, i);
        } else if (IS_LESS(shape.dims[i], 0)) {
            REQUIRE(builder, IS_EQUAL(shape.dims[i], -1) && free_axis < 0,
                    "the shape %s may have one -1, and no other negative entry",
                    shape_text(builder->arena, asked));
            free_axis = i;
            shape.dims[i] = SIZE(1);
        }
    }
    struct size fixed = builder_count(builder, shape);
    if (free_axis >= 0 && !SAME(fixed, 0))
        shape.dims[free_axis] = OVER(tensor_count(x), fixed);
    REQUIRE(builder,
            IS_EQUAL(shape_count(shape), tensor_count(x)) && (free_axis < 0 || !SAME(fixed, 0)),
            "%s cannot be reshaped to %s", SHAPE_TEXT(x), shape_text(builder->arena, asked));
    builder->out[0] = tensor_reshape(x, shape);
}

void lower_flatten(struct builder *builder) {
    struct tensor x = builder->in[0];
    int axis =
        attribute_integer(builder, "axis") == RANK(x) ? RANK(x) : attribute_axis(builder, RANK(x));
    builder->out[0] =
        tensor_reshape(x, SHAPE(shape_count(shape_part(tensor_shape(x), 0, axis)),
                                shape_count(shape_part(tensor_shape(x), axis, RANK(x)))));
}

void lower_squeeze(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct shape ones = {0};
    for (int i = 0; i < RANK(x) && !builder->in[1].node; i++)
        if (IS_EQUAL(DIM(x, i), 1))
            ones.dims[ones.rank++] = SIZE(i);
    axis_set axes = axes_as_set(builder, operand_list(builder->in[1], "the axes", ones), RANK(x));
    for (int i = 0; i < RANK(x); i++)
        REQUIRE(builder, !(axes >> i & 1) || IS_EQUAL(DIM(x, i), 1),
                "axis %d of %s does not have size 1", i, SHAPE_TEXT(x));
    builder->out[0] = tensor_reshape(x, shape_without(tensor_shape(x), axes));
}

void lower_unsqueeze(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct shape axes = operand_list(builder->in[1], "the axes", (struct shape){0});
    struct shape shape = {.rank = RANK(x) + axes.rank};
    REQUIRE(builder, shape.rank <= GPUFUSE_MAX_RANK, "the result has rank %d; the most is %d",
            (int)shape.rank, GPUFUSE_MAX_RANK);
    axes_resolve(builder, axes, (int)shape.rank); /* only to refuse a repeat */
    axis_set added = axes_as_set(builder, axes, (int)shape.rank);
    for (int i = 0, next = 0; i < shape.rank; i++)
        shape.dims[i] = added >> i & 1 ? SIZE(1) : DIM(x, next++);
    builder->out[0] = tensor_reshape(x, shape);
}
