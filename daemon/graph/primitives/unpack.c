/* Quantised weights stay in memory as their bytes. The nodes that widen them are marked (see
 * `unpacking` in node.h), and fusion leaves those to the kernels that read the weights. */
#include "daemon/graph/primitives/formula.h"

struct tensor tensor_unpack(struct tensor bytes, int bits, enum gpufuse_dtype dtype) {
    if (bits == 8)
        return bytes;
    struct shape shape = tensor_shape(bytes);
    shape.dims[shape.rank - 1] = TIMES(shape.dims[shape.rank - 1], 8 / bits);
    struct node draft = {.primitive = NODE_UNPACK,
                         .dtype = dtype,
                         .count = builder_count(bytes.node->builder, shape),
                         .operands = {tensor_settle(bytes)},
                         .bits = bits};
    return tensor_of(node_make(bytes.node->builder, draft), shape);
}

struct tensor tensor_pack_halves(struct tensor x) {
    struct size count = tensor_count(x), pairs = OVER_UP(count, 2);
    x = tensor_pad(tensor_reshape(tensor_cast(x, GPUFUSE_U8), SHAPE(count)), SHAPE(0),
                   SHAPE(MINUS(TIMES(pairs, 2), count)), PAD_CONSTANT,
                   tensor_number(x.node->builder, GPUFUSE_U8, 0));
    return POINTWISE("or(and(a, 15), shift_left(b, 4))", tensor_slice(x, 0, SIZE(0), pairs, 2),
                     tensor_slice(x, 0, SIZE(1), pairs, 2));
}

/* The views between a node and the tensor that is to be stored, the nearest first. */
struct views {
    const struct node *view;
    const struct views *rest;
};

static struct node *seen_through(struct node *node, const struct views *views) {
    for (; views; views = views->rest)
        node = node_make(node->builder, (struct node){.primitive = NODE_VIEW,
                                                      .dtype = node->dtype,
                                                      .count = views->view->count,
                                                      .operands = {node},
                                                      .layout = views->view->layout});
    return node;
}

/* Moves the views beneath the arithmetic, down to the bytes, scales and zero points. */
static struct node *reorder(struct node *node, const struct views *views, struct size count) {
    if (node->primitive == NODE_LITERAL)
        return node;
    if (node->unpacking && node->primitive == NODE_VIEW)
        return reorder(node->operands[0], &(struct views){node, views}, count);
    if (node->unpacking && node->primitive == NODE_SCALAR) {
        struct node draft = {
            .primitive = NODE_SCALAR, .dtype = node->dtype, .scalar = node->scalar, .count = count};
        for (int i = 0; i < node->operand_count; i++)
            draft.operands[i] = reorder(node->operands[i], views, count);
        return node_make(node->builder, draft);
    }
    struct node *seen = seen_through(node, views);
    bool is_levels =
        node_is_bytes(node) && !node->unpacking && node->weights >= size_estimate(count);
    return is_levels && seen->primitive == NODE_VIEW
               ? tensor_store(tensor_of(seen, SHAPE(count))).node
               : seen;
}

static bool has_packed_codes(const struct node *node) {
    bool has = node->primitive == NODE_UNPACK;
    for (int i = 0; node->unpacking && i < node->operand_count; i++)
        has |= has_packed_codes(node->operands[i]);
    return has;
}

struct tensor tensor_store_quantised(struct tensor x) {
    if (has_packed_codes(x.node))
        return x;
    return tensor_of(reorder(tensor_settle(x), NULL, tensor_count(x)), tensor_shape(x));
}
