/* Matrix products, and attention, which is two of them around a softmax. */
#include "daemon/graph/operators/lowerings.h"

#include <math.h>

/* Rows that all meet the same weights can be taken in the order that they have in memory. */
static struct axes order_of_rows(struct tensor a, struct tensor b) {
    struct axes order = tensor_leading_order(&a, 1);
    bool is_free = node_is_fixed(b.node) && RANK(b) == 2 && order.axis[RANK(a) - 1] == RANK(a) - 1;
    return is_free ? order : axes_in_order(RANK(a));
}

struct tensor product_multiply_wide(struct tensor a, struct tensor b) {
    struct builder *builder = a.node->builder;
    struct size m = DIM(a, RANK(a) - 2), k = DIM(a, RANK(a) - 1), n = DIM(b, RANK(b) - 1);
    REQUIRE(builder, IS_EQUAL(DIM(b, RANK(b) - 2), k), "the inner lengths of %s and %s differ",
            SHAPE_TEXT(a), SHAPE_TEXT(b));
    struct shape right_batch = shape_part(tensor_shape(b), 0, RANK(b) - 2);
    struct shape batch =
        builder_broadcast(builder, shape_part(tensor_shape(a), 0, RANK(a) - 2), right_batch);
    a = tensor_expand(tensor_factor(a), shape_join(batch, SHAPE(m, k)));
    b = tensor_factor(b);

    struct size count = shape_count(batch), rows = m;
    if (SAME(shape_count(right_batch), 1)) { /* one tall product does better than many short ones */
        rows = TIMES(rows, count);
        count = SIZE(1);
    } else {
        b = tensor_expand(b, shape_join(batch, SHAPE(k, n)));
    }
    struct axes order = order_of_rows(a, b);
    a = tensor_reshape(tensor_permute(a, order), SHAPE(count, rows, k));
    b = tensor_reshape(b, SHAPE(count, k, n));
    struct shape shape = shape_pick(shape_join(batch, SHAPE(m, n)), order);
    return tensor_unpermute(tensor_reshape(tensor_contract(a, b), shape), order);
}

struct tensor product_multiply(struct tensor a, struct tensor b) {
    struct tensor y = product_multiply_wide(a, b);
    return tensor_dtype(a) == GPUFUSE_I8 ? tensor_cast(y, GPUFUSE_I8) : y;
}

/* Either side may be a vector, which leaves no axis in the result. */
static struct tensor multiply_any(struct tensor a, struct tensor b) {
    bool is_row = RANK(a) == 1, is_column = RANK(b) == 1;
    struct tensor y =
        product_multiply(is_row ? tensor_along(a, 1, 2) : a, is_column ? tensor_along(b, 0, 2) : b);
    axis_set added = (axis_set)is_row << (RANK(y) - 2) | (axis_set)is_column << (RANK(y) - 1);
    return tensor_reshape(y, shape_without(tensor_shape(y), added));
}

void lower_matmul(struct builder *builder) {
    operand_require_rank(builder->in[0], "the left side", 1, GPUFUSE_MAX_RANK);
    operand_require_rank(builder->in[1], "the right side", 1, GPUFUSE_MAX_RANK);
    builder->out[0] = multiply_any(builder->in[0], builder->in[1]);
}

static struct tensor transposed(struct builder *builder, struct tensor x, const char *flag) {
    bool turns = attribute_integer(builder, flag) && RANK(x) > 1;
    return turns ? tensor_move_axis(x, RANK(x) - 1, RANK(x) - 2) : x;
}

static struct tensor scaled(struct builder *builder, struct tensor x, const char *name) {
    double factor = attribute_real(builder, name);
    if (factor == 1)
        return x;
    if (dtype_is_float(tensor_dtype(x)))
        return APPLY(MULTIPLY, x, tensor_parameter(builder, tensor_dtype(x), factor));
    REQUIRE(builder, factor == trunc(factor), "'%s' must be a whole number beside integers", name);
    return APPLY(MULTIPLY, x, operand_like(tensor_parameter(builder, GPUFUSE_I64, factor), x));
}

void lower_gemm(struct builder *builder) {
    struct tensor a = builder->in[0], b = builder->in[1], c = builder->in[2];
    operand_require_rank(a, "A", 1, GPUFUSE_MAX_RANK);
    operand_require_rank(b, "B", 2, GPUFUSE_MAX_RANK);
    struct tensor y =
        multiply_any(transposed(builder, a, "transA"), transposed(builder, b, "transB"));
    y = scaled(builder, y, "alpha");
    if (c.node && attribute_real(builder, "beta") != 0)
        y = APPLY(ADD, y, tensor_expand(scaled(builder, c, "beta"), tensor_shape(y)));
    builder->out[0] = y;
}

static struct tensor split_heads(struct tensor x, const char *what, const char *heads_attribute) {
    struct builder *builder = x.node->builder;
    bool is_given = attribute_is_given(builder, heads_attribute);
    REQUIRE(builder, is_given || RANK(x) != 3, "%s has rank 3, which needs '%s'", what,
            heads_attribute);
    return operand_heads(x, what, is_given ? attribute_integer(builder, heads_attribute) : 0);
}

static struct tensor after_past(struct tensor past, struct tensor x) {
    if (!past.node)
        return x;
    REQUIRE(x.node->builder,
            RANK(past) == 4 && shape_equal(shape_without(tensor_shape(past), 1U << 2),
                                           shape_without(tensor_shape(x), 1U << 2)),
            "the past %s does not match the present %s", SHAPE_TEXT(past), SHAPE_TEXT(x));
    return tensor_concat((struct tensor[]){past, x}, 2, 2);
}

/* Several heads of `a` in a row share one head of `b`. */
static struct tensor multiply_heads(struct tensor a, struct tensor b) {
    struct shape grouped = shape_insert(tensor_shape(a), 1, DIM(b, 1));
    grouped.dims[2] = OVER(grouped.dims[2], DIM(b, 1));
    struct tensor y = product_multiply(
        tensor_reshape(a, grouped), tensor_reshape(b, shape_insert(tensor_shape(b), 2, SIZE(1))));
    return tensor_reshape(y, SHAPE(DIM(a, 0), DIM(a, 1), DIM(a, 2), DIM(b, 3)));
}

/* A mask that is too short hides the last keys. */
static struct tensor read_mask(struct tensor mask, struct tensor scores) {
    struct builder *builder = mask.node->builder;
    operand_require_rank(mask, "the mask", 1, 4);
    bool is_flag = tensor_dtype(mask) == GPUFUSE_BOOL;
    if (!is_flag)
        mask = operand_like(mask, scores);
    struct shape before = shape_filled(RANK(mask), 0), after = before;
    struct size length = DIM(mask, RANK(mask) - 1);
    if (!IS_EQUAL(length, 1) && IS_LESS(length, DIM(scores, 3)))
        after.dims[RANK(mask) - 1] = MINUS(DIM(scores, 3), length);
    mask = tensor_pad(mask, before, after, PAD_CONSTANT,
                      tensor_number(builder, tensor_dtype(mask), is_flag ? 0 : -INFINITY));
    tensor_expand(mask, tensor_shape(scores)); /* only to check that it fits */
    return mask;
}

/* `seen` may have no node, which stands for all. */
static struct tensor both(struct tensor seen, struct tensor condition) {
    return seen.node ? APPLY(AND, seen, condition) : condition;
}

static int64_t read_window(struct builder *builder, const char *name) {
    int64_t size = attribute_integer(builder, name);
    REQUIRE(builder, size >= -1, "'%s' must be 0 or more, or -1 for no bound", name);
    return size;
}

/* The keys that each query may see for their places alone. No node if that is all of them. */
static struct tensor keys_in_reach(struct builder *builder, struct shape scores) {
    struct tensor past = builder->in[4], lengths = builder->in[6], seen = {0};
    int64_t left = read_window(builder, "left_window_size");
    int64_t right = read_window(builder, "right_window_size");
    bool is_causal = attribute_integer(builder, "is_causal");
    if (!lengths.node && !is_causal && left < 0 && right < 0)
        return seen;

    struct tensor query = tensor_coordinate(builder, scores, 2);
    struct tensor key = tensor_coordinate(builder, scores, 3);
    if (lengths.node) {
        operand_vector(lengths, "the list of key counts", scores.dims[0]);
        lengths = tensor_along(tensor_cast(lengths, GPUFUSE_I64), 0, 4);
        seen = APPLY(LESS, key, lengths);
    }
    if (past.node)
        query = APPLY(ADD, query, tensor_size(builder, GPUFUSE_I64, DIM(past, 2)));
    else if (lengths.node)
        query = POINTWISE("a + (b - c)", query, lengths,
                          tensor_size(builder, GPUFUSE_I64, scores.dims[2]));
    if (is_causal)
        seen = both(seen, APPLY(AT_MOST, key, query));
    else if (right >= 0)
        seen = both(seen, POINTWISE("at_most(a - b, c)", key, query,
                                    tensor_parameter(builder, GPUFUSE_I64, (double)right)));
    if (left >= 0)
        seen = both(seen, POINTWISE("at_most(a - b, c)", query, key,
                                    tensor_parameter(builder, GPUFUSE_I64, (double)left)));
    return seen;
}

/* `alive` tells the queries that see any key. It gets no node if they all must. */
static struct tensor apply_masks(struct builder *builder, struct tensor scores,
                                 struct tensor *alive) {
    struct tensor mask = builder->in[3];
    struct tensor hidden = tensor_number(builder, tensor_dtype(scores), -INFINITY), seen = {0};
    if (mask.node) {
        seen = mask = read_mask(mask, scores);
        if (tensor_dtype(mask) == GPUFUSE_BOOL) {
            scores = APPLY(WHERE, mask, scores, hidden);
        } else {
            scores = APPLY(ADD, scores, mask);
            seen = POINTWISE("not(equal(a, b))", mask, hidden);
        }
    }
    struct tensor in_reach = keys_in_reach(builder, tensor_shape(scores));
    if (in_reach.node) {
        scores = APPLY(WHERE, in_reach, scores, hidden);
        if (mask.node || builder->in[6].node || read_window(builder, "left_window_size") >= 0)
            seen = both(seen, in_reach);
    }
    *alive = seen.node
                 ? tensor_reduce(seen, SCALAR_MAX, 1U << axis_resolve(builder, -1, RANK(seen)))
                 : seen;
    return scores;
}

static struct tensor zero_unless(struct tensor alive, struct tensor x) {
    return alive.node ? POINTWISE("where(b, a, 0)", x, alive) : x;
}

void lower_attention(struct builder *builder) {
    struct tensor q = split_heads(builder->in[0], "Q", "q_num_heads");
    struct tensor k = split_heads(builder->in[1], "K", "kv_num_heads");
    struct tensor v = split_heads(builder->in[2], "V", "kv_num_heads");
    REQUIRE(builder, !builder->in[4].node == !builder->in[5].node,
            "past keys and past values must be given together");
    builder->out[1] = k = after_past(builder->in[4], k);
    builder->out[2] = v = after_past(builder->in[5], v);
    REQUIRE(builder,
            shape_equal(shape_part(tensor_shape(k), 0, 3), shape_part(tensor_shape(v), 0, 3)) &&
                IS_EQUAL(DIM(q, 0), DIM(k, 0)) && IS_EQUAL(DIM(q, 3), DIM(k, 3)) &&
                IS_LESS(0, DIM(k, 1)) && IS_MULTIPLE(size_pin(DIM(q, 1)), size_pin(DIM(k, 1))),
            "as [batch, head, token, depth], Q %s, K %s and V %s do not match", SHAPE_TEXT(q),
            SHAPE_TEXT(k), SHAPE_TEXT(v));
    int64_t shown = attribute_integer(builder, "qk_matmul_output_mode");
    REQUIRE(builder, shown >= 0 && shown <= 3, "'qk_matmul_output_mode' must be from 0 to 3");
    double scale = attribute_is_given(builder, "scale")
                       ? attribute_real(builder, "scale")
                       : 1 / sqrt((double)MAX(size_pin(DIM(q, 3)), 1));

    struct tensor alive, products = multiply_heads(q, tensor_move_axis(k, 3, 2));
    struct tensor scores =
        APPLY(MULTIPLY, products, tensor_parameter(builder, tensor_dtype(products), scale));
    struct tensor capped = attribute_real(builder, "softcap") != 0
                               ? POINTWISE("softcap * tanh(a / softcap)", scores)
                               : scores;
    struct tensor masked = apply_masks(builder, capped, &alive);
    struct tensor weights = tensor_keep(FORMULA(1U << 3, SOFTMAX, masked), result_dtype(builder));
    struct tensor y = zero_unless(alive, multiply_heads(weights, v));

    if (RANK(builder->in[0]) == 3)
        y = tensor_reshape(tensor_move_axis(y, 1, 2),
                           SHAPE(DIM(y, 0), DIM(y, 2), TIMES(DIM(y, 1), DIM(y, 3))));
    builder->out[0] = y;
    if (result_is_wanted(builder, 3))
        builder->out[3] =
            (struct tensor[]){scores, capped, masked, zero_unless(alive, weights)}[shown];
}
