/* Writes a unit as OpenCL C, with the arguments and sizes to launch it.
 *
 * Source is the only identity a kernel has. A general kernel takes its sizes and scalars as
 * arguments, so units of many shapes and plans come out with the same text and share one build. A
 * specialised kernel has them as literals. */
#pragma once

#include "daemon/kernels/schedule.h"

enum tier { TIER_GENERAL, TIER_SPECIALISED };

enum argument_kind {
    ARGUMENT_BUFFER,  /* the memory object that holds plan buffer `buffer`; but for the CPU's
                         target, its size must be a multiple of 4 bytes. Past the plan's
                         buffers come the homes of a batch's jobs, and NULL for those it lacks */
    ARGUMENT_OFFSET,  /* a 64-bit integer: where in it the first element is, counted in elements */
    ARGUMENT_SCRATCH, /* a memory object of at least `scratch_bytes`, the same for the whole set */
    ARGUMENT_SCRATCH_OFFSET, /* in a batch: where the job's scratch begins, in bytes */
    ARGUMENT_FAULT, /* a memory object with the job's fault word: 32 bits that are zero before
                       the job, and non-zero after it if an index was out of range */
    ARGUMENT_FAULT_OFFSET, /* where in it, in words */
    ARGUMENT_SEED,         /* a 64-bit integer: that of the job's random numbers */
    ARGUMENT_VALUE, /* `value`, as an integer of `size` bytes; of a real, those are its bits */
    ARGUMENT_TABLE, /* a memory object that begins with a row of 64-bit integers for each job */
    ARGUMENT_COLUMN_COUNT, /* of that table: a 32-bit integer */
    ARGUMENT_JOB_COUNT,    /* its rows: a 32-bit integer */
    ARGUMENT_NO_MEMORY,    /* NULL */
    ARGUMENT_COUNTERS,     /* a convoy's: zeros for each crew, which no other launch is using */
};

struct argument {
    enum argument_kind kind;
    const char *name, *type; /* the second only of a number */
    size_t buffer;
    size_t size;
    struct size value; /* kept */
    bool in_table;     /* what is passed is a 32-bit integer: the column that has each job's own */
};

/* Of one that is no memory object. */
static inline size_t argument_bytes(const struct argument *argument) {
    bool is_count = argument->in_table || argument->kind == ARGUMENT_COLUMN_COUNT ||
                    argument->kind == ARGUMENT_JOB_COUNT;
    return is_count                           ? sizeof(int32_t)
           : argument->kind == ARGUMENT_VALUE ? argument->size
                                              : sizeof(int64_t);
}

#define PIECE_BYTES 128

/* No work-group waits for one that has not started, so a launch can be cut into
 * slices at any multiple of `local_size`, with a global offset.
 *
 * A launch has one dimension, unless its unit is batched. Then the second is the job, the first is
 * as long as any job needs, and a work-group that its job has no use for returns at once. */
struct kernel {
    const char *name; /* of the entry point */
    const char *source;
    struct argument *arguments;
    size_t argument_count;
    /* Before its other arguments it takes so many *pieces*. Those hold the last `packed_count`,
     * which are numbers, with no gaps and with zeros after them. */
    size_t piece_count, packed_count;
    const char **functions;  /* of a convoy's body: those that its source lacks, and then NULL */
    struct size work_groups; /* kept; never 0 */
    size_t local_size;
    int stacked_jobs; /* that each place in the second dimension serves; mostly 1 */
    bool has_crews;   /* so `work_groups` is for all the jobs of a batch: see convoy.h */
    int slice_grain;  /* work-groups that fill the device for a while, if they are long; else 0 */
};

/* The kernels of one unit, to be launched in order: one, unless a long axis is split. */
struct kernel_set {
    struct kernel *kernels;
    size_t count;
    struct size scratch_bytes; /* kept */

    struct arena *arena; /* private to the compiler */
};

/* `schedule` must fit the unit. NULL on failure. The set does not refer to the plan. Build the
 * source with -cl-fp32-correctly-rounded-divide-sqrt where the device offers that, and no other
 * option that bears on arithmetic. */
struct kernel_set *kernel_set_write(const struct plan *plan, const struct unit *unit,
                                    const struct schedule *schedule, enum tier tier,
                                    struct gpufuse_error *error);
void kernel_set_free(struct kernel_set *set);
