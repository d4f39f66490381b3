#include "daemon/graph/primitives/tensor.h"

struct size builder_count(struct builder *builder, struct shape shape) {
    struct size count = shape_count(shape);
    if (count.at_hand > MAX_ELEMENTS)
        arena_fail(builder->arena, GPUFUSE_ERROR_LIMIT, "the shape %s has more than 2^56 elements",
                   shape_text(builder->arena, shape));
    return count;
}

struct tensor tensor_of(struct node *node, struct shape shape) {
    builder_count(node->builder, shape);
    if (node->primitive == NODE_LITERAL)
        return (struct tensor){.node = node, .layout.shape = shape};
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

struct tensor tensor_size(struct builder *builder, enum gpufuse_dtype dtype, struct size size) {
    struct known known = known_of_size(dtype_widened(dtype), size);
    return (struct tensor){.node = node_of_known(builder, dtype, 1, &known, false)};
}

struct tensor tensor_from_data(struct builder *builder, enum gpufuse_dtype dtype,
                               struct shape shape, const void *data, bool secret) {
    int64_t count = size_pin(builder_count(builder, shape));
    union element *elements = NEW_ARRAY(builder->arena, union element, count);
    for (int64_t i = 0; i < count; i++)
        elements[i] = element_load(dtype, data, i);
    return tensor_of(node_table(builder, dtype_unpacked(dtype), count, elements, secret), shape);
}

struct tensor tensor_table(struct builder *builder, enum gpufuse_dtype dtype, struct shape shape,
                           const union element *elements) {
    return tensor_of(node_table(builder, dtype, size_pin(shape_count(shape)), elements, true),
                     shape);
}

struct tensor tensor_coordinate(struct builder *builder, struct shape shape, int axis) {
    struct node *iota = node_make(
        builder,
        (struct node){.primitive = NODE_IOTA, .dtype = GPUFUSE_I64, .count = shape.dims[axis]});
    return tensor_along(tensor_of(iota, SHAPE(shape.dims[axis])), axis, (int)shape.rank);
}

struct node *tensor_settle(struct tensor x) {
    return x.node->primitive == NODE_LITERAL ? x.node : tensor_spread(x);
}

struct node *tensor_spread(struct tensor x) {
    if (layout_is_identity(&x.layout, x.node->count))
        return x.node;
    struct builder *builder = x.node->builder;
    struct layout layout = layout_collapse(&x.layout);
    return node_make(builder, (struct node){.primitive = NODE_VIEW,
                                            .dtype = x.node->dtype,
                                            .count = tensor_count(x),
                                            .operands = {x.node},
                                            .layout = INTERN(builder, layout)});
}

struct tensor tensor_reshape(struct tensor x, struct shape shape) {
    if (!SAME(builder_count(x.node->builder, shape), 0) && layout_reshape(&x.layout, shape))
        return x;
    return tensor_of(tensor_settle(x), shape);
}

struct tensor tensor_permute(struct tensor x, struct axes order) {
    return (struct tensor){x.node, layout_permute(&x.layout, order)};
}

struct tensor tensor_unpermute(struct tensor x, struct axes order) {
    return tensor_permute(x, axes_inverse(order));
}

struct tensor tensor_move_axis(struct tensor x, int from, int to) {
    struct axes order = {.count = RANK(x)};
    for (int i = 0, next = 0; i < RANK(x); i++) {
        next += i != to && next == from;
        order.axis[i] = i == to ? from : next++;
    }
    return tensor_permute(x, order);
}

struct tensor tensor_slice(struct tensor x, int axis, struct size start, struct size count,
                           int64_t step) {
    if (IS_LESS(0, count))
        x.layout.offset = PLUS(x.layout.offset, TIMES(start, x.layout.strides[axis]));
    if (step != 1 && IS_LESS(1, count))
        x.layout.strides[axis] = TIMES(x.layout.strides[axis], step);
    DIM(x, axis) = count;
    return x;
}

struct tensor tensor_flip(struct tensor x, int axis) {
    return tensor_slice(x, axis, MINUS(DIM(x, axis), 1), DIM(x, axis), -1);
}

struct tensor tensor_repeat(struct tensor x, int axis, struct size times) {
    struct axes order = tensor_leading_order(&x, 1);
    int place = axes_inverse(order).axis[axis];
    x = tensor_permute(x, order);
    struct shape shape = tensor_shape(x);
    x = tensor_reshape(x, shape_insert(shape, place + 1, SIZE(1)));
    x = tensor_expand(x, shape_insert(shape, place + 1, times));
    shape.dims[place] = TIMES(shape.dims[place], times);
    return tensor_unpermute(tensor_reshape(x, shape), order);
}

/* Whether an axis is of size 1. If its partner is as long at hand, it is taken to be always so. */
static bool is_stretched(struct size size, struct size partner) {
    return SAME(size, 1) || (size.at_hand != partner.at_hand && IS_EQUAL(size, 1));
}

struct tensor tensor_expand(struct tensor x, struct shape shape) {
    struct builder *builder = x.node->builder;
    struct layout layout = {.shape = shape, .offset = x.layout.offset};
    int added = (int)shape.rank - RANK(x);
    for (int i = 0; i < RANK(x); i++) {
        bool is_single = added >= 0 && is_stretched(DIM(x, i), shape.dims[added + i]);
        if (added < 0 || (!is_single && !IS_EQUAL(DIM(x, i), shape.dims[added + i])))
            arena_refuse(builder->arena, "the shape %s cannot be broadcast to %s",
                         shape_text(builder->arena, tensor_shape(x)),
                         shape_text(builder->arena, shape));
        layout.strides[added + i] = is_single ? SIZE(0) : x.layout.strides[i];
    }
    builder_count(builder, shape);
    return (struct tensor){x.node, layout};
}

struct shape builder_broadcast(struct builder *builder, struct shape a, struct shape b) {
    struct shape result = a.rank >= b.rank ? a : b;
    const struct shape *shorter = a.rank >= b.rank ? &b : &a;
    struct size *dims = result.dims + result.rank - shorter->rank;
    for (int i = 0; i < shorter->rank; i++) {
        if (is_stretched(dims[i], shorter->dims[i]))
            dims[i] = shorter->dims[i];
        else if (!is_stretched(shorter->dims[i], dims[i]) && !IS_EQUAL(shorter->dims[i], dims[i]))
            arena_refuse(builder->arena, "the shapes %s and %s cannot be broadcast together",
                         shape_text(builder->arena, a), shape_text(builder->arena, b));
    }
    return result;
}

struct tensor tensor_along(struct tensor vector, int axis, int rank) {
    struct shape shape = shape_filled(rank, 1);
    shape.dims[axis] = tensor_count(vector);
    return tensor_reshape(vector, shape);
}

static int claim_to_lead(const struct node *node) {
    return node_is_carried(node) ? 2 : node->anchored;
}

/* A part of a node, as some of its channels are, whose last axis is not the one along memory. */
static bool is_turned_slice(const struct tensor *x) {
    struct layout layout = layout_collapse(&x->layout);
    struct axes order = layout_order(&layout);
    layout = layout_permute(&layout, order);
    int last = order.count - 1;
    bool is_so = last > 0 && order.axis[last] != last && SAME(layout.strides[last], 1);
    for (int i = 0; i < last; i++)
        is_so = is_so && SURELY_AT_MOST(TIMES(layout.strides[i + 1], layout.shape.dims[i + 1]),
                                        layout.strides[i]);
    return is_so;
}

/* The leader is an operand that is a whole node, transposed at most; if possible a state's, which
 * can then stay where it is, or else an anchored one. Failing that, it is a turned slice. */
struct axes tensor_leading_order(const struct tensor *operands, size_t count) {
    const struct tensor *leader = NULL;
    for (size_t i = 0; i < count; i++) {
        const struct tensor *x = &operands[i];
        if ((!leader || claim_to_lead(x->node) > claim_to_lead(leader->node)) &&
            x->node->primitive != NODE_LITERAL && layout_is_permutation(&x->layout, x->node->count))
            leader = x;
    }
    for (size_t i = 0; i < count && !leader; i++)
        if (is_turned_slice(&operands[i]))
            leader = &operands[i];
    return leader ? layout_order(&leader->layout) : axes_in_order(RANK(operands[0]));
}
