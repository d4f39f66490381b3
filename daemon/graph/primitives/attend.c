/* Finds attention however it is spelt: a product whose left factor is the softmax, along the depth,
 * of pointwise work on another product. That work is rebuilt on NODE_PRODUCTS, which stands for the
 * inner product inside the attention kernel. */
#include "daemon/graph/primitives/match.h"
#include "daemon/graph/primitives/tensor.h"

#define MAX_HEAD_SIZE 128
#define MAX_SCORE_STEPS 12

/* What `node` repeats along each row of `length`, or NULL. */
static struct node *row_value(struct node *node, struct size length) {
    if (!node || node->primitive != NODE_VIEW)
        return NULL;
    const struct layout *layout = node->layout;
    bool spreads = shape_same(layout->shape, SHAPE(node->operands[0]->count, length)) &&
                   SAME(layout->strides[0], 1) && SAME(layout->strides[1], 0) &&
                   SAME(layout->offset, 0);
    return spreads ? unkept(node->operands[0]) : NULL;
}

/* The node that `weights` is the softmax of, or NULL. */
static struct node *find_scores(struct node *weights, struct size length) {
    struct node *powers = operand_of(weights, SCALAR_DIVIDE, 0);
    struct node *sums = row_value(operand_of(weights, SCALAR_DIVIDE, 1), length);
    struct node *inverses = row_value(operand_of(weights, SCALAR_MULTIPLY, 1), length);
    if (is_number(operand_of(inverses, SCALAR_DIVIDE, 0), 1)) {
        powers = operand_of(weights, SCALAR_MULTIPLY, 0);
        sums = operand_of(inverses, SCALAR_DIVIDE, 1);
    }
    struct node *exponents = softmax_exponents(sums);
    bool matches = exponents && unkept(sums->operands[0]) == powers &&
                   layout_is_identity(&sums->reduction->columns, length);
    return matches ? operand_of(exponents, SCALAR_SUBTRACT, 0) : NULL;
}

/* PyTorch's exporter writes Where(IsNaN(p), 0, p), for rows that are masked whole. */
static struct node *find_guarded(struct node *weights) {
    struct node *kept = operand_of(weights, SCALAR_WHERE, 2);
    struct node *tested = operand_of(operand_of(weights, SCALAR_WHERE, 0), SCALAR_IS_NAN, 0);
    return kept == tested && is_number(operand_of(weights, SCALAR_WHERE, 1), 0) ? kept : NULL;
}

struct score_search {
    const struct contraction *sizes;
    struct node *product;
    int steps;
};

static bool gives_scores(const struct node *node, const struct contraction *sizes) {
    const struct contraction *inner = node->contraction;
    return node->primitive == NODE_CONTRACTION && node->dtype == GPUFUSE_F32 &&
           !inner->batch_inside && SAME(inner->batch, sizes->batch) && SAME(inner->m, sizes->m) &&
           SAME(inner->n, sizes->k) && CAN_ASSUME_AT_MOST(inner->k, MAX_HEAD_SIZE);
}

/* `node`, with NODE_PRODUCTS in place of the first suitable product that it is pointwise work on.
 */
static struct node *rebuild(struct score_search *search, struct node *node) {
    if (search->product ? node == search->product : gives_scores(node, search->sizes)) {
        search->product = node;
        return node_make(
            node->builder,
            (struct node){.primitive = NODE_PRODUCTS, .dtype = GPUFUSE_F32, .count = node->count});
    }
    if (node->primitive != NODE_SCALAR || !node->anchored || search->steps++ >= MAX_SCORE_STEPS)
        return node;
    struct node draft = {.primitive = NODE_SCALAR,
                         .dtype = node->dtype,
                         .scalar = node->scalar,
                         .count = node->count};
    for (int i = 0; i < node->operand_count; i++)
        draft.operands[i] = rebuild(search, node->operands[i]);
    return node_make(node->builder, draft);
}

struct node *node_attend(struct node *weights, struct node *values, struct contraction sizes) {
    struct builder *builder = weights->builder;
    struct node *guarded = find_guarded(weights);
    struct node *scores = find_scores(guarded ? guarded : weights, sizes.k);
    if (!scores || !scores->varying || builder->stores_all || sizes.batch_inside ||
        !CAN_ASSUME_AT_MOST(sizes.n, MAX_HEAD_SIZE) || dtype_widened(weights->dtype) != GPUFUSE_F32)
        return NULL;
    struct score_search search = {.sizes = &sizes};
    scores = rebuild(&search, scores);
    if (!search.product)
        return NULL;

    sizes.depth = search.product->contraction->k;
    sizes.guarded = guarded != NULL;
    struct node *const *factors = search.product->operands;
    return node_make(builder, (struct node){.primitive = NODE_ATTENTION,
                                            .dtype = GPUFUSE_F32,
                                            .count = TIMES(TIMES(sizes.batch, sizes.m), sizes.n),
                                            .operands = {factors[0], factors[1], values, scores},
                                            .contraction = INTERN(builder, sizes)});
}
