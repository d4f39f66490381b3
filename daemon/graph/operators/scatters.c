/* Operators that send elements to places that the data names, or that their order decides. */
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/operators/sliding.h"
#include "daemon/graph/primitives/scatter.h"

enum { REDUCTION_MEAN = 5 }; /* the place of that choice */

/* Ranks are unsigned, so their quotients are rounded down. They are added in halves, which cannot
 * overflow. */
static struct tensor scatter_mean(struct tensor data, struct tensor places, struct tensor updates) {
    struct builder *builder = data.node->builder;
    enum gpufuse_dtype dtype = tensor_dtype(data);
    REQUIRE(builder, dtype != GPUFUSE_BOOL, "there is no mean of bool");
    struct tensor one = tensor_number(builder, GPUFUSE_U32, 1);
    struct tensor counts =
        tensor_scatter(tensor_expand(one, SHAPE(DIM(data, 0), 1)), places,
                       tensor_expand(one, SHAPE(DIM(updates, 0), 1)), SCALAR_ADD);
    if (dtype_is_float(dtype))
        return APPLY(DIVIDE, tensor_scatter(data, places, updates, SCALAR_ADD),
                     tensor_cast(counts, dtype_widened(dtype)));
    data = tensor_cast(tensor_rank(data), GPUFUSE_U64);
    updates = tensor_cast(tensor_rank(updates), GPUFUSE_U64);
    struct tensor sums[2];
    for (int i = 0; i < 2; i++) {
        const char *half = i ? "shift_right(a, 32)" : "and(a, 4294967295)";
        sums[i] =
            tensor_scatter(POINTWISE(half, data), places, POINTWISE(half, updates), SCALAR_ADD);
    }
    const char *mean = dtype_size(dtype) < 8
                           ? "a / c"
                           : "shift_left(b / c, 32) + (shift_left(fmod(b, c), 32) + a) / c";
    return tensor_unrank(POINTWISE(mean, sums[0], sums[1], tensor_cast(counts, GPUFUSE_U64)),
                         dtype);
}

static struct tensor scatter_rows(struct tensor data, struct tensor places, struct tensor updates) {
    static const enum scalar choices[] = {SCALAR_KEEP, SCALAR_ADD, SCALAR_MULTIPLY, SCALAR_MAX,
                                          SCALAR_MIN};
    int64_t choice = attribute_integer(data.node->builder, "reduction");
    return choice == REDUCTION_MEAN ? scatter_mean(data, places, updates)
                                    : tensor_scatter(data, places, updates, choices[choice]);
}

/* Indices from 0 on. They are checked by looking them up among the axis's own. */
static struct tensor resolve_indices(struct tensor indices, struct size length) {
    struct tensor all = tensor_coordinate(indices.node->builder, SHAPE(length), 0);
    struct tensor flat = tensor_reshape(indices, SHAPE(tensor_count(indices)));
    return tensor_reshape(tensor_gather(all, 0, flat, true), tensor_shape(indices));
}

static struct tensor append_axis(struct tensor places, struct size length, struct tensor at) {
    if (!places.node)
        return at;
    return POINTWISE("a * b + c", places, tensor_size(at.node->builder, GPUFUSE_I64, length), at);
}

/* `places` count through the first `depth` axes of the data. */
static struct tensor scatter_slices(struct tensor data, int depth, struct tensor places,
                                    struct tensor updates) {
    struct shape shape = tensor_shape(data);
    struct size width = shape_count(shape_part(shape, depth, RANK(data)));
    struct size count = tensor_count(places), rows = shape_count(shape_part(shape, 0, depth));
    return tensor_reshape(scatter_rows(tensor_reshape(data, SHAPE(rows, width)),
                                       tensor_reshape(places, SHAPE(count)),
                                       tensor_reshape(updates, SHAPE(count, width))),
                          shape);
}

/* Indices that were expanded over the last axes, as exporters write them, send whole slices. */
void lower_scatter_elements(struct builder *builder) {
    struct tensor data = builder->in[0], indices = builder->in[1], updates = builder->in[2];
    int axis = attribute_axis(builder, RANK(data)), depth = RANK(data);
    operand_require_rank(indices, "the tensor of indices", depth, depth);
    REQUIRE(builder, shape_equal(tensor_shape(indices), tensor_shape(updates)),
            "the indices %s and the updates %s must have one shape", SHAPE_TEXT(indices),
            SHAPE_TEXT(updates));
    for (int i = 0; i < depth; i++)
        REQUIRE(builder, i == axis || !IS_LESS(DIM(data, i), DIM(indices, i)),
                "the indices %s are longer than the data %s along axis %d", SHAPE_TEXT(indices),
                SHAPE_TEXT(data), i);
    builder->out[0] = data;
    if (IS_EQUAL(tensor_count(indices), 0))
        return;
    while (depth - 1 > axis && SAME(indices.layout.strides[depth - 1], 0) &&
           IS_EQUAL(DIM(indices, depth - 1), DIM(data, depth - 1)))
        indices = tensor_slice(indices, --depth, SIZE(0), SIZE(1), 1);

    struct tensor places = {0};
    for (int i = 0; i < depth; i++)
        places = append_axis(places, DIM(data, i),
                             i == axis ? resolve_indices(indices, DIM(data, i))
                                       : tensor_coordinate(builder, tensor_shape(indices), i));
    builder->out[0] = scatter_slices(data, depth, places, updates);
}

void lower_scatter_slices(struct builder *builder) {
    struct tensor data = builder->in[0], indices = builder->in[1], updates = builder->in[2];
    operand_require_rank(indices, "the tensor of indices", 1, GPUFUSE_MAX_RANK);
    int last = RANK(indices) - 1;
    REQUIRE(builder, size_pin(DIM(indices, last)) <= RANK(data),
            "the indices %s name more axes than the data %s has", SHAPE_TEXT(indices),
            SHAPE_TEXT(data));
    int depth = (int)size_pin(DIM(indices, last));
    struct shape tuples = shape_part(tensor_shape(indices), 0, last);
    struct shape due = shape_join(tuples, shape_part(tensor_shape(data), depth, RANK(data)));
    REQUIRE(builder, shape_equal(tensor_shape(updates), due),
            "the updates have shape %s, but %s was expected", SHAPE_TEXT(updates),
            shape_text(builder->arena, due));
    struct tensor places = {0};
    for (int i = 0; i < depth; i++)
        places = append_axis(
            places, DIM(data, i),
            resolve_indices(tensor_slice(indices, last, SIZE(i), SIZE(1), 1), DIM(data, i)));
    if (depth == 0)
        places = tensor_expand(tensor_number(builder, GPUFUSE_I64, 0), tuples);
    builder->out[0] = scatter_slices(data, depth, places, updates);
}

static struct tensor zeros_like(struct tensor x, struct shape shape) {
    return tensor_expand(tensor_number(x.node->builder, tensor_dtype(x), 0), shape);
}

/* The indices count through the whole result. */
void lower_unpool(struct builder *builder) {
    struct tensor x = builder->in[0], indices = builder->in[1];
    operand_require_rank(x, "the input", 3, GPUFUSE_MAX_RANK);
    REQUIRE(builder, shape_equal(tensor_shape(indices), tensor_shape(x)),
            "the indices %s and the input %s must have one shape", SHAPE_TEXT(indices),
            SHAPE_TEXT(x));
    struct sliding sliding =
        sliding_read(x, attribute_tuple(builder, "kernel_shape", shape_filled(RANK(x) - 2, 1)));
    sliding.steps = sliding.lengths;
    struct shape shape = tensor_shape(x);
    for (int i = 0; i < sliding.rank; i++)
        shape.dims[i + 2] =
            MINUS(sliding_reach(&sliding, i), PLUS(sliding.before.dims[i], sliding.after.dims[i]));
    if (builder->in[2].node)
        shape =
            operand_shape(operand_vector(builder->in[2], "the shape", SIZE(RANK(x))), "the shape");
    for (int i = 0; i < shape.rank; i++)
        REQUIRE(builder, !IS_LESS(shape.dims[i], 0), "the pads cut more than all of axis %d", i);
    struct size count = tensor_count(x), size = builder_count(builder, shape);
    struct tensor places = resolve_indices(tensor_reshape(indices, SHAPE(count)), size);
    builder->out[0] =
        tensor_reshape(tensor_scatter(zeros_like(x, SHAPE(size, 1)), places,
                                      tensor_reshape(x, SHAPE(count, 1)), SCALAR_KEEP),
                       shape);
}

/* Unfolding the pixels' numbers, from 1 on, says where each column goes. Row 0 takes the padding.
 */
void lower_fold(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct shape picture = operand_shape(builder->in[1], "the picture's shape");
    struct shape block = operand_shape(builder->in[2], "the block's shape");
    operand_require_rank(x, "the input", 3, 3);
    REQUIRE(builder,
            picture.rank >= 1 && picture.rank <= GPUFUSE_MAX_RANK - 2 && block.rank == picture.rank,
            "the shapes of the picture and the block must both have from 1 to 6 entries");
    struct size pixels = builder_count(builder, picture), taps = builder_count(builder, block);
    struct tensor numbers = POINTWISE("a + 1", tensor_coordinate(builder, SHAPE(pixels), 0));
    numbers = tensor_reshape(numbers, shape_join(SHAPE(1, 1), picture));
    struct sliding sliding = sliding_fit(numbers, block, false);
    struct size steps = builder_count(builder, sliding.steps);
    REQUIRE(builder, IS_MULTIPLE(DIM(x, 1), taps) && IS_EQUAL(DIM(x, 2), steps),
            "the input %s does not hold %" PRId64 " blocks of %" PRId64, SHAPE_TEXT(x),
            steps.at_hand, taps.at_hand);
    struct size channels = OVER(DIM(x, 1), taps), planes = TIMES(DIM(x, 0), channels);
    struct size count = builder_count(builder, SHAPE(steps, taps));
    struct tensor places = tensor_reshape(sliding_unfold(&sliding, numbers, 0), SHAPE(count));
    struct tensor columns =
        tensor_permute(tensor_reshape(x, SHAPE(planes, taps, steps)), AXES(2, 1, 0));
    struct tensor sums = tensor_scatter(zeros_like(x, SHAPE(PLUS(pixels, 1), planes)), places,
                                        tensor_reshape(columns, SHAPE(count, planes)), SCALAR_ADD);
    builder->out[0] =
        tensor_reshape(tensor_move_axis(tensor_slice(sums, 0, SIZE(1), pixels, 1), 0, 1),
                       shape_join(SHAPE(DIM(x, 0), channels), picture));
}

void lower_top(struct builder *builder) {
    struct tensor x = builder->in[0];
    int axis = attribute_axis(builder, RANK(x));
    struct size kept = operand_size(operand_scalar(builder->in[1], "k"), "k", 0);
    REQUIRE(builder, !IS_LESS(kept, 0) && !IS_LESS(DIM(x, axis), kept),
            "k is %" PRId64 ", but must be from 0 to the length of axis %d of %s", kept.at_hand,
            axis, SHAPE_TEXT(x));
    struct sorted sorted = tensor_sort(x, axis, kept, attribute_integer(builder, "largest"));
    builder->out[0] = sorted.values;
    builder->out[1] = sorted.places;
}
