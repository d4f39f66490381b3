/* A slice of a matrix product is the product of slices, and so is any pointwise work on it. */
#include "daemon/graph/primitives/tensor.h"

#define MAX_VISITS 64

struct narrowing {
    const struct operation *origin; /* of the product */
    struct layout layout;
    int visits;
};

/* Seen through the view that it may be, so that repacked weights are known for what they are. */
static struct tensor factor_as(struct node *factor, struct shape shape) {
    if (factor->primitive != NODE_VIEW)
        return tensor_of(factor, shape);
    return tensor_reshape((struct tensor){factor->operands[0], *factor->layout}, shape);
}

/* Its layout must choose rows by all its axes but the last, which may choose a run of columns. */
static struct tensor narrow_product(struct node *product, struct layout rows) {
    const struct contraction *sizes = product->contraction;
    struct size first = MODULO(rows.offset, sizes->n), columns = SIZE(1);
    struct shape shape = rows.shape;
    if (shape.rank > 0 && SAME(rows.strides[shape.rank - 1], 1))
        columns = shape.dims[--rows.shape.rank];
    bool separates = SAME(sizes->batch, 1) && SURELY_AT_MOST(PLUS(first, columns), sizes->n) &&
                     product->operands[0]->primitive != NODE_LITERAL;
    for (int i = 0; i < rows.shape.rank; i++) {
        separates &= SURELY_DIVIDES(sizes->n, rows.strides[i]) || SAME(shape.dims[i], 1);
        rows.strides[i] = TIMES(OVER(rows.strides[i], sizes->n), sizes->k);
    }
    if (!separates)
        return (struct tensor){0};

    struct size m = shape_count(rows.shape);
    rows.offset = TIMES(OVER(rows.offset, sizes->n), sizes->k);
    rows.strides[rows.shape.rank] = SIZE(1);
    rows.shape = shape_join(rows.shape, SHAPE(sizes->k));
    struct tensor a = {product->operands[0], rows};
    struct tensor b = factor_as(product->operands[1], SHAPE(1, sizes->k, sizes->n));
    a = tensor_reshape(a, SHAPE(1, m, sizes->k));
    return tensor_reshape(tensor_contract(a, tensor_slice(b, 2, first, columns, 1)), shape);
}

/* It has no node if `node` is no pointwise work on the product. */
static struct tensor narrow(struct narrowing *narrowing, struct node *node) {
    struct tensor operands[MAX_OPERANDS] = {0};
    if (!node->anchored || node->origin->id < narrowing->origin->id ||
        narrowing->visits++ >= MAX_VISITS)
        return operands[0];
    if (node->primitive == NODE_CONTRACTION && node->origin == narrowing->origin)
        return narrow_product(node, narrowing->layout);

    bool is_narrowed = false;
    for (int i = 0; node->primitive == NODE_SCALAR && i < node->operand_count; i++) {
        operands[i] = narrow(narrowing, node->operands[i]);
        is_narrowed |= operands[i].node != NULL;
        if (!operands[i].node)
            operands[i] = (struct tensor){node->operands[i], narrowing->layout};
    }
    if (!is_narrowed)
        return (struct tensor){0};
    struct node draft = {.primitive = NODE_SCALAR,
                         .dtype = node->dtype,
                         .scalar = node->scalar,
                         .count = shape_count(narrowing->layout.shape)};
    for (int i = 0; i < node->operand_count; i++)
        draft.operands[i] = tensor_settle(operands[i]);
    return tensor_of(node_make(node->builder, draft), narrowing->layout.shape);
}

struct tensor tensor_narrow(struct tensor x, const struct operation *product) {
    struct tensor y = narrow(&(struct narrowing){.origin = product, .layout = x.layout}, x.node);
    return y.node ? y : x;
}
