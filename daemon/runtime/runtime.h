/* The runtime is everything that touches the device. It knows nothing of sockets or of the event
 * loop: what takes time here is written as plain blocking code, for the server to run on a pool. */
#pragma once

#include "daemon/runtime/device/memory.h"
#include "daemon/runtime/device/trace.h"
#include "daemon/runtime/device/watchdog.h"

struct runtime_options {
    const char *device, *target; /* as for device_open */
    enum matrix_step matrix;     /* the highest to use */
    const char *cache_path;
    const struct settings *settings;
    void (*alarm)(void *context); /* as for watchdog_create */
    void *context;
};

struct runtime {
    struct runtime_options options;
    const struct settings *settings;
    /* An argz vector, from before OpenCL started: CUDA's loader cuts OCL_ICD_FILENAMES short. */
    char *environment;
    size_t environment_size;
    struct device device;
    atomic_bool stopping; /* ends the background tuning */
    cl_command_queue pinning;
    struct trace trace;
    struct watchdog *watchdog;
    struct cache *cache;
    struct allocator *allocator;
    struct scheduler *scheduler;
    struct programs *programs;
    struct weights *weights;

    struct workers *errands;  /* short tasks, which never wait for the compiler */
    struct workers *planners; /* loading and planning, which do */
    struct workers *tuner, *background_tuner;
};

/* `runtime` starts as zeros, and is to be closed even if opening fails. */
bool runtime_open(struct runtime *runtime, const struct runtime_options *options,
                  struct gpufuse_error *error);

/* Waits for its tasks. Whatever came from it must have been released. */
void runtime_close(struct runtime *runtime);

bool runtime_has_tasks(struct runtime *runtime);

/* For how long a thread that expects more work may poll for it, in nanoseconds. */
int64_t runtime_spin_time(const struct runtime *runtime);

/* Device memory that is only kept for later: the pool, and idle weights. */
bool runtime_keeps_memory(struct runtime *runtime);

/* Frees what of that has been kept since before `time`. It can wait for the device. */
void runtime_expire(struct runtime *runtime, int64_t time);
