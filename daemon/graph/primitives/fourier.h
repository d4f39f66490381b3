/* The discrete Fourier transform, of any length, in O(n log n).
 *
 * The primitive takes rows that fit in local memory, and whose length is a constant with only small
 * factors. A longer row is a matrix, transformed along one axis and then the other. Any other
 * length becomes a convolution with a chirp (Bluestein's method), done by transforms of a power of
 * two; so a length that varies between jobs costs one plan for each doubling. */
#pragma once

#include "daemon/graph/primitives/formula.h"

#define MAX_RADIX 13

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

/* The local memory that a kernel needs for so many complex elements: two copies, with gaps. */
static inline size_t fourier_bytes(int64_t elements, enum gpufuse_dtype dtype) {
    return (size_t)(elements + elements / 16) * 4 * dtype_size(dtype);
}
