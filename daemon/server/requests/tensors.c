#include "daemon/server/requests/tensors.h"

#include "daemon/server/connections/handles.h"
#include "daemon/server/objects/tensor.h"
#include "proto/error.h"

#include <fcntl.h>
#include <sys/stat.h>

static struct client_tensor *client_tensor_describe(const struct call *call,
                                                    struct gpufuse_error *error) {
    struct view whole = {0};
    if (!message_dtype(call->fields, "dtype", FIELD_REQUIRED, &whole.dtype, error) ||
        !message_shape(call->fields, "shape", FIELD_REQUIRED, &whole.shape, error))
        return NULL;
    return client_tensor_create(&call->services->runtime->engine, &whole, error);
}

struct making {
    struct deferral deferral;
    struct client_tensor *tensor;
};

static bool making_work(struct deferral *deferral, struct gpufuse_error *error) {
    struct client_tensor *tensor = ((struct making *)deferral)->tensor;
    struct client *client = deferral->request.client;
    if (tensor->bytes == 0)
        return true;
    if (tensor->is_shared)
        return client_tensor_map(tensor, deferral->descriptor, error);
    return client_tensor_allocate(tensor, client->quota, &client->user->account.chores, error);
}

static bool making_conclude(struct deferral *deferral, struct gpufuse_error *error) {
    return handle_create(deferral->request.client, HANDLE_TENSOR,
                         ((struct making *)deferral)->tensor, &deferral->reply, error);
}

static void making_dispose(struct deferral *deferral) {
    client_tensor_release(((struct making *)deferral)->tensor);
}

/* Takes the tensor. */
static bool making_start(struct call *call, struct client_tensor *tensor,
                         struct gpufuse_error *error) {
    static const struct deferral_hooks hooks = {
        .work = making_work, .conclude = making_conclude, .dispose = making_dispose};
    struct making *making = deferral_create(call, sizeof *making, &hooks, RESOURCE_HANDLES, error);
    if (!making) {
        client_tensor_release(tensor);
        return false;
    }
    making->tensor = tensor;
    deferral_start(&making->deferral, &call->client->user->errands);
    return true;
}

bool handle_tensor_create(struct call *call, struct gpufuse_error *error) {
    struct client_tensor *tensor = client_tensor_describe(call, error);
    if (tensor && (tensor->storage = storage_acquire(&call->client->user->storages, NULL, error)))
        return making_start(call, tensor, error);
    client_tensor_release(tensor);
    return false;
}

static bool client_tensor_locate(struct client_tensor *tensor, const struct call *call,
                                 struct gpufuse_error *error) {
    struct quota *quota = call->client->quota;
    struct view view = tensor->whole;
    struct extent extent;
    struct stat status;
    uint64_t size;
    if (!message_unsigned(call->fields, "offset", FIELD_OPTIONAL, &view.offset, error) ||
        !call_check_memfd(call, F_SEAL_SHRINK, &size, error))
        return false;
    if (!view_check(&view, size, &extent, error))
        return error_prefix(error, "the tensor does not fit its memfd");
    if (fstat(call->descriptor, &status) != 0)
        return error_from_errno(error, "cannot examine the memfd");
    tensor->is_shared = true;
    tensor->storage_offset = view.offset;
    return (tensor->storage = storage_acquire(&call->client->user->storages, &status, error)) &&
           quota_charge(quota, RESOURCE_DESCRIPTORS, 1, &tensor->descriptor, error) &&
           quota_charge(quota, RESOURCE_PINNED_MEMORY, tensor->bytes, &tensor->pinned, error);
}

bool handle_tensor_share(struct call *call, struct gpufuse_error *error) {
    struct client_tensor *tensor = client_tensor_describe(call, error);
    if (tensor && client_tensor_locate(tensor, call, error))
        return making_start(call, tensor, error);
    client_tensor_release(tensor);
    return false;
}

bool handle_tensor_release(struct call *call, struct gpufuse_error *error) {
    struct handle *handle = call_handle_of(call, HANDLE_TENSOR, error);
    if (handle)
        handle_free(handle);
    return handle != NULL;
}

bool handle_tensor_accept(struct call *call, struct gpufuse_error *error) {
    msgpack_object_bin ticket;
    if (!message_binary(call->fields, "ticket", FIELD_REQUIRED, &ticket, error))
        return false;
    struct handle *offer = offer_find(call->client, ticket, error);
    if (!offer)
        return false;
    struct client_tensor *tensor = offer->object;
    struct handle *handle = handle_create(call->client, HANDLE_TENSOR, tensor, call->reply, error);
    if (!handle)
        return false;
    bool moved =
        !tensor->memory || receipt_transfer(&tensor->memory->receipt, call->client->quota, error);
    handle_free(moved ? offer : handle);
    writer_dtype(call->reply, "dtype", tensor->whole.dtype);
    writer_shape(call->reply, "shape", &tensor->whole.shape, NULL);
    return moved;
}
