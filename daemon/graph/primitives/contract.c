/* Matrix products. */
#include "daemon/graph/primitives/attend.h"

#define LONG_SUM (1 << 16)
#define THIN 16              /* a side this short leaves most of any tile empty */
#define LEAST_UNTILED 0x1p15 /* products; fewer are done as soon in a kernel that others share */
#define PACKED_LANES 8
#define CACHE_LINE 64 /* elements */

/* Of thin products. */
#define LEAST_DEPTH 32
#define MOST_DEPTH 32768
#define MOST_DEPTH_PER_COLUMN 64 /* past that, there are too few work-groups */
#define FEW_ROWS 16
#define FEW_QUANTISED_ROWS 64
#define MANY_WEIGHTS (1 << 20)

struct tensor tensor_factor(struct tensor x) {
    bool lowered = x.node->builder->graph->precision == PRECISION_F16;
    return lowered && tensor_dtype(x) == GPUFUSE_F32 ? tensor_keep(x, GPUFUSE_F16) : x;
}

static struct tensor widened(struct tensor factor) {
    return tensor_dtype(factor) == GPUFUSE_I8 ? tensor_cast(factor, GPUFUSE_I32) : factor;
}

/* A matrix times a vector uses each element once, so tiles gain nothing: it is a reduction. */
static struct tensor contract_vector(struct tensor a, struct tensor b) {
    struct size batch = DIM(a, 0), m = DIM(a, 1), k = DIM(a, 2), n = DIM(b, 2);
    struct tensor matrix = SAME(m, 1) ? tensor_move_axis(b, 1, 2) : a;
    /* Any order of such rows reads as well, and attention's scores need the plain one. */
    if (SAME(matrix.layout.strides[2], 1))
        matrix = tensor_of(tensor_settle(matrix), tensor_shape(matrix));
    struct tensor vector = tensor_reshape(SAME(m, 1) ? a : b, SHAPE(batch, 1, k));
    struct tensor products = APPLY(MULTIPLY, matrix, vector);
    return tensor_reshape(tensor_reduce(products, SCALAR_ADD, 1U << 2), SHAPE(batch, m, n));
}

/* A CPU's tiles are small enough for any long sum. */
static bool wastes_tiles(const struct builder *builder, const struct contraction *sizes) {
    double m = (double)size_estimate(sizes->m), n = (double)size_estimate(sizes->n);
    double work = (double)size_estimate(sizes->batch) * m * n * (double)size_estimate(sizes->k);
    bool is_shallow = !sizes->k.formula && SURELY_AT_MOST(sizes->k, THIN);
    bool is_long = builder->packs_channels && size_estimate(sizes->k) > LONG_SUM;
    return work >= LEAST_UNTILED &&
           (m * n <= (is_long ? 4 * THIN : THIN) || (is_shallow && MIN(m, n) <= THIN));
}

/* Gives [batch, m, n]. A short sum is a window, and results one below another share their column.
 */
static struct tensor contract_directly(struct tensor a, struct tensor b) {
    struct size batch = DIM(a, 0), m = DIM(a, 1), k = DIM(a, 2), n = DIM(b, 2);
    struct shape shape = SHAPE(batch, m, k, n);
    a = tensor_expand(tensor_reshape(a, SHAPE(batch, m, k, 1)), shape);
    b = tensor_expand(tensor_reshape(b, SHAPE(batch, 1, k, n)), shape);
    if (SURELY_AT_MOST(k, THIN) || SAME(a.layout.strides[2], 1))
        return tensor_window(APPLY(MULTIPLY, tensor_move_axis(a, 2, 3), tensor_move_axis(b, 2, 3)),
                             SCALAR_ADD, 1, 1);
    struct tensor products = APPLY(MULTIPLY, tensor_move_axis(a, 2, 1), tensor_move_axis(b, 2, 1));
    return tensor_reshape(tensor_reduce(products, SCALAR_ADD, 1U << 1), SHAPE(batch, m, n));
}

/* Whether a factor, whose fast axis has this length, would be fetched in pieces often enough to pay
 * for a copy. `other` is the result's length along the other factor. */
static bool pays_to_align(struct size length, struct size other) {
    int lanes = size_alignment(length, PACKED_LANES);
    return lanes < PACKED_LANES && size_estimate(length) > THIN &&
           size_estimate(other) >= (2 * lanes < PACKED_LANES ? 128 : 2048);
}

/* Long lines are filled up to the cache's, or each fetch would straddle two. */
static struct tensor fill_up(struct tensor x, int axis) {
    int unit = size_estimate(DIM(x, axis)) >= 16 * CACHE_LINE ? CACHE_LINE : PACKED_LANES;
    struct shape none = shape_filled(RANK(x), 0), after = none;
    after.dims[axis] = MINUS(TIMES(OVER_UP(DIM(x, axis), unit), unit), DIM(x, axis));
    return tensor_pad(x, none, after, PAD_CONSTANT,
                      tensor_number(x.node->builder, tensor_dtype(x), 0));
}

/* Copies half factors to where their lines are whole vectors. Both may gain zeros along the depth.
 * The right one may gain columns, which its view hides: see factor_of in kernels. */
static void align_factors(struct tensor *a, struct tensor *b) {
    struct size m = DIM(*a, 1), k = DIM(*a, 2), n = DIM(*b, 2);
    bool is_prepared =
        node_is_fixed(b->node) && size_estimate(tensor_count(*b)) <= b->node->weights;
    bool a_by_depth = !SAME(a->layout.strides[1], 1);
    bool b_by_depth =
        is_prepared ? b->node->builder->has_tensor_cores : SAME(b->layout.strides[1], 1);
    bool turns_a = !a_by_depth && pays_to_align(m, n) && SURELY_DIVIDES(PACKED_LANES, k);
    bool deepens = (a_by_depth && pays_to_align(k, n)) || (b_by_depth && pays_to_align(k, m));
    if (deepens) {
        *a = fill_up(*a, 2);
        *b = fill_up(*b, 1);
    }
    if (turns_a || (deepens && a_by_depth))
        *a = tensor_store(*a);
    if (deepens && b_by_depth)
        *b = tensor_store_along(*b, 1);
    if (!b_by_depth && pays_to_align(n, m))
        *b = tensor_slice(tensor_store(fill_up(*b, 2)), 2, SIZE(0), n, 1);
}

/* Gives [batch, k, panel, column], where each panel's lines lie together. */
static struct tensor repack_panels(struct tensor b, int width) {
    b = tensor_reshape(b, SHAPE(DIM(b, 0), DIM(b, 1), OVER(DIM(b, 2), width), width));
    return tensor_repack(b, AXES(0, 2, 1, 3));
}

static struct node *settle_right(struct tensor b) {
    bool by_depth = b.node->builder->has_tensor_cores;
    int width = b.node->builder->panel_bytes / (int)dtype_size(dtype_widened(tensor_dtype(b)));
    if (width > 0 && node_is_fixed(b.node) && !b.node->unpacking &&
        dtype_is_float(tensor_dtype(b)) && SURELY_DIVIDES(width, DIM(b, 2)))
        return tensor_settle(repack_panels(b, width));
    return tensor_settle(b.node->primitive == NODE_STORE && !by_depth
                             ? b
                             : tensor_repack(b, by_depth ? AXES(0, 2, 1) : AXES(0, 1, 2)));
}

/* Several rows take tensor cores, and gain on tiles only where the weights are many. */
static bool has_few_rows(struct tensor a, struct tensor b) {
    if (SAME(DIM(a, 1), 1))
        return true;
    return b.node->builder->has_tensor_cores && dtype_is_half(tensor_dtype(a)) &&
           tensor_dtype(a) == tensor_dtype(b) && b.node->weights >= MANY_WEIGHTS &&
           size_estimate(DIM(a, 1)) <= (b.node->unpacking ? FEW_QUANTISED_ROWS : FEW_ROWS);
}

/* The weights of a thin product; no node if it is not one. They are repacked only as tiles would
 * have them, so that one copy serves any number of rows. */
static struct tensor thin_weights(struct tensor a, struct tensor b) {
    const struct builder *builder = b.node->builder;
    int64_t k = DIM(b, 1).at_hand, n = DIM(b, 2).at_hand;
    if (!builder->packs_channels || !SAME(DIM(b, 0), 1) || !node_is_fixed(b.node) ||
        !layout_is_constant(&b.layout) || dtype_widened(tensor_dtype(b)) != GPUFUSE_F32 ||
        k % PACKED_LANES != 0 || k < LEAST_DEPTH || k > MOST_DEPTH || n < THIN ||
        k / MOST_DEPTH_PER_COLUMN > n || a.node->primitive == NODE_LITERAL || !has_few_rows(a, b))
        return (struct tensor){0};
    if (builder->has_tensor_cores)
        b = tensor_repack(b, AXES(0, 2, 1));
    return SAME(b.layout.strides[1], 1) ? b : (struct tensor){0};
}

static struct node *make_product(struct contraction sizes, enum gpufuse_dtype dtype,
                                 struct node *left, struct node *right) {
    return node_make(left->builder,
                     (struct node){.primitive = NODE_CONTRACTION,
                                   .dtype = dtype,
                                   .count = TIMES(TIMES(sizes.batch, sizes.m), sizes.n),
                                   .operands = {left, right},
                                   .contraction = INTERN(left->builder, sizes)});
}

static bool is_dense(struct tensor x) {
    struct layout layout = layout_collapse(&x.layout);
    return layout.shape.rank == 1 && SAME(layout.strides[0], 1);
}

/* How many short rows of a long sum's factors to lay side by side, so that they fill a tile with
 * whole vectors. 0 if that is not the case. */
static int count_folds(struct tensor a, struct tensor b) {
    struct size m = DIM(a, 1), n = DIM(b, 2);
    int side = dtype_is_half(tensor_dtype(a)) ? 64 : 32, lanes = side / 8;
    if (!a.node->builder->packs_channels || dtype_widened(tensor_dtype(a)) != GPUFUSE_F32 ||
        m.formula || n.formula || size_estimate(DIM(a, 2)) <= LONG_SUM || !SAME(DIM(a, 0), 1) ||
        !is_dense(tensor_move_axis(a, 1, 2)) || !is_dense(b))
        return 0;
    int64_t least = lanes / MIN(size_alignment(m, lanes), size_alignment(n, lanes));
    int64_t longer = MAX(m.at_hand, n.at_hand), folds = MAX(side / longer / least, 1) * least;
    return folds > 1 && folds * longer <= 2 * (int64_t)side ? (int)folds : 0;
}

/* Such factors' product has the parts of the sum as blocks along its diagonal. */
static struct tensor contract_folded(struct tensor a, struct tensor b, int folds) {
    struct size m = DIM(a, 1), n = DIM(b, 2), k = OVER(DIM(a, 2), folds);
    struct size whole = TIMES(k, folds), rest = MINUS(DIM(a, 2), whole);
    struct tensor left = tensor_move_axis(tensor_slice(a, 2, SIZE(0), whole, 1), 1, 2);
    left = tensor_move_axis(tensor_reshape(left, SHAPE(1, k, TIMES(folds, m))), 1, 2);
    struct tensor right =
        tensor_reshape(tensor_slice(b, 1, SIZE(0), whole, 1), SHAPE(1, k, TIMES(folds, n)));
    struct tensor blocks = tensor_reshape(tensor_contract(left, right), SHAPE(folds, m, folds, n));
    blocks.layout.strides[0] = PLUS(blocks.layout.strides[0], blocks.layout.strides[2]);
    blocks = tensor_move_axis(tensor_slice(blocks, 2, SIZE(0), SIZE(1), 1), 0, 3);
    struct tensor sums = tensor_reshape(tensor_window(blocks, SCALAR_ADD, 1, -1), SHAPE(1, m, n));
    if (IS_EQUAL(rest, 0))
        return sums;
    return APPLY(
        ADD, sums,
        contract_directly(tensor_slice(a, 2, whole, rest, 1), tensor_slice(b, 1, whole, rest, 1)));
}

static struct tensor contract(struct tensor a, struct tensor b, bool batch_inside,
                              const struct unfolding *windows) {
    struct builder *builder = a.node->builder;
    struct contraction sizes = {.batch = DIM(a, 0),
                                .m = DIM(a, 1),
                                .n = DIM(b, 2),
                                .k = DIM(a, 2),
                                .batch_inside = batch_inside && !SAME(DIM(a, 0), 1)};
    struct shape shape =
        batch_inside ? SHAPE(sizes.m, sizes.batch, sizes.n) : SHAPE(sizes.batch, sizes.m, sizes.n);
    enum gpufuse_dtype dtype =
        tensor_dtype(a) == GPUFUSE_I8 ? GPUFUSE_I32 : dtype_widened(tensor_dtype(a));
    if (SAME(builder_count(builder, shape), 0) || IS_EQUAL(sizes.k, 0))
        return tensor_expand(tensor_number(builder, dtype, 0), shape);
    builder_count(builder, SHAPE(sizes.batch, sizes.m, sizes.n, sizes.k));

    struct node *attention = node_attend(a, b, sizes);
    if (attention)
        return tensor_of(attention, shape);
    struct tensor weights = thin_weights(a, b);
    if (weights.node) {
        struct node *left = tensor_settle(a);
        sizes.thin = true;
        return tensor_of(make_product(sizes, dtype, left, tensor_settle(weights)), shape);
    }
    if (SAME(sizes.m, 1) || SAME(sizes.n, 1)) {
        struct tensor result = contract_vector(widened(a), widened(b));
        return batch_inside ? tensor_move_axis(result, 0, 1) : result;
    }
    int folds = count_folds(a, b);
    if (folds)
        return tensor_reshape(contract_folded(a, b, folds), shape);
    if (wastes_tiles(builder, &sizes)) {
        struct tensor result = contract_directly(widened(a), widened(b));
        return batch_inside ? tensor_move_axis(result, 0, 1) : result;
    }
    if (builder->packs_channels && !batch_inside && dtype_is_half(tensor_dtype(a)) &&
        tensor_dtype(a) == tensor_dtype(b) && !b.node->unpacking)
        align_factors(&a, &b);
    sizes.k = DIM(a, 2);
    sizes.windows = windows;
    struct node *left = tensor_settle(a);
    return tensor_of(make_product(sizes, dtype, left, settle_right(b)), shape);
}

struct tensor tensor_contract(struct tensor a, struct tensor b) {
    struct tensor result = contract(a, b, false, NULL);
    attend_note_product(result, a, b);
    return result;
}

struct tensor tensor_contract_windows(struct tensor a, struct tensor b,
                                      const struct unfolding *windows) {
    return contract(a, b, true, windows);
}
