/* What the writer of maps shares with their schedules, and with targets that make their own. */
#pragma once

#include "daemon/kernels/kinds/kind.h"

#define MAX_REPEAT 16
#define MAX_PATCH 32 /* vectors */

static inline bool map_goes_down(const struct group *group, const struct schedule *schedule) {
    return !SAME(group->down.extent, 0) && schedule->repeat > 1;
}

struct outline map_write(struct code *code, int phase);

/* The most, up to `lanes`, that never straddle the seam of a concatenation. */
int map_lanes_within_seams(const struct group *group, int lanes);

/* One vector for each work-item. */
struct schedule map_guess_flat(const struct subject *subject);
/* Up to `depth` vectors, one below another; flat if that does not fit. */
struct schedule map_guess_downwards(const struct subject *subject, int lanes, int depth);
/* A patch of at most these sizes, which may not fit. */
struct schedule map_patch(const struct subject *subject, int lanes, int high, int wide);

/* One of `count` squares of `tile_m` that cover the group's axis `down` and what lies across it. */
struct map_tile {
    const struct index *sheet, *row, *column;
    struct size count;
};

/* The one whose number is in the kernel's variable of that name, of a map of so many elements. */
struct map_tile map_locate_tile(struct code *code, const char *name, struct size elements);
/* The position `down` the group's axis of that name. */
const struct index *map_position(struct code *code, const struct index *outer,
                                 const struct index *down, const struct index *across);
/* Where a route of views leads from a position of the group's. */
const struct index *map_follow(struct code *code, const struct route *route,
                               const struct index *position);

/* Has each work-group of another kind of kernel do all of a map, and wait for its own results.
 * Its sinks must have been named, as what the kernel `rereads`. */
void map_write_whole(struct code *code, const struct group *map);
