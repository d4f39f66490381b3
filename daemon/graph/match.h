/* Looking for patterns among nodes. Changes of stored type are seen through, and NULL matches
 * nothing, so these calls nest without tests in between. */
#pragma once

#include "daemon/graph/node.h"

struct node *unkept(struct node *node);
/* An operand of a scalar operation; NULL if `node` is anything else. */
struct node *operand_of(struct node *node, enum scalar scalar, int which);
bool is_number(const struct node *node, double number);

/* The heart of a softmax. If `sums` is sum(exp(d)), where d = x - greatest(x) over the same axes,
 * this is d; else NULL. */
struct node *softmax_exponents(struct node *sums);
