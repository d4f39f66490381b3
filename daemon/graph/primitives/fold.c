/* Computes small nodes on the host. This is how shapes and axes that a graph computes are known
 * when planning, and why arithmetic on inline numbers costs nothing at run time. */
#include "daemon/graph/primitives/node.h"

#include <inttypes.h>

#define MAX_FOLDED_ELEMENTS 64
#define MAX_FOLDED_ROW 256
#define MAX_SHAPING_ELEMENTS 65536 /* of a node that a shape depends on, which must be folded */

bool node_is_known(const struct node *node) {
    return node->primitive == NODE_LITERAL || node->primitive == NODE_TABLE ||
           node->primitive == NODE_IOTA;
}

union element node_element(const struct node *node, int64_t position) {
    if (node->primitive == NODE_IOTA)
        return (union element){.integer = position};
    return node->primitive == NODE_LITERAL ? node->value : node->elements[position];
}

static int64_t wrap(int64_t value, int64_t period) {
    return (value % period + period) % period;
}

int64_t padding_source(const struct padding *padding, int axis, int64_t coordinate) {
    int64_t size = padding->source.dims[axis], at = coordinate - padding->before.dims[axis];
    switch (padding->mode) {
    case PAD_REFLECT:
        at = wrap(at, MAX(2 * (size - 1), 1));
        return at < size ? at : 2 * (size - 1) - at;
    case PAD_EDGE:
        return MAX(0, MIN(at, size - 1));
    case PAD_WRAP:
        return wrap(at, size);
    default:
        return at >= 0 && at < size ? at : -1;
    }
}

static union element fold_scalar(const struct node *node, int64_t position) {
    union element operands[MAX_OPERANDS] = {0};
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = node_element(node->operands[i], position);
    return scalar_evaluate(node->scalar, node->operands[node->operand_count - 1]->dtype,
                           node->dtype, operands);
}

static union element fold_pad(const struct node *node, int64_t position) {
    const struct padding *padding = node->padding;
    int64_t source = 0, stride = 1;
    for (int axis = (int)padding->source.rank - 1; axis >= 0; axis--) {
        int64_t at = padding_source(padding, axis, position % padding->padded.dims[axis]);
        if (at < 0)
            return node_element(node->operands[1], 0);
        source += at * stride;
        stride *= padding->source.dims[axis];
        position /= padding->padded.dims[axis];
    }
    return node_element(node->operands[0], source);
}

static union element fold_concat(const struct node *node, int64_t position) {
    int64_t left = node->concatenation->left, right = node->concatenation->right;
    int64_t row = position / (left + right), column = position % (left + right);
    return column < left ? node_element(node->operands[0], row * left + column)
                         : node_element(node->operands[1], row * right + column - left);
}

static union element fold_gather(struct arena *arena, const struct node *node, int64_t position) {
    const struct gathering *gathering = node->gathering;
    int64_t index = node_element(node->operands[1], position).integer;
    if (index < -gathering->length || index >= gathering->length)
        arena_fail(arena, GPUFUSE_ERROR_INDEX,
                   "the index %" PRId64 " is out of range for an axis of %" PRId64, index,
                   gathering->length);
    return node_element(node->operands[0], layout_locate(&gathering->layout, position) +
                                               wrap(index, gathering->length) * gathering->stride);
}

static union element fold_reduce(const struct node *node, int64_t row) {
    const struct reduction *reduction = node->reduction;
    enum gpufuse_dtype exact = dtype_is_float(node->dtype) ? GPUFUSE_F64 : node->dtype;
    union element pair[2] = {scalar_identity(node->scalar, exact)};
    for (int64_t column = 0; column < reduction->length; column++) {
        pair[1] = node_element(node->operands[0], layout_locate(&reduction->rows, row) +
                                                      layout_locate(&reduction->columns, column));
        pair[0] = scalar_evaluate(node->scalar, exact, exact, pair);
    }
    return element_fit(node->dtype, pair[0]);
}

static union element fold_element(struct arena *arena, const struct node *node, int64_t position) {
    switch (node->primitive) {
    case NODE_VIEW:
        return node_element(node->operands[0], layout_locate(node->layout, position));
    case NODE_PAD:
        return fold_pad(node, position);
    case NODE_CONCAT:
        return fold_concat(node, position);
    case NODE_GATHER:
        return fold_gather(arena, node, position);
    case NODE_REDUCE:
        return fold_reduce(node, position);
    default:
        return fold_scalar(node, position);
    }
}

static bool can_fold(const struct builder *builder, const struct node *node) {
    bool needed = builder->operation && builder->operation->sets_shape;
    if (node->count > (needed ? MAX_SHAPING_ELEMENTS : MAX_FOLDED_ELEMENTS))
        return false;
    if (node->primitive == NODE_REDUCE)
        return needed ? node->count * node->reduction->length <= MAX_SHAPING_ELEMENTS
                      : node->reduction->length <= MAX_FOLDED_ROW;
    return node->primitive == NODE_SCALAR ||
           (node->primitive >= NODE_VIEW && node->primitive <= NODE_GATHER);
}

struct node *node_fold(struct builder *builder, const struct node *draft) {
    bool uniform = draft->primitive == NODE_SCALAR, parameter = false, secret = false;
    for (int i = 0; i < draft->operand_count; i++) {
        const struct node *operand = draft->operands[i];
        if (!node_is_known(operand))
            return NULL;
        uniform &= operand->primitive == NODE_LITERAL;
        parameter |= operand->parameter;
        secret |= operand->secret;
    }
    if (uniform)
        return node_literal(builder, draft->dtype, fold_scalar(draft, 0), parameter);
    if (!can_fold(builder, draft))
        return NULL;

    union element *elements = builder_table(builder, draft->count);
    for (int64_t i = 0; i < draft->count; i++)
        elements[i] = fold_element(builder->arena, draft, i);
    return node_table(builder, draft->dtype, draft->count, elements, secret);
}
