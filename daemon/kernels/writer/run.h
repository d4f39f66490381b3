/* Runs let a CPU's vectors keep their lanes together where sizes do not prove that they are.
 *
 * A *run* is a stretch of positions that meets no seam: no end of a row, of a padding or of a side
 * of a concatenation. Its start is a scalar, and so is every quotient and test of it. Each of those
 * shortens `room`, the run's length, to the next seam of its own; and if no vector is left from
 * `along` on, the kernel goes to `seam`. */
#pragma once

#include "daemon/kernels/writer/index.h"

typedef void run_body(struct code *code, const struct index *position);

/* Writes a kernel in which each work-item has `tile_n` of so many positions, and returns how many
 * work-items that takes. The body is written for vectors, and for the single positions at seams; it
 * may be begun twice for a position. */
struct size runs_write(struct code *code, struct size count, run_body *body);

/* For the makers of indices. Each is false, or NULL, if the index is no run or its seams are too
 * close. */
bool run_divide(struct code *code, const struct index *a, struct size divisor,
                struct division *division);
const struct index *run_clamp(struct code *code, const struct index *a, struct size floor,
                              struct size ceiling);
bool run_confine(struct code *code, const struct index *a, struct size count,
                 struct confinement *confinement);
