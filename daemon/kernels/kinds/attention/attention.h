/* Attention in one kernel. A work-group has a tile of queries and goes through the keys a block at
 * a time. For each query it keeps the greatest score so far, the sum of weights relative to that,
 * and the weighted sum of values; when the greatest score rises, both sums are scaled down. So
 * scores never reach memory. This is what the portable form and that for tensor cores share.
 *
 * Very many keys are split into parts. Each leaves those three in scratch memory, and a second
 * kernel joins them in a fixed order. */
#pragma once

#include "daemon/kernels/kinds/product/factor.h"

struct attention {
    const struct contraction *sizes;
    const struct index *batch;
    const char *begin, *end; /* the work-group's keys, from a multiple of KEYS */
    struct outline outline;
};

/* Declares `first_query`, and the sizes `queries`, `keys` and `width`, the last that of a value. */
struct attention attention_declare(struct code *code);

/* The scores that the workload makes of these products: scaled, masked, and so on. */
struct value attention_score(struct code *code, const struct attention *attention,
                             const struct index *query, const struct index *key,
                             struct value products);

/* Stores weighted sums of values, given the greatest score and the sum of their weights. */
void attention_finish(struct code *code, const struct attention *attention,
                      const struct index *query, const struct index *column, struct value sums,
                      struct value top, struct value weight);
struct outline attention_join_parts(struct code *code);

void attention_bound(const struct subject *subject, struct schedule *schedule);

/* A schedule of the portable form, whose work-items have `lanes` queries each. */
struct schedule attention_guess(const struct subject *subject, int work_group, int lanes);
