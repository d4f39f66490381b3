/* Device memory. Freed buffers wait in a pool, by size class, so steady work asks the driver for
 * nothing. A buffer comes with whatever its last user left in it: whoever hands one to a client
 * clears it first. Any thread may call. */
#pragma once

#include "daemon/base/quota.h"
#include "daemon/base/workers.h"
#include "daemon/runtime/device/device.h"

struct memory {
    atomic_size_t references;
    struct allocator *allocator; /* NULL: it wraps host memory */
    cl_mem handle;
    uint64_t bytes;  /* at least what was asked for */
    uint64_t serial; /* unlike the handle, never used again */
    struct receipt receipt;
    struct list by_class, by_age; /* while in the pool */
    int64_t pooled_at;
};

/* Asked to make some progress towards `wanted` spare bytes, and may block. False: it cannot. */
typedef bool reclaim_function(void *context, uint64_t wanted);

/* Buffers go back to the driver on `errands`, since that can wait for the device. */
struct allocator *allocator_create(const struct device *device, const struct settings *settings,
                                   struct workers *errands, struct gpufuse_error *error);
void allocator_set_reclaim(struct allocator *allocator, reclaim_function *reclaim, void *context);
void allocator_free(struct allocator *allocator);

/* Frees what entered the pool before `time`. It can wait for the device. */
void allocator_expire(struct allocator *allocator, int64_t time);

uint64_t allocator_limit(const struct allocator *allocator);
/* What so many buffers, of `bytes` in all, can take once their sizes are rounded. */
uint64_t allocator_most_taken(uint64_t bytes, size_t count);
uint64_t allocator_pooled_bytes(struct allocator *allocator);
uint64_t allocator_spare_bytes(struct allocator *allocator);

/* Whether a buffer of this size could ever be had. */
bool allocator_admits(struct allocator *allocator, uint64_t bytes, struct gpufuse_error *error);

/* To make room it may wait for jobs and transfers: so not for the event loop, the device thread, or
 * whoever has weights pinned. */
struct memory *memory_allocate(struct allocator *allocator, struct quota *quota, uint64_t bytes,
                               struct gpufuse_error *error);

/* For the event loop: NULL unless the pool has such a buffer and the quota allows it. */
struct memory *memory_from_pool(struct allocator *allocator, struct quota *quota, uint64_t bytes);

/* For the device thread: NULL if anything would have to be freed first. */
struct memory *memory_if_spare(struct allocator *allocator, struct quota *quota, uint64_t bytes);

/* For a device that shares_memory. `host` must outlast the result. */
struct memory *memory_wrap(struct allocator *allocator, void *host, uint64_t bytes,
                           struct gpufuse_error *error);

/* Both accept NULL. */
struct memory *memory_retain(struct memory *memory);
void memory_release(struct memory *memory);
