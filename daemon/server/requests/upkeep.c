#include "daemon/server/requests/upkeep.h"

#include "daemon/cache/cache.h"
#include "proto/error.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

enum action { ACTION_LIST, ACTION_SHOW, ACTION_VERIFY, ACTION_PRUNE, ACTION_EXPORT, ACTION_IMPORT };

struct upkeep_order {
    enum action action;
    char key[KEY_TEXT_SIZE];
    uint64_t max_bytes, unused_seconds, bundle_bytes;
};

struct upkeep {
    struct deferral deferral;
    struct upkeep_order order;
};

static bool upkeep_export(struct cache *cache, struct deferral *deferral,
                          struct gpufuse_error *error) {
    struct writer bundle = {0};
    bool written = cache_export(cache, &bundle, &deferral->reply, error);
    for (size_t at = 0; written && at < bundle.bytes.size;) {
        ssize_t size =
            pwrite(deferral->descriptor, bundle.bytes.data + at, bundle.bytes.size - at, (off_t)at);
        written = size > 0 || error_from_errno(error, "cannot write the bundle");
        at += (size_t)size;
    }
    writer_free(&bundle);
    return written;
}

static bool upkeep_import(struct cache *cache, struct deferral *deferral, size_t size,
                          struct gpufuse_error *error) {
    if (size == 0)
        return error_set(error, GPUFUSE_ERROR_INVALID, "the bundle is empty");
    void *bundle = mmap(NULL, size, PROT_READ, MAP_PRIVATE, deferral->descriptor, 0);
    if (bundle == MAP_FAILED)
        return error_from_errno(error, "cannot map the bundle");
    bool imported = cache_import(cache, bundle, size, &deferral->reply, error);
    munmap(bundle, size);
    return imported;
}

static bool upkeep_work(struct deferral *deferral, struct gpufuse_error *error) {
    const struct upkeep_order *order = &((struct upkeep *)deferral)->order;
    struct cache *cache = deferral->services->runtime->engine.cache;
    switch (order->action) {
    case ACTION_LIST:
        return cache_list(cache, &deferral->reply, error);
    case ACTION_SHOW:
        return cache_show(cache, order->key, &deferral->reply, error);
    case ACTION_VERIFY:
        return cache_verify(cache, &deferral->reply, error);
    case ACTION_PRUNE:
        return cache_prune(cache, order->max_bytes, order->unused_seconds, &deferral->reply, error);
    case ACTION_EXPORT:
        return upkeep_export(cache, deferral, error);
    default:
        return upkeep_import(cache, deferral, order->bundle_bytes, error);
    }
}

static bool upkeep_start(struct call *call, struct upkeep_order order,
                         struct gpufuse_error *error) {
    static const struct deferral_hooks hooks = {.work = upkeep_work};
    struct upkeep *upkeep = deferral_create(call, sizeof *upkeep, &hooks, RESOURCE_BUILDS, error);
    if (!upkeep)
        return false;
    upkeep->order = order;
    deferral_start(&upkeep->deferral, &call->client->user->upkeep);
    return true;
}

static bool call_check_operator(const struct call *call, const char *verb,
                                struct gpufuse_error *error) {
    return call->client->user->is_operator ||
           error_set(error, GPUFUSE_ERROR_DENIED,
                     "only the daemon's own user and root may %s the cache", verb);
}

bool handle_cache_list(struct call *call, struct gpufuse_error *error) {
    return upkeep_start(call, (struct upkeep_order){.action = ACTION_LIST}, error);
}

bool handle_cache_show(struct call *call, struct gpufuse_error *error) {
    struct upkeep_order order = {.action = ACTION_SHOW};
    return message_text(call->fields, "key", FIELD_REQUIRED, order.key, sizeof order.key, error) &&
           upkeep_start(call, order, error);
}

bool handle_cache_verify(struct call *call, struct gpufuse_error *error) {
    return upkeep_start(call, (struct upkeep_order){.action = ACTION_VERIFY}, error);
}

bool handle_cache_prune(struct call *call, struct gpufuse_error *error) {
    struct upkeep_order order = {.action = ACTION_PRUNE,
                                 .max_bytes = call->services->settings->cache_size,
                                 .unused_seconds = UNLIMITED};
    return call_check_operator(call, "prune", error) &&
           message_unsigned(call->fields, "max_bytes", FIELD_OPTIONAL, &order.max_bytes, error) &&
           message_unsigned(call->fields, "unused_s", FIELD_OPTIONAL, &order.unused_seconds,
                            error) &&
           upkeep_start(call, order, error);
}

bool handle_cache_export(struct call *call, struct gpufuse_error *error) {
    struct upkeep_order order = {.action = ACTION_EXPORT};
    return call_check_memfd(call, 0, &order.bundle_bytes, error) &&
           (order.bundle_bytes == 0 ||
            error_set(error, GPUFUSE_ERROR_INVALID, "the memfd must be empty")) &&
           upkeep_start(call, order, error);
}

bool handle_cache_import(struct call *call, struct gpufuse_error *error) {
    struct upkeep_order order = {.action = ACTION_IMPORT};
    int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE;
    return call_check_operator(call, "import into", error) &&
           call_check_memfd(call, seals, &order.bundle_bytes, error) &&
           upkeep_start(call, order, error);
}
