/* The tensors that clients hold.
 *
 * A resident tensor is device memory. A shared one is a mapping of the client's memfd: a device
 * that works in the host's memory uses that as it is, and any other has it page-locked, and copied
 * through the connection's workspace by each job. */
#pragma once

#include "daemon/runtime/device/pin.h"
#include "daemon/runtime/models/engine.h"
#include "daemon/server/objects/storage.h"

struct client_tensor {
    size_t references;
    const struct engine *engine;
    struct view whole;
    uint64_t bytes;
    unsigned loose_axes; /* as in a binding */
    struct tensor_storage *storage;
    uint64_t storage_offset;

    struct memory *memory; /* NULL if it is empty, or jobs must copy it */
    uint64_t memory_offset;

    bool is_shared;
    char *host; /* the first element of a shared tensor that is not empty */
    void *mapping;
    void *heap; /* in its place, if the daemon made the tensor for itself */
    size_t mapping_bytes;
    struct pin pin;
    struct receipt pinned, descriptor;
    struct task freeing;

    uint64_t offers, fences; /* times it was offered, and how many of those have taken effect */
};

/* It has no memory until one of the next two, which block, gives it some. An empty one needs none.
 */
struct client_tensor *client_tensor_create(const struct engine *engine, const struct view *whole,
                                           struct gpufuse_error *error);
bool client_tensor_map(struct client_tensor *tensor, int descriptor, struct gpufuse_error *error);
bool client_tensor_allocate(struct client_tensor *tensor, struct quota *quota,
                            struct stream *chores, struct gpufuse_error *error);

/* A tensor for a job to write, with a storage of its own. One `on_host` counts as shared, though no
 * client has it, and is charged to `quota`. Any other is not cleared, and has no memory yet. */
struct client_tensor *client_tensor_make(const struct engine *engine, struct storages *storages,
                                         const struct view *whole, bool on_host,
                                         struct quota *quota, struct gpufuse_error *error);

/* Accepts NULL. */
void client_tensor_release(struct client_tensor *tensor);
