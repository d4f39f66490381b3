/* The matrix step of a CPU: six rows by two vectors of sums in registers. Those two vectors of one
 * factor, over a block of the depth, are a *panel*. It stays in the first cache while the rows of
 * the other factor sweep over it. Blocks of factors are packed into local memory, which is only
 * memory that the second cache holds. */
#pragma once

#include "daemon/kernels/kinds/product/factor.h"

#define ROWS 6
#define LANES 8 /* in which factors are packed */

/* In elements of the group's sums. */
int panel_width(const struct target *target, const struct group *group);

/* One axis of a block. Elements past the factor's edge repeat it. */
struct side {
    const char *first, *count;
    int grain; /* a power of two that divides `first`; the array has room for whole grains */
};

struct packing {
    struct factor factor;
    const struct index *batch;
    struct side outer, depth;
    const char *element; /* as for block_put */
    bool by_depth;       /* which is the fast axis of that array, whose vectors are aligned */
};

void block_pack(struct code *code, struct packing packing);

struct step {
    const char *panel; /* a pointer to its first element */
    const char *depths;
    const char
        *element; /* of the other factor: $a stands for its row in the six, $b for its depth */
    const char *meanwhile; /* a statement for each depth, or NULL */
};

/* Leaves the sums, row by row. */
void step_multiply(struct code *code, struct step step, struct value sums[2 * ROWS]);
