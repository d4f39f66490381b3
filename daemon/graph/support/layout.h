/* Shapes, and layouts: the affine maps that say where each element of a view lies in its source. */
#pragma once

#include "daemon/graph/support/arena.h"

/* Lowering splits axes (a 3-D convolution has nine), so it needs more than a workload may use. */
#define MAX_AXES 20
#define MAX_ELEMENTS (INT64_C(1) << 56)

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(value, low, high) MAX(low, MIN(value, high))

static inline int64_t divide_up(int64_t dividend, int64_t divisor) {
    return (dividend + divisor - 1) / divisor;
}

/* Also serves as any short list of integers: a permutation, pads, strides. */
struct shape {
    int64_t rank;
    int64_t dims[MAX_AXES];
};

#define SHAPE(...)                                                                                 \
    ((struct shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})

struct shape shape_filled(int rank, int64_t value);
struct shape shape_of_axes(int rank); /* 0, 1, 2, ... */
struct shape shape_part(struct shape shape, int first, int end);
struct shape shape_join(struct shape left, struct shape right);
struct shape shape_insert(struct shape shape, int axis, int64_t size);
struct shape shape_pick(struct shape shape, struct shape order); /* dims[order[i]] */
struct shape shape_inverse(struct shape order);
bool shape_equal(struct shape a, struct shape b);
/* More than MAX_ELEMENTS if the dimensions other than 0 multiply to more than that. */
int64_t shape_count(struct shape shape);
const char *shape_text(struct arena *arena, struct shape shape);

struct shape shape_from_public(const struct gpufuse_shape *shape);
struct gpufuse_shape shape_to_public(struct shape shape);

/* The element with coordinates c lies at offset + the sum of c[i] * strides[i]. */
struct layout {
    struct shape shape;
    int64_t strides[MAX_AXES];
    int64_t offset;
};

struct layout layout_dense(struct shape shape);
/* The same map in its canonical form: no axis of size 1, and no two that could be one. */
struct layout layout_collapse(const struct layout *layout);
/* Gives the same elements another shape, if strides can express it. */
bool layout_reshape(struct layout *layout, struct shape shape);
/* The source position of the element at row-major `position`. */
int64_t layout_locate(const struct layout *layout, int64_t position);
/* The axes from the slowest in the source to the fastest. */
struct shape layout_order(const struct layout *layout);
struct layout layout_permute(const struct layout *layout, struct shape order);
/* Whether it visits each of a source's `count` elements once: in order, or with axes exchanged. */
bool layout_is_identity(const struct layout *layout, int64_t count);
bool layout_is_permutation(const struct layout *layout, int64_t count);
/* For a permutation, the layout that maps source positions back to the view's. */
struct layout layout_invert(const struct layout *layout);
