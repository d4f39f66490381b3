#include "daemon/server/requests/session.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"
#include "daemon/server/requests/inquiries.h"
#include "daemon/server/requests/jobs.h"
#include "daemon/server/requests/publishing.h"
#include "daemon/server/requests/reports.h"
#include "daemon/server/requests/states.h"
#include "daemon/server/requests/tensors.h"
#include "daemon/server/requests/upkeep.h"
#include "daemon/server/requests/workloads.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

struct session {
    struct services *services;
    struct client client;
    struct queue queue;
};

static handler handle_hello, handle_rings;

#define TYPE(name, ...)                                                                            \
    {                                                                                              \
#name, handle_##name, {                                                                    \
            "type", "id", __VA_ARGS__                                                              \
        }                                                                                          \
    }

static const struct request_type {
    const char *name;
    handler *handle;
    const char *fields[10];
} request_types[] = {
    TYPE(submit, "workload", "inputs", "outputs", "deadline_ms", "seed", "state"),
    TYPE(copy, "source", "destination"),
    TYPE(fill, "destination", "value"),
    TYPE(sync, NULL),
    TYPE(cancel, "job"),
    TYPE(hello, "version", "label", "priority"),
    TYPE(rings, NULL),
    TYPE(tensor_share, "dtype", "shape", "offset"),
    TYPE(tensor_create, "dtype", "shape"),
    TYPE(tensor_release, "tensor"),
    TYPE(tensor_offer, "tensor"),
    TYPE(tensor_accept, "ticket"),
    TYPE(state_create, "workload", "pairs", "capacity"),
    TYPE(state_copy, "state"),
    TYPE(state_read, "state", "input"),
    TYPE(state_set, "state", "input", "source"),
    TYPE(state_cut, "state", "dimension", "length"),
    TYPE(state_release, "state"),
    TYPE(load, "workload", "constants"),
    TYPE(open, "name"),
    TYPE(publish, "workload", "name", "ranges"),
    TYPE(unpublish, "name"),
    TYPE(workload_release, "workload"),
    TYPE(shapes, "workload", "inputs"),
    TYPE(explain, "workload", "dimensions", "inputs", "source", "passes", "times", "with_state"),
    TYPE(tune, "workload", "dimensions", "inputs", "level"),
    TYPE(status, NULL),
    TYPE(trace, "duration_ms"),
    TYPE(cache_list, NULL),
    TYPE(cache_show, "key"),
    TYPE(cache_verify, NULL),
    TYPE(cache_prune, "max_bytes", "unused_s"),
    TYPE(cache_export, NULL),
    TYPE(cache_import, NULL),
};

#define TYPE_COUNT (sizeof request_types / sizeof *request_types)

static bool handle_hello(struct call *call, struct gpufuse_error *error) {
    struct client *client = call->client;
    uint64_t version;
    char priority[32] = "normal";
    if (client->greeted)
        return error_set(error, GPUFUSE_ERROR_INVALID, "hello was said already");
    if (!message_unsigned(call->fields, "version", FIELD_REQUIRED, &version, error) ||
        !message_text(call->fields, "label", FIELD_OPTIONAL, client->label, sizeof client->label,
                      error) ||
        !message_text(call->fields, "priority", FIELD_OPTIONAL, priority, sizeof priority, error))
        return false;
    if (version == 0)
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED, "the protocol's versions start at 1");
    for (enum priority each = PRIORITY_LOW; each < PRIORITY_COUNT; each++) {
        if (strcmp(priority, priority_name(each)) == 0) {
            client->stream.priority = each;
            client->greeted = true;
        }
    }
    if (!client->greeted)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the priority must be low, normal or high, not \"%s\"", priority);
    writer_unsigned(call->reply, "version", PROTOCOL_VERSION);
    writer_text(call->reply, "release", GPUFUSE_VERSION);
    writer_unsigned(call->reply, "max_message_bytes", call->services->settings->message_size);
    writer_array(call->reply, "capabilities");
    for (size_t i = 0; i < TYPE_COUNT; i++)
        writer_text(call->reply, NULL, request_types[i].name);
    return true;
}

static bool handle_rings(struct call *call, struct gpufuse_error *error) {
    struct client *client = call->client;
    uint64_t size;
    if (client->channel.rings)
        return error_set(error, GPUFUSE_ERROR_INVALID, "the connection has rings already");
    if (!list_is_empty(&client->requests) || channel_unsent_bytes(&client->channel) > 0)
        return error_set(error, GPUFUSE_ERROR_INVALID, "rings must wait for all earlier replies");
    if (!call_check_memfd(call, F_SEAL_SHRINK, &size, error))
        return false;
    if (size != sizeof(struct rings))
        return error_set(error, GPUFUSE_ERROR_INVALID, "the memfd of rings must have %zu bytes",
                         sizeof(struct rings));
    struct rings *rings = rings_map(call->descriptor, error);
    if (!rings)
        return false;
    int64_t spin = scheduler_spin_time(call->services->runtime->engine.scheduler);
    writer_unsigned(call->reply, "spin_us", (uint64_t)(spin / MICROSECOND));
    client_use_rings(client, rings, call->reply);
    call->is_put_off = true; /* that was its answer */
    return true;
}

static bool call_handle(struct call *call, struct gpufuse_error *error) {
    char name[64];
    if (!message_text(call->fields, "type", FIELD_REQUIRED, name, sizeof name, error))
        return false;
    const struct request_type *type = request_types;
    while (type < request_types + TYPE_COUNT && strcmp(type->name, name) != 0)
        type++;
    if (type == request_types + TYPE_COUNT)
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED, "unknown request type \"%s\"", name);
    if (!call->client->greeted && type->handle != handle_hello)
        return error_set(error, GPUFUSE_ERROR_INVALID, "the first request must be hello");
    if (call->services->stopping && type->handle != handle_cancel)
        return error_set(error, GPUFUSE_ERROR_CANCELLED, "the daemon is stopping");
    if (!message_check(call->fields, type->fields, error))
        return error_prefix(error, "%s", name);
    return type->handle(call, error);
}

void session_dispatch(struct client *client, const struct frame *frame) {
    struct session *session = CONTAINER_OF(client, struct session, client);
    struct services *services = session->services;
    struct gpufuse_error error;
    msgpack_object fields = {.type = MSGPACK_OBJECT_NIL};
    struct call call = {.services = services,
                        .client = client,
                        .queue = &session->queue,
                        .fields = &fields,
                        .descriptor = frame->descriptor};
    bool done = request_parse(services->settings, frame->body, frame->size, &services->zone,
                              &fields, &error) &&
                message_unsigned(&fields, "id", FIELD_REQUIRED, &call.id, &error) &&
                (call.id > 0 ||
                 error_set(&error, GPUFUSE_ERROR_INVALID, "a request's id must be positive"));
    if (done) {
        call.reply = reply_start(&client->clients->reply, call.id);
        done = call_handle(&call, &error);
    } else if (error.code == GPUFUSE_ERROR_LIMIT) {
        message_unsigned(&fields, "id", FIELD_OPTIONAL, &call.id, NULL);
    }
    if (!done)
        client_send_error(client, call.id, &error);
    else if (!call.is_put_off)
        client_send(client, call.reply);
    if (call.descriptor >= 0)
        close(call.descriptor);
    msgpack_zone_clear(&services->zone);
}

void session_attend(struct client *client) {
    struct session *session = CONTAINER_OF(client, struct session, client);
    queue_advance(&session->queue);
    if (!client->closed) {
        client_flush(client);
        if (session->services->stopping && list_is_empty(&client->requests))
            client_close(client);
        return;
    }
    client_drop_notices(client);
    traces_end(&session->services->traces, client);
    handles_clear(client);
    if (client->references > 0)
        return;
    queue_close(&session->queue);
    client_dispose(client);
    free(session);
}

void session_accept(struct services *services, int socket, bool is_surplus) {
    struct gpufuse_error error;
    if (is_surplus)
        error_set(&error, GPUFUSE_ERROR_LIMIT,
                  "the daemon has no descriptor left for a connection");
    struct session *session = is_surplus ? NULL : allocate(1, sizeof *session, &error);
    if (!session ||
        !client_open(&session->client, &services->clients, &services->users, socket, &error)) {
        clients_refuse(&services->clients, socket, &error);
        free(session);
        return;
    }
    session->services = services;
    queue_open(&session->queue, &services->queues, &session->client);
}
