#include "daemon/server/requests/call.h"

#include "daemon/base/allocate.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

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

struct handle *call_handle_of(const struct call *call, enum handle_kind kind,
                              struct gpufuse_error *error) {
    return handle_read(call->client, call->fields, kind, error);
}

void call_put_off(struct call *call, struct request *request) {
    request_put_off(request, call->client, call->id);
    call->is_put_off = true;
}

void *deferral_create(struct call *call, size_t size, const struct deferral_hooks *hooks,
                      enum resource resource, struct gpufuse_error *error) {
    struct deferral *deferral = allocate(1, size, error);
    if (!deferral || !quota_charge(call->client->quota, resource, 1, &deferral->receipt, error)) {
        free(deferral);
        return NULL;
    }
    deferral->services = call->services;
    deferral->hooks = hooks;
    deferral->descriptor = call->descriptor;
    call->descriptor = -1;
    call->client->references++;
    call_put_off(call, &deferral->request);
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
