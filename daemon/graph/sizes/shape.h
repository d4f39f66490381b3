/* Short lists: of sizes, and of axes. */
#pragma once

#include "daemon/graph/sizes/algebra.h"

/* Lowering splits axes (a 3-D convolution has nine), so it needs more than a workload may use. */
#define MAX_AXES 20
#define MAX_ELEMENTS (INT64_C(1) << 56)

/* Some axes, or all of them in some order. */
struct axes {
    int count;
    int axis[MAX_AXES];
};

#define AXES(...)                                                                                  \
    ((struct axes){.count = sizeof((int[]){__VA_ARGS__}) / sizeof(int), .axis = {__VA_ARGS__}})

struct axes axes_in_order(int count); /* 0, 1, 2, ... */
struct axes axes_inverse(struct axes order);

/* Also serves for pads, strides and the like. */
struct shape {
    int64_t rank;
    struct size dims[MAX_AXES];
};

/* Of up to nine sizes or plain integers. */
#define SHAPE(...)                                                                                 \
    SHAPE_OF(TENTH(__VA_ARGS__, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0), __VA_ARGS__, 0, 0, 0, 0, 0, 0, 0,   \
             0, 0)
#define TENTH(a, b, c, d, e, f, g, h, i, j, ...) j
#define SHAPE_OF(count, a, b, c, d, e, f, g, h, i, ...)                                            \
    ((struct shape){.rank = (count),                                                               \
                    .dims = {SIZE(a), SIZE(b), SIZE(c), SIZE(d), SIZE(e), SIZE(f), SIZE(g),        \
                             SIZE(h), SIZE(i)}})

struct shape shape_filled(int rank, int64_t value);
struct shape shape_counting(int rank); /* 0, 1, 2, ... */
struct shape shape_part(struct shape shape, int first, int end);
struct shape shape_join(struct shape left, struct shape right);
struct shape shape_insert(struct shape shape, int axis, struct size size);
struct shape shape_pick(struct shape shape, struct axes order); /* dims[order[i]] */
/* As SAME and IS_EQUAL. */
bool shape_same(struct shape a, struct shape b);
bool shape_equal(struct shape a, struct shape b);
/* More than MAX_ELEMENTS if the dimensions other than 0 multiply to more than that. */
struct size shape_count(struct shape shape);
/* As it is at hand. */
const char *shape_text(struct arena *arena, struct shape shape);

struct shape shape_from_public(const struct gpufuse_shape *shape);
/* As size_keep and size_in. */
struct shape shape_keep(struct shape shape);
struct gpufuse_shape shape_in(struct shape kept, const int64_t *figures);
