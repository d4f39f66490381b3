/* Operators that read a picture at places that are computed. Along each axis a place has a few
 * taps, which get an axis of their own at the end. One gather reads them all, and a window joins
 * them. */
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/operators/sliding.h"

#include <math.h>

#define MAX_SAMPLES 1024

enum border { BORDER_ZEROS, BORDER_EDGE, BORDER_MIRROR, BORDER_MIRROR_AT_CENTRES };

/* `weight` and `inside` have no node where they would be 1 and true. */
struct taps {
    struct tensor place, weight, inside;
};

static struct tensor real_size(struct tensor like, struct size size) {
    return tensor_size(like.node->builder, dtype_widened(tensor_dtype(like)), size);
}

static struct tensor real_coordinate(struct tensor like, int rank, int axis, struct size length) {
    struct tensor places = tensor_coordinate(like.node->builder, SHAPE(length), 0);
    return tensor_along(operand_like(places, like), axis, rank);
}

static struct tensor with_axes(struct tensor x, int count) {
    return tensor_reshape(x, shape_join(tensor_shape(x), shape_filled(count, 1)));
}

/* The 1, 2 or 4 whole places around `at`, along its `axis`. */
static struct taps taps_around(struct tensor at, int axis, int count, struct size length,
                               enum border border) {
    static const char *const weights[] = {
        [2] = "1 - abs(a - b)",
        [4] =
            "d = abs(a - b); where(d < 1, (1.25 * d - 2.25) * d * d + 1, 3 + d * (d * (3.75 - 0.75 * d) - 6))"};
    static const char *const borders[] = {
        [BORDER_ZEROS] = "a",
        [BORDER_EDGE] = "a",
        [BORDER_MIRROR] = "m = fmod(abs(a + 0.5), 2 * b); min(m, 2 * b - m) - 0.5",
        [BORDER_MIRROR_AT_CENTRES] = "p = max(2 * b - 2, 1); m = fmod(abs(a), p); min(m, p - m)"};
    struct taps taps = {0};
    struct tensor whole = POINTWISE(count == 1   ? "rint(a)"
                                    : count == 2 ? "floor(a)"
                                                 : "floor(a) - 1",
                                    at);
    if (count > 1) {
        whole = APPLY(ADD, whole, real_coordinate(at, RANK(at), axis, SIZE(count)));
        taps.weight = POINTWISE(weights[count], at, whole);
    }
    if (border == BORDER_ZEROS)
        taps.inside =
            POINTWISE("and(not(a < 0), not(at_most(b, a)))", whole, real_size(at, length));
    whole = tensor_cast(POINTWISE(borders[border], whole, real_size(at, length)), GPUFUSE_I64);
    taps.place = POINTWISE("max(min(a, b - 1), 0)", whole, real_size(whole, length));
    return taps;
}

static struct tensor joined(const char *formula, struct tensor a, struct tensor b) {
    return a.node && b.node ? POINTWISE(formula, a, b) : a.node ? a : b;
}

/* Adds an inner axis, of this length, to those that `outer` has. */
static struct taps taps_join(struct taps outer, struct taps inner, struct size length) {
    if (outer.place.node)
        inner.place =
            POINTWISE("a * b + c", outer.place, real_size(outer.place, length), inner.place);
    inner.weight = joined("a * b", outer.weight, inner.weight);
    inner.inside = joined("and(a, b)", outer.inside, inner.inside);
    return inner;
}

/* `x` has its picture flat along `axis`, and is broadcast along the others. */
static struct tensor taps_read(struct taps taps, struct tensor x, int axis) {
    struct shape shape = tensor_shape(x = with_axes(x, RANK(taps.place) - RANK(x)));
    shape.dims[axis] = SIZE(1);
    shape = builder_broadcast(x.node->builder, shape, tensor_shape(taps.place));
    struct shape source = shape;
    source.dims[axis] = DIM(x, axis);
    x = tensor_gather(tensor_expand(x, source), axis, tensor_expand(taps.place, shape), false);
    if (taps.weight.node)
        x = APPLY(MULTIPLY, operand_like(x, taps.weight), taps.weight);
    return taps.inside.node ? POINTWISE("where(b, a, 0)", x, taps.inside) : x;
}

static struct size area_of(struct tensor x) {
    return shape_count(shape_part(tensor_shape(x), 2, RANK(x)));
}

static struct tensor part_at(struct tensor x, int axis, int place) {
    return tensor_slice(x, axis, SIZE(place), SIZE(1), 1);
}

void lower_grid_sample(struct builder *builder) {
    struct tensor x = builder->in[0], grid = builder->in[1];
    operand_require_rank(x, "the input", 3, GPUFUSE_MAX_RANK);
    operand_require_rank(grid, "the grid", RANK(x), RANK(x));
    int rank = RANK(x) - 2, count = (int[]){2, 1, 4}[attribute_integer(builder, "mode")];
    struct shape places = shape_part(tensor_shape(grid), 1, rank + 1);
    operand_shaped(grid, "the grid", shape_join(shape_insert(places, 0, DIM(x, 0)), SHAPE(rank)));
    grid = tensor_reshape(grid, SHAPE(DIM(x, 0), 1, shape_count(places), rank));
    if (tensor_dtype(x) == GPUFUSE_F64)
        grid = operand_like(grid, x);
    bool aligns = attribute_integer(builder, "align_corners");
    enum border border = attribute_integer(builder, "padding_mode");
    border += aligns && border == BORDER_MIRROR;

    struct taps taps = {0};
    for (int i = 0; i < rank; i++) {
        struct tensor at = with_axes(part_at(grid, 3, rank - 1 - i), rank - 1);
        at = POINTWISE(aligns ? "(a + 1) * 0.5 * (b - 1)" : "((a + 1) * b - 1) * 0.5", at,
                       real_size(at, DIM(x, 2 + i)));
        taps = taps_join(taps, taps_around(at, 3 + i, count, DIM(x, 2 + i), border), DIM(x, 2 + i));
    }
    struct tensor y =
        taps_read(taps, tensor_reshape(x, SHAPE(DIM(x, 0), DIM(x, 1), area_of(x))), 2);
    y = tensor_cast(tensor_window(y, SCALAR_ADD, rank, -1), dtype_widened(tensor_dtype(x)));
    builder->out[0] = tensor_reshape(y, shape_join(SHAPE(DIM(x, 0), DIM(x, 1)), places));
}

void lower_affine_grid(struct builder *builder) {
    struct tensor theta = builder->in[0];
    struct shape size = operand_shape(builder->in[1], "the size");
    REQUIRE(builder, size.rank == 4 || size.rank == 5, "the size must have 4 or 5 entries");
    int rank = (int)size.rank - 2;
    operand_shaped(theta, "theta", SHAPE(size.dims[0], rank, rank + 1));
    struct shape column =
        shape_join(shape_insert(shape_filled(rank, 1), 0, size.dims[0]), SHAPE(rank));
    const char *term = attribute_integer(builder, "align_corners")
                           ? "a + b * (2 * c / max(d - 1, 1) - 1)"
                           : "a + b * ((2 * c + 1) / d - 1)";
    struct tensor y = tensor_reshape(part_at(theta, 2, rank), column);
    for (int i = 0; i < rank; i++)
        y = POINTWISE(term, y, tensor_reshape(part_at(theta, 2, rank - 1 - i), column),
                      real_coordinate(theta, rank + 2, 1 + i, size.dims[2 + i]),
                      real_size(theta, size.dims[2 + i]));
    builder->out[0] = y;
}

/* The axes are [region, channel, row, column, sample down, sample across, tap down, tap across].
 * `used` tells which samples a bin has: with no ratio given, that depends on its size. */
static struct taps region_taps(struct builder *builder, int axis, struct tensor *used) {
    struct tensor regions = with_axes(builder->in[1], 6);
    struct size length = DIM(builder->in[0], 2 + axis);
    int64_t bins = attribute_integer(builder, axis ? "output_width" : "output_height");
    int64_t ratio = attribute_integer(builder, "sampling_ratio");
    REQUIRE(builder, bins > 0 && bins <= INT32_MAX && ratio >= 0 && ratio <= MAX_SAMPLES,
            "the output's sides must be from 1 to 2^31 - 1, and 'sampling_ratio' from 0 to %d",
            MAX_SAMPLES);
    bool is_centred = !attribute_integer(builder, "coordinate_transformation_mode");
    struct tensor low = part_at(regions, 1, 1 - axis), high = part_at(regions, 1, 3 - axis);
    struct tensor bin = POINTWISE(is_centred ? "(b * spatial_scale - a * spatial_scale) / c"
                                             : "max(b * spatial_scale - a * spatial_scale, 1) / c",
                                  low, high, real_size(low, SIZE(bins)));
    struct size most = ratio ? SIZE(ratio) : PLUS(OVER_UP(TIMES(length, 3), 2 * bins), 1);
    struct tensor samples = real_size(low, most), sample = real_coordinate(low, 8, 4 + axis, most);
    if (!ratio)
        samples =
            operand_like(operand_below(tensor_cast(POINTWISE("max(ceil(a), 0)", bin), GPUFUSE_I64),
                                       PLUS(most, 1)),
                         low);
    *used = APPLY(LESS, sample, samples);
    struct tensor at = POINTWISE(is_centred ? "a * spatial_scale - 0.5" : "a * spatial_scale", low);
    at = POINTWISE("a + c * b + (d + 0.5) * b / e", at, bin,
                   real_coordinate(low, 8, 2 + axis, SIZE(bins)), sample, samples);
    struct taps taps = taps_around(POINTWISE("max(min(a, b - 1), 0)", at, real_size(at, length)),
                                   6 + axis, 2, length, BORDER_EDGE);
    taps.inside =
        POINTWISE("and(c, and(at_most(-1, a), at_most(a, b)))", at, real_size(at, length), *used);
    if (!attribute_integer(builder, "mode"))
        taps.weight = APPLY(DIVIDE, taps.weight, samples);
    return taps;
}

void lower_region_align(struct builder *builder) {
    struct tensor x = builder->in[0], pictures = builder->in[2], used[2];
    operand_require_rank(x, "the input", 4, 4);
    operand_require_rank(pictures, "the list of batch indices", 1, 1);
    operand_shaped(builder->in[1], "the tensor of regions", SHAPE(DIM(pictures, 0), 4));
    struct taps taps = {.place = with_axes(operand_below(pictures, DIM(x, 0)), 7)};
    for (int axis = 0; axis < 2; axis++)
        taps = taps_join(taps, region_taps(builder, axis, &used[axis]), DIM(x, 2 + axis));
    x = tensor_reshape(tensor_move_axis(x, 1, 0), SHAPE(DIM(x, 1), TIMES(DIM(x, 0), area_of(x))));
    struct tensor y = taps_read(taps, tensor_move_axis(x, 1, 0), 0);
    bool is_greatest = attribute_integer(builder, "mode");
    if (is_greatest)
        y = POINTWISE("where(and(b, c), a, d)", y, used[0], used[1],
                      tensor_number(builder, tensor_dtype(y), -INFINITY));
    y = tensor_window(y, is_greatest ? SCALAR_MAX : SCALAR_ADD, 4, -1);
    builder->out[0] = is_greatest ? POINTWISE("where(equal(a, b), 0, a)", y,
                                              tensor_number(builder, tensor_dtype(y), -INFINITY))
                                  : y;
}

/* The place of each element of `shape` along `axis`, as a vector of them all. */
static struct tensor flat_coordinate(struct builder *builder, struct shape shape, int axis) {
    return tensor_along(tensor_expand(tensor_coordinate(builder, shape, axis), shape), 0, 1);
}

/* The samples are [batch, offset group, channel, tap, place]. */
void lower_deformed_convolution(struct builder *builder) {
    struct tensor x = builder->in[0], weights = builder->in[1], offsets = builder->in[2],
                  bias = builder->in[3], mask = builder->in[4];
    operand_require_rank(x, "the input", 3, GPUFUSE_MAX_RANK);
    operand_require_rank(weights, "the tensor of weights", RANK(x), RANK(x));
    int64_t groups = attribute_integer(builder, "group"),
            sets = attribute_integer(builder, "offset_group");
    REQUIRE(builder,
            groups > 0 && sets > 0 && sets <= INT32_MAX && IS_MULTIPLE(DIM(x, 1), sets) &&
                IS_MULTIPLE(DIM(x, 1), groups) && IS_MULTIPLE(DIM(weights, 0), groups) &&
                IS_EQUAL(OVER(DIM(x, 1), groups), DIM(weights, 1)),
            "the input %s and the weights %s do not make the groups that are asked for",
            SHAPE_TEXT(x), SHAPE_TEXT(weights));
    struct sliding sliding = sliding_fit(x, shape_part(tensor_shape(weights), 2, RANK(x)), false);
    int rank = sliding.rank;
    struct size n = DIM(x, 0), k = shape_count(sliding.taps), places = shape_count(sliding.steps);
    operand_shaped(offsets, "the tensor of offsets",
                   shape_join(SHAPE(n, TIMES(k, sets * rank)), sliding.steps));
    offsets = tensor_move_axis(tensor_reshape(offsets, SHAPE(n, sets, 1, k, rank, places)), 4, 5);

    struct taps taps = {0};
    for (int i = 0; i < rank; i++) {
        struct tensor step = flat_coordinate(builder, sliding.steps, i);
        struct tensor at = POINTWISE(
            "a * b + c * d - e", step, real_size(step, sliding.strides.dims[i]),
            with_axes(flat_coordinate(builder, sliding.taps, i), 1),
            real_size(step, sliding.dilations.dims[i]), real_size(step, sliding.before.dims[i]));
        at = APPLY(ADD, operand_like(with_axes(at, 1), x), part_at(offsets, 5, i));
        taps = taps_join(
            taps, taps_around(with_axes(at, rank - 1), 5 + i, 2, DIM(x, 2 + i), BORDER_ZEROS),
            DIM(x, 2 + i));
    }
    struct tensor y =
        taps_read(taps, tensor_reshape(x, SHAPE(n, sets, OVER(DIM(x, 1), sets), area_of(x))), 3);
    y = tensor_window(y, SCALAR_ADD, rank, -1);
    if (mask.node) {
        operand_shaped(mask, "the mask", shape_join(SHAPE(n, TIMES(k, sets)), sliding.steps));
        y = APPLY(MULTIPLY, y, tensor_reshape(mask, SHAPE(n, sets, 1, k, places)));
    }
    struct size depth = TIMES(DIM(weights, 1), k), filters = DIM(weights, 0);
    y = product_multiply(
        tensor_reshape(weights, SHAPE(groups, OVER(filters, groups), depth)),
        tensor_reshape(tensor_keep(y, tensor_dtype(x)), SHAPE(n, groups, depth, places)));
    y = tensor_reshape(y, shape_join(SHAPE(n, filters), sliding.steps));
    builder->out[0] =
        bias.node
            ? APPLY(ADD, y, tensor_along(operand_vector(bias, "the bias", filters), 1, RANK(y)))
            : y;
}
