/* The tensor operations that combine the elements along some axes. */
#include "daemon/graph/primitives/formula.h"
#include "daemon/graph/primitives/match.h"

#define MAX_COORDINATES 16
#define MAX_COMPONENTS 4

static struct reduction describe_reduction(struct shape shape, axis_set axes) {
    struct layout rows = layout_dense(shape), columns = rows;
    for (int i = 0; i < shape.rank; i++)
        (axes >> i & 1 ? &rows : &columns)->shape.dims[i] = SIZE(1);
    struct layout broadcast = layout_dense(rows.shape);
    broadcast.shape = shape;
    for (int i = 0; i < shape.rank; i++)
        broadcast.strides[i] = TIMES(broadcast.strides[i], !(axes >> i & 1));
    return (struct reduction){.rows = layout_collapse(&rows),
                              .columns = layout_collapse(&columns),
                              .broadcast = layout_collapse(&broadcast),
                              .row_count = shape_count(rows.shape),
                              .length = shape_count(columns.shape)};
}

/* A reduction or a scan, in the order that `x` has in memory. */
static struct tensor combine(enum primitive primitive, struct tensor x, enum scalar scalar,
                             axis_set axes, bool exclusive, bool reverse) {
    struct builder *builder = x.node->builder;
    struct axes order = tensor_leading_order(&x, 1);
    x = tensor_permute(x, order);
    struct shape shape = tensor_shape(x);
    axis_set moved = 0;
    for (int i = 0; i < order.count; i++) {
        moved |= (axes >> order.axis[i] & 1) << i;
        if (moved >> i & 1 && primitive == NODE_REDUCE)
            shape.dims[i] = SIZE(1);
    }

    struct reduction reduction = describe_reduction(tensor_shape(x), moved);
    reduction.exclusive = exclusive;
    reduction.reverse = reverse;
    enum gpufuse_dtype dtype = dtype_widened(tensor_dtype(x));
    if (SAME(reduction.length, 1) && !exclusive)
        return tensor_unpermute(x, order);
    struct node *node =
        SURELY_AT_MOST(reduction.length, 1)
            ? node_literal(builder, dtype, scalar_identity(scalar, dtype), false)
            : node_make(builder, (struct node){.primitive = primitive,
                                               .dtype = dtype,
                                               .scalar = scalar,
                                               .count = shape_count(shape),
                                               .operands = {tensor_spread(x)},
                                               .reduction = INTERN(builder, reduction)});
    return tensor_unpermute(tensor_of(node, shape), order);
}

static bool is_short(struct size length, int most) {
    return !length.formula && length.at_hand > 1 && length.at_hand <= most;
}

/* The reductions of the components are siblings, so they share what they have in common. */
static struct tensor reduce_components(struct tensor x, enum scalar scalar, axis_set axes) {
    struct tensor components[MAX_COMPONENTS];
    int last = RANK(x) - 1;
    int64_t count = size_pin(DIM(x, last));
    for (int i = 0; i < count; i++)
        components[i] = combine(NODE_REDUCE, tensor_slice(x, last, SIZE(i), SIZE(1), 1), scalar,
                                axes, false, false);
    return tensor_concat(components, count, last);
}

/* Work on all pairs of points must stay out of memory. So a sum over their few coordinates is a
 * window, which any kernel can compute on the spot. */
struct tensor tensor_reduce(struct tensor x, enum scalar scalar, axis_set axes) {
    int last = RANK(x) - 1;
    if (axes != 0 && node_is_spread(x.node) && layout_is_identity(&x.layout, x.node->count)) {
        struct shape kept = shape_join(shape_part(tensor_shape(x), 0, last), SHAPE(1));
        if (axes == 1U << last && scalar == SCALAR_ADD && is_short(DIM(x, last), MAX_COORDINATES))
            return tensor_reshape(tensor_window(x, scalar, 1, -1), kept);
        if (!(axes >> last & 1) && is_short(DIM(x, last), MAX_COMPONENTS))
            return reduce_components(x, scalar, axes);
    }
    return combine(NODE_REDUCE, x, scalar, axes, false, false);
}

struct tensor tensor_scan(struct tensor x, int axis, bool exclusive, bool reverse) {
    return combine(NODE_SCAN, x, SCALAR_ADD, 1U << axis, exclusive, reverse);
}

/* Integers are added in 64 bits, where the sum and the length both fit. */
struct tensor tensor_mean(struct tensor x, axis_set axes) {
    enum gpufuse_dtype dtype = tensor_dtype(x);
    bool narrow = !dtype_is_float(dtype) && dtype_size(dtype) < 8;
    struct size length = SIZE(1);
    for (int i = 0; i < RANK(x); i++)
        length = TIMES(length, axes >> i & 1 ? DIM(x, i) : SIZE(1));
    struct tensor sum = tensor_reduce(narrow ? tensor_cast(x, GPUFUSE_I64) : x, SCALAR_ADD, axes);
    struct tensor mean =
        APPLY(DIVIDE, sum, tensor_size(x.node->builder, tensor_dtype(sum), length));
    return narrow ? tensor_cast(mean, dtype) : mean;
}

/* The same reduction of other terms, which are flat. */
static struct tensor reduce_like(const struct node *like, struct tensor terms) {
    struct node draft = {.primitive = NODE_REDUCE,
                         .dtype = like->dtype,
                         .scalar = like->scalar,
                         .count = like->count,
                         .operands = {tensor_settle(terms)},
                         .reduction = like->reduction};
    return tensor_of(node_make(like->builder, draft), SHAPE(like->count));
}

struct node *node_softmax_log(struct node *sums) {
    sums = unkept(sums);
    struct node *exponents = softmax_exponents(sums);
    if (!exponents)
        return NULL;
    struct tensor d = tensor_of(exponents, SHAPE(exponents->count));
    struct tensor ones = reduce_like(sums, POINTWISE("where(equal(a, 0), 1, 0)", d));
    struct tensor rest = reduce_like(sums, POINTWISE("where(equal(a, 0), 0, exp(a))", d));
    return tensor_settle(POINTWISE("log1p(a + (b - 1))", rest, ones));
}

static struct tensor make_window(struct tensor x, enum scalar scalar, int tap_axes, int slide,
                                 struct size run) {
    struct builder *builder = x.node->builder;
    int rank = RANK(x) - tap_axes;
    struct shape shape = shape_part(tensor_shape(x), 0, rank);
    struct size taps = shape_count(shape_part(tensor_shape(x), rank, RANK(x)));
    x = tensor_of(tensor_settle(x), tensor_shape(x));
    if (taps.formula || taps.at_hand <= 1 || taps.at_hand > MAX_TAPS)
        return tensor_reshape(tensor_reduce(x, scalar, AXES_BETWEEN(rank, RANK(x))), shape);

    struct window window = {
        .taps = taps.at_hand, .slide_stride = SIZE(1), .slide_extent = SIZE(1), .run = run};
    window.columns = slide >= 0 && slide + 2 < rank ? shape.dims[slide + 1] : SIZE(1);
    if (slide >= 0) {
        window.slide_stride = shape_count(shape_part(shape, slide + 1, rank));
        window.slide_extent = shape.dims[slide];
    }
    struct node draft = {.primitive = NODE_WINDOW,
                         .dtype = dtype_widened(tensor_dtype(x)),
                         .scalar = scalar,
                         .count = shape_count(shape),
                         .operands = {x.node},
                         .window = INTERN(builder, window)};
    return tensor_of(node_make(builder, draft), shape);
}

struct tensor tensor_window(struct tensor x, enum scalar scalar, int tap_axes, int slide) {
    return make_window(x, scalar, tap_axes, slide, SIZE(1));
}

struct tensor tensor_running_window(struct tensor x, enum scalar scalar, int tap_axes, int slide) {
    return make_window(x, scalar, tap_axes, slide, DIM(x, RANK(x) - tap_axes - 1));
}
