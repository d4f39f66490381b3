/* A connection's handles. A number means nothing on any other connection, and is never used twice.
 */
#pragma once

#include "daemon/server/connections/client.h"
#include "proto/message.h"

enum handle_kind { HANDLE_TENSOR, HANDLE_WORKLOAD, HANDLE_STATE, HANDLE_OFFER };

struct handle {
    struct table_entry entry; /* in the client's table; an offer, in `tickets` by its ticket */
    struct list link;
    struct client *client;
    enum handle_kind kind;
    struct receipt receipt;
    void *object; /* a reference to a tensor, a workload or a state */
};

/* Takes a reference of its own, and writes the number to `reply` under its kind's name. */
struct handle *handle_create(struct client *client, enum handle_kind kind, void *object,
                             struct writer *reply, struct gpufuse_error *error);
void handle_free(struct handle *handle);
void handles_clear(struct client *client);

struct handle *handle_find(struct client *client, enum handle_kind kind, uint64_t number,
                           struct gpufuse_error *error);

/* The one in the field "tensor", "workload" or "state". */
struct handle *handle_read(struct client *client, const msgpack_object *fields,
                           enum handle_kind kind, struct gpufuse_error *error);

#define TICKET_BYTES 16

/* Turns a tensor's handle into an offer, and makes up its ticket. */
void handle_offer(struct handle *handle, unsigned char ticket[TICKET_BYTES]);
struct handle *offer_find(const struct client *client, msgpack_object_bin ticket,
                          struct gpufuse_error *error);
