#include "daemon/graph/primitives/fourier.h"

#include <math.h>

#define MAX_DIRECT_LENGTH 8192
#define MAX_ODD_RADIX 13 /* their work is quadratic */
#define LEAST_LOCAL_BYTES 1024
#define MAX_LENGTH (1 << 30) /* so that a place's square fits in an i64 */

static enum gpufuse_dtype working_dtype(struct complex_tensor x) {
    return dtype_widened(tensor_dtype(x.real));
}

struct complex_tensor complex_of_pairs(struct tensor pairs) {
    int last = RANK(pairs) - 1;
    struct shape shape = shape_part(tensor_shape(pairs), 0, last);
    struct tensor zero = tensor_number(pairs.node->builder, tensor_dtype(pairs), 0);
    return (struct complex_tensor){
        .real = tensor_reshape(tensor_slice(pairs, last, SIZE(0), SIZE(1), 1), shape),
        .imaginary = IS_EQUAL(DIM(pairs, last), 1)
                         ? tensor_expand(zero, shape)
                         : tensor_reshape(tensor_slice(pairs, last, SIZE(1), SIZE(1), 1), shape)};
}

struct tensor tensor_is_real_part(struct builder *builder) {
    return POINTWISE("equal(a, 0)", tensor_coordinate(builder, SHAPE(2), 0));
}

static struct complex_tensor multiply(struct complex_tensor x, struct complex_tensor y) {
    return (struct complex_tensor){
        .real = POINTWISE("a * c - b * d", x.real, x.imaginary, y.real, y.imaginary),
        .imaginary = POINTWISE("a * d + b * c", x.real, x.imaginary, y.real, y.imaginary)};
}

static struct complex_tensor conjugate(struct complex_tensor x) {
    return (struct complex_tensor){.real = x.real, .imaginary = APPLY(NEGATE, x.imaginary)};
}

static struct tensor conjugate_pairs(struct tensor pairs) {
    return POINTWISE("where(b, a, -a)", pairs, tensor_is_real_part(pairs.node->builder));
}

/* exp(-2 pi i turns / period), for i64 turns below the period. The angle stays within pi of 0. They
 * are stored, since every row needs them. */
static struct tensor roots_of_unity(struct tensor turns, struct size period,
                                    enum gpufuse_dtype dtype) {
    struct builder *builder = turns.node->builder;
    turns =
        POINTWISE("where(a + a > b, b - a, -a)", turns, tensor_size(builder, GPUFUSE_I64, period));
    struct tensor angle =
        POINTWISE("a / b * c", tensor_cast(turns, dtype), tensor_size(builder, dtype, period),
                  tensor_number(builder, dtype, 2 * M_PI));
    angle = tensor_reshape(angle, shape_join(tensor_shape(angle), SHAPE(1)));
    return tensor_store(POINTWISE("where(b, cos(a), sin(a))", angle, tensor_is_real_part(builder)));
}

/* [a, b, c] becomes [a * c, b]. */
static struct tensor rows_along_middle(struct tensor x, struct shape shape) {
    return tensor_reshape(tensor_move_axis(tensor_reshape(x, shape), 1, 2),
                          SHAPE(TIMES(shape.dims[0], shape.dims[2]), shape.dims[1]));
}

static struct complex_tensor turn(struct complex_tensor x, struct shape shape) {
    return (struct complex_tensor){.real = rows_along_middle(x.real, shape),
                                   .imaginary = rows_along_middle(x.imaginary, shape)};
}

/* Whether `length` is a product of so many radices, none above `most`. */
static bool find_radices(int length, int passes, int most, int *radices) {
    if (passes == 0)
        return length == 1;
    for (*radices = most; *radices > 1; --*radices)
        if (length % *radices == 0 && *radices >> __builtin_ctz(*radices) <= MAX_ODD_RADIX &&
            find_radices(length / *radices, passes - 1, *radices, radices + 1))
            return true;
    return false;
}

/* The fewest passes, and then the least radices. But a lone pass reads no neighbours together, so
 * it is left to primes. */
struct factoring fourier_factor(int length, enum gpufuse_dtype dtype) {
    int limit = MAX_RADIX * 4 / (int)dtype_size(dtype);
    for (struct factoring way = {.passes = 2}; way.passes <= MAX_PASSES; way.passes++) {
        for (int most = 2; most <= limit; most++) {
            if (!find_radices(length, way.passes, most, way.radices))
                continue;
            way.gap_after = most % 2 == 0 ? most : length + 1;
            way.pitch = (length + length / way.gap_after) | 1;
            return way;
        }
    }
    return (struct factoring){.passes = 1, .radices = {length}, .gap_after = length + 1};
}

static struct node *table_of_roots(struct builder *builder, int length, enum gpufuse_dtype dtype) {
    struct factoring way = fourier_factor(length, dtype);
    union element *roots = builder_table(builder, 2 * (int64_t)length);
    for (int pass = 1, done = way.radices[0]; pass < way.passes; done *= way.radices[pass++]) {
        int period = done * way.radices[pass];
        for (int64_t at = done; at < period; at++) {
            int64_t turns = at / done * (at % done);
            double angle =
                -2 * M_PI * (double)(2 * turns > period ? turns - period : turns) / period;
            roots[2 * at] = element_of(dtype, cos(angle));
            roots[2 * at + 1] = element_of(dtype, sin(angle));
        }
    }
    return tensor_table(builder, dtype, SHAPE(length, 2), roots).node;
}

static struct tensor transform_directly(struct complex_tensor x, int64_t length, struct size kept,
                                        struct tensor factors) {
    struct builder *builder = x.real.node->builder;
    struct ordering ordering = {.rows = DIM(x.real, 0), .length = SIZE(length), .kept = kept};
    struct shape shape = SHAPE(ordering.rows, kept, 2);
    struct node draft = {.primitive = NODE_FOURIER,
                         .dtype = working_dtype(x),
                         .count = builder_count(builder, shape),
                         .ordering = INTERN(builder, ordering)};
    draft.operands[0] = tensor_spread(x.real);
    draft.operands[1] = tensor_settle(x.imaginary);
    draft.operands[2] = table_of_roots(builder, (int)length, draft.dtype);
    draft.operands[3] = factors.node ? tensor_settle(factors) : NULL;
    return tensor_of(node_make(builder, draft), shape);
}

/* A lone work-item needs two copies of the row, unless there are only two passes. */
static bool fits_a_kernel(struct complex_tensor x, int64_t length) {
    if (length > MAX_DIRECT_LENGTH)
        return false;
    struct factoring way = fourier_factor((int)length, working_dtype(x));
    return (size_t)MIN(way.passes - 1, 2) * way.pitch * 2 * dtype_size(working_dtype(x)) <=
           MAX(x.real.node->builder->local_bytes, LEAST_LOCAL_BYTES);
}

/* The result is multiplied by `factors` if they have a node: a pair for each of its own.
 *
 * Element i * wide + j goes to row i and column j. Frequency i + j * tall comes out there. */
static struct tensor transform_smooth(struct complex_tensor x, int64_t length, struct size kept,
                                      struct tensor factors) {
    if (fits_a_kernel(x, length))
        return transform_directly(x, length, kept, factors);
    struct builder *builder = x.real.node->builder;
    int64_t tall = (int64_t)sqrt((double)length);
    while (length % tall != 0)
        tall--;
    int64_t wide = length / tall;
    struct size rows = DIM(x.real, 0);
    struct tensor turns = APPLY(MULTIPLY, tensor_coordinate(builder, SHAPE(wide, tall), 0),
                                tensor_coordinate(builder, SHAPE(wide, tall), 1));
    struct tensor roots = tensor_expand(roots_of_unity(turns, SIZE(length), working_dtype(x)),
                                        SHAPE(rows, wide, tall, 2));
    struct tensor y = transform_smooth(turn(x, SHAPE(rows, tall, wide)), tall, SIZE(tall), roots);
    y = transform_smooth(turn(complex_of_pairs(y), SHAPE(rows, wide, tall)), wide, SIZE(wide),
                         (struct tensor){0});
    y = tensor_move_axis(tensor_reshape(y, SHAPE(rows, tall, wide, 2)), 1, 2);
    y = tensor_slice(tensor_reshape(y, SHAPE(rows, length, 2)), 1, SIZE(0), kept, 1);
    if (!factors.node)
        return y;
    factors = tensor_reshape(factors, tensor_shape(y));
    return POINTWISE("a * d + where(c, -b, b) * e", y, tensor_flip(y, 2),
                     tensor_is_real_part(builder), tensor_slice(factors, 2, SIZE(0), SIZE(1), 1),
                     tensor_slice(factors, 2, SIZE(1), SIZE(1), 1));
}

static struct tensor chirp(struct tensor places, struct size length, enum gpufuse_dtype dtype) {
    struct tensor period = tensor_size(places.node->builder, GPUFUSE_I64, TIMES(length, 2));
    return roots_of_unity(POINTWISE("fmod(a * a, b)", places, period), TIMES(length, 2), dtype);
}

static struct tensor extend(struct tensor x, int64_t length) {
    return tensor_pad(x, SHAPE(0, 0), SHAPE(0, MINUS(length, DIM(x, 1))), PAD_CONSTANT,
                      tensor_number(x.node->builder, tensor_dtype(x), 0));
}

/* The convolution is circular, with a period of `room`: at least twice the length. */
static struct tensor transform_by_chirp(struct complex_tensor x, int64_t room, struct size kept) {
    struct builder *builder = x.real.node->builder;
    enum gpufuse_dtype dtype = working_dtype(x);
    struct size length = DIM(x.real, 1);
    struct tensor distance =
        POINTWISE("min(a, b - a)", tensor_coordinate(builder, SHAPE(1, room), 1),
                  tensor_parameter(builder, GPUFUSE_I64, (double)room));
    struct complex_tensor filter = complex_of_pairs(chirp(distance, length, dtype));
    struct tensor weight =
        POINTWISE("where(b < c, 1 / a, 0)", tensor_parameter(builder, dtype, (double)room),
                  distance, tensor_size(builder, GPUFUSE_I64, length));
    filter.real = POINTWISE("a * b", filter.real, weight);
    filter.imaginary = POINTWISE("-a * b", filter.imaginary, weight);
    struct tensor response = transform_smooth(filter, room, SIZE(room), (struct tensor){0});

    struct size rows = DIM(x.real, 0);
    struct tensor factors = chirp(tensor_coordinate(builder, SHAPE(length), 0), length, dtype);
    x = multiply(x, complex_of_pairs(factors));
    x = (struct complex_tensor){.real = extend(x.real, room),
                                .imaginary = extend(x.imaginary, room)};
    x = complex_of_pairs(
        transform_smooth(x, room, SIZE(room), tensor_expand(response, SHAPE(rows, room, 2))));
    factors = conjugate_pairs(tensor_slice(factors, 0, SIZE(0), kept, 1));
    return conjugate_pairs(
        transform_smooth(conjugate(x), room, kept, tensor_expand(factors, SHAPE(rows, kept, 2))));
}

static bool has_only_small_factors(int64_t length) {
    for (int factor = 2; factor <= MAX_ODD_RADIX; factor++)
        while (length % factor == 0)
            length /= factor;
    return length == 1;
}

struct tensor tensor_fourier(struct complex_tensor x, struct size kept) {
    struct size length = DIM(x.real, 1);
    if (IS_LESS(MAX_LENGTH, length))
        arena_fail(x.real.node->builder->arena, GPUFUSE_ERROR_LIMIT,
                   "a Fourier transform may have at most 2^30 points");
    if (!length.formula && has_only_small_factors(size_pin(length)))
        return transform_smooth(x, size_pin(length), kept, (struct tensor){0});
    int64_t power = 1;
    while (IS_LESS(power, length))
        power *= 2;
    if (!IS_EQUAL(power, length))
        return transform_by_chirp(x, 2 * power, kept);
    DIM(x.real, 1) = DIM(x.imaginary, 1) = SIZE(power);
    return transform_smooth(x, power, kept, (struct tensor){0});
}
