/* The tensor operations that give each element of the result from one element of each operand. */
#include "daemon/graph/primitives/tensor.h"

#define MAX_VIEWS_PASSED 4

/* The usual case, which needs no view: single numbers, and whole nodes of the first one's shape. */
static bool are_aligned(const struct tensor *operands, int count) {
    for (const struct tensor *x = operands; x < operands + count; x++) {
        bool is_number = x > operands && x->node->primitive == NODE_LITERAL && RANK(*x) == 0;
        if (!is_number && !(layout_is_identity(&x->layout, x->node->count) &&
                            shape_same(x->layout.shape, operands->layout.shape)))
            return false;
    }
    return true;
}

/* Work on one tensor goes beneath the views that only reorder it. There it can join the kernel that
 * makes the values. */
static struct node *make_scalar(struct builder *builder, struct node draft, int most_views) {
    struct node **tensor = NULL;
    for (int i = 0; i < MAX_OPERANDS && draft.operands[i]; i++) {
        if (draft.operands[i]->primitive == NODE_LITERAL)
            continue;
        most_views = tensor ? 0 : most_views;
        tensor = &draft.operands[i];
    }
    const struct node *view = tensor ? *tensor : NULL;
    if (most_views == 0 || !view || view->primitive != NODE_VIEW || !view->anchored ||
        !layout_is_permutation(view->layout, view->operands[0]->count))
        return node_make(builder, draft);
    *tensor = view->operands[0];
    return node_make(builder,
                     (struct node){.primitive = NODE_VIEW,
                                   .dtype = draft.dtype,
                                   .count = view->count,
                                   .operands = {make_scalar(builder, draft, most_views - 1)},
                                   .layout = view->layout});
}

static struct tensor apply_as(enum scalar scalar, enum gpufuse_dtype dtype,
                              const struct tensor *operands) {
    struct builder *builder = operands[0].node->builder;
    int arity = scalar_rules[scalar].arity;
    struct node draft = {.primitive = NODE_SCALAR,
                         .dtype = dtype,
                         .scalar = scalar,
                         .count = operands[0].node->count};
    struct shape shape = tensor_shape(operands[0]);
    if (are_aligned(operands, arity)) {
        for (int i = 0; i < arity; i++)
            draft.operands[i] = operands[i].node;
        return tensor_of(make_scalar(builder, draft, MAX_VIEWS_PASSED), shape);
    }

    for (int i = 1; i < arity; i++)
        shape = builder_broadcast(builder, shape, tensor_shape(operands[i]));

    struct tensor expanded[MAX_OPERANDS] = {0};
    for (int i = 0; i < arity; i++)
        expanded[i] = tensor_expand(operands[i], shape);
    struct axes order = tensor_leading_order(expanded, arity);
    draft.count = shape_count(shape);
    for (int i = 0; i < arity; i++)
        draft.operands[i] = tensor_settle(tensor_permute(expanded[i], order));
    struct node *node = make_scalar(builder, draft, MAX_VIEWS_PASSED);
    return tensor_unpermute(tensor_of(node, shape_pick(shape, order)), order);
}

struct tensor tensor_apply(enum scalar scalar, const struct tensor *operands) {
    struct node *logarithm = scalar == SCALAR_LOG ? node_softmax_log(operands->node) : NULL;
    if (logarithm)
        return (struct tensor){logarithm, operands->layout};
    enum gpufuse_dtype dtype =
        dtype_widened(tensor_dtype(operands[scalar_rules[scalar].arity - 1]));
    if (scalar == SCALAR_BITS)
        dtype = dtype_of_bits(dtype);
    return apply_as(scalar, scalar_is_test(scalar) ? GPUFUSE_BOOL : dtype, operands);
}

struct tensor tensor_cast(struct tensor x, enum gpufuse_dtype dtype) {
    enum gpufuse_dtype from = tensor_dtype(x);
    if (from == dtype)
        return tensor_round(x);
    if (dtype_widened(from) == dtype)
        return tensor_keep(x, dtype);
    return apply_as(SCALAR_CAST, dtype, &x);
}

struct tensor tensor_keep(struct tensor x, enum gpufuse_dtype dtype) {
    struct node draft = {.primitive = NODE_SCALAR,
                         .dtype = dtype,
                         .scalar = SCALAR_KEEP,
                         .count = x.node->count,
                         .operands = {x.node}};
    if (tensor_dtype(x) != dtype)
        x.node = make_scalar(x.node->builder, draft, MAX_VIEWS_PASSED);
    return x;
}

struct tensor tensor_round(struct tensor x) {
    const struct node *source = x.node;
    while (source->primitive == NODE_VIEW)
        source = source->operands[0];
    bool rounded = source->primitive == NODE_INPUT || source->primitive == NODE_CONSTANT ||
                   source->primitive == NODE_STORE || source->scalar == SCALAR_CAST;
    if (rounded || !dtype_is_half(tensor_dtype(x)))
        return x;
    return apply_as(SCALAR_CAST, tensor_dtype(x), &x);
}

struct tensor tensor_store(struct tensor x) {
    struct node draft = {.primitive = NODE_STORE,
                         .dtype = tensor_dtype(x),
                         .count = tensor_count(x),
                         .operands = {tensor_settle(x)}};
    return tensor_of(node_make(x.node->builder, draft), tensor_shape(x));
}

struct tensor tensor_store_along(struct tensor x, int axis) {
    int last = RANK(x) - 1;
    return tensor_move_axis(tensor_store(tensor_move_axis(x, axis, last)), last, axis);
}

struct tensor tensor_repack(struct tensor x, struct axes order) {
    struct tensor ordered = tensor_permute(x, order);
    if (!node_is_fixed(x.node) || !layout_is_constant(&x.layout) ||
        tensor_count(x).at_hand > x.node->weights ||
        (x.node->primitive != NODE_VIEW && layout_is_identity(&ordered.layout, x.node->count)))
        return x;
    return tensor_unpermute(
        x.node->unpacking ? tensor_store_quantised(ordered) : tensor_store(ordered), order);
}

/* The type of a node that takes some elements from `a` and some from `b`. */
static enum gpufuse_dtype common_dtype(const struct node *a, const struct node *b) {
    return a->dtype == b->dtype ? a->dtype : GPUFUSE_F32;
}

/* Neighbouring axes that are not padded count as one. */
static struct padding describe_padding(struct shape source, struct shape before,
                                       struct shape padded, enum pad_mode mode) {
    struct padding padding = {.mode = mode};
    bool merging = false;
    for (int i = 0; i < source.rank; i++) {
        bool plain = SAME(padded.dims[i], source.dims[i]);
        if (!plain || !merging) {
            padding.source = shape_join(padding.source, SHAPE(1));
            padding.padded = shape_join(padding.padded, SHAPE(1));
            padding.before = shape_join(padding.before, SHAPE(before.dims[i]));
        }
        int64_t last = padding.source.rank - 1;
        padding.source.dims[last] = TIMES(padding.source.dims[last], source.dims[i]);
        padding.padded.dims[last] = TIMES(padding.padded.dims[last], padded.dims[i]);
        merging = plain;
    }
    return padding;
}

static struct size cut_by(struct size pad) {
    return IS_LESS(pad, 0) ? MINUS(0, pad) : SIZE(0);
}

struct tensor tensor_pad(struct tensor x, struct shape before, struct shape after,
                         enum pad_mode mode, struct tensor value) {
    struct builder *builder = x.node->builder;
    struct shape padded = tensor_shape(x);
    for (int i = 0; i < RANK(x); i++) {
        padded.dims[i] = PLUS(padded.dims[i], PLUS(before.dims[i], after.dims[i]));
        if (IS_LESS(padded.dims[i], 0))
            arena_refuse(builder->arena, "the pads cut more than all of axis %d", i);
        struct size start = cut_by(before.dims[i]);
        struct size kept = MINUS(DIM(x, i), PLUS(start, cut_by(after.dims[i])));
        x = tensor_slice(x, i, start, IS_LESS(kept, 0) ? SIZE(0) : kept, 1);
        before.dims[i] = PLUS(before.dims[i], start);
    }
    struct size count = builder_count(builder, padded);
    if (shape_same(padded, tensor_shape(x)))
        return x;
    value = tensor_reshape(value, (struct shape){0});
    if (SAME(tensor_count(x), 0)) {
        if (mode != PAD_CONSTANT && !SAME(count, 0))
            arena_refuse(builder->arena, "an empty tensor can only be padded with a constant");
        return tensor_expand(value, padded);
    }

    struct axes order = tensor_leading_order(&x, 1);
    x = tensor_permute(x, order);
    padded = shape_pick(padded, order);
    struct padding padding =
        describe_padding(tensor_shape(x), shape_pick(before, order), padded, mode);
    struct node draft = {.primitive = NODE_PAD,
                         .dtype = common_dtype(x.node, value.node),
                         .count = count,
                         .operands = {tensor_settle(x)},
                         .padding = INTERN(builder, padding)};
    draft.operands[1] = tensor_settle(value);
    return tensor_unpermute(tensor_of(node_make(builder, draft), padded), order);
}

/* A balanced tree, so that finding an element's part takes few tests. */
static struct tensor concat_in_order(const struct tensor *parts, size_t count, int axis,
                                     struct axes order) {
    if (count == 1)
        return tensor_permute(parts[0], order);
    struct tensor left = concat_in_order(parts, count / 2, axis, order);
    struct tensor right = concat_in_order(parts + count / 2, count - count / 2, axis, order);
    if (IS_EQUAL(DIM(left, axis), 0))
        return right;
    if (IS_EQUAL(DIM(right, axis), 0))
        return left;

    struct builder *builder = left.node->builder;
    struct shape shape = tensor_shape(left);
    shape.dims[axis] = PLUS(shape.dims[axis], DIM(right, axis));
    struct node draft = {.primitive = NODE_CONCAT,
                         .dtype = common_dtype(left.node, right.node),
                         .count = builder_count(builder, shape),
                         .operands = {tensor_settle(left)}};
    draft.operands[1] = tensor_settle(right);
    struct size inner = shape_count(shape_part(shape, axis + 1, (int)shape.rank));
    struct concatenation concatenation = {.left = TIMES(DIM(left, axis), inner),
                                          .right = TIMES(DIM(right, axis), inner)};
    draft.concatenation = INTERN(builder, concatenation);
    return tensor_of(node_make(builder, draft), shape);
}

/* What is appended to a state's tensor takes its order, so that it can stay where it is. */
static struct axes order_of_parts(const struct tensor *parts, size_t count, int axis) {
    const struct node *first = parts->node;
    if (!node_is_carried(first))
        return tensor_leading_order(parts, count);
    struct axes order = tensor_leading_order(parts, 1);
    for (int place = axes_inverse(order).axis[axis]; place > 0; place--)
        order.axis[place] = order.axis[place - 1];
    order.axis[0] = axis;
    struct layout rows = layout_permute(&parts->layout, order);
    return layout_is_identity(&rows, first->count) ? order : tensor_leading_order(parts, count);
}

struct tensor tensor_concat(const struct tensor *parts, size_t count, int axis) {
    struct axes order = order_of_parts(parts, count, axis);
    int place = axes_inverse(order).axis[axis];
    return tensor_unpermute(concat_in_order(parts, count, place, order), order);
}

const struct gathering *gathering_along(struct tensor x, int axis, struct shape result,
                                        bool checked) {
    struct layout first = x.layout;
    first.shape = result;
    first.strides[axis] = SIZE(0);
    struct gathering gathering = {.layout = layout_collapse(&first),
                                  .length = DIM(x, axis),
                                  .stride = x.layout.strides[axis],
                                  .checked = checked};
    return INTERN(x.node->builder, gathering);
}

struct tensor tensor_gather(struct tensor x, int axis, struct tensor indices, bool checked) {
    struct builder *builder = x.node->builder;
    struct size count = tensor_count(indices);
    if (!SAME(count, 0) && IS_EQUAL(DIM(x, axis), 0))
        arena_fail(builder->arena, GPUFUSE_ERROR_INDEX,
                   "any index is out of range: the axis is empty");

    struct node draft = {.primitive = NODE_GATHER,
                         .dtype = tensor_dtype(x),
                         .count = count,
                         .operands = {x.node, tensor_settle(indices)},
                         .gathering = gathering_along(x, axis, tensor_shape(indices), checked)};
    return tensor_of(node_make(builder, draft), tensor_shape(indices));
}
