#include "daemon/server/requests/call.h"

#include "daemon/base/allocate.h"
#include "daemon/server/objects/tensor.h"
#include "daemon/server/requests/inquiries.h"
#include "daemon/server/requests/jobs.h"
#include "daemon/server/requests/publishing.h"
#include "daemon/server/requests/reports.h"
#include "daemon/server/requests/upkeep.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

static handler handle_hello;

#define TYPE(name, ...)                                                                            \
    {                                                                                              \
#name, handle_##name, {                                                                    \
            "type", "id", __VA_ARGS__                                                              \
        }                                                                                          \
    }

static const struct request_type {
    const char *name;
    handler *handle;
    const char *fields[8];
} request_types[] = {
    TYPE(submit, "workload", "inputs", "outputs", "deadline_ms"),
    TYPE(copy, "source", "destination"),
    TYPE(fill, "destination", "value"),
    TYPE(sync, NULL),
    TYPE(cancel, "job"),
    TYPE(hello, "version", "label", "priority"),
    TYPE(tensor_share, "dtype", "shape", "offset"),
    TYPE(tensor_create, "dtype", "shape"),
    TYPE(tensor_release, "tensor"),
    TYPE(tensor_offer, "tensor"),
    TYPE(tensor_accept, "ticket"),
    TYPE(load, "workload", "constants"),
    TYPE(open, "name"),
    TYPE(publish, "workload", "name"),
    TYPE(unpublish, "name"),
    TYPE(workload_release, "workload"),
    TYPE(shapes, "workload", "inputs"),
    TYPE(explain, "workload", "dimensions", "inputs", "source", "passes"),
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
    writer_unsigned(call->reply, "max_message_bytes", client->server->settings.message_size);
    writer_array(call->reply, "capabilities");
    for (size_t i = 0; i < TYPE_COUNT; i++)
        writer_text(call->reply, NULL, request_types[i].name);
    return true;
}

static bool nests_within(const msgpack_object *value, uint64_t depth) {
    bool is_map = value->type == MSGPACK_OBJECT_MAP;
    if (!is_map && value->type != MSGPACK_OBJECT_ARRAY)
        return true;
    bool within = depth > 0;
    for (size_t i = 0; within && i < (is_map ? value->via.map.size : value->via.array.size); i++)
        within =
            nests_within(is_map ? &value->via.map.ptr[i].val : &value->via.array.ptr[i], depth - 1);
    return within;
}

bool request_parse(const struct settings *settings, const void *data, size_t size,
                   msgpack_zone *zone, msgpack_object *value, struct gpufuse_error *error) {
    uint64_t nesting = settings->nesting;
    return message_parse(data, size, zone, value, error) &&
           (nests_within(value, nesting) ||
            error_set(error, GPUFUSE_ERROR_LIMIT,
                      "the message is nested more than %" PRIu64 " deep (the limit nesting)",
                      nesting));
}

struct writer *reply_start(struct writer *writer, uint64_t id) {
    writer_reset(writer);
    writer_map(writer, NULL);
    writer_unsigned(writer, "id", id);
    return writer;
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
    if (call->client->server->stopping && type->handle != handle_cancel)
        return error_set(error, GPUFUSE_ERROR_CANCELLED, "the daemon is stopping");
    if (!message_check(call->fields, type->fields, error))
        return error_prefix(error, "%s", name);
    return type->handle(call, error);
}

void request_dispatch(struct client *client, const struct frame *frame) {
    struct server *server = client->server;
    struct gpufuse_error error;
    msgpack_object fields = {.type = MSGPACK_OBJECT_NIL};
    struct call call = {client, .fields = &fields, .descriptor = frame->descriptor};
    bool done = request_parse(&server->settings, frame->body, frame->size, &server->zone, &fields,
                              &error) &&
                message_unsigned(&fields, "id", FIELD_REQUIRED, &call.id, &error) &&
                (call.id > 0 ||
                 error_set(&error, GPUFUSE_ERROR_INVALID, "a request's id must be positive"));
    if (done) {
        call.reply = reply_start(&server->reply, call.id);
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
    msgpack_zone_clear(&server->zone);
}

/* A file that can shrink, or whose huge pages can run out, would kill us with SIGBUS. */
bool call_check_memfd(const struct call *call, int seals, uint64_t *size,
                      struct gpufuse_error *error) {
    struct statfs system;
    struct stat status;
    if (call->descriptor < 0)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "no descriptor came with the request, or the daemon had no room for it");
    int found = fcntl(call->descriptor, F_GET_SEALS);
    if (found < 0 || fstatfs(call->descriptor, &system) != 0 || system.f_type != TMPFS_MAGIC ||
        fstat(call->descriptor, &status) != 0)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the descriptor must be a memfd, without huge pages");
    if ((found & seals) != seals)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the memfd must be sealed with F_SEAL_SHRINK%s",
                         seals & F_SEAL_WRITE ? ", F_SEAL_GROW and F_SEAL_WRITE" : "");
    *size = (uint64_t)status.st_size;
    return true;
}

void request_put_off(struct request *request, struct call *call) {
    *request = (struct request){.client = call->client, .id = call->id};
    list_append(&call->client->requests, &request->link);
    call->is_put_off = true;
}

bool request_is_answered(const struct request *request) {
    return list_is_empty(&request->link);
}

void request_answer(struct request *request, struct writer *reply,
                    const struct gpufuse_error *error) {
    struct client *client = request->client;
    list_remove(&request->link);
    if (error->code != GPUFUSE_OK)
        client_send_error(client, request->id, error);
    else
        client_send(client, reply ? reply : reply_start(&client->server->reply, request->id));
}

void *deferral_create(struct call *call, size_t size, const struct deferral_hooks *hooks,
                      enum resource resource, struct gpufuse_error *error) {
    struct deferral *deferral = allocate(1, size, error);
    if (!deferral || !quota_charge(call->client->quota, resource, 1, &deferral->receipt, error)) {
        free(deferral);
        return NULL;
    }
    deferral->hooks = hooks;
    deferral->descriptor = call->descriptor;
    call->descriptor = -1;
    call->client->references++;
    request_put_off(&deferral->request, call);
    reply_start(&deferral->reply, call->id);
    return deferral;
}

void deferral_end(struct deferral *deferral) {
    struct client *client = deferral->request.client;
    struct gpufuse_error *error = &deferral->error;
    receipt_refund(&deferral->receipt);
    if (error->code == GPUFUSE_OK && deferral->hooks->conclude)
        deferral->hooks->conclude(deferral, error);
    if (error->code == GPUFUSE_OK)
        writer_finish(&deferral->reply, error);
    request_answer(&deferral->request, &deferral->reply, error);
    if (deferral->hooks->dispose)
        deferral->hooks->dispose(deferral);
    if (deferral->descriptor >= 0)
        close(deferral->descriptor);
    writer_free(&deferral->reply);
    free(deferral);
    client->references--;
}

static void deferral_work(struct detour *detour) {
    struct deferral *deferral = CONTAINER_OF(detour, struct deferral, detour);
    if (deferral->request.client->closed)
        error_set(&deferral->error, GPUFUSE_ERROR_CANCELLED, "the client has gone");
    else if (deferral->hooks->work(deferral, &deferral->error))
        deferral->error.code = GPUFUSE_OK;
}

static void deferral_resume(struct detour *detour) {
    deferral_end(CONTAINER_OF(detour, struct deferral, detour));
}

void deferral_start(struct deferral *deferral, struct gate *gate) {
    detour_start(&deferral->detour, gate, deferral_work, deferral_resume);
}
