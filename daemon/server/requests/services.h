/* All that requests can be about. The server owns it, handlers pick from it what they need, and no
 * room below this one sees it. */
#pragma once

#include "daemon/runtime/runtime.h"
#include "daemon/server/jobs/queue.h"
#include "daemon/server/objects/workload.h"

/* See publishing.h. */
struct publishing {
    uv_loop_t *loop;
    char *socket;             /* the path that publishers connect to */
    struct list publications; /* for every user */
    struct list publishers, parked_opens;
};

struct services {
    const struct settings *settings;
    struct runtime *runtime;
    const char *cache_path;
    int64_t started_at;
    bool stopping;

    struct users users;
    struct clients clients;
    struct queues queues;
    struct workloads workloads;
    struct publishing publishing;
    struct list traces;
    msgpack_zone zone; /* of the request at hand */
};
