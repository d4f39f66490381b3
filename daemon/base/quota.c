#include "daemon/base/quota.h"

#include "daemon/base/allocate.h"

#include <inttypes.h>

static const struct {
    const char *name, *unit;
} resources[RESOURCE_COUNT] = {
    [RESOURCE_DEVICE_MEMORY] = {"device_memory", "bytes of device memory"},
    [RESOURCE_PINNED_MEMORY] = {"pinned_memory", "bytes of page-locked shared memory"},
    [RESOURCE_CONNECTIONS] = {"connections", "connections"},
    [RESOURCE_DESCRIPTORS] = {"descriptors", "descriptors of shared memory"},
    [RESOURCE_HANDLES] = {"handles", "handles"},
    [RESOURCE_JOBS] = {"queued_jobs", "queued jobs"},
    [RESOURCE_BUILDS] = {"pending_builds", "pending builds"},
};

struct quota *quota_create(struct quota *parent, const char *section,
                           const _Atomic uint64_t *limits, struct gpufuse_error *error) {
    struct quota *quota = allocate(1, sizeof *quota, error);
    if (!quota)
        return NULL;
    *quota =
        (struct quota){.references = 1, .parent = parent, .section = section, .limits = limits};
    if (parent)
        parent->references++;
    return quota;
}

void quota_release(struct quota *quota) {
    while (quota && --quota->references == 0) {
        struct quota *parent = quota->parent;
        free(quota);
        quota = parent;
    }
}

static bool quota_take(struct quota *quota, enum resource resource, uint64_t amount,
                       struct gpufuse_error *error) {
    uint64_t limit = quota->limits ? quota->limits[resource] : UNLIMITED;
    uint64_t used = quota->used[resource];
    do {
        if (amount > limit || used > limit - amount)
            return error_set(error, GPUFUSE_ERROR_LIMIT,
                             "this %s may have %" PRIu64 " %s (the limit %s); it has %" PRIu64
                             " and asks for %" PRIu64 " more",
                             quota->section, limit, resources[resource].unit,
                             resources[resource].name, used, amount);
    } while (!atomic_compare_exchange_weak(&quota->used[resource], &used, used + amount));
    return true;
}

bool quota_charge(struct quota *quota, enum resource resource, uint64_t amount,
                  struct receipt *receipt, struct gpufuse_error *error) {
    for (struct quota *level = quota; level; level = level->parent) {
        if (quota_take(level, resource, amount, error))
            continue;
        for (; quota != level; quota = quota->parent)
            quota->used[resource] -= amount;
        return false;
    }
    if (quota)
        quota->references++;
    *receipt = (struct receipt){.quota = quota, .resource = resource, .amount = amount};
    return true;
}

bool receipt_transfer(struct receipt *receipt, struct quota *sibling, struct gpufuse_error *error) {
    if (sibling == receipt->quota)
        return true;
    if (!quota_take(sibling, receipt->resource, receipt->amount, error))
        return false;
    sibling->references++;
    receipt->quota->used[receipt->resource] -= receipt->amount;
    quota_release(receipt->quota);
    receipt->quota = sibling;
    return true;
}

void receipt_refund(struct receipt *receipt) {
    for (struct quota *level = receipt->quota; level; level = level->parent)
        level->used[receipt->resource] -= receipt->amount;
    quota_release(receipt->quota);
    *receipt = (struct receipt){0};
}
