/* Finds attention however it is spelt: a product whose left factor is the softmax, along the depth,
 * of pointwise work on another product. That work is rebuilt on NODE_PRODUCTS, which stands for the
 * inner product inside the attention kernel. */
#pragma once

#include "daemon/graph/primitives/tensor.h"

/* Notes that `result` is a times b, whatever it was lowered to: it may turn out to be scores. */
void attend_note_product(struct tensor result, struct tensor a, struct tensor b);

/* An attention node for this product if `weights` is the softmax of a noted one; else NULL. */
struct node *node_attend(struct tensor weights, struct tensor values, struct contraction sizes);

/* A step from products to scores that may hide keys: `scalar` of the scores so far, which are
 * operand `through`, and of operands that do not depend on them. */
struct veil {
    const struct node *node;
    int through;
};

/* For each query, an i64 of two halves: how many of its first keys have no weight, and how many of
 * its last. NULL if finding out would not pay. `veils` are in the order that they apply; `dtype` is
 * that of the queries (margins.c). */
struct node *node_margins(const struct veil *veils, int count, struct contraction sizes,
                          enum gpufuse_dtype dtype);
