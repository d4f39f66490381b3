/* The discrete Fourier transform, of any length, in O(n log n).
 *
 * The primitive takes rows that fit in local memory, and whose length is a constant with only small
 * factors. A longer row is a matrix, transformed along one axis and then the other. Any other
 * length becomes a convolution with a chirp (Bluestein's method), done by transforms of a power of
 * two; so a length that varies between jobs costs one plan for each doubling. */
#pragma once

#include "daemon/graph/primitives/formula.h"

#define MAX_RADIX 32
#define MAX_PASSES 8

/* Of one shape. */
struct complex_tensor {
    struct tensor real, imaginary;
};

/* From a last axis of 2; or of 1, for reals. */
struct complex_tensor complex_of_pairs(struct tensor pairs);
/* True and false, to go with a last axis of 2. */
struct tensor tensor_is_real_part(struct builder *builder);

/* The first `kept` frequencies of each row of `x`, which is [rows, length] and not empty. The
 * result is [rows, kept, 2]. */
struct tensor tensor_fourier(struct complex_tensor x, struct size kept);

/* How a kernel transforms a row: there is a pass for each factor, the greatest first. The node's
 * table has, for each later pass, its roots of unity in the order that they are read. */
struct factoring {
    int passes, radices[MAX_PASSES];
    int gap_after; /* so many elements of a row in local memory, which keeps banks apart */
    int pitch;     /* of such rows */
};

struct factoring fourier_factor(int length, enum gpufuse_dtype dtype);
