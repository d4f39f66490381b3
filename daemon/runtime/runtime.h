/* The runtime is everything that touches the device. It knows nothing of sockets or of the event
 * loop: what takes time here is written as plain blocking code, for the server to run on a pool.
 * This file only puts its rooms together, and none of them sees it. */
#pragma once

#include "daemon/runtime/tune/tuner.h"

struct runtime_options {
    const char *device, *target; /* as for device_open */
    enum matrix_step matrix;     /* the highest to use */
    const char *cache_path;
    const struct settings *settings;
    void (*alarm)(void *context); /* as for watchdog_create */
    void *context;
};

struct runtime {
    struct device device;
    struct helper_setup helper_setup;
    struct trace trace;
    struct dispatch_counts counts;
    struct watchdog *watchdog;
    struct engine engine;

    struct workers *planners; /* loading and planning, which wait for the compiler */
    struct workers *tuner;
    struct workers *idle_tuner;
};

/* `runtime` starts as zeros, and is to be closed even if opening fails. */
bool runtime_open(struct runtime *runtime, const struct runtime_options *options,
                  struct gpufuse_error *error);

/* Waits for its tasks. Whatever came from it must have been released. */
void runtime_close(struct runtime *runtime);

bool runtime_has_tasks(struct runtime *runtime);

/* Device memory that is only kept for later: the pool, and idle weights. */
bool runtime_keeps_memory(struct runtime *runtime);

/* Frees what of that has been kept since before `time`. It can wait for the device. */
void runtime_expire(struct runtime *runtime, int64_t time);
