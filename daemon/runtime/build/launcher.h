/* A launcher is a unit made ready to launch: its kernels built, and their constants set once and
 * for all. What changes from job to job comes from the job's figures and its table of places. A
 * launch remembers what it last set, so a repeated job sets no argument at all.
 *
 * A routine is a list of launchers. Neither changes once it is made, and to run they need
 * their plan. */
#pragma once

#include "daemon/kernels/convoy.h"
#include "daemon/runtime/build/program.h"
#include "daemon/runtime/device/memory.h"

/* Where a buffer is for one job. A job's table has these four places, then one for each buffer of
 * its plan. The seed's has no memory: its offset is the seed. */
struct place {
    struct memory *memory;
    int64_t offset; /* of the first element, in elements */
};

enum { PLACE_SCRATCH, PLACE_FAULT, PLACE_TABLE, PLACE_SEED, PLACE_BUFFERS };

/* An argument that may differ between jobs. */
struct slot {
    cl_uint argument; /* or, if it is packed, its first byte in the launch's pieces */
    bool is_packed;
    enum {
        SLOT_MEMORY,
        SLOT_OFFSET,
        SLOT_FIGURE,
        SLOT_COLUMN_COUNT,
        SLOT_JOB_COUNT,
        SLOT_COUNTERS
    } source;
    size_t place;
    struct size figure;
    size_t bytes;  /* of a number */
    uint64_t last; /* the number, or the memory's serial */
    bool in_table; /* of a batch; then the argument is only `column` */
    size_t column; /* given by the routine; for SLOT_COLUMN_COUNT, how many there are */
};

struct launch {
    struct program *program;
    cl_kernel kernel;
    const struct unit *unit;
    struct size work_groups;
    size_t local_size;
    int slice_grain, stacked_jobs;
    bool has_crews;
    struct slot *slots;
    size_t slot_count;
    unsigned char *pieces; /* after the slots */
    uint64_t stale_pieces; /* a bit for each that the kernel has yet to be given */

    /* The device thread's. */
    double pace; /* how many times its guess it has been seen to take */
};

struct launcher {
    atomic_size_t references;
    struct schedule schedule;
    enum tier tier;
    struct kernel_set *set; /* until launcher_finish */
    struct size scratch_bytes;
    size_t launch_count;
    int work_group_limit; /* if launcher_finish found a kernel that allows too few; else 0 */
    struct programs *programs;
    enum urgency urgency;
    struct origin origin;
    bool is_convoy;
    struct unit whole; /* of a convoy */

    struct launch launches[];
};

/* Writes the kernels and starts their builds. launcher_finish waits for them. */
struct launcher *launcher_start(struct programs *programs, const struct plan *plan,
                                const struct unit *unit, const struct schedule *schedule,
                                enum tier tier, enum urgency urgency, struct origin origin,
                                struct gpufuse_error *error);
/* The same for a convoy, which must last until then. */
struct launcher *launcher_start_convoy(struct programs *programs, struct convoy *convoy,
                                       enum urgency urgency, struct origin origin,
                                       struct gpufuse_error *error);
bool launcher_finish(struct launcher *launcher, struct gpufuse_error *error);

/* As launcher_finish, but a launcher that will not do is replaced: a specialised one by the general
 * kernel, and one whose work-groups are too large for its kernel by one with smaller.
 */
bool launcher_finish_or_replace(struct launcher **launcher, const struct plan *plan,
                                const struct unit *unit, struct gpufuse_error *error);

/* Not for the event loop. Accepts NULL. */
void launcher_release(struct launcher *launcher);

/* Adds a kernel set's source to a key, and the estimates of its values. */
void kernel_set_hash(const struct kernel_set *set, bool with_values, struct hasher *hasher);

/* A shape is tuned with specialised kernels, and a class with general ones. */
static inline enum tier tier_to_tune(const struct plan *plan) {
    return plan->scope == SCOPE_SHAPE ? TIER_SPECIALISED : TIER_GENERAL;
}

/* Name a run unit: for its plan's shape or class, and at any size. */
bool tuning_key(const struct device *device, const struct plan *plan, const struct unit *unit,
                struct key *key, struct gpufuse_error *error);
bool family_key(const struct device *device, const struct plan *plan, const struct unit *unit,
                struct key *key, struct gpufuse_error *error);

#define COMMAND_OVERHEAD 4000 /* nanoseconds of a launch or a copy that does nothing */

/* Nanoseconds, from the plan's counts. */
double launch_guess(const struct launch *launch, const struct device *device,
                    const int64_t *figures);

/* For the device thread. `counters` are those of the queue. */
cl_int launch_set_arguments(struct launch *launch, const struct place *places,
                            const int64_t *figures, size_t jobs, cl_mem counters);

struct routine {
    atomic_size_t references;
    struct workers *errands;
    struct task freeing;
    struct launcher **launchers;
    struct launch **launches;
    size_t launcher_count, launch_count;
    const struct slot **columns; /* of a batch's table: a slot that stands for each */
    size_t column_count;
    int stacked_jobs; /* the most of any launch */
    bool has_convoys;
};

/* Takes its own references to the launchers, which must be finished. A batched launcher may be in
 * one routine only. */
struct routine *routine_create(struct workers *errands, struct launcher *const *launchers,
                               size_t count, struct gpufuse_error *error);

/* A job's row of a batch's table. */
void routine_write_row(const struct routine *routine, const struct place *places,
                       const int64_t *figures, uint64_t *row);

uint64_t routine_scratch_bytes(const struct routine *routine, const int64_t *figures);

/* For any thread. Accepts NULL. */
void routine_release(struct routine *routine);
