/* Decides which process compiles a source, and when.
 *
 * A driver compiles one program at a time in a process, and holds up that process's launches while
 * it does. So builds go to compile helpers, and those that nobody waits for go to one of low
 * priority. But a helper takes up to a second to start, and memory on the device. So the daemon
 * compiles for itself when no helper is idle, someone waits, and no other client is there to be
 * held up; and also if it can have no helpers. More helpers come while builds queue up, and all
 * leave when there is nothing to do. No thread waits for an order's turn. */
#pragma once

#include "daemon/base/settings.h"
#include "daemon/runtime/build/compile_helper.h"
#include "daemon/runtime/device/trace.h"
#include "daemon/runtime/device/watchdog.h"

/* The most urgent first. A candidate is not cached until program_keep. */
enum urgency {
    URGENCY_JOB,            /* a job waits for it */
    URGENCY_CANDIDATE,      /* a client waits for the tuner, which may throw it away */
    URGENCY_AHEAD,          /* jobs will want it, and none waits */
    URGENCY_IDLE_CANDIDATE, /* of background tuning */
    URGENCY_COUNT,
};

/* What builds need. All that it points to must outlive them. */
struct build_context {
    const struct device *device;
    const struct settings *settings;
    struct cache *cache;
    struct watchdog *watchdog;
    struct trace *trace;
    const struct helper_setup *helper_setup;
};

struct order {
    const struct key *key; /* to blame, if the build brings the daemon down */
    const char *name, *source;
    struct origin origin;
    void (*finish)(struct order *order); /* called once, on any thread */

    /* The outcome: a build with a handle, or an error. */
    struct build build;
    struct gpufuse_error error;
    int64_t taken_at;

    /* Private to compilers.c; zeros to begin with. */
    struct list link;
    enum urgency urgency;
    bool is_waiting, has_lost_helper;
};

/* At most `width` builds that someone waits for run at once. */
struct compilers *compilers_create(const struct build_context *context, size_t width,
                                   struct gpufuse_error *error);

/* Hires no more helpers, and keeps no one waiting for the one of low priority. */
void compilers_wind_down(struct compilers *compilers);

/* Cancels the orders that wait, and waits for the others. */
void compilers_free(struct compilers *compilers);

void compilers_order(struct compilers *compilers, struct order *order, enum urgency urgency);

/* Raises an order's urgency. On a busy machine the helper of low priority may take very long, so
 * once someone waits, it has a second at most before the build starts again elsewhere. */
void compilers_hasten(struct compilers *compilers, struct order *order, enum urgency urgency);

/* A connection counts as there from each job's end, until it leaves or has long been quiet. The
 * event loop may call. */
void compilers_note_job(struct compilers *compilers, uint64_t connection);
void compilers_note_leaving(struct compilers *compilers, uint64_t connection);
