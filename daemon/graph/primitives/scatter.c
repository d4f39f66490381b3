#include "daemon/graph/primitives/scatter.h"

#define FEW_UPDATES 4 /* each row looks at them all, which takes no kernel of its own */
#define WIDE_ROW 8
#define BLOCK_BITS 5
#define BLOCK (1 << BLOCK_BITS) /* two of them are at most MAX_STRETCH */
#define MAX_SORTED (1 << 30)
#define MOST_EXACT_BINS (1 << 22) /* each takes about 150 bytes of scratch memory */
#define FEW_EXACT_BINS 4096
#define MANY_EXACT_BINS (1 << 17)
#define MANY (1 << 20) /* terms or bins: fewer take less time than more launches would */
#define WHOLE_FROM "8388608"
#define INFINITE_BITS "2139095040"

static struct tensor identity_of(struct tensor like, enum scalar scalar) {
    enum gpufuse_dtype dtype = dtype_widened(tensor_dtype(like));
    return (struct tensor){
        .node = node_literal(like.node->builder, dtype, scalar_identity(scalar, dtype), false)};
}

static struct tensor join(enum scalar scalar, struct tensor a, struct tensor b) {
    return tensor_apply(scalar, (struct tensor[]){a, b});
}

static struct tensor counting(struct builder *builder, struct size count) {
    return tensor_cast(tensor_coordinate(builder, SHAPE(count), 0), GPUFUSE_I32);
}

static struct tensor column_of(struct tensor vector) {
    return tensor_along(vector, 0, 2);
}

static struct tensor pick_rows(struct tensor x, struct tensor rows) {
    return tensor_gather(x, 0, tensor_expand(column_of(rows), SHAPE(tensor_count(rows), DIM(x, 1))),
                         false);
}

/* Tallies */

static bool has_atomic(enum gpufuse_dtype dtype, enum scalar scalar) {
    return dtype_size(dtype) == 8 ? scalar == SCALAR_ADD && dtype != GPUFUSE_F64
                                  : scalar != SCALAR_MULTIPLY;
}

static bool are_few(struct tensor places) {
    struct size count = tensor_count(places);
    return !count.formula && count.at_hand <= FEW_UPDATES;
}

static bool must_be_folded(struct tensor places) {
    return places.node->builder->operation->sets_shape && node_is_known(places.node);
}

/* It is folded where a shape depends on it, so that takes a reduction. */
static struct tensor tally_by_looking(struct tensor places, struct tensor values, struct size bins,
                                      enum scalar scalar) {
    struct builder *builder = places.node->builder;
    struct tensor terms =
        POINTWISE("where(equal(b, c), a, d)", values, places,
                  tensor_coordinate(builder, SHAPE(bins, 1), 0), identity_of(values, scalar));
    return must_be_folded(places)
               ? tensor_reshape(tensor_reduce(terms, scalar, 1U << 1), SHAPE(bins))
               : tensor_window(terms, scalar, 1, -1);
}

static struct tensor tally_by_atomics(struct tensor places, struct tensor values,
                                      struct tensor hint, struct size bins, enum scalar scalar) {
    struct builder *builder = places.node->builder;
    struct ordering ordering = {.rows = SIZE(1), .length = tensor_count(places), .kept = bins};
    struct node draft = {.primitive = NODE_TALLY,
                         .dtype = tensor_dtype(values),
                         .scalar = scalar,
                         .count = bins,
                         .operands = {tensor_spread(places)},
                         .ordering = INTERN(builder, ordering)};
    draft.operands[1] = tensor_settle(values);
    draft.operands[2] = hint.node ? tensor_settle(hint) : NULL;
    return tensor_of(node_make(builder, draft), SHAPE(bins));
}

/* Of two vectors. If `chosen` has a node, only those values count, and they are likely to be few.
 */
static struct tensor tally_some(struct tensor places, struct tensor values, struct tensor chosen,
                                struct size bins, enum scalar scalar) {
    if (!are_few(places) && !must_be_folded(places) && has_atomic(tensor_dtype(values), scalar))
        return tally_by_atomics(places, values, chosen, bins, scalar);
    if (chosen.node)
        values = APPLY(WHERE, chosen, values, identity_of(values, scalar));
    return tally_by_looking(places, values, bins, scalar);
}

static struct tensor tally(struct tensor places, struct tensor values, struct size bins,
                           enum scalar scalar) {
    return tally_some(places, values, (struct tensor){0}, bins, scalar);
}

static struct tensor keep_last(struct tensor data, struct tensor places, struct tensor updates) {
    struct tensor numbers = counting(data.node->builder, DIM(updates, 0));
    struct tensor last = tally(places, numbers, DIM(data, 0), SCALAR_MAX);
    return POINTWISE("where(a < 0, b, c)", column_of(last), data,
                     pick_rows(updates, POINTWISE("max(a, 0)", last)));
}

/* The greatest power of two by which so many terms, each below 4, add up within 63 bits. */
static int64_t find_one(int64_t terms, int64_t unused) {
    (void)unused;
    return (INT64_C(1) << 60) / power_of_two_from(CLAMP(terms, 1024, INT32_MAX));
}

static struct tensor fixed_point_one(struct tensor terms) {
    return tensor_size(terms.node->builder, GPUFUSE_F32,
                       size_apply(find_one, tensor_count(terms), SIZE(0)));
}

/* From the bits of a magnitude to those of its power of two, kept where the inverse is normal. */
static struct tensor exponent_of(struct tensor magnitude) {
    return POINTWISE("shift_left(min(max(shift_right(a, 23), 1), 253), 23)", magnitude);
}

static struct tensor inverse_of(struct tensor exponent) {
    return POINTWISE("bits(shift_left(254, 23) - a)", exponent);
}

static struct tensor from_fixed_point(struct tensor sums, struct tensor one,
                                      struct tensor exponent) {
    return POINTWISE("a / b * bits(c)", tensor_cast(sums, GPUFUSE_F32), one, exponent);
}

/* In a sum that has an infinity, the two halves count the positive and the negative ones. */
static struct tensor add_scaled(struct tensor data, struct tensor places, struct tensor terms,
                                struct tensor chosen) {
    struct size bins = tensor_count(data);
    struct tensor one = fixed_point_one(terms);
    struct tensor greatest =
        tally_some(places, POINTWISE("bits(abs(a))", terms), chosen, bins, SCALAR_MAX);
    struct tensor own = tensor_gather(greatest, 0, places, false);
    struct tensor fixed =
        POINTWISE("where(b, rint(a * c * d), where(isinf(a), where(a < 0, 4294967296, 1), 0))",
                  terms, POINTWISE("a < " INFINITE_BITS, own), inverse_of(exponent_of(own)), one);
    struct tensor sums =
        tally_some(places, tensor_cast(fixed, GPUFUSE_I64), chosen, bins, SCALAR_ADD);

    struct tensor finite = from_fixed_point(sums, one, exponent_of(greatest));
    struct tensor infinite =
        POINTWISE("where(isnan(a), a, where(b, a, 0) - where(c, a, 0))", APPLY(BITS, greatest),
                  POINTWISE("and(a, 4294967295) > 0", sums), POINTWISE("a > 4294967295", sums));
    return POINTWISE("where(equal(a, 0), b, b + where(a < " INFINITE_BITS ", c, d))", greatest,
                     data, finite, infinite);
}

/* That keeps the sign of a zero. */
static struct tensor add_unless_zero(struct tensor data, struct tensor sums) {
    return POINTWISE("where(equal(a, 0), b, b + a)", sums, data);
}

/* Most terms are whole numbers in a fixed point that fits the greatest of them all, and so take one
 * atomic each. The rest, which are far smaller or not finite, are added by their own scales. */
static struct tensor add_by_common_scale(struct tensor data, struct tensor places,
                                         struct tensor terms) {
    struct tensor one = fixed_point_one(terms), magnitudes = POINTWISE("bits(abs(a))", terms);
    struct tensor exponent = tensor_store(
        exponent_of(FORMULA(1, "greatest(where(a < " INFINITE_BITS ", a, 0))", magnitudes)));
    struct tensor scaled = POINTWISE("a * b * c", terms, inverse_of(exponent), one);
    struct tensor is_whole = POINTWISE("and(abs(a) > " WHOLE_FROM ", not(isinf(a)))", scaled);
    struct tensor fixed = tensor_cast(POINTWISE("where(b, a, 0)", scaled, is_whole), GPUFUSE_I64);
    data = add_scaled(data, places, terms, POINTWISE("and(a > 0, not(b))", magnitudes, is_whole));
    struct tensor sums = tally(places, fixed, tensor_count(data), SCALAR_ADD);
    return add_unless_zero(data, from_fixed_point(sums, one, exponent));
}

/* Where most bins get nothing, each sum is kept at the place of its last term instead. */
static struct tensor add_sparsely(struct tensor data, struct tensor places, struct tensor terms) {
    struct builder *builder = data.node->builder;
    struct tensor last =
        tally(places, counting(builder, tensor_count(terms)), tensor_count(data), SCALAR_MAX);
    struct tensor zeros =
        tensor_expand(tensor_number(builder, GPUFUSE_F32, 0), tensor_shape(terms));
    struct tensor keepers = tensor_store(tensor_gather(last, 0, places, false));
    struct tensor sums =
        add_scaled(zeros, tensor_cast(keepers, GPUFUSE_I64), terms, (struct tensor){0});
    sums = tensor_gather(sums, 0, POINTWISE("max(a, 0)", last), false);
    return add_unless_zero(
        data, APPLY(WHERE, POINTWISE("a < 0", last), identity_of(sums, SCALAR_ADD), sums));
}

/* An exact sum takes one pass over the terms, but many words for each bin. Where those far outweigh
 * the terms, another pass first finds the range of their exponents, and so which words are needed.
 */
static struct tensor sum_exactly(struct tensor places, struct tensor terms, struct size bins) {
    if (size_estimate(bins) < MAX(size_estimate(tensor_count(terms)) / 32, MANY_EXACT_BINS) ||
        must_be_folded(places))
        return tally(places, terms, bins, SCALAR_ADD);
    struct tensor range = FORMULA(1,
                                  "l = least(where(a > 0, a, " INFINITE_BITS "));"
                                  "shift_right(greatest(a), 23) * 256 + shift_right(l, 23)",
                                  POINTWISE("bits(abs(a))", terms));
    return tally_by_atomics(places, terms, tensor_store(range), bins, SCALAR_ADD);
}

static struct tensor add_reals(struct tensor data, struct tensor places, struct tensor terms) {
    struct size bins = tensor_count(data);
    int64_t term_count = size_estimate(tensor_count(terms)), bin_count = size_estimate(bins);
    if (bin_count <= MAX(term_count / 4, FEW_EXACT_BINS) &&
        CAN_ASSUME_AT_MOST(bins, MOST_EXACT_BINS))
        return add_unless_zero(data, sum_exactly(places, tensor_cast(terms, GPUFUSE_F32), bins));
    if (MAX(term_count, bin_count) < MANY || are_few(places))
        return add_scaled(data, places, terms, (struct tensor){0});
    return (term_count < bin_count ? add_sparsely : add_by_common_scale)(data, places, terms);
}

/* A NaN has the highest rank, so the least is found as the greatest of the negatives. */
static struct tensor take_extreme_reals(struct tensor data, struct tensor places,
                                        struct tensor terms, enum scalar scalar) {
    const char *turn = scalar == SCALAR_MIN ? "-a" : "a";
    struct tensor ranks =
        tally(places, tensor_rank(POINTWISE(turn, terms)), tensor_count(data), SCALAR_MAX);
    struct tensor extreme = POINTWISE(turn, tensor_unrank(ranks, GPUFUSE_F32));
    return POINTWISE("where(equal(a, 0), b, c)", ranks, data, join(scalar, data, extreme));
}

static struct tensor scatter_by_tally(struct tensor data, struct tensor places,
                                      struct tensor updates, enum scalar scalar) {
    struct builder *builder = data.node->builder;
    struct shape shape = tensor_shape(data);
    struct size count = tensor_count(updates), bins = tensor_count(data);
    if (!SAME(DIM(data, 1), 1))
        places = POINTWISE("a * b + c", column_of(places),
                           tensor_size(builder, GPUFUSE_I64, DIM(data, 1)),
                           tensor_coordinate(builder, shape, 1));
    places = tensor_reshape(places, SHAPE(count));
    updates = tensor_reshape(updates, SHAPE(count));
    data = tensor_reshape(data, SHAPE(bins));
    if (!dtype_is_float(tensor_dtype(data)))
        data = join(scalar, data, tally(places, updates, bins, scalar));
    else if (scalar == SCALAR_ADD)
        data = add_reals(data, places, updates);
    else
        data = take_extreme_reals(data, places, updates, scalar);
    return tensor_reshape(data, shape);
}

/* Sorting */

/* For each pair of `begin` and `end`, those rows of `x` combined. */
static struct tensor combine_stretches(struct tensor x, struct tensor begin, struct tensor end,
                                       enum scalar scalar) {
    struct shape shape = SHAPE(tensor_count(begin), DIM(x, 1));
    struct node draft = {
        .primitive = NODE_STRETCH,
        .dtype = dtype_widened(tensor_dtype(x)),
        .scalar = scalar,
        .count = shape_count(shape),
        .operands = {x.node, tensor_settle(tensor_expand(column_of(begin), shape))},
        .gathering = gathering_along(x, 0, shape, false)};
    draft.operands[2] = tensor_settle(tensor_expand(column_of(end), shape));
    return tensor_of(node_make(x.node->builder, draft), shape);
}

/* Each row of `x` stands for `span` of the sorted `keys`. A block that is shared between two keys
 * is of use to neither, and is not read. */
static struct tensor combine_blocks(struct tensor x, struct tensor keys, int64_t span,
                                    enum scalar scalar) {
    struct builder *builder = x.node->builder;
    struct size blocks = OVER(DIM(x, 0), BLOCK);
    int64_t step = span * BLOCK;
    struct tensor is_whole = APPLY(EQUAL, tensor_slice(keys, 0, SIZE(0), blocks, step),
                                   tensor_slice(keys, 0, SIZE(step - 1), blocks, step));
    struct tensor block = tensor_number(builder, GPUFUSE_I32, BLOCK);
    struct tensor begin = APPLY(MULTIPLY, counting(builder, blocks), block);
    struct tensor end = POINTWISE("where(c, a + b, a)", begin, block, is_whole);
    return tensor_store(combine_stretches(x, begin, end, scalar));
}

static struct tensor shifted(struct tensor x, int64_t addend, int shift) {
    struct builder *builder = x.node->builder;
    return POINTWISE("shift_right(a + b, c)", x,
                     tensor_number(builder, GPUFUSE_I32, (double)addend),
                     tensor_number(builder, GPUFUSE_I32, shift));
}

/* At each level a row takes what lies before its first whole block and after its last. Those bounds
 * come straight from the first level's, which keeps them cheap enough to fuse. */
static struct tensor scatter_by_sorting(struct tensor data, struct tensor places,
                                        struct tensor updates, enum scalar scalar) {
    struct builder *builder = data.node->builder;
    struct size rows = DIM(data, 0);
    struct sorted sorted = tensor_sort(tensor_cast(places, GPUFUSE_I32), 0, DIM(updates, 0), false);
    struct tensor bounds =
        tensor_store(tensor_search(sorted.values, 0, counting(builder, PLUS(rows, 1))));
    struct tensor begin = tensor_slice(bounds, 0, SIZE(0), rows, 1);
    struct tensor end = tensor_slice(bounds, 0, SIZE(1), rows, 1);
    struct tensor is_reached = column_of(APPLY(LESS, begin, end));

    struct tensor level = pick_rows(updates, tensor_cast(sorted.places, GPUFUSE_I32));
    struct tensor total = data, whole = tensor_number(builder, GPUFUSE_I32, -BLOCK);
    for (int shift = 0;; shift += BLOCK_BITS) {
        int64_t span = INT64_C(1) << shift;
        struct tensor from = shifted(begin, span - 1, shift);
        struct tensor to = APPLY(SHIFT_RIGHT, end, tensor_number(builder, GPUFUSE_I32, shift));
        if (!IS_LESS(MAX_STRETCH, DIM(level, 0)))
            return APPLY(WHERE, is_reached,
                         join(scalar, total, combine_stretches(level, from, to, scalar)), data);
        struct tensor first = APPLY(AND, shifted(begin, span * BLOCK - 1, shift), whole);
        struct tensor last = APPLY(MAX, APPLY(AND, to, whole), first);
        struct tensor head = combine_stretches(level, from, APPLY(MIN, first, to), scalar);
        total = join(scalar, total, join(scalar, head, combine_stretches(level, last, to, scalar)));
        level = combine_blocks(level, sorted.values, span, scalar);
    }
}

static bool suits_tally(struct tensor data, struct tensor places, struct tensor updates,
                        enum scalar scalar) {
    enum gpufuse_dtype dtype = tensor_dtype(data);
    if (must_be_folded(places) && !dtype_is_float(dtype))
        return true;
    return has_atomic(dtype, scalar) && size_estimate(DIM(data, 1)) < WIDE_ROW &&
           CAN_ASSUME_AT_MOST(tensor_count(updates), INT32_MAX);
}

struct tensor tensor_scatter(struct tensor data, struct tensor places, struct tensor updates,
                             enum scalar scalar) {
    struct builder *builder = data.node->builder;
    enum gpufuse_dtype dtype = tensor_dtype(data);
    if (IS_EQUAL(tensor_count(updates), 0))
        return data;
    builder_require_places(builder, DIM(updates, 0), "indices to scatter by");
    if (scalar == SCALAR_KEEP)
        return keep_last(data, places, updates);
    if (!dtype_is_float(dtype) && dtype_size(dtype) < 4)
        return tensor_cast(tensor_scatter(tensor_cast(data, GPUFUSE_I32), places,
                                          tensor_cast(updates, GPUFUSE_I32),
                                          dtype != GPUFUSE_BOOL       ? scalar
                                          : scalar == SCALAR_ADD      ? SCALAR_MAX
                                          : scalar == SCALAR_MULTIPLY ? SCALAR_MIN
                                                                      : scalar),
                           dtype);
    if (suits_tally(data, places, updates, scalar))
        return scatter_by_tally(data, places, updates, scalar);
    if (IS_LESS(MAX_SORTED, DIM(data, 0)) || IS_LESS(MAX_SORTED, DIM(updates, 0)))
        arena_fail(builder->arena, GPUFUSE_ERROR_LIMIT,
                   "this reduction takes at most 2^30 indices, and as many places");
    return scatter_by_sorting(data, places, updates, scalar);
}
