/* Writes the code for a node's value at a position, and for all that it needs. Every kind of kernel
 * gets its pointwise work this way: it supplies positions, and the values of its anchors. */
#pragma once

#include "daemon/kernels/writer/access.h"

struct value evaluate(struct code *code, const struct node *node, const struct index *position);
/* The same, where no work-item nearby will load the same again. */
struct value evaluate_streaming(struct code *code, const struct node *node,
                                const struct index *position);
/* Says what a node is at a position, for the rest of the current scope. */
void supply(struct code *code, const struct node *node, const struct index *position,
            struct value value);

/* `accumulator` combined with the node's value. A product is added by fma. */
struct value accumulate(struct code *code, enum scalar scalar, struct value accumulator,
                        const struct node *node, const struct index *position);

/* Computes the group's sinks that have `count` elements, and then stores them. Computing them all
 * first lets a kernel write over what it reads. */
void sinks_compute(struct code *code, struct size count, const struct index *position);
void sinks_store(struct code *code, struct size count, const struct index *position);
/* With no branch if the target can, since a compiler would move the work and its loads into one. */
void sinks_store_if(struct code *code, const char *condition, struct size count,
                    const struct index *position);

/* An element that is in memory as it is, or is zero where `inside` is false. */
struct location {
    size_t buffer;
    const struct index *place;
    struct value inside; /* its text is NULL if it is always inside */
};

/* False if the node is more than views and zero padding of a buffer. */
bool locate(struct code *code, const struct node *node, const struct index *position,
            struct location *location);

/* Computes a window at several places ahead of their use, a tap at a time. So a weight is soon done
 * with, and leaves its registers to others. */
void evaluate_windows(struct code *code, const struct node *node,
                      const struct index *const *positions, int count);
