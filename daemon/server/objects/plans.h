/* The executables at hand, by workload and bindings; the least recently used make way for others.
 *
 * A plan is hot once it has run so many jobs, and is then tuned in the background. Heat is kept
 * apart from the plans, so that it builds up over clients that each run one job and leave. */
#pragma once

#include "daemon/runtime/tune/tuner.h"

#define HEAT_SLOTS 2048

struct workload;

struct plans {
    const struct settings *settings;
    struct background_tuner *tuner;
    struct table table;
    struct list by_use;
    size_t host_bytes;
    struct heat {
        uint32_t tag, jobs;
    } heat[HEAT_SLOTS];
};

struct key plans_key(const struct workload *workload, const struct plan_request *request);

/* A reference, or NULL. */
struct executable *plans_find(struct workload *workload, const struct key *key);

/* Takes a reference of its own, in place of any other under that key, if memory allows. */
void plans_add(struct workload *workload, const struct key *key, struct executable *executable);

void plans_count_job(struct workload *workload, const struct key *key,
                     struct executable *executable);
void plans_forget(struct workload *workload);
