/* The record of a target: all that sets a family of devices apart. Nothing outside kernels/targets
 * asks which family it has; it reads a trait or calls a piece of this record.
 *
 * A field that is left out means the portable way, so a record names only what it improves. */
#pragma once

#include "daemon/graph/primitives/scalar.h"
#include "daemon/kernels/schedule.h"

struct code;
struct identity;
struct kind;
struct subject;
struct value;

/* A device for `--target`, which need not be present. */
struct model_device {
    const char *name;
    struct target limits;
};

/* A change to a program's binary, for instructions that the driver's compiler refuses. The first
 * build of a source that has the marker gives wrong results, and must never be launched. */
struct binary_rewrite {
    const char *marker, *purpose;
    size_t extra_bytes;
    /* Returns the size of `rewritten`, or 0 if the binary is not as expected. */
    size_t (*apply)(const unsigned char *binary, size_t size, unsigned char *rewritten);
};

struct family {
    /* Its devices. */
    bool (*claims)(const struct identity *identity, const struct target *limits);
    void (*complete)(struct target *target); /* adds what the driver does not report */
    const struct model_device *models;       /* up to one with no name */

    /* Traits of the hardware. */
    int vector_lanes;       /* whatever the type; 0: as many as make 16 bytes */
    bool unaligned_vectors; /* any run of elements moves at once, so channels are not packed */
    bool lone_teams;        /* one work-item has a whole row */
    bool caches_rows;       /* reading a row again costs little */
    bool prefers_loops;     /* unrolling gains too little to pay for its build */
    bool shares_memory;     /* kernels are best run on the host's own memory */

    /* Operations that a compute unit can do in a cycle, of the sort that the subject does. */
    double (*peak)(const struct subject *subject);

    /* Traits of the driver. */
    bool understates_work_groups; /* kernels run with more than CL_KERNEL_WORK_GROUP_SIZE */
    bool lone_items;              /* kernels are best written as in lone_item.h */
    const struct binary_rewrite *rewrite;

    /* Adds a function in place of one of OpenCL's that the driver does slowly, and returns its
     * name; or NULL. */
    const char *(*builtin)(struct code *code, const char *name, enum gpufuse_dtype dtype,
                           int lanes);

    /* Fast functions of f32. Each adds a function to the source, and returns its name. */
    const char *(*function)(struct code *code, enum scalar scalar, int lanes); /* or NULL */
    const char *(*exp2)(struct code *code, int lanes);
    const char *(*extreme)(struct code *code, enum scalar scalar); /* MIN or MAX, of two scalars */
    /* From two scalars to the uint that holds both as a half type. */
    const char *(*pack_pair)(struct code *code, enum gpufuse_dtype dtype);
    /* From a pointer to the uint4 there, which is not kept in the nearest cache. */
    const char *(*load_once)(struct code *code);
    /* Of a condition, a pointer, and so many bytes as a uint, uint2 or uint4. It has no branch. */
    const char *(*store_if)(struct code *code, int bytes);

    /* The team reduction, for members that are neighbours: leaves the result in each one's
     * `accumulator`. False, with nothing written, leaves this one to the portable code. */
    bool (*combine_team)(struct code *code, enum scalar scalar, struct value accumulator);

    /* Source, for hardware that runs 32 neighbouring work-items as a warp. `match_byte(byte)` has a
     * bit for each of them that gives the same, `shift_in_warp(word, back)` is an earlier one's,
     * and `gather_warp()` is a barrier among them. */
    const char *warp_functions;
    /* Source: see functions.h. */
    const char *signal_functions, *prefetch_function;

    /* The tile copy and the matrix step: a kind of its own in place of the portable one, which it
     * may also return. */
    const struct kind *(*choose_kind)(const struct subject *subject, const struct kind *portable);

    /* Default schedules, in place of the kind's own guess. */
    struct schedule (*guess)(const struct subject *subject, const struct kind *kind);
};
