/* A launcher is a unit made ready to launch: its kernels built, and their values set once and for
 * all. What changes from job to job, the buffers and offsets, comes from a table of places. A
 * launch remembers what it last set, so a repeated job sets no argument at all.
 *
 * A routine is a list of launchers. Neither changes once it is made: the tuner makes new ones,
 * while jobs that are under way keep the old. */
#pragma once

#include "daemon/runtime/build/program.h"
#include "daemon/runtime/device/memory.h"

/* Where a buffer is for one job. A job's table has these two places, then one for each buffer of
 * its plan. */
struct place {
    struct memory *memory;
    int64_t offset; /* of the first element, in elements */
};

enum { PLACE_SCRATCH, PLACE_FAULT, PLACE_BUFFERS };

struct slot {
    cl_uint argument;
    bool is_offset;
    size_t place;
    uint64_t last; /* the offset, or the memory's serial */
};

struct launch {
    struct program *program;
    cl_kernel kernel;
    size_t global_size, local_size;
    struct slot *slots;
    size_t slot_count;
    double guess; /* nanoseconds, from the plan's counts */

    /* The device thread's. */
    double pace; /* how many times `guess` it has been seen to take */
    bool proven; /* it has run to its end */
};

struct launcher {
    atomic_size_t references;
    struct schedule schedule;
    enum tier tier;
    struct kernel_set *set; /* until launcher_finish */
    uint64_t scratch_bytes;
    size_t launch_count;
    int work_group_limit; /* if launcher_finish found a kernel that allows too few; else 0 */
    struct programs *programs;
    enum urgency urgency;
    struct origin origin;
    enum unit_kind kind;
    uint64_t bytes_moved;
    struct launch launches[];
};

/* Writes the kernels and starts their builds. launcher_finish waits for them. */
struct launcher *launcher_start(struct programs *programs, const struct plan *plan,
                                const struct unit *unit, const struct schedule *schedule,
                                enum tier tier, enum urgency urgency, struct origin origin,
                                struct gpufuse_error *error);
bool launcher_finish(struct launcher *launcher, struct gpufuse_error *error);

/* As launcher_finish, but a launcher that will not do is replaced: a specialised one by the general
 * kernel, and one whose work-groups are too large for its kernel by one with smaller.
 */
bool launcher_finish_or_replace(struct launcher **launcher, const struct plan *plan,
                                const struct unit *unit, struct gpufuse_error *error);

/* Not for the event loop. Accepts NULL. */
void launcher_release(struct launcher *launcher);

/* Adds a kernel set's source and values to a key. */
void kernel_set_hash(const struct kernel_set *set, bool with_values, struct hasher *hasher);

/* Names a run unit at its shape (TIER_SPECIALISED) or at any shape (TIER_GENERAL). */
bool unit_key(const struct device *device, const struct plan *plan, const struct unit *unit,
              enum tier tier, struct key *key, struct gpufuse_error *error);

/* For the device thread. */
cl_int launch_set_places(struct launch *launch, const struct place *places);

struct routine {
    atomic_size_t references;
    struct workers *errands;
    struct task freeing;
    uint64_t scratch_bytes;
    struct launcher **launchers;
    struct launch **launches;
    size_t launcher_count, launch_count;
};

/* Takes its own references to the launchers, which must be finished. */
struct routine *routine_create(struct workers *errands, struct launcher *const *launchers,
                               size_t count, struct gpufuse_error *error);

/* For any thread. Accepts NULL. */
void routine_release(struct routine *routine);
