#include "daemon/server/connections/handles.h"

#include "daemon/base/allocate.h"
#include "daemon/server/objects/state.h"

#include <inttypes.h>
#include <string.h>

static const char *kind_name(enum handle_kind kind) {
    return kind == HANDLE_WORKLOAD ? "workload" : kind == HANDLE_STATE ? "state" : "tensor";
}

static struct key key_from(const void *bytes, size_t size) {
    struct key key = {0};
    memcpy(key.bytes, bytes, size);
    return key;
}

struct handle *handle_create(struct client *client, enum handle_kind kind, void *object,
                             struct writer *reply, struct gpufuse_error *error) {
    struct handle *handle = allocate(1, sizeof *handle, error);
    if (!handle || !quota_charge(client->quota, RESOURCE_HANDLES, 1, &handle->receipt, error)) {
        free(handle);
        return NULL;
    }
    uint64_t number = ++client->clients->last_handle;
    handle->entry.key = key_from(&number, sizeof number);
    handle->client = client;
    handle->kind = kind;
    handle->object = object;
    if (kind == HANDLE_WORKLOAD)
        ((struct workload *)object)->references++;
    else if (kind == HANDLE_STATE)
        ((struct client_state *)object)->references++;
    else
        ((struct client_tensor *)object)->references++;
    table_insert(&client->handles, &handle->entry);
    list_append(&client->handle_list, &handle->link);
    writer_unsigned(reply, kind_name(kind), number);
    return handle;
}

void handle_free(struct handle *handle) {
    struct client *client = handle->client;
    table_remove(handle->kind == HANDLE_OFFER ? &client->clients->tickets : &client->handles,
                 &handle->entry);
    list_remove(&handle->link);
    receipt_refund(&handle->receipt);
    if (handle->kind == HANDLE_WORKLOAD)
        workload_release(handle->object);
    else if (handle->kind == HANDLE_STATE)
        state_release(handle->object);
    else
        client_tensor_release(handle->object);
    free(handle);
}

void handles_clear(struct client *client) {
    LIST_EACH(link, &client->handle_list)
    handle_free(CONTAINER_OF(link, struct handle, link));
    table_free(&client->handles);
}

struct handle *handle_find(struct client *client, enum handle_kind kind, uint64_t number,
                           struct gpufuse_error *error) {
    struct key key = key_from(&number, sizeof number);
    struct table_entry *entry = table_find(&client->handles, &key);
    if (entry && CONTAINER_OF(entry, struct handle, entry)->kind == kind)
        return CONTAINER_OF(entry, struct handle, entry);
    error_set(error, GPUFUSE_ERROR_STALE, "this connection holds no %s with the handle %" PRIu64,
              kind_name(kind), number);
    return NULL;
}

struct handle *handle_read(struct client *client, const msgpack_object *fields,
                           enum handle_kind kind, struct gpufuse_error *error) {
    uint64_t number;
    if (!message_unsigned(fields, kind_name(kind), FIELD_REQUIRED, &number, error))
        return NULL;
    return handle_find(client, kind, number, error);
}

void handle_offer(struct handle *handle, unsigned char ticket[TICKET_BYTES]) {
    randombytes_buf(ticket, TICKET_BYTES);
    table_remove(&handle->client->handles, &handle->entry);
    handle->kind = HANDLE_OFFER;
    handle->entry.key = key_from(ticket, TICKET_BYTES);
    table_insert(&handle->client->clients->tickets, &handle->entry);
}

struct handle *offer_find(const struct client *client, msgpack_object_bin ticket,
                          struct gpufuse_error *error) {
    if (ticket.size != TICKET_BYTES) {
        error_set(error, GPUFUSE_ERROR_INVALID, "a ticket has %d bytes", TICKET_BYTES);
        return NULL;
    }
    struct key key = key_from(ticket.ptr, TICKET_BYTES);
    struct table_entry *entry = table_find(&client->clients->tickets, &key);
    struct handle *offer = entry ? CONTAINER_OF(entry, struct handle, entry) : NULL;
    if (offer && offer->client->user == client->user)
        return offer;
    error_set(error, GPUFUSE_ERROR_NOT_FOUND,
              "no tensor is on offer to this user with that ticket: it may have been accepted, or "
              "its connection may have ended");
    return NULL;
}
