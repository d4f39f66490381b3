/* What the writer of reductions shares with their schedules, and with targets that make their own
 * defaults. */
#pragma once

#include "daemon/kernels/kinds/reduce/team.h"

#define MAX_CHUNKS 64 /* the greatest `repeat` */

/* Whether each part reduces the whole row, and stores only its own share: see reduce.c. */
static inline bool parts_repeat_passes(const struct schedule *schedule) {
    return schedule->stages > 0 && schedule->parts > 1;
}

struct outline reduce_write(struct code *code, int phase);

/* The usual vectors and work-group, with whole rows and teams of one. */
struct schedule reduce_guess_alone(const struct subject *subject);
/* Splits rows until there are so many work-groups, while each member has enough left to do. */
struct schedule reduce_split_for(const struct subject *subject, struct schedule schedule,
                                 int64_t work_groups, int least_rounds);
