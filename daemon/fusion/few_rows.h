/* What fusion and the kernels must agree on about thin products, and attention for few queries. */
#pragma once

#include "daemon/fusion/group.h"

#define MOST_THIN_ROWS 16
#define FEW_QUERIES 8
#define WIDEST_HEAD 256
#define MANY_KEYS 3000
#define LONG_HEAD_BYTES (640 << 10)

/* In a plan for batches, tensor cores take the single rows of many jobs as the rows of one thin
 * product, which then reads its weights once for them all. */
static inline bool group_can_stack(const struct plan *plan, const struct group *group) {
    const struct node *anchor = group->anchor;
    return node_is_thin_product(anchor) && group->stage == STAGE_RUN &&
           !plan->graph->reproducible && plan->target.matrix != MATRIX_PORTABLE &&
           SAME(anchor->contraction->m, 1) && dtype_is_half(anchor->operands[0]->dtype) &&
           anchor->operands[0]->dtype == anchor->operands[1]->dtype;
}

static inline bool thin_stacks_jobs(const struct plan *plan, const struct group *group) {
    return plan->scope == SCOPE_BATCH && group_can_stack(plan, group);
}

/* The most that a work-group of a thin product has. */
static inline int thin_rows(const struct plan *plan, const struct group *group) {
    int64_t rows = power_of_two_from(size_estimate(group->anchor->contraction->m));
    return thin_stacks_jobs(plan, group) ? MOST_THIN_ROWS : (int)MIN(rows, MOST_THIN_ROWS);
}

/* Two thirds of local memory may go to those rows of the left factor. */
static inline bool thin_can_keep_rows(const struct plan *plan, const struct group *group) {
    size_t elements = (size_t)(thin_rows(plan, group) * group->anchor->contraction->k.at_hand);
    return !thin_stacks_jobs(plan, group) &&
           3 * elements * dtype_size(group->anchor->operands[0]->dtype) <=
               2 * plan->target.local_bytes;
}

/* Few beside its keys; and its heads are a few whole vectors. */
static inline bool attention_has_few_queries(const struct group *group) {
    const struct contraction *sizes = group->anchor->contraction;
    return size_estimate(sizes->m) <= FEW_QUERIES && size_estimate(sizes->k) > FEW_QUERIES &&
           !sizes->depth.formula && !sizes->n.formula &&
           (sizes->depth.at_hand | sizes->n.at_hand) % 8 == 0 &&
           MAX(sizes->depth.at_hand, sizes->n.at_hand) <= WIDEST_HEAD;
}

/* Whether a head takes one compute unit longer to read than a second launch would take. */
static inline bool attention_is_long(const struct group *group) {
    const struct contraction *sizes = group->anchor->contraction;
    double bytes =
        (double)size_estimate(sizes->k) * (double)dtype_size(group->anchor->operands[1]->dtype);
    return bytes * (double)size_estimate(PLUS(sizes->depth, sizes->n)) > LONG_HEAD_BYTES ||
           size_estimate(sizes->k) > MANY_KEYS;
}
