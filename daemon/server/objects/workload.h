/* A workload is a model that clients hold, with its plans. It is named by its user and its
 * contents, so a user's processes that load the same one share its graph, weights and plans. */
#pragma once

#include "daemon/server/requests/call.h"

struct workload {
    struct table_entry entry;
    size_t references;
    struct server *server;
    struct model *model;
    struct list plans;
    bool has_shape_inputs;
};

/* Accepts NULL. */
void workload_release(struct workload *workload);

/* Gives the client a handle, and writes the reply to `load` or `open`. */
bool workload_hand_out(struct workload *workload, struct client *client, struct writer *reply,
                       struct gpufuse_error *error);

/* The daemon's own workload that copies a view, whatever its strides. The server keeps it. */
struct workload *copier_find(struct server *server, enum gpufuse_dtype dtype, int rank,
                             struct gpufuse_error *error);
void copiers_free(struct server *server);

handler handle_load, handle_workload_release;
