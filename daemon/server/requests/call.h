/* What a handler is given, and how it can answer later. Every request is answered
 * exactly once: by the session when the handler returns, unless the handler has put it off. */
#pragma once

#include "daemon/server/connections/handles.h"
#include "daemon/server/requests/services.h"

/* None of it lasts beyond the call. */
struct call {
    struct services *services;
    struct client *client;
    struct queue *queue;
    uint64_t id;
    const msgpack_object *fields; /* only ones that the request's type has */
    int descriptor;               /* closed afterwards, unless the handler takes it and leaves -1 */
    struct writer *reply;         /* an open map */
    bool is_put_off;
};

typedef bool handler(struct call *call, struct gpufuse_error *error);

/* Parses msgpack, within the configured nesting. For any thread. */
bool request_parse(const struct settings *settings, const void *data, size_t size,
                   msgpack_zone *zone, msgpack_object *value, struct gpufuse_error *error);

/* Whether a memfd came with the call, with all of `seals`, and if so its size. */
bool call_check_memfd(const struct call *call, int seals, uint64_t *size,
                      struct gpufuse_error *error);

/* The handle in the call's field "tensor", "workload" or "state". */
struct handle *call_handle_of(const struct call *call, enum handle_kind kind,
                              struct gpufuse_error *error);

/* The call is to be answered through `request`. */
void call_put_off(struct call *call, struct request *request);

/* A request that takes one detour. It is the first member of what its handler allocates. */
struct deferral {
    struct request request;
    struct services *services;
    const struct deferral_hooks *hooks;
    struct detour detour;
    struct receipt receipt;
    int descriptor;
    struct writer reply;
    struct gpufuse_error error;
};

/* Any may be NULL. */
struct deferral_hooks {
    bool (*work)(struct deferral *deferral, struct gpufuse_error *error);     /* on the pool */
    bool (*conclude)(struct deferral *deferral, struct gpufuse_error *error); /* after success */
    void (*dispose)(struct deferral *deferral);                               /* in any case */
};

/* Allocates `size` zeroed bytes, charges one of `resource`, and takes the call's descriptor. From
 * then on the request is put off, and must reach deferral_start or deferral_end. */
void *deferral_create(struct call *call, size_t size, const struct deferral_hooks *hooks,
                      enum resource resource, struct gpufuse_error *error);
void deferral_start(struct deferral *deferral, struct gate *gate);

/* Concludes, unless `error` has a code; answers; and frees. */
void deferral_end(struct deferral *deferral);
