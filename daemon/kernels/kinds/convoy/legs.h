/* What the parts of a convoy's writer share. */
#pragma once

#include "daemon/kernels/convoy.h"
#include "daemon/kernels/kinds/kind.h"

#define LEAST_UNITS 4 /* of a convoy */

/* A leg's row of the table begins with these words. Its body's arguments follow. */
enum {
    ROW_WORDS,       /* 0 ends the table */
    ROW_WORK_GROUPS, /* where jobs have crews, the column that has each one's */
    ROW_STACKED_JOBS,
    ROW_BODY,
    ROW_ARGUMENTS
};

struct body {
    const struct kernel *kernel; /* of its first leg */
    bool *in_row;                /* for each argument; if not, all its legs give the same number */
    size_t row_words;
};

struct leg {
    const struct unit *unit;
    const struct kernel *kernel;
    size_t body;
};

/* All that the source depends on. */
struct fleet {
    struct arena *arena;
    const struct plan *plan;
    int work_group;
    bool has_crews; /* one for each job */
    struct body *bodies;
    size_t body_count, memory_count, piece_count;
};

static inline bool argument_is_memory(const struct argument *argument) {
    return argument->kind == ARGUMENT_BUFFER || argument->kind == ARGUMENT_SCRATCH ||
           argument->kind == ARGUMENT_FAULT || argument->kind == ARGUMENT_TABLE;
}

/* formation.c */

struct formation;

/* NULL if the plan is to have no convoys. */
const struct formation *formation_choose(const struct plan *plan);
int formation_work_group(const struct formation *formation, const struct plan *plan);
bool formation_has_crews(const struct formation *formation, const struct plan *plan);
/* How many units from `first` on could be legs. */
size_t formation_count_run(const struct plan *plan, const struct formation *formation,
                           size_t first);
/* False if the unit has no schedule for such work-groups. */
bool formation_schedule(const struct formation *formation, const struct plan *plan,
                        const struct unit *unit, struct schedule *schedule);
/* Of the convoy with these legs. */
int formation_count_work_groups(const struct formation *formation, const struct plan *plan,
                                const struct leg *legs, size_t count);

/* table.c */

/* The arguments of one convoy. A batch's homes are its first memories. */
struct manifest {
    struct argument *memories, *packed;
    size_t memory_count, packed_count, word_count;
    struct size tickets; /* of a job that has a crew */
};

/* Notes in which arguments it differs from the other legs of its body. All come before any row. */
void body_take_leg(struct fleet *fleet, const struct leg *leg);
struct manifest manifest_start(const struct fleet *fleet);
void manifest_add(const struct fleet *fleet, struct manifest *manifest, const struct leg *leg);
/* Gives the kernel its arguments. */
void manifest_close(const struct fleet *fleet, const struct manifest *manifest,
                    struct kernel *kernel);

/* source.c */

const char *fleet_source(const struct fleet *fleet);
