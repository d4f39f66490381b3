/* Built programs, by source. A program comes from memory, else from the cache, else from a
 * compiler; however many ask for one at once, it is built once. Loading from the cache never queues
 * behind compiling, and a bounded number of programs that no one holds stay in memory. */
#pragma once

#include "daemon/base/table.h"
#include "daemon/base/workers.h"
#include "daemon/kernels/kernel.h"
#include "daemon/runtime/build/compilers.h"

struct program {
    struct table_entry entry;
    cl_program handle; /* once program_await has succeeded */
    char *name;
    int64_t proven_bytes; /* the most that it has moved in a run to its end; the device thread's */

    /* Private to program.c. */
    struct programs *programs;
    size_t references;
    enum { PROGRAM_BUILDING, PROGRAM_READY, PROGRAM_FAILED } state;
    enum urgency urgency; /* the highest that it has been asked for with */
    bool wanted, cached;
    char *source;
    struct order order; /* its binary is kept until it is cached */
    double build_ms;
    struct task loading;
    struct list idle, notices;
};

struct program_notice {
    struct list link;
    void (*tell)(struct program_notice *notice); /* on a builder's thread, so it must be brief */
};

struct program_counts {
    uint64_t compiles, foreground_compiles, cache_hits, in_memory;
};

struct programs *programs_create(const struct build_context *context, struct gpufuse_error *error);
void programs_free(struct programs *programs);
struct program_counts programs_count(struct programs *programs);
void programs_reset_counts(struct programs *programs);

const struct device *programs_device(const struct programs *programs);

/* To be told of clients' jobs, so that builds keep out of their way. */
struct compilers *programs_compilers(const struct programs *programs);

bool programs_are_building(const struct programs *programs);

/* How many builds run at once. */
size_t programs_width(const struct programs *programs);

/* Whether a request would need no compiler: the program is built, or the cache has it. This starts
 * nothing, but may read the cache, so it is not for the event loop. */
bool program_is_at_hand(struct programs *programs, const struct kernel *kernel);

/* Starts the build, if one is needed, and returns a reference without waiting. */
struct program *program_request(struct programs *programs, const struct kernel *kernel,
                                enum urgency urgency, struct origin origin,
                                struct gpufuse_error *error);
bool program_await(struct program *program, struct gpufuse_error *error);

/* Has `notice` told once when the build ends, well or badly; from then on program_await waits for
 * no compiler. False, and nothing is told, if it has ended already. Any thread may call. */
bool program_notify(struct program *program, struct program_notice *notice);

/* Stores a built program in the cache, unless it is there. */
void program_keep(struct program *program);

/* Not for the event loop: it may free others in the driver. Accepts NULL. */
void program_release(struct program *program);
