/* The search for one unit's best schedule.
 *
 * Candidates are built, as specialised kernels unless the plan is for a class, and screened with a
 * few timings each, likeliest first, until the time is up. The best few then take turns over many
 * rounds, so that drift and noise fall on all alike, and are ranked by their medians. The winner is
 * the first of those that agrees with the general kernel. A candidate that fails in any way is
 * passed over. */
#pragma once

#include "daemon/runtime/models/engine.h"

struct search_request {
    const struct engine *engine;
    struct stream *stream;
    struct quota *quota; /* may be NULL */
    enum effort effort;
    const struct plan *plan;
    const struct unit *unit;
    void (*progress)(void *context, double fraction); /* of the screening; from 0 to 1 */
    void *context;
};

/* Blocks. `tuning` comes with its key, and is filled in. Returns the winner: the general kernel, if
 * no other will do. NULL on failure. */
struct launcher *search_run(const struct search_request *request, struct tuning *tuning,
                            struct gpufuse_error *error);

const char *effort_name(enum effort effort);

/* Of the builds of a search that runs on `stream`. */
static inline enum urgency stream_urgency(const struct stream *stream) {
    return stream->kind == STREAM_BACKGROUND ? URGENCY_IDLE_CANDIDATE : URGENCY_CANDIDATE;
}
