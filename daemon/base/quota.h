/* Quotas form a tree: the daemon's, below it each user's, below that each connection's. Whatever
 * uses a limited resource holds a receipt for it, and refunds the receipt when it is freed. A
 * receipt keeps its quota alive, so it may outlast the connection and be refunded on any thread. */
#pragma once

#include "daemon/base/settings.h"

#include <gpufuse/types.h>
#include <stdbool.h>

struct quota {
    atomic_size_t references;
    struct quota *parent;
    const char *section;            /* of the configuration file: "user" or "connection" */
    const _Atomic uint64_t *limits; /* by resource; NULL: it only counts */
    _Atomic uint64_t used[RESOURCE_COUNT];
};

/* All zeros is a receipt for nothing. */
struct receipt {
    struct quota *quota;
    enum resource resource;
    uint64_t amount;
};

struct quota *quota_create(struct quota *parent, const char *section,
                           const _Atomic uint64_t *limits, struct gpufuse_error *error);
void quota_release(struct quota *quota);

/* Charges `quota` and those above it, or none of them. A NULL quota charges no one. */
bool quota_charge(struct quota *quota, enum resource resource, uint64_t amount,
                  struct receipt *receipt, struct gpufuse_error *error);

/* Has `sibling` pay from now on. The quotas above the two are the same, and see no change. */
bool receipt_transfer(struct receipt *receipt, struct quota *sibling, struct gpufuse_error *error);

/* Leaves a receipt for nothing. */
void receipt_refund(struct receipt *receipt);
