/* A schedule is the part of a kernel that the tuner may choose: how the work of a unit is shared
 * among work-items. Every schedule that fits a unit gives the same result up to rounding, and the
 * same bits if the workload is reproducible. */
#pragma once

#include "daemon/fusion/plan.h"

/* A field that a kind of unit has no use for is 0. */
struct schedule {
    int work_group; /* its work-items; "group" in the text form */
    int lanes;      /* elements in a vector */
    int repeat;     /* vectors for each work-item, or tiles for each work-group */
    int team;       /* work-items that share a row */
    int parts;      /* pieces that a long axis is split into */
    int tile_m, tile_n, tile_k;
    int stages;  /* tiles in flight */
    int columns; /* of `repeat` vectors each, in a work-item's patch of windows */
};

enum effort { EFFORT_RAPID, EFFORT_NORMAL, EFFORT_EXHAUSTIVE };

#define SCHEDULE_TEXT_SIZE 160
#define MAX_CANDIDATES 64

/* A good guess, which always fits. */
struct schedule schedule_default(const struct plan *plan, const struct unit *unit);

/* The same for work-groups of at most `most`, which a kernel's build may turn out to need. False
 * if its kind has none so small. */
bool schedule_shrink(const struct plan *plan, const struct unit *unit, int most,
                     struct schedule *schedule);

/* Schedules worth timing, the likeliest first; the default is not among them. Returns how many. */
size_t schedule_candidates(const struct plan *plan, const struct unit *unit, enum effort effort,
                           struct schedule candidates[MAX_CANDIDATES]);

/* Whether a schedule from elsewhere (the cache, another shape) may be used for this unit. */
bool schedule_fits(const struct plan *plan, const struct unit *unit,
                   const struct schedule *schedule);

/* How many operations of the unit's sort the device can do in a cycle; 0 if that is unknown. */
double unit_peak(const struct plan *plan, const struct unit *unit);

/* The form that people and the cache see: "group=256 lanes=4 repeat=1". */
void schedule_format(const struct schedule *schedule, char text[SCHEDULE_TEXT_SIZE]);
bool schedule_parse(const char *text, struct schedule *schedule);
