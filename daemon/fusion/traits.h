/* What fusion knows of each kind of kernel: one row of traits. The passes ask the row, and never
 * which kind it is. A trait that is left out is false, or 0. */
#pragma once

#include "daemon/fusion/plan.h"
#include "daemon/graph/primitives/node.h"

/* How many positions of a factor lie between neighbours along the axis that is summed over, and
 * along its other axis. */
struct factor_strides {
    int64_t depth, other;
};

struct traits {
    const char *name;
    const char *public_name; /* in reports and the cache, if it is another */

    bool anchored;
    enum primitive anchor; /* the primitive that starts such a group */
    /* Further anchors over the same rows may join, and a row's results be spread over it. */
    bool shares_rows;
    bool reorders;        /* its operands have no positions in common with its result */
    bool has_siblings;    /* see siblings.c */
    bool consumes_pinned; /* it supplies NODE_PRODUCTS, and its own result can be stored */

    /* Its first operands are tiled, so each element is read many times. A kind with none reads
     * its operands at its own positions. */
    int factor_count;
    struct factor_strides (*factor_strides)(const struct node *anchor, int factor);
    double (*work)(const struct node *anchor); /* in additions */
};

const struct traits *traits_of(enum unit_kind kind);
/* Those of the kind that `node` anchors; NULL if it is no anchor. */
const struct traits *traits_of_anchor(const struct node *node);
enum unit_kind traits_kind(const struct traits *traits);
