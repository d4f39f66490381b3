#include "daemon/graph/operators/operands.h"

bool attribute_is_given(const struct builder *builder, const char *name) {
    return operation_attribute(builder->operation, name) != NULL;
}

int64_t attribute_integer(const struct builder *builder, const char *name) {
    return operation_attribute(builder->operation, name)->value.integer;
}

double attribute_real(const struct builder *builder, const char *name) {
    return operation_attribute(builder->operation, name)->value.real;
}

const char *attribute_text(const struct builder *builder, const char *name) {
    return operation_attribute(builder->operation, name)->text;
}

struct shape attribute_list(struct builder *builder, const char *name, struct shape otherwise) {
    const struct attribute *attribute = operation_attribute(builder->operation, name);
    if (!attribute)
        return otherwise;
    struct shape list = {.rank = attribute->tensor.shape.dims[0]};
    REQUIRE(builder, list.rank <= MAX_AXES, "'%s' has too many entries: %" PRId64, name, list.rank);
    for (int i = 0; i < list.rank; i++)
        list.dims[i] = SIZE(element_load(GPUFUSE_I64, attribute->tensor.data, i).integer);
    return list;
}

struct shape attribute_tuple(struct builder *builder, const char *name, struct shape otherwise) {
    struct shape list = attribute_list(builder, name, otherwise);
    REQUIRE(builder, list.rank == otherwise.rank, "'%s' is %s, but %d entries were expected", name,
            shape_text(builder->arena, list), (int)otherwise.rank);
    return list;
}

int attribute_axis(struct builder *builder, int rank) {
    return axis_resolve(builder, attribute_integer(builder, "axis"), rank);
}

struct tensor operand_scalar(struct tensor x, const char *what) {
    REQUIRE(x.node->builder, IS_EQUAL(tensor_count(x), 1),
            "%s must be a single element, but has shape %s", what, SHAPE_TEXT(x));
    return tensor_reshape(x, (struct shape){0});
}

struct tensor operand_vector(struct tensor x, const char *what, struct size length) {
    REQUIRE(x.node->builder, RANK(x) == 1 && IS_EQUAL(DIM(x, 0), length),
            "%s has shape %s, but [%" PRId64 "] was expected", what, SHAPE_TEXT(x), length.at_hand);
    return x;
}

struct tensor operand_shaped(struct tensor x, const char *what, struct shape shape) {
    REQUIRE(x.node->builder, shape_equal(tensor_shape(x), shape),
            "%s has shape %s, but %s was expected", what, SHAPE_TEXT(x),
            shape_text(x.node->builder->arena, shape));
    return x;
}

static struct known operand_known(struct tensor x, const char *what, int64_t position) {
    if (!node_is_known(x.node))
        arena_fail(x.node->builder->arena, GPUFUSE_ERROR_UNSUPPORTED,
                   "%s must be known when planning, but takes too much computing for that", what);
    return node_element(x.node, layout_locate(&x.layout, SIZE(position)));
}

union element operand_element(struct tensor x, const char *what, int64_t position) {
    return known_pin(operand_known(x, what, position));
}

struct size operand_size(struct tensor x, const char *what, int64_t position) {
    return known_size(operand_known(x, what, position));
}

double operand_real(struct tensor x, const char *what, int64_t position) {
    return element_real(tensor_dtype(x), operand_element(x, what, position));
}

struct shape operand_list(struct tensor x, const char *what, struct shape otherwise) {
    if (!x.node)
        return otherwise;
    struct shape list = {.rank = size_pin(tensor_count(x))};
    REQUIRE(x.node->builder, RANK(x) <= 1 && list.rank <= MAX_AXES,
            "%s must be a short list, but has shape %s", what, SHAPE_TEXT(x));
    for (int i = 0; i < list.rank; i++)
        list.dims[i] = operand_size(x, what, i);
    return list;
}

struct shape operand_shape(struct tensor x, const char *what) {
    struct builder *builder = x.node->builder;
    struct shape shape = operand_list(x, what, (struct shape){0});
    for (int i = 0; i < shape.rank; i++)
        REQUIRE(builder, !IS_LESS(shape.dims[i], 0), "%s %s has a negative entry", what,
                shape_text(builder->arena, shape));
    return shape;
}

void operand_require_rank(struct tensor x, const char *what, int least, int most) {
    struct builder *builder = x.node->builder;
    REQUIRE(builder, RANK(x) >= least && RANK(x) <= most,
            "%s has shape %s, but rank %d%s was expected", what, SHAPE_TEXT(x), least,
            least < most ? arena_print(builder->arena, " to %d", most) : "");
}

struct tensor operand_like(struct tensor x, struct tensor other) {
    enum gpufuse_dtype dtype = dtype_widened(tensor_dtype(other));
    return dtype_widened(tensor_dtype(x)) == dtype ? x : tensor_cast(x, dtype);
}

struct tensor operand_heads(struct tensor x, const char *what, int64_t heads) {
    operand_require_rank(x, what, 3, 4);
    if (RANK(x) == 4)
        return x;
    REQUIRE(x.node->builder, heads > 0 && IS_MULTIPLE(DIM(x, 2), heads),
            "%s has shape %s, which does not make %" PRId64 " equal heads", what, SHAPE_TEXT(x),
            heads);
    x = tensor_reshape(x, SHAPE(DIM(x, 0), DIM(x, 1), heads, OVER(DIM(x, 2), heads)));
    return tensor_move_axis(x, 2, 1);
}

struct tensor operand_pick(struct tensor x, int axis, struct tensor indices) {
    struct shape flat = tensor_shape(x);
    struct shape shape = shape_join(shape_join(shape_part(flat, 0, axis), tensor_shape(indices)),
                                    shape_part(flat, axis + 1, RANK(x)));
    flat.dims[axis] = tensor_count(indices);
    x = tensor_gather(x, axis, tensor_expand(tensor_along(indices, axis, RANK(x)), flat), true);
    return tensor_reshape(x, shape);
}

struct tensor operand_below(struct tensor indices, struct size length) {
    return operand_pick(tensor_coordinate(indices.node->builder, SHAPE(length), 0), 0, indices);
}

int axis_resolve(struct builder *builder, int64_t axis, int rank) {
    REQUIRE(builder, axis >= -rank && axis < rank, "axis %" PRId64 " is out of range for rank %d",
            axis, rank);
    return (int)(axis < 0 ? axis + rank : axis);
}

struct axes axes_resolve(struct builder *builder, struct shape axes, int rank) {
    struct axes resolved = {.count = (int)axes.rank};
    axis_set seen = 0;
    for (int i = 0; i < axes.rank; i++) {
        int axis = axis_resolve(builder, size_pin(axes.dims[i]), rank);
        REQUIRE(builder, !(seen >> axis & 1), "axis %d is listed twice", axis);
        seen |= 1U << axis;
        resolved.axis[i] = axis;
    }
    return resolved;
}

axis_set axes_as_set(struct builder *builder, struct shape axes, int rank) {
    axis_set set = 0;
    for (int i = 0; i < axes.rank; i++)
        set |= 1U << axis_resolve(builder, size_pin(axes.dims[i]), rank);
    return set;
}

struct shape shape_without(struct shape shape, axis_set axes) {
    struct shape rest = {0};
    for (int i = 0; i < shape.rank; i++)
        if (!(axes >> i & 1))
            rest.dims[rest.rank++] = shape.dims[i];
    return rest;
}

struct size position_resolve(struct size position, struct size length) {
    if (!position.formula)
        position = SIZE(CLAMP(position.at_hand, -MAX_ELEMENTS, MAX_ELEMENTS));
    if (!IS_LESS(position, 0))
        return IS_LESS(length, position) ? length : position;
    position = PLUS(position, length);
    return IS_LESS(position, 0) ? SIZE(0) : position;
}

enum gpufuse_dtype result_dtype(const struct builder *builder) {
    return dtype_unpacked(builder->operation->outputs[0]->dtype);
}

struct tensor result_cast(struct tensor x) {
    static const char *const narrowings[2][2] = {{"and(a, 15)", "xor(and(a, 15), 8) - 8"},
                                                 {"min(a, 15)", "max(min(a, 7), -8)"}};
    enum gpufuse_dtype dtype = x.node->builder->operation->outputs[0]->dtype;
    struct tensor y = tensor_cast(x, dtype_unpacked(dtype));
    return dtype_is_packed(dtype)
               ? POINTWISE(narrowings[dtype_is_float(tensor_dtype(x))][dtype_is_signed(dtype)], y)
               : y;
}

bool result_is_wanted(const struct builder *builder, size_t output) {
    return output < builder->operation->output_count && builder->operation->outputs[output];
}
