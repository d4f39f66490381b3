/* The functions that kernels bring with them: those that OpenCL lacks, and those that it has too
 * slowly. Each is added to the source when first asked for. */
#pragma once

#include "daemon/kernels/writer/value.h"

/* The name of the function that does `scalar`: one of ours, or OpenCL's own. */
const char *function_of(struct code *code, enum scalar scalar, enum gpufuse_dtype dtype, int lanes);
/* The name of OpenCL's function `name` for such operands, or of the target's substitute. */
const char *function_of_builtin(struct code *code, const char *name, enum gpufuse_dtype dtype,
                                int lanes);
/* 2^x for an f32, good to 2 units in the last place of a normal result. */
const char *function_of_exp2(struct code *code, int lanes);
/* e^x for an f32, in plain arithmetic that works on whole vectors. */
const char *function_of_polynomial_exp(struct code *code, int lanes);
/* 64 random bits for a counter, a stream and a seed, each a u64. */
const char *function_of_random(struct code *code, int lanes);

/* Once `await_count(signal, count)` has seen `raise_count(signal, by)` bring it so far, its
 * work-group may read what theirs wrote before. `draw_number(counter)` is atomic_inc. */
void function_add_signals(struct code *code);
/* Asks the cache that all compute units share for the line at an address. */
const char *function_of_prefetch(struct code *code);
#define CACHE_LINE_BYTES 128

/* Adds a template (value.h) that defines `name`_$T, and returns that name. */
const char *function_add(struct code *code, const char *name, const char *template,
                         enum gpufuse_dtype dtype, int lanes);
