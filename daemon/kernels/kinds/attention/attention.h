/* Attention in one kernel. A work-group has a tile of queries and goes through the keys a block at
 * a time. For each query it keeps the greatest score so far, the sum of weights relative to that,
 * and the weighted sum of values; when the greatest score rises, both sums are scaled down. So
 * scores never reach memory. This is what the portable form and that for tensor cores share. */
#pragma once

#include "daemon/kernels/kinds/product/factor.h"

struct attention {
    const struct contraction *sizes;
    const struct index *batch;
    struct outline outline;
};

/* Declares `first_query`, and the sizes `queries`, `keys` and `width`, the last that of a value. */
struct attention attention_declare(struct code *code);

/* The scores that the workload makes of these products: scaled, masked, and so on. */
struct value attention_score(struct code *code, const struct attention *attention,
                             const struct index *query, const struct index *key,
                             struct value products);

/* Stores weighted sums of values, given the sum of their weights. */
void attention_finish(struct code *code, const struct attention *attention,
                      const struct index *query, const struct index *column, struct value sums,
                      struct value weight);

/* The portable form's schedule: each work-item has `lanes` queries, and takes `keys` at a time. */
struct schedule attention_schedule(int work_group, int lanes, int keys);
