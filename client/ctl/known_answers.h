/* The questions of the self-test: a small workload for each kind of kernel, and its answer by plain
 * loops in f64 that share nothing with the compiler.
 *
 * Elements are small whole numbers, or eighths, so most answers are exact in any order of
 * arithmetic. Sizes are odd where that tries a kernel's edges, and large enough for many
 * work-groups and long loops, which some drivers cut short without a word. */
#pragma once

#include <gpufuse/types.h>
#include <stdbool.h>
#include <stddef.h>

#define MAX_OPERANDS 3

struct operand {
    struct gpufuse_shape shape; /* of rank 0 if there is no such operand */
    int least, most;            /* its elements are drawn from these */
    bool in_eighths, is_index;
};

struct question {
    const char *title;
    const char *ops; /* JSON, from the inputs a, b and c to the output y */
    struct operand operands[MAX_OPERANDS];
    struct gpufuse_shape result;
    bool gives_index;
    /* `y` starts as zeros. */
    void (*answer)(const struct question *question, double *const *operands, double *y);
    unsigned dtypes;  /* a bit for each type to ask it in */
    double tolerance; /* in f32, as a part of 1 + |answer| */
    bool is_tuned;    /* it is asked of a tuned kernel too, in f32 */
};

/* Ends with one that has no title. */
extern const struct question questions[];

size_t shape_element_count(const struct gpufuse_shape *shape);
