/* Weights are buffers that never change once filled: constants, the planner's tables, and the
 * results of prepare units. Each is named by a hash of its user and of what it was made from, so a
 * user's processes share one copy, and no user can learn what another has loaded. A weight is sure
 * to be on the device only while a set of it is pinned: see eviction.h.
 *
 * A weight that no one holds is idle: charged to no one, and kept until it is too old, there are
 * too many, or the memory is wanted. The calls that take an account block. */
#pragma once

#include "daemon/base/table.h"
#include "daemon/runtime/dispatch/account.h"
#include "daemon/runtime/dispatch/scheduler.h"

struct weight {
    struct table_entry entry;

    /* Private to weights.c and eviction.c. */
    struct weights *weights;
    struct account *owner;
    size_t references, claims;
    enum { WEIGHT_EMPTY, WEIGHT_FILLING, WEIGHT_FULL } state;
    uint64_t bytes;
    struct memory *memory; /* NULL while it is evicted */
    void *host;            /* a copy; NULL until it is first evicted */
    struct receipt receipt;
    struct list link; /* among the idle, the loose or the spent, or in no list */
    struct list copied;
    int64_t idle_since;
    uint64_t mark;
};

struct weight_counts {
    uint64_t held_bytes, device_bytes; /* the latter is the part of the former that is there */
    uint64_t idle_bytes, host_bytes;
    uint64_t fills, evictions, returns;
};

struct weights *weights_create(struct allocator *allocator, struct scheduler *scheduler,
                               struct workers *errands, const struct settings *settings,
                               struct gpufuse_error *error);
void weights_free(struct weights *weights);
void weights_expire(struct weights *weights, int64_t time);
struct weight_counts weights_count(struct weights *weights);

/* Returns a reference. If `to_fill` comes back true the caller must pin it, write it, and call
 * weight_settle before unpinning, while others who want this weight wait. */
struct weight *weight_acquire(struct weights *weights, struct account *account,
                              const struct key *key, uint64_t bytes, bool *to_fill,
                              struct gpufuse_error *error);
void weight_settle(struct weight *weight, bool filled);

/* The weight with these contents, which must not change during the call. */
struct weight *weight_upload(struct weights *weights, struct account *account, const void *data,
                             uint64_t bytes, struct gpufuse_error *error);

/* Accepts NULL. */
void weight_release(struct weight *weight);
