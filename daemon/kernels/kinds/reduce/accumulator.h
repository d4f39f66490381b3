/* The running result of one reduction, as a member of a row's team keeps it.
 *
 * A sum of deviations (graph/primitives/match.h) seems to need the row's mean or greatest first,
 * and so a pass of its own. It can instead be taken about a *pivot*, the mean or the greatest of
 * the elements so far, and corrected whenever the pivot moves. Its last move is to the true centre.
 */
#pragma once

#include "daemon/graph/primitives/match.h"
#include "daemon/kernels/kinds/reduce/team.h"

#define MAX_SUMS 3

/* A vector of a row. Where it is not inside, it repeats other elements of that row. */
struct chunk {
    const struct index *position;
    struct value inside; /* its text is NULL if it always is */
};

struct accumulator {
    const struct node *node;
    struct deviations deviations; /* with SUMMAND_OTHER, it has one sum and no pivot */
    struct value sums[MAX_SUMS];  /* the last is the result, and the others serve to correct it */
    struct value pivot;
};

/* It rounds nothing, and an element that comes again changes nothing. */
static inline bool accumulator_is_extreme(const struct accumulator *accumulator) {
    return accumulator->node->scalar == SCALAR_MIN || accumulator->node->scalar == SCALAR_MAX;
}

/* Declares the variables of an empty accumulator, for vectors of `lanes`. */
struct accumulator accumulator_start(struct code *code, struct accumulator kind, const char *stem,
                                     int lanes);
void accumulator_add_chunks(struct code *code, const struct team *team,
                            const struct accumulator *accumulator, const struct chunk *chunks,
                            int count);
void accumulator_add(struct code *code, const struct team *team,
                     const struct accumulator *accumulator, struct accumulator more);

/* The accumulators of all the team's members, as one. */
struct accumulator accumulator_combine(struct code *code, const struct team *team,
                                       struct accumulator accumulator);
/* The row's result, from the accumulators of the team. A centre must have been supplied by now. */
struct value accumulator_finish(struct code *code, const struct team *team,
                                struct accumulator accumulator);

/* A region of scratch memory holds an accumulator for each part of each row. */
struct size accumulator_scratch_bytes(const struct code *code,
                                      const struct accumulator *accumulator);
struct accumulator accumulator_load(struct code *code, struct accumulator kind, struct size region,
                                    const struct index *position);
void accumulator_store(struct code *code, struct accumulator accumulator, struct size region,
                       const struct index *position);
