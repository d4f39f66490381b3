/* Layouts: the affine maps that say where each element of a view lies in its source. What is said
 * of one here is sure in the sense of size.h, and leaves no guard. */
#pragma once

#include "daemon/graph/sizes/shape.h"

/* The element with coordinates c lies at offset + the sum of c[i] * strides[i]. */
struct layout {
    struct shape shape;
    struct size strides[MAX_AXES];
    struct size offset;
};

struct layout layout_dense(struct shape shape);
/* The same map in its canonical form: no axis of size 1, and no two that could be one. */
struct layout layout_collapse(const struct layout *layout);
/* Gives the same elements another shape, if strides can express it. */
bool layout_reshape(struct layout *layout, struct shape shape);
/* The axes from the slowest in the source to the fastest. */
struct axes layout_order(const struct layout *layout);
struct layout layout_permute(const struct layout *layout, struct axes order);
/* Whether it visits each of a source's `count` elements once: in order, or with axes exchanged. */
bool layout_is_identity(const struct layout *layout, struct size count);
bool layout_is_permutation(const struct layout *layout, struct size count);
/* For a permutation, the layout that maps source positions back to the view's. */
struct layout layout_invert(const struct layout *layout);
bool layout_is_constant(const struct layout *layout);

/* The source position of the element at row-major `position`: for any job, and at hand. */
struct size layout_locate(const struct layout *layout, struct size position);
int64_t layout_probe(const struct layout *layout, int64_t position);
