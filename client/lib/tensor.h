/* A tensor handle is a view of a backing, which is what the daemon knows as a tensor. */
#pragma once

#include "client/lib/request.h"
#include "proto/view.h"

struct backing {
    atomic_size_t references; /* one for each view */
    struct gpufuse_connection *connection;
    struct remote handle; /* guarded by the connection's `send_lock` */
    enum gpufuse_dtype dtype;
    struct gpufuse_shape shape;
    uint64_t bytes;

    /* Shared tensors only. The memfd stays open so that a new daemon can be given it. */
    LIST_ENTRY(backing) link;
    int memfd;
    uint64_t file_offset;
    char *data;
};

struct gpufuse_tensor {
    struct backing *backing;
    struct view view;
    bool whole; /* made with its backing, not by gpufuse_tensor_view */
};

/* Writes a binding into the request that `connection` has begun. */
bool tensor_bind(const struct gpufuse_tensor *tensor, struct gpufuse_connection *connection,
                 const char *key, struct gpufuse_error *error);

bool part_bind(const struct gpufuse_part *part, struct gpufuse_connection *connection,
               struct gpufuse_error *error);

/* Shares every shared tensor with a new daemon. With `send_lock` held. */
bool backing_share_all(struct gpufuse_connection *connection, struct gpufuse_error *error);
