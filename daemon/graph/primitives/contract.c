/* Matrix products. */
#include "daemon/graph/primitives/tensor.h"

struct tensor tensor_factor(struct tensor x) {
    bool lowered = x.node->builder->graph->precision == PRECISION_F16;
    return lowered && tensor_dtype(x) == GPUFUSE_F32 ? tensor_keep(x, GPUFUSE_F16) : x;
}

/* A matrix times a vector uses each element once, so tiles gain nothing: it is a reduction. */
static struct tensor contract_vector(struct tensor a, struct tensor b) {
    struct size batch = DIM(a, 0), m = DIM(a, 1), k = DIM(a, 2), n = DIM(b, 2);
    struct tensor matrix = SAME(m, 1) ? tensor_move_axis(b, 1, 2) : a;
    struct tensor vector = tensor_reshape(SAME(m, 1) ? a : b, SHAPE(batch, 1, k));
    struct tensor products = APPLY(MULTIPLY, matrix, vector);
    return tensor_reshape(tensor_reduce(products, SCALAR_ADD, 1U << 2), SHAPE(batch, m, n));
}

struct tensor tensor_contract(struct tensor a, struct tensor b, bool batch_inside) {
    struct builder *builder = a.node->builder;
    struct contraction sizes = {.batch = DIM(a, 0),
                                .m = DIM(a, 1),
                                .n = DIM(b, 2),
                                .k = DIM(a, 2),
                                .batch_inside = batch_inside && !SAME(DIM(a, 0), 1)};
    struct shape shape =
        batch_inside ? SHAPE(sizes.m, sizes.batch, sizes.n) : SHAPE(sizes.batch, sizes.m, sizes.n);
    enum gpufuse_dtype dtype = dtype_widened(tensor_dtype(a));
    if (SAME(builder_count(builder, shape), 0) || IS_EQUAL(sizes.k, 0))
        return tensor_expand(tensor_number(builder, dtype, 0), shape);
    builder_count(builder, SHAPE(sizes.batch, sizes.m, sizes.n, sizes.k));

    if (SAME(sizes.m, 1) || SAME(sizes.n, 1)) {
        struct tensor result = contract_vector(a, b);
        return batch_inside ? tensor_move_axis(result, 0, 1) : result;
    }
    struct node *left = tensor_settle(a);
    struct node *right =
        tensor_settle(tensor_repack(b, builder->weights_by_depth ? AXES(0, 2, 1) : AXES(0, 1, 2)));
    struct node *node = node_attend(left, right, sizes);
    if (!node)
        node = node_make(builder, (struct node){.primitive = NODE_CONTRACTION,
                                                .dtype = dtype,
                                                .count = shape_count(shape),
                                                .operands = {left, right},
                                                .contraction = INTERN(builder, sizes)});
    return tensor_of(node, shape);
}
