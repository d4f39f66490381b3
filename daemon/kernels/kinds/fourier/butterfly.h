/* Arithmetic on complex numbers in a kernel. One is a vector of two lanes. A wider vector is a
 * *bundle* of them, which are all treated alike. */
#pragma once

#include "daemon/kernels/writer/value.h"

/* `b` is the text of a single number. */
struct value complex_times(struct code *code, struct value a, const char *b);

/* Replaces the first `radix` elements of the kernel's array `x` with their Fourier transform. */
void butterfly_write(struct code *code, int radix);

/* Adds `gapped(at)`, a place in a row that has a gap after every so many numbers. */
void butterfly_add_gaps(struct code *code, int gap_after);
