#include "daemon/graph/primitives/tensor.h"

int64_t builder_count(struct builder *builder, struct shape shape) {
    int64_t count = shape_count(shape);
    if (count > MAX_ELEMENTS)
        arena_fail(builder->arena, GPUFUSE_ERROR_LIMIT, "the shape %s has more than 2^56 elements",
                   shape_text(builder->arena, shape));
    return count;
}

struct tensor tensor_of(struct node *node, struct shape shape) {
    builder_count(node->builder, shape);
    if (node->primitive == NODE_LITERAL)
        return (struct tensor){node, {.shape = shape}};
    return (struct tensor){node, layout_dense(shape)};
}

static struct tensor literal(struct builder *builder, enum gpufuse_dtype dtype, double number,
                             bool parameter) {
    union element value = element_of(dtype_widened(dtype), number);
    return (struct tensor){.node = node_literal(builder, dtype, value, parameter)};
}

struct tensor tensor_number(struct builder *builder, enum gpufuse_dtype dtype, double number) {
    return literal(builder, dtype, number, false);
}

struct tensor tensor_parameter(struct builder *builder, enum gpufuse_dtype dtype, double number) {
    return literal(builder, dtype, number, true);
}

struct tensor tensor_from_data(struct builder *builder, enum gpufuse_dtype dtype,
                               struct shape shape, const void *data, bool secret) {
    int64_t count = builder_count(builder, shape);
    union element *elements = NEW_ARRAY(builder->arena, union element, count);
    for (int64_t i = 0; i < count; i++)
        elements[i] = element_load(dtype, data, i);
    return tensor_of(node_table(builder, dtype, count, elements, secret), shape);
}

struct tensor tensor_table(struct builder *builder, enum gpufuse_dtype dtype, struct shape shape,
                           const union element *elements) {
    return tensor_of(node_table(builder, dtype, shape_count(shape), elements, true), shape);
}

struct tensor tensor_coordinate(struct builder *builder, struct shape shape, int axis) {
    struct node *iota =
        node_make(builder, (struct node){NODE_IOTA, GPUFUSE_I64, .count = shape.dims[axis]});
    return tensor_along(tensor_of(iota, SHAPE(shape.dims[axis])), axis, (int)shape.rank);
}

struct node *tensor_settle(struct tensor x) {
    if (x.node->primitive == NODE_LITERAL || layout_is_identity(&x.layout, x.node->count))
        return x.node;
    struct builder *builder = x.node->builder;
    struct layout layout = layout_collapse(&x.layout);
    return node_make(builder,
                     (struct node){NODE_VIEW, x.node->dtype, .count = shape_count(tensor_shape(x)),
                                   .operands = {x.node}, .layout = INTERN(builder, layout)});
}

struct tensor tensor_reshape(struct tensor x, struct shape shape) {
    if (builder_count(x.node->builder, shape) > 0 && layout_reshape(&x.layout, shape))
        return x;
    return tensor_of(tensor_settle(x), shape);
}

struct tensor tensor_permute(struct tensor x, struct shape order) {
    return (struct tensor){x.node, layout_permute(&x.layout, order)};
}

struct tensor tensor_unpermute(struct tensor x, struct shape order) {
    return tensor_permute(x, shape_inverse(order));
}

struct tensor tensor_move_axis(struct tensor x, int from, int to) {
    struct shape order = {.rank = RANK(x)};
    for (int i = 0, next = 0; i < RANK(x); i++) {
        next += i != to && next == from;
        order.dims[i] = i == to ? from : next++;
    }
    return tensor_permute(x, order);
}

struct tensor tensor_slice(struct tensor x, int axis, int64_t start, int64_t count, int64_t step) {
    x.layout.offset += count > 0 ? start * x.layout.strides[axis] : 0;
    x.layout.strides[axis] *= count > 1 ? step : 1;
    DIM(x, axis) = count;
    return x;
}

struct tensor tensor_flip(struct tensor x, int axis) {
    return tensor_slice(x, axis, DIM(x, axis) - 1, DIM(x, axis), -1);
}

struct tensor tensor_repeat(struct tensor x, int axis, int64_t times) {
    struct shape order = tensor_leading_order(&x, 1);
    int place = (int)shape_inverse(order).dims[axis];
    x = tensor_permute(x, order);
    struct shape shape = tensor_shape(x);
    x = tensor_reshape(x, shape_insert(shape, place + 1, 1));
    x = tensor_expand(x, shape_insert(shape, place + 1, times));
    shape.dims[place] *= times;
    return tensor_unpermute(tensor_reshape(x, shape), order);
}

struct tensor tensor_expand(struct tensor x, struct shape shape) {
    struct builder *builder = x.node->builder;
    struct layout layout = {.shape = shape, .offset = x.layout.offset};
    int added = (int)shape.rank - RANK(x);
    for (int i = 0; i < RANK(x); i++) {
        if (added < 0 || (DIM(x, i) != 1 && DIM(x, i) != shape.dims[added + i]))
            arena_refuse(builder->arena, "the shape %s cannot be broadcast to %s",
                         shape_text(builder->arena, tensor_shape(x)),
                         shape_text(builder->arena, shape));
        layout.strides[added + i] = DIM(x, i) == 1 ? 0 : x.layout.strides[i];
    }
    builder_count(builder, shape);
    return (struct tensor){x.node, layout};
}

struct shape builder_broadcast(struct builder *builder, struct shape a, struct shape b) {
    struct shape result = a.rank >= b.rank ? a : b;
    const struct shape *shorter = a.rank >= b.rank ? &b : &a;
    int64_t *dims = result.dims + result.rank - shorter->rank;
    for (int i = 0; i < shorter->rank; i++) {
        if (dims[i] == 1)
            dims[i] = shorter->dims[i];
        else if (shorter->dims[i] != 1 && shorter->dims[i] != dims[i])
            arena_refuse(builder->arena, "the shapes %s and %s cannot be broadcast together",
                         shape_text(builder->arena, a), shape_text(builder->arena, b));
    }
    return result;
}

struct tensor tensor_along(struct tensor vector, int axis, int rank) {
    struct shape shape = shape_filled(rank, 1);
    shape.dims[axis] = shape_count(tensor_shape(vector));
    return tensor_reshape(vector, shape);
}

/* The leader is an operand that is a whole node, transposed at most; an anchored one if possible.
 */
struct shape tensor_leading_order(const struct tensor *operands, size_t count) {
    const struct tensor *leader = NULL;
    for (size_t i = 0; i < count; i++) {
        const struct tensor *x = &operands[i];
        if ((!leader || (x->node->anchored && !leader->node->anchored)) &&
            x->node->primitive != NODE_LITERAL && layout_is_permutation(&x->layout, x->node->count))
            leader = x;
    }
    return leader ? layout_order(&leader->layout) : shape_of_axes(RANK(operands[0]));
}
