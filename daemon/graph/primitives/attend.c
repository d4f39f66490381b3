#include "daemon/graph/primitives/attend.h"

#include "daemon/graph/primitives/match.h"

#define MAX_HEAD_SIZE 1024
#define MAX_SCORE_STEPS 12
#define MAX_FACTOR_STEPS 6
#define MANY_QUERIES 512
#define FEW_QUERIES 16
#define REGISTER_HEADS 256 /* a key and a value together */
#define MAX_STORED_SCORES (1 << 26)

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

/* Models often take the softmax in f32, and cast it to the values' type. Tensor cores round the
 * weights to that type anyway. */
static struct node *find_cast(struct node *weights, enum gpufuse_dtype dtype) {
    const struct builder *builder = weights->builder;
    struct node *exact = operand_of(weights, SCALAR_CAST, 0);
    bool is_theirs = builder->has_tensor_cores && !builder->graph->reproducible &&
                     dtype_is_half(dtype) && unkept(weights)->dtype == dtype;
    return is_theirs && exact && exact->dtype == GPUFUSE_F32 ? exact : NULL;
}

/* What may be a softmax, and what stands between it and the weights. */
struct wrapped {
    struct node *node;
    bool is_guarded, is_cast;
};

static struct wrapped unwrap(struct node *weights, enum gpufuse_dtype dtype) {
    struct wrapped found = {0};
    while (weights) {
        struct node *guarded = find_guarded(weights), *cast = find_cast(weights, dtype);
        found = (struct wrapped){weights, found.is_guarded || guarded, found.is_cast || cast};
        weights = guarded ? guarded : cast;
    }
    return found;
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

/* Exporters scale queries and keys, which would take a copy of each. The products take it over. */
static struct node *unscale(struct score_search *search, struct node *factor, int steps) {
    if (factor->primitive == NODE_VIEW && steps > 0)
        return tensor_settle(
            (struct tensor){unscale(search, factor->operands[0], steps - 1), *factor->layout});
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

struct veils {
    struct veil list[MAX_SCORE_STEPS];
    int count;
};

/* Lists the last steps towards the scores, as far back as they only add, select and round. Returns
 * `rebuilt` without those that add or select. */
static struct node *unveil(const struct score_search *search, const struct node *node,
                           struct node *rebuilt, struct veils *veils) {
    if (node == search->product || node->primitive != NODE_SCALAR)
        return rebuilt;
    int through = changed_operand(node, rebuilt);
    if (through < 0 || dtype_widened(node->operands[through]->dtype) != GPUFUSE_F32)
        return rebuilt;
    bool masks = node->scalar == SCALAR_ADD || node->scalar == SCALAR_WHERE ||
                 (node->scalar == SCALAR_SUBTRACT && through == 0);
    bool rounds = node->scalar == SCALAR_KEEP || node->scalar == SCALAR_CAST;
    if (!masks && !rounds && node->scalar != SCALAR_MAX)
        return rebuilt;
    struct node *operands[] = {rebuilt->operands[0], rebuilt->operands[1], NULL};
    operands[through] = unveil(search, node->operands[through], rebuilt->operands[through], veils);
    if (!rounds)
        veils->list[veils->count++] = (struct veil){.node = node, .through = through};
    return masks ? operands[through] : make_scalar(node->scalar, node, operands[0], operands[1]);
}

/* `node` as so many matrices, which lie along as many axes as its view has. A view that only turns
 * each matrix of another view becomes one with it. */
static struct tensor matrices_of(struct node *node, struct size batch, struct size rows,
                                 struct size columns, int steps) {
    struct size rest = batch;
    struct tensor x = node->primitive == NODE_VIEW
                          ? (struct tensor){node->operands[0], *node->layout}
                          : tensor_of(node, SHAPE(node->count));
    int outer = 0;
    for (; outer < MIN(RANK(x), MAX_AXES - 3) && SURELY_DIVIDES(DIM(x, outer), rest); outer++)
        rest = OVER(rest, DIM(x, outer));
    struct shape shape = shape_part(tensor_shape(x), 0, outer);
    if (outer == 0 || !SAME(rest, 1))
        shape = shape_join(shape, SHAPE(rest));
    x = tensor_reshape(x, shape_join(shape, SHAPE(rows, columns)));
    struct tensor turned = tensor_move_axis(x, RANK(x) - 1, RANK(x) - 2);
    if (steps == 0 || x.node->primitive != NODE_VIEW || x.node == node ||
        !layout_is_identity(&turned.layout, x.node->count))
        return x;
    turned = matrices_of(x.node, batch, columns, rows, steps - 1);
    return tensor_move_axis(turned, RANK(turned) - 1, RANK(turned) - 2);
}

/* Heads that share keys and values are one head with all their queries, and no position moves. But
 * many queries share them well enough, and under a mask a tile had better not span two heads. */
static void join_heads(struct node *attention, struct contraction *sizes) {
    struct node **operands = attention->operands;
    if (operands[1]->primitive != NODE_VIEW || operands[2]->primitive != NODE_VIEW)
        return;
    struct tensor keys =
        matrices_of(operands[1], sizes->batch, sizes->depth, sizes->k, MAX_FACTOR_STEPS);
    struct tensor values =
        matrices_of(operands[2], sizes->batch, sizes->k, sizes->n, MAX_FACTOR_STEPS);
    struct size run = DIM(keys, RANK(keys) - 3);
    if (SAME(keys.layout.strides[RANK(keys) - 3], 0) &&
        SAME(values.layout.strides[RANK(values) - 3], 0) &&
        SAME(DIM(values, RANK(values) - 3), run) &&
        (!operands[4] || size_estimate(sizes->m) < MANY_QUERIES)) {
        DIM(keys, RANK(keys) - 3) = DIM(values, RANK(values) - 3) = SIZE(1);
        sizes->batch = OVER(sizes->batch, run);
        sizes->m = TIMES(sizes->m, run);
    }
    operands[1] = tensor_settle(keys);
    operands[2] = tensor_settle(values);
}

/* Without tensor cores a GPU has no registers for wide heads, and two products are some times
 * faster. So it stores their scores, as long as those take little memory. */
static bool is_faster_stored(const struct score_search *search) {
    const struct contraction *sizes = search->sizes;
    return search->product->builder->packs_channels && !dtype_is_half(search->queries->dtype) &&
           size_estimate(PLUS(sizes->depth, sizes->n)) > REGISTER_HEADS &&
           size_estimate(sizes->m) >= FEW_QUERIES &&
           size_estimate(search->product->count) <= MAX_STORED_SCORES;
}

/* Such keys are all in use, unlike those of a cache of fixed size, so masks hide few. */
static bool grows_with_state(const struct node *node) {
    while (node->primitive == NODE_VIEW)
        node = node->operands[0];
    return node->primitive == NODE_CONCAT && node_is_carried(node->operands[0]);
}

struct node *node_attend(struct tensor weights, struct tensor values, struct contraction sizes) {
    struct builder *builder = weights.node->builder;
    if (!weights.node->anchored || builder->stores_all || sizes.batch_inside ||
        dtype_widened(tensor_dtype(weights)) != GPUFUSE_F32)
        return NULL;
    struct wrapped softmax = unwrap(tensor_settle(weights), tensor_dtype(values));
    struct node *scores = find_scores(softmax.node, sizes.k);
    if (!scores || !scores->varying || !CAN_ASSUME_AT_MOST(sizes.n, MAX_HEAD_SIZE))
        return NULL;
    struct score_search search = {.sizes = &sizes};
    struct node *rebuilt = rebuild(&search, scores);
    if (!search.product || is_faster_stored(&search) ||
        (softmax.is_cast && search.queries->dtype != tensor_dtype(values)))
        return NULL;

    struct veils veils = {0};
    struct node *unveiled = unveil(&search, scores, rebuilt, &veils);
    struct node draft = {.primitive = NODE_ATTENTION,
                         .dtype = GPUFUSE_F32,
                         .count = TIMES(TIMES(sizes.batch, sizes.m), sizes.n),
                         .operands = {search.queries, search.keys, tensor_settle(values), rebuilt}};
    if (size_estimate(sizes.m) >= FEW_QUERIES || !grows_with_state(draft.operands[2]))
        draft.operands[4] = node_margins(veils.list, veils.count, sizes, search.queries->dtype);
    draft.operands[5] = draft.operands[4] ? unveiled : NULL;
    sizes.guarded = softmax.is_guarded;
    join_heads(&draft, &sizes);
    draft.contraction = INTERN(builder, sizes);
    return node_make(builder, draft);
}
