/* The engine is the parts of the runtime that together turn a plan into work on the device. Models
 * and the tuner need them all; the runtime owns them. Any thread may use it. */
#pragma once

#include "daemon/cache/cache.h"
#include "daemon/runtime/dispatch/scheduler.h"
#include "daemon/runtime/models/weights.h"

struct engine {
    const struct device *device;
    cl_command_queue pinning; /* for page-locking, which would hold up a device queue */
    struct cache *cache;
    struct allocator *allocator;
    struct programs *programs;
    struct scheduler *scheduler;
    struct weights *weights;
    struct workers *errands; /* short tasks, which never wait for the compiler */
};
