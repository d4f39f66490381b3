#include "daemon/graph/operators/winograd.h"

/* Patches take four times the input's memory, which the saved products must make up for. */
#define LEAST_PRODUCTS_EACH_ELEMENT 48
#define LEAST_PATCHES 1024

bool winograd_pays(const struct sliding *sliding, struct tensor x, struct tensor filters) {
    const struct graph *graph = x.node->builder->graph;
    double n = (double)size_estimate(DIM(filters, 1)), k = (double)size_estimate(DIM(filters, 2));
    double patches = (double)size_estimate(DIM(x, 0));
    for (int i = 0; i < sliding->rank; i++)
        patches *= (double)divide_up(size_estimate(sliding->steps.dims[i]), 2);
    return tensor_dtype(x) == GPUFUSE_F32 && graph->precision == PRECISION_FULL &&
           !graph->reproducible && node_is_fixed(filters.node) && !filters.node->unpacking &&
           SAME(DIM(filters, 0), 1) && shape_same(sliding->taps, SHAPE(3, 3)) &&
           shape_same(sliding->strides, SHAPE(1, 1)) &&
           shape_same(sliding->dilations, SHAPE(1, 1)) && patches >= LEAST_PATCHES &&
           n * k >= LEAST_PRODUCTS_EACH_ELEMENT * (n + k) &&
           size_estimate(sliding->steps.dims[0]) > 2 && size_estimate(sliding->steps.dims[1]) > 2;
}

static struct tensor element(struct tensor x, int axis, int place) {
    return tensor_slice(x, axis, SIZE(place), SIZE(1), 1);
}

static struct tensor signs(struct tensor like, int axis, int count, const float *values) {
    struct tensor vector =
        tensor_from_data(like.node->builder, GPUFUSE_F32, SHAPE(count), values, true);
    return tensor_along(vector, axis, RANK(like));
}

static struct tensor transform_filters(struct tensor g, int axis) {
    struct tensor a = element(g, axis, 0), b = element(g, axis, 1), c = element(g, axis, 2);
    struct tensor parts[] = {a, POINTWISE("(a + c + b) * 0.5", a, b, c),
                             POINTWISE("(a + c - b) * 0.5", a, b, c), c};
    return tensor_concat(parts, 4, axis);
}

/* d0 - d2, d1 + d2, d2 - d1 and d3 - d1. */
static struct tensor transform_patches(struct tensor d, int axis) {
    struct tensor middle =
        tensor_repeat(tensor_slice(d, axis, SIZE(2), SIZE(2), -1), axis, SIZE(2));
    return POINTWISE("a + b * c", d, middle, signs(d, axis, 4, (float[]){-1, 1, -1, -1}));
}

/* m0 + m1 + m2, and m3 + m1 - m2. */
static struct tensor transform_products(struct tensor m, int axis) {
    return POINTWISE("a + b + c * d", tensor_slice(m, axis, SIZE(0), SIZE(2), 3),
                     element(m, axis, 1), element(m, axis, 2), signs(m, axis, 2, (float[]){1, -1}));
}

struct tensor winograd_convolve(const struct sliding *sliding, struct tensor x,
                                struct tensor filters) {
    struct size samples = DIM(x, 0), n = DIM(filters, 1), k = DIM(filters, 2);
    struct sliding patching = *sliding;
    struct size high = OVER_UP(sliding->steps.dims[0], 2),
                wide = OVER_UP(sliding->steps.dims[1], 2);
    patching.taps = SHAPE(4, 4);
    patching.strides = SHAPE(2, 2);
    patching.steps = SHAPE(high, wide);

    if (!SAME(x.layout.strides[1], 1))
        x = tensor_store_along(x, 1);
    struct tensor d = tensor_move_axis(sliding_unfold(&patching, x, 0), 1, 5);
    d = transform_patches(transform_patches(d, 3), 4);
    d = tensor_reshape(d, SHAPE(TIMES(samples, TIMES(high, wide)), 16, k));
    struct tensor g = tensor_permute(filters, AXES(0, 3, 4, 2, 1));
    g = tensor_reshape(transform_filters(transform_filters(g, 1), 2), SHAPE(16, k, n));

    struct tensor y = tensor_contract_windows(tensor_move_axis(d, 1, 0), g, NULL);
    y = tensor_move_axis(tensor_reshape(y, SHAPE(samples, high, wide, 4, 4, n)), 3, 2);
    y = transform_products(transform_products(y, 4), 2);
    y = tensor_reshape(y, SHAPE(samples, TIMES(high, 2), TIMES(wide, 2), n));
    for (int i = 0; i < 2; i++)
        y = tensor_slice(y, 1 + i, SIZE(0), sliding->steps.dims[i], 1);
    return tensor_move_axis(tensor_of(tensor_settle(y), tensor_shape(y)), 3, 1);
}
