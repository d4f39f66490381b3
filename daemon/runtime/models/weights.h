/* Weights are device buffers that never change once filled: constants, the planner's tables, and
 * the results of prepare units. Each is named by a hash of its user and of what it was made from,
 * so a user's processes share one copy, and no user can learn what another has loaded.
 *
 * A weight that no one holds is idle: charged to no one, and kept until it is too old, there are
 * too many, or the memory is wanted. The calls that take an account block. */
#pragma once

#include "daemon/base/table.h"
#include "daemon/runtime/dispatch/account.h"
#include "daemon/runtime/dispatch/scheduler.h"

struct weight {
    struct table_entry entry;
    struct memory *memory;

    /* Private to weights.c. */
    struct weights *weights;
    size_t references;
    enum { WEIGHT_EMPTY, WEIGHT_FILLING, WEIGHT_FULL } state;
    uint64_t bytes;
    struct receipt receipt;
    struct list idle;
    int64_t idle_since;
};

struct weight_counts {
    uint64_t held_bytes, idle_bytes, fills;
};

struct weights *weights_create(struct allocator *allocator, struct scheduler *scheduler,
                               const struct settings *settings, struct gpufuse_error *error);
void weights_free(struct weights *weights);
void weights_expire(struct weights *weights, int64_t time);
struct weight_counts weights_count(struct weights *weights);

/* Returns a reference. If `to_fill` comes back true the caller must write the memory and then call
 * weight_settle, while others who want this weight wait. */
struct weight *weight_acquire(struct weights *weights, struct account *account,
                              const struct key *key, uint64_t bytes, bool *to_fill,
                              struct gpufuse_error *error);
void weight_settle(struct weight *weight, bool filled);

/* The weight with these contents, which must not change during the call. */
struct weight *weight_upload(struct weights *weights, struct account *account, const void *data,
                             uint64_t bytes, struct gpufuse_error *error);

/* Accepts NULL. */
void weight_release(struct weight *weight);
