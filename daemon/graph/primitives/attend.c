#include "daemon/graph/primitives/attend.h"

#include "daemon/graph/primitives/match.h"

#define MAX_HEAD_SIZE 1024
#define MAX_SCORE_STEPS 12
#define MAX_FACTOR_STEPS 6

struct factors {
    struct tensor left, right;
};

static void **product_slot(const struct node *node) {
    return map_slot(node->builder->arena, &node->builder->products, &node->id, sizeof node->id);
}

void attend_note_product(struct tensor result, struct tensor a, struct tensor b) {
    struct factors factors = {a, b};
    if (result.node->dtype == GPUFUSE_F32 && result.node->primitive != NODE_ATTENTION &&
        layout_is_identity(&result.layout, result.node->count))
        *product_slot(result.node) = arena_copy(a.node->builder->arena, &factors, sizeof factors);
}

/* What `node` repeats along each row of `length`, or NULL. */
static struct node *row_value(struct node *node, struct size length) {
    if (!node || node->primitive != NODE_VIEW)
        return NULL;
    struct layout layout = *node->layout;
    struct size rows = node->operands[0]->count;
    bool spreads = SAME(node->count, TIMES(rows, length)) &&
                   layout_reshape(&layout, SHAPE(rows, length)) &&
                   (SAME(rows, 1) || SAME(layout.strides[0], 1)) && SAME(layout.strides[1], 0) &&
                   SAME(layout.offset, 0);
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
    struct contraction *sizes; /* the product gives their depth */
    struct node *product;
    struct node *products; /* what takes its place */
    struct node *queries, *keys;
    int steps;
};

static struct node *make_scalar(enum scalar scalar, const struct node *like, struct node *a,
                                struct node *b) {
    return node_make(like->builder, (struct node){.primitive = NODE_SCALAR,
                                                  .dtype = like->dtype,
                                                  .scalar = scalar,
                                                  .count = like->count,
                                                  .operands = {a, b}});
}

static struct node *make_view(struct node *source, struct layout layout) {
    return tensor_settle((struct tensor){source, layout});
}

/* Exporters scale queries and keys, which would take a copy of each. The products take it over. */
static struct node *unscale(struct score_search *search, struct node *factor, int steps) {
    if (factor->primitive == NODE_VIEW && steps > 0)
        return make_view(unscale(search, factor->operands[0], steps - 1), *factor->layout);
    struct node *scale = operand_of(factor, SCALAR_MULTIPLY, 1);
    struct node *x = scale ? unkept(factor)->operands[0] : NULL;
    if (!x || scale->primitive != NODE_LITERAL || x->dtype != factor->dtype ||
        !SAME(x->count, factor->count))
        return factor;
    struct node *products = search->products, *earlier = operand_of(products, SCALAR_MULTIPLY, 1);
    if (earlier) {
        scale = make_scalar(SCALAR_MULTIPLY, earlier, earlier, scale);
        products = products->operands[0];
    }
    search->products = make_scalar(SCALAR_MULTIPLY, products, products, scale);
    return x;
}

static bool take_product(struct score_search *search, struct node *node) {
    struct contraction *sizes = search->sizes;
    const struct factors *factors = node->anchored ? *product_slot(node) : NULL;
    if (!factors || !SAME(DIM(factors->left, 0), sizes->batch) ||
        !SAME(DIM(factors->left, 1), sizes->m) || !SAME(DIM(factors->right, 2), sizes->k) ||
        !CAN_ASSUME_AT_MOST(DIM(factors->left, 2), MAX_HEAD_SIZE))
        return false;
    sizes->depth = DIM(factors->left, 2);
    search->product = node;
    search->products = node_make(
        node->builder,
        (struct node){.primitive = NODE_PRODUCTS, .dtype = GPUFUSE_F32, .count = node->count});
    search->queries = unscale(search, tensor_settle(factors->left), MAX_FACTOR_STEPS);
    search->keys = unscale(search, tensor_settle(factors->right), MAX_FACTOR_STEPS);
    return true;
}

/* `node`, with NODE_PRODUCTS in place of the first suitable product that it is pointwise work on.
 */
static struct node *rebuild(struct score_search *search, struct node *node) {
    if (search->product ? node == search->product : take_product(search, node))
        return search->products;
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

/* The one operand that rebuilding changed, since it alone depends on the products; else -1. */
static int changed_operand(const struct node *node, const struct node *rebuilt) {
    int changed = -1;
    for (int i = 0; i < node->operand_count; i++) {
        if (node->operands[i] == rebuilt->operands[i])
            continue;
        if (changed >= 0)
            return -1;
        changed = i;
    }
    return changed;
}

/* Lists the last steps towards the scores, as far back as they only add, select and round. */
static int find_veils(const struct score_search *search, const struct node *node,
                      const struct node *rebuilt, struct veil veils[MAX_SCORE_STEPS]) {
    if (node == search->product || node->primitive != NODE_SCALAR)
        return 0;
    int through = changed_operand(node, rebuilt);
    if (through < 0 || dtype_widened(node->operands[through]->dtype) != GPUFUSE_F32)
        return 0;
    bool hides = node->scalar == SCALAR_ADD || node->scalar == SCALAR_WHERE ||
                 (node->scalar == SCALAR_SUBTRACT && through == 0) || node->scalar == SCALAR_MAX;
    if (!hides && node->scalar != SCALAR_KEEP && node->scalar != SCALAR_CAST)
        return 0;
    int count = find_veils(search, node->operands[through], rebuilt->operands[through], veils);
    if (hides)
        veils[count++] = (struct veil){.node = node, .through = through};
    return count;
}

/* `node` is matrices of `sheet` elements. If they are equal in runs, this has one of each run, and
 * sets `*run`; else NULL. */
static struct node *without_repeats(struct node *node, struct size sheet, struct size *run,
                                    int steps) {
    if (node->primitive != NODE_VIEW || steps == 0)
        return NULL;
    struct layout layout = *node->layout;
    int rank = (int)layout.shape.rank, axis = rank - 1;
    while (axis >= 0 && !SAME(shape_count(shape_part(layout.shape, axis + 1, rank)), sheet))
        axis--;
    if (axis < 0)
        return NULL;
    struct node *source = node->operands[0];
    if (SAME(layout.strides[axis], 0)) {
        *run = layout.shape.dims[axis];
        layout.shape.dims[axis] = SIZE(1);
        return make_view(source, layout);
    }
    bool turns_each = axis == 0 && SAME(layout.strides[0], sheet) &&
                      layout_is_permutation(&layout, source->count);
    if (!turns_each || !(source = without_repeats(source, sheet, run, steps - 1)))
        return NULL;
    layout.shape.dims[0] = OVER(layout.shape.dims[0], *run);
    return make_view(source, layout);
}

/* Heads that share keys and values are one head with all their queries, and no position moves. */
static void join_heads(struct node **keys, struct node **values, struct contraction *sizes) {
    struct size run, other;
    struct node *own_keys =
        without_repeats(*keys, TIMES(sizes->k, sizes->depth), &run, MAX_FACTOR_STEPS);
    struct node *own_values =
        without_repeats(*values, TIMES(sizes->k, sizes->n), &other, MAX_FACTOR_STEPS);
    if (!own_keys || !own_values || !SAME(run, other) || !SURELY_DIVIDES(run, sizes->batch))
        return;
    *keys = own_keys;
    *values = own_values;
    sizes->batch = OVER(sizes->batch, run);
    sizes->m = TIMES(sizes->m, run);
}

struct node *node_attend(struct tensor weights, struct tensor values, struct contraction sizes) {
    struct builder *builder = weights.node->builder;
    if (!weights.node->anchored || builder->stores_all || sizes.batch_inside ||
        dtype_widened(tensor_dtype(weights)) != GPUFUSE_F32)
        return NULL;
    struct node *settled = tensor_settle(weights), *guarded = find_guarded(settled);
    struct node *scores = find_scores(guarded ? guarded : settled, sizes.k);
    if (!scores || !scores->varying || !CAN_ASSUME_AT_MOST(sizes.n, MAX_HEAD_SIZE))
        return NULL;
    struct score_search search = {.sizes = &sizes};
    struct node *rebuilt = rebuild(&search, scores);
    if (!search.product)
        return NULL;

    struct veil veils[MAX_SCORE_STEPS];
    int veil_count = find_veils(&search, scores, rebuilt, veils);
    struct node draft = {.primitive = NODE_ATTENTION,
                         .dtype = GPUFUSE_F32,
                         .count = TIMES(TIMES(sizes.batch, sizes.m), sizes.n),
                         .operands = {search.queries, search.keys, tensor_settle(values), rebuilt}};
    draft.operands[4] = node_margins(veils, veil_count, sizes, search.queries->dtype);
    sizes.guarded = guarded != NULL;
    join_heads(&draft.operands[1], &draft.operands[2], &sizes);
    draft.contraction = INTERN(builder, sizes);
    return node_make(builder, draft);
}
