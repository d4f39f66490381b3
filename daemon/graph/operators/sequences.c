/* Operators for which one axis is time, or the place of a token. */
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/operators/sliding.h"

#include <math.h>

static struct tensor padded_before(struct tensor x, int axis, struct size amount, struct size cut,
                                   double fill) {
    struct shape before = shape_filled(RANK(x), 0), after = before;
    before.dims[axis] = amount;
    after.dims[axis] = MINUS(0, cut);
    return tensor_pad(x, before, after, PAD_CONSTANT,
                      tensor_number(x.node->builder, tensor_dtype(x), fill));
}

/* [batch, token, 1, pair], from that without the 1, or from a table of all positions. */
static struct tensor read_angles(struct tensor table, struct tensor positions, struct size pairs) {
    struct builder *builder = table.node->builder;
    int rank = positions.node ? 2 : 3;
    operand_require_rank(table, "a table of sines or cosines", rank, rank);
    REQUIRE(builder, !IS_LESS(DIM(table, rank - 1), pairs),
            "the table %s has too few angles for %" PRId64 " pairs", SHAPE_TEXT(table),
            pairs.at_hand);
    table = tensor_slice(table, rank - 1, SIZE(0), pairs, 1);
    if (positions.node) {
        operand_require_rank(positions, "the tensor of positions", 2, 2);
        table = operand_pick(table, 0, positions);
    }
    return tensor_reshape(table, shape_insert(tensor_shape(table), 2, SIZE(1)));
}

/* The two elements of a pair get an axis of their own, along which a flip finds the partner. */
void lower_rotary_embedding(struct builder *builder) {
    struct tensor x = builder->in[0], positions = builder->in[3];
    operand_require_rank(builder->in[1], "the table of cosines", 2, 3);
    struct size covered = TIMES(DIM(builder->in[1], RANK(builder->in[1]) - 1), 2);
    int64_t count = attribute_integer(builder, "num_heads"),
            given = attribute_integer(builder, "rotary_embedding_dim");
    if (count == 0 && given == 0 && RANK(x) == 3 && IS_LESS(0, covered))
        count = size_pin(OVER(DIM(x, 2), covered));
    x = tensor_move_axis(operand_heads(x, "the input", count), 1, 2);
    if (positions.node && RANK(positions) < 2)
        positions =
            APPLY(ADD, tensor_cast(operand_scalar(positions, "the first position"), GPUFUSE_I64),
                  tensor_coordinate(builder, SHAPE(1, DIM(x, 1)), 1));
    struct size depth = DIM(x, 3), turned = given                     ? SIZE(given)
                                            : IS_LESS(covered, depth) ? covered
                                                                      : depth;
    REQUIRE(builder, given >= 0 && !IS_LESS(depth, turned) && IS_MULTIPLE(turned, 2),
            "the part of a head that turns must be of even length, and within its %" PRId64,
            depth.at_hand);
    struct size pairs = OVER(turned, 2);
    int side = attribute_integer(builder, "interleaved") ? 4 : 3;
    struct shape heads = shape_part(tensor_shape(x), 0, 3);
    struct shape split = shape_insert(shape_join(heads, SHAPE(pairs)), side, SIZE(2));
    struct tensor angles[2], part = tensor_reshape(tensor_slice(x, 3, SIZE(0), turned, 1), split);
    for (int i = 0; i < 2; i++) {
        struct tensor table = read_angles(builder->in[1 + i], positions, pairs);
        table = tensor_reshape(table, shape_insert(tensor_shape(table), side, SIZE(1)));
        angles[i] = tensor_expand(table, split);
    }
    struct tensor is_first = POINTWISE("a < 1", tensor_coordinate(builder, split, side));
    struct tensor y = POINTWISE("a * c + b * where(e, -d, d)", part, tensor_flip(part, side),
                                angles[0], angles[1], is_first);
    y = tensor_keep(tensor_reshape(y, shape_join(heads, SHAPE(turned))), tensor_dtype(x));
    y = tensor_concat((struct tensor[]){y, tensor_slice(x, 3, turned, MINUS(depth, turned), 1)}, 2,
                      3);
    builder->out[0] = RANK(builder->in[0]) == 4 ? tensor_move_axis(y, 2, 1)
                                                : tensor_reshape(y, tensor_shape(builder->in[0]));
}

void lower_tensor_scatter(struct builder *builder) {
    struct tensor past = builder->in[0], update = builder->in[1], starts = builder->in[2];
    int axis = attribute_axis(builder, RANK(past));
    struct shape shape = tensor_shape(past);
    REQUIRE(builder,
            axis > 0 && RANK(update) == RANK(past) &&
                !IS_LESS(DIM(past, axis), DIM(update, axis)) &&
                shape_equal(shape_without(shape, 1U << axis),
                            shape_without(tensor_shape(update), 1U << axis)),
            "the update %s does not fit the cache %s along axis %d, which may not be the batch",
            SHAPE_TEXT(update), SHAPE_TEXT(past), axis);
    builder->out[0] = past;
    if (IS_EQUAL(DIM(update, axis), 0))
        return;
    struct tensor row = tensor_coordinate(builder, shape, axis);
    if (starts.node) {
        bool wraps = attribute_integer(builder, "mode");
        starts =
            tensor_cast(operand_vector(starts, "the list of indices", DIM(past, 0)), GPUFUSE_I64);
        if (!wraps)
            starts = operand_below(starts, PLUS(MINUS(DIM(past, axis), DIM(update, axis)), 1));
        if (!wraps && node_is_carried(past.node)) /* so they are checked before any is used */
            starts = tensor_store(starts);
        row = POINTWISE(wraps ? "fmod(a - fmod(b, c) + c, c)" : "a - b", row,
                        tensor_along(starts, 0, RANK(past)),
                        tensor_size(builder, GPUFUSE_I64, DIM(past, axis)));
    }
    struct tensor within = POINTWISE("max(min(a, b - 1), 0)", row,
                                     tensor_size(builder, GPUFUSE_I64, DIM(update, axis)));
    update = tensor_gather(update, axis, tensor_expand(within, shape), false);
    builder->out[0] =
        tensor_keep(APPLY(WHERE, APPLY(EQUAL, row, within), update, past), tensor_dtype(past));
}

void lower_reverse_sequence(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct axes axes = axes_resolve(
        builder,
        SHAPE(attribute_integer(builder, "batch_axis"), attribute_integer(builder, "time_axis")),
        RANK(x));
    struct tensor lengths =
        operand_vector(builder->in[1], "the list of lengths", DIM(x, axes.axis[0]));
    struct tensor from = POINTWISE(
        "where(a < b, b - 1 - a, a)", tensor_coordinate(builder, tensor_shape(x), axes.axis[1]),
        tensor_along(tensor_cast(lengths, GPUFUSE_I64), axes.axis[0], RANK(x)));
    builder->out[0] = tensor_gather(x, axes.axis[1], tensor_expand(from, tensor_shape(x)), true);
}

void lower_causal_convolution(struct builder *builder) {
    struct tensor x = builder->in[0], weights = builder->in[1], bias = builder->in[2],
                  past = builder->in[3];
    operand_require_rank(x, "the input", 3, 3);
    operand_require_rank(weights, "the tensor of weights", 3, 3);
    int64_t taps = size_pin(DIM(weights, 2)), dilation = attribute_integer(builder, "dilation");
    REQUIRE(builder, taps > 0 && dilation > 0 && dilation <= MAX_ELEMENTS / taps,
            "there must be a tap, and a 'dilation' from 1 to 2^56 over the taps");
    struct size history = SIZE((taps - 1) * dilation), length = DIM(x, 2);
    operand_shaped(weights, "the tensor of weights", SHAPE(DIM(x, 1), 1, taps));
    if (past.node)
        operand_shaped(past, "the past", SHAPE(DIM(x, 0), DIM(x, 1), history));
    x = past.node ? tensor_concat((struct tensor[]){past, x}, 2, 2)
                  : padded_before(x, 2, history, SIZE(0), 0);
    struct tensor y = APPLY(MULTIPLY, sliding_along(x, 2, length, taps, dilation), weights);
    y = tensor_window(y, SCALAR_ADD, 1, 2);
    if (bias.node)
        y = APPLY(ADD, y, tensor_along(operand_vector(bias, "the bias", DIM(x, 1)), 1, 3));
    builder->out[0] =
        attribute_integer(builder, "activation") ? POINTWISE("quotient(a, 1 + exp(-a))", y) : y;
    builder->out[1] = tensor_slice(x, 2, length, history, 1);
}

/* Each round joins an element to the one that is twice as far back as in the round before. */
static struct tensor run_by_doubling(struct tensor x, int axis, double identity) {
    const char *formula = x.node->builder->operation->rule->formula;
    for (int64_t reach = 1; IS_LESS(reach, DIM(x, axis)); reach *= 2)
        x = POINTWISE(formula, x, padded_before(x, axis, SIZE(reach), SIZE(reach), identity));
    return x;
}

void lower_cumulative_product(struct builder *builder) {
    struct tensor x = builder->in[0], given = operand_scalar(builder->in[1], "the axis");
    int axis = axis_resolve(builder, operand_element(given, "the axis", 0).integer, RANK(x));
    bool reverse = attribute_integer(builder, "reverse");
    x = reverse ? tensor_flip(x, axis) : x;
    if (attribute_integer(builder, "exclusive"))
        x = padded_before(x, axis, SIZE(1), SIZE(1), 1);
    x = run_by_doubling(x, axis, 1);
    builder->out[0] = reverse ? tensor_flip(x, axis) : x;
}

void lower_cumulative_log_sum(struct builder *builder) {
    struct tensor x = builder->in[0];
    builder->out[0] = run_by_doubling(x, attribute_axis(builder, RANK(x)), -INFINITY);
}
