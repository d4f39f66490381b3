#include "daemon/fusion/traits.h"

#include <math.h>

static double row_work(const struct node *anchor) {
    return (double)size_estimate(anchor->operands[0]->count);
}

static double tally_work(const struct node *anchor) {
    return 64 * row_work(anchor);
}

/* Of a kind that goes over its rows about once for each doubling of their length. */
static double pass_work(const struct node *anchor) {
    const struct ordering *ordering = anchor->ordering;
    double length = (double)size_estimate(ordering->length);
    return 8 * (double)size_estimate(ordering->rows) * length * log2(length + 1);
}

static double product_work(const struct node *anchor) {
    const struct contraction *sizes = anchor->contraction;
    return 2.0 * (double)size_estimate(sizes->batch) * (double)size_estimate(sizes->m) *
           (double)size_estimate(sizes->k) * (double)size_estimate(PLUS(sizes->n, sizes->depth));
}

static struct factor_strides product_strides(const struct node *anchor, int factor) {
    const struct contraction *sizes = anchor->contraction;
    return factor == 0 ? (struct factor_strides){.depth = 1, .other = sizes->k.at_hand}
                       : (struct factor_strides){.depth = sizes->n.at_hand, .other = 1};
}

static struct factor_strides attention_strides(const struct node *anchor, int factor) {
    const struct contraction *sizes = anchor->contraction;
    if (factor == 0)
        return (struct factor_strides){.depth = 1, .other = sizes->depth.at_hand};
    return (struct factor_strides){.depth = (factor == 1 ? sizes->k : sizes->n).at_hand,
                                   .other = 1};
}

static double recurrence_work(const struct node *anchor) {
    const struct recurrence *sizes = anchor->recurrence;
    return 2.0 * (double)size_estimate(anchor->count) / (double)size_estimate(sizes->state) *
           (double)size_estimate(TIMES(sizes->depth, sizes->width));
}

static struct factor_strides recurrence_strides(const struct node *anchor, int factor) {
    (void)factor;
    return (struct factor_strides){.depth = anchor->recurrence->width.at_hand, .other = 1};
}

static const struct traits kinds[] = {
    [UNIT_MAP] = {.name = "map"},
    [UNIT_WINDOW] = {.name = "window"},
    [UNIT_REDUCE] = {.name = "reduce",
                     .anchored = true,
                     .anchor = NODE_REDUCE,
                     .shares_rows = true,
                     .work = row_work},
    [UNIT_SCAN] = {.name = "scan",
                   .public_name = "reduce",
                   .anchored = true,
                   .anchor = NODE_SCAN,
                   .work = row_work},
    [UNIT_SORT] = {.name = "sort",
                   .anchored = true,
                   .anchor = NODE_SORT,
                   .reorders = true,
                   .work = pass_work},
    [UNIT_TALLY] = {.name = "tally",
                    .anchored = true,
                    .anchor = NODE_TALLY,
                    .reorders = true,
                    .work = tally_work},
    [UNIT_FOURIER] = {.name = "fourier",
                      .anchored = true,
                      .anchor = NODE_FOURIER,
                      .reorders = true,
                      .work = pass_work},
    [UNIT_RECURRENCE] = {.name = "recurrence",
                         .anchored = true,
                         .anchor = NODE_RECURRENCE,
                         .consumes_pinned = true,
                         .factor_count = 1,
                         .factor_strides = recurrence_strides,
                         .work = recurrence_work},
    [UNIT_CONTRACTION] = {.name = "contraction",
                          .anchored = true,
                          .anchor = NODE_CONTRACTION,
                          .has_siblings = true,
                          .factor_count = 2,
                          .factor_strides = product_strides,
                          .work = product_work},
    [UNIT_ATTENTION] = {.name = "attention",
                        .anchored = true,
                        .anchor = NODE_ATTENTION,
                        .consumes_pinned = true,
                        .factor_count = 3,
                        .factor_strides = attention_strides,
                        .work = product_work},
};

const struct traits *traits_of(enum unit_kind kind) {
    return &kinds[kind];
}

const struct traits *traits_of_anchor(const struct node *node) {
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if (kinds[i].anchored && kinds[i].anchor == node->primitive)
            return &kinds[i];
    return NULL;
}

enum unit_kind traits_kind(const struct traits *traits) {
    return (enum unit_kind)(traits - kinds);
}

const char *unit_kind_name(enum unit_kind kind) {
    return kinds[kind].public_name ? kinds[kind].public_name : kinds[kind].name;
}
