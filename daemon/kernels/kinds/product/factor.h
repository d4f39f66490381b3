/* The factors of matrix products, and how a work-group fetches a block of one. A factor has a
 * *depth*, the axis that is summed over, and an *outer* axis, which the result keeps. */
#pragma once

#include "daemon/kernels/kinds/kind.h"

struct factor {
    const struct node *node;
    struct size outer, depth;
    bool on_left;       /* its positions are [batch, outer, depth], and not [batch, depth, outer] */
    bool depth_is_fast; /* in memory */
};

/* Of a contraction: left, right. Of attention: queries, keys, values. */
struct factor factor_of(const struct group *group, int which);
/* The widest vectors, up to `most`, that can lie along its fast axis. */
int factor_lanes(const struct factor *factor, int most);
const struct index *factor_position(struct code *code, const struct factor *factor,
                                    const struct index *batch, const struct index *outer,
                                    const struct index *depth);

struct factor_block {
    struct factor factor;
    int outer, depth; /* its size */
    int lanes;
    const struct index *batch;
    const char *first_outer, *first_depth; /* multiples of the lanes */
};

/* One vector of a block. Past the outer edge it repeats the edge; past the depth, `inside` is false
 * and it must count as zero. */
struct fetch {
    const struct index *position;
    struct value inside; /* its text is NULL if it always is */
};

/* How many vectors of the block each work-item has. */
int block_passes(const struct code *code, const struct factor_block *block);
/* Opens a loop over them. It declares `pass`, and the vector's place in the block: `outer`,
 * `depth`.
 */
void block_open(struct code *code, const struct factor_block *block, const char *unrolling);
struct fetch block_fetch(struct code *code, const struct factor_block *block);
struct value block_value(struct code *code, const struct factor_block *block, struct fetch fetch);
/* Stores each lane in an array. In `element`, $a stands for its outer place and $b for its depth.
 */
void block_put(struct code *code, const struct factor_block *block, const char *element,
               struct value value);
