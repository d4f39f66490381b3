/* The functions that kernels bring with them: those that OpenCL lacks, and those that it has too
 * slowly. Each is added to the source when first asked for. */
#pragma once

#include "daemon/kernels/writer/value.h"

/* The name of the function that does `scalar`: one of ours, or OpenCL's own. */
const char *function_of(struct code *code, enum scalar scalar, enum gpufuse_dtype dtype, int lanes);
/* For MIN or MAX of two floats, in PTX. */
const char *function_of_extreme(struct code *code, enum scalar scalar);
/* A PTX function (x, step) that gives the x of the work-item whose number differs by that bit. */
const char *function_of_swap(struct code *code);
/* 2^x for an f32, good to 2 units in the last place of a normal result. */
const char *function_of_exp2(struct code *code, int lanes);
