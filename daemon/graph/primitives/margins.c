/* Which keys does a mask hide? The scores that products of 0 would give are the *bias*. It is
 * worked out at the masks' own size, so once for all heads, and since nodes are interned, once for
 * all layers. A key has no weight if its bias is -inf, or so far below the greatest of its row that
 * no product makes up for it. A row that has the lowest number throughout thus keeps every key. */
#include "daemon/graph/primitives/attend.h"
#include "daemon/graph/primitives/formula.h"
#include "daemon/graph/primitives/match.h"

#include <math.h>

#define LEAST_KEYS 384       /* fewer are too few blocks to pay for a launch */
#define LEAST_LONE_KEYS 1024 /* under a mask of one row: a lone sequence is seldom padded */
#define FEW_QUERIES 8
#define LEAST_KEYS_OF_FEW 2048 /* their kernel takes hundreds of keys at once */
#define MAX_KEYS (1 << 29)

/* Below f16's lowest number, and below the -1e9 that stands for it in the wider types. */
static double hiding_gap(enum gpufuse_dtype dtype) {
    return dtype == GPUFUSE_F16 ? 60000 : 0x1p29;
}

/* Splits an axis of `rows`, if need be and if it can, so that some last axes have `count`. */
static void split_at(struct shape *rows, struct size count) {
    for (int axis = (int)rows->rank - 1; axis >= 0 && rows->rank < MAX_AXES - 1; axis--) {
        struct size extent = rows->dims[axis];
        if (SURELY_DIVIDES(extent, count)) {
            count = OVER(count, extent);
            continue;
        }
        if (!SAME(count, 1) && SURELY_DIVIDES(count, extent)) {
            rows->dims[axis] = OVER(extent, count);
            *rows = shape_insert(*rows, axis + 1, count);
        }
        return;
    }
}

/* A shape for the scores, with the keys last, along whose axes each mask has strides. */
static struct shape shape_for_masks(const struct veil *veils, int count, struct contraction sizes) {
    struct shape rows = SHAPE(TIMES(sizes.batch, sizes.m));
    for (const struct veil *veil = veils; veil < veils + count; veil++) {
        for (int i = 0; i < veil->node->operand_count; i++) {
            const struct node *mask = veil->node->operands[i];
            if (i == veil->through || mask->primitive != NODE_VIEW)
                continue;
            struct shape own = mask->layout->shape;
            for (int axis = 1; axis < own.rank; axis++) {
                struct size inner = shape_count(shape_part(own, axis, (int)own.rank));
                if (SURELY_DIVIDES(sizes.k, inner))
                    split_at(&rows, OVER(inner, sizes.k));
            }
        }
    }
    return shape_join(rows, SHAPE(sizes.k));
}

/* The node in that shape, less the axes along which it only repeats. */
static struct tensor compact(struct node *node, struct shape shape) {
    struct tensor x = node->primitive == NODE_VIEW
                          ? tensor_reshape((struct tensor){node->operands[0], *node->layout}, shape)
                          : tensor_of(node, shape);
    for (int axis = 0; axis < RANK(x); axis++)
        if (SAME(x.layout.strides[axis], 0))
            DIM(x, axis) = SIZE(1);
    return x;
}

static struct tensor bias_of(const struct veil *veils, int count, struct shape shape) {
    struct tensor bias = tensor_number(veils->node->builder, GPUFUSE_F32, 0);
    for (const struct veil *veil = veils; veil < veils + count; veil++) {
        struct tensor operands[MAX_OPERANDS];
        for (int i = 0; i < veil->node->operand_count; i++)
            operands[i] = i == veil->through ? bias : compact(veil->node->operands[i], shape);
        bias = tensor_apply(veil->node->scalar, operands);
    }
    return bias;
}

/* Where every mask adds 0 or selects the scores. */
static struct tensor clearness_of(const struct veil *veils, int count, struct shape shape) {
    struct tensor clear = tensor_number(veils->node->builder, GPUFUSE_BOOL, 1);
    for (const struct veil *veil = veils; veil < veils + count; veil++) {
        if (veil->node->scalar == SCALAR_MAX)
            continue;
        struct tensor mask = compact(veil->node->operands[veil->through == 0], shape);
        if (veil->node->scalar != SCALAR_WHERE)
            mask = POINTWISE("equal(a, 0)", mask);
        clear = APPLY(AND, veil->through == 2 ? APPLY(NOT, mask) : mask, clear);
    }
    return clear;
}

/* Whether the bias is always 0 or -inf. */
static bool only_select(const struct veil *veils, int count) {
    for (const struct veil *veil = veils; veil < veils + count; veil++)
        if (veil->node->scalar != SCALAR_WHERE ||
            !is_number(veil->node->operands[3 - veil->through], -INFINITY))
            return false;
    return true;
}

struct node *node_margins(const struct veil *veils, int count, struct contraction sizes,
                          enum gpufuse_dtype dtype) {
    int least = size_estimate(sizes.m) <= FEW_QUERIES ? LEAST_KEYS_OF_FEW : LEAST_KEYS;
    if (count == 0 || size_estimate(sizes.k) < least || !CAN_ASSUME_AT_MOST(sizes.k, MAX_KEYS))
        return NULL;
    struct builder *builder = veils->node->builder;
    struct shape shape = shape_for_masks(veils, count, sizes);
    struct tensor bias = bias_of(veils, count, shape);
    int last = (int)shape.rank - 1;
    bool selects = only_select(veils, count);
    bool is_per_head = shape_same(tensor_shape(bias), shape) && !SAME(sizes.batch, 1);
    if (RANK(bias) == 0 || !SAME(DIM(bias, last), sizes.k) || (is_per_head && !selects))
        return NULL;
    if (SAME(tensor_count(bias), sizes.k) && size_estimate(sizes.k) < LEAST_LONE_KEYS)
        return NULL;

    struct tensor hidden = APPLY(EQUAL, bias, tensor_number(builder, GPUFUSE_F32, -INFINITY));
    if (!selects)
        hidden = FORMULA(1U << last, "or(b, greatest(a) - a > c)", bias, hidden,
                         tensor_number(builder, GPUFUSE_F32, hiding_gap(dtype)));
    struct tensor key = tensor_cast(tensor_coordinate(builder, shape, last), GPUFUSE_I32);
    struct tensor keys = tensor_size(builder, GPUFUSE_I32, sizes.k);
    struct tensor front = FORMULA(1U << last, "least(where(c, b, a))", key, keys, hidden);
    struct tensor back = FORMULA(1U << last, "least(where(c, b, b - 1 - a))", key, keys, hidden);
    struct tensor clear = FORMULA(1U << last, "sum(where(b, 0, where(c, 1, 0)))", key, hidden,
                                  clearness_of(veils, count, shape));
    clear = POINTWISE("equal(a + b + c, d)", front, back, clear, keys);
    struct tensor margins =
        POINTWISE("or(or(shift_left(a, 32), b), shift_left(c, d))", tensor_cast(front, GPUFUSE_I64),
                  tensor_cast(back, GPUFUSE_I64), tensor_cast(clear, GPUFUSE_I64),
                  tensor_number(builder, GPUFUSE_I64, MARGINS_CLEAR_BIT));
    shape.dims[last] = SIZE(1);
    return tensor_settle(tensor_expand(margins, shape));
}
