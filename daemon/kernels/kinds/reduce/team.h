/* Reductions and scans give each row to a team of work-items. If the reduced axis is the fastest in
 * memory, a team's members are neighbours and a vector's lanes lie along the row. Otherwise the
 * work goes *across*: neighbours and lanes have different rows. */
#pragma once

#include "daemon/kernels/kinds/kind.h"

struct team {
    const struct reduction *reduction;
    bool across;
    bool alone;         /* it has one member, whatever the sizes */
    struct size length; /* of a row, in vectors */
    struct size blocks; /* work-groups that it takes to cover the rows once */
    struct size row_vectors;
    const struct index *row;
};

/* The shape of the work under a schedule; `row` is left unset. */
struct team team_measure(const struct group *group, const struct schedule *schedule);
/* The extent of the axis that lanes lie along. */
struct size team_lane_extent(const struct group *group);

static inline bool rows_are_ragged(const struct group *group, int lanes) {
    return !SURELY_DIVIDES(lanes, team_lane_extent(group));
}

/* A vector of a ragged axis, for a target whose vectors need no alignment. The last one of each
 * line overlaps its neighbour, and has of its own only the lanes whose `place` is from `fresh` on.
 */
struct ragged_vector {
    const struct index *lanes, *place, *fresh;
};

struct ragged_vector team_ragged_vector(struct code *code, const struct index *vector);

/* As subject_work_group, and with room in local memory for its teams to combine their values. */
int team_work_group(const struct subject *subject, int lanes, int wanted);
bool team_fits(const struct subject *subject, const struct schedule *schedule);

/* Whether the work is so large that it pays for kernels that few other sizes will share. */
bool rows_are_many(const struct group *group);
/* Whether the team's size is a literal of the kernel. Small teams gain much by that. */
bool team_is_fixed(const struct code *code);

/* Declares `team`, its size; `member` and `part`; `apart`, the distance between members in the
 * work-group; and `has_row`. A team past the last row repeats that one, and must store nothing. */
struct team team_declare(struct code *code);
const struct index *team_position(struct code *code, const struct team *team,
                                  const struct index *column);

/* Combines the lanes of one member's value, unless they belong to different rows. */
struct value team_fold_lanes(struct code *code, const struct team *team, enum scalar scalar,
                             struct value value);
/* The team reduction: combines the members' values, and gives the result to each. */
struct value team_combine(struct code *code, const struct team *team, enum scalar scalar,
                          struct value value);
/* A part of that: combines `accumulator` with another member's value, given as text. */
void team_combine_into(struct code *code, enum scalar scalar, struct value accumulator,
                       const char *other);
/* Local memory with room for a value of each work-item. All callers get the same memory. */
const char *team_exchange(struct code *code, struct value like);
