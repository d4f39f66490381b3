/* Looking for patterns among nodes. Changes of stored type are seen through, and NULL matches
 * nothing, so these calls nest without tests in between. */
#pragma once

#include "daemon/graph/primitives/node.h"

struct node *unkept(struct node *node);
/* An operand of a scalar operation; NULL if `node` is anything else. */
struct node *operand_of(struct node *node, enum scalar scalar, int which);
bool is_number(const struct node *node, double number);

/* The heart of a softmax. If `sums` is sum(exp(d)), where d = x - greatest(x) over the same axes,
 * this is d; else NULL. */
struct node *softmax_exponents(struct node *sums);

/* What a sum does with each d = x - centre. For squares the centre is the mean of x; for the
 * others, its greatest. */
enum summand {
    SUMMAND_OTHER,
    SUMMAND_SQUARE, /* d * d */
    SUMMAND_POWER,  /* exp(d) */
    SUMMAND_PEAK,   /* 1 where d is 0, else 0 */
    SUMMAND_SLOPE,  /* 0 where d is 0, else exp(d) */
};

struct deviations {
    enum summand summand;
    const struct node *x, *centre; /* as the subtraction has them; one centre for each row */
};

/* The summand is SUMMAND_OTHER if `sums` is no sum of this kind. */
struct deviations deviations_of(const struct node *sums);
