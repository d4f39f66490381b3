/* Built programs, by source. A program comes from memory, else from the cache, else from the
 * driver's compiler; however many ask for one at once, it is built once. Builds run in parallel on
 * a pool of their own, and a bounded number of programs that no one holds stay in memory. */
#pragma once

#include "daemon/base/table.h"
#include "daemon/base/workers.h"
#include "daemon/kernels/kernel.h"
#include "daemon/runtime/build/compile_helpers.h"
#include "daemon/runtime/device/trace.h"
#include "daemon/runtime/device/watchdog.h"

enum urgency {
    URGENCY_JOB,       /* a job waits for it */
    URGENCY_CANDIDATE, /* the tuner may throw it away, so it is not cached until program_keep */
};

struct program {
    struct table_entry entry;
    cl_program handle; /* once program_await has succeeded */
    char *name;

    /* Private to program.c. */
    struct programs *programs;
    size_t references;
    enum { PROGRAM_BUILDING, PROGRAM_READY, PROGRAM_FAILED } state;
    bool wanted, cached;
    char *source;
    unsigned char *binary; /* until it is cached */
    size_t binary_size;
    double build_ms;
    struct origin origin;
    struct gpufuse_error *failure;
    struct task task;
    struct list idle;
};

struct program_counts {
    uint64_t compiles, foreground_compiles, cache_hits, in_memory;
};

/* What builds need. All that it points to must outlive the programs. */
struct build_context {
    const struct device *device;
    const struct settings *settings;
    struct cache *cache;
    struct watchdog *watchdog;
    struct trace *trace;
    const struct helper_setup *helper_setup;
};

struct programs *programs_create(const struct build_context *context, struct gpufuse_error *error);
void programs_free(struct programs *programs);
struct program_counts programs_count(struct programs *programs);
void programs_reset_counts(struct programs *programs);

const struct device *programs_device(const struct programs *programs);

/* How many builds run at once. */
size_t programs_width(const struct programs *programs);

/* Starts the build, if one is needed, and returns a reference without waiting. */
struct program *program_request(struct programs *programs, const struct kernel *kernel,
                                enum urgency urgency, struct origin origin,
                                struct gpufuse_error *error);
bool program_await(struct program *program, struct gpufuse_error *error);

/* Stores a built program in the cache, unless it is there. */
void program_keep(struct program *program);

/* Not for the event loop: it may free others in the driver. Accepts NULL. */
void program_release(struct program *program);
