/* Finds attention however it is spelt: a product whose left factor is the softmax, along the depth,
 * of pointwise work on another product. That work is rebuilt on NODE_PRODUCTS, which stands for the
 * inner product inside the attention kernel. */
#pragma once

#include "daemon/graph/primitives/tensor.h"

/* Notes that `result` is a times b, whatever it was lowered to: it may turn out to be scores. */
void attend_note_product(struct tensor result, struct tensor a, struct tensor b);

/* An attention node for this product if `weights` is the softmax of a noted one; else NULL. */
struct node *node_attend(struct tensor weights, struct tensor values, struct contraction sizes);

/* A step from products to scores that may hide keys. Operand `through` of its node is the scores so
 * far, and no other depends on them. A maximum counts, since it may undo what another has done. */
struct veil {
    const struct node *node;
    int through;
};

#define MARGINS_CLEAR_BIT 62

/* For each query, an i64 of two halves: how many of its first keys have no weight, and how many of
 * its last. MARGINS_CLEAR_BIT is set if the veils leave all the keys between as they are. NULL if
 * finding out would not pay. `veils` are in the order that they apply; `dtype` is that of the
 * queries (margins.c). */
struct node *node_margins(const struct veil *veils, int count, struct contraction sizes,
                          enum gpufuse_dtype dtype);
