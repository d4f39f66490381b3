#include "daemon/server/objects/tensor.h"

#include "daemon/base/allocate.h"
#include "daemon/runtime/dispatch/scheduler.h"
#include "daemon/server/connections/handles.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static void client_tensor_free(struct task *task) {
    struct client_tensor *tensor = CONTAINER_OF(task, struct client_tensor, freeing);
    memory_release(tensor->memory);
    pin_free(tensor->runtime->pinning, &tensor->pin);
    if (tensor->mapping)
        munmap(tensor->mapping, tensor->mapping_bytes);
    free(tensor);
}

void client_tensor_release(struct client_tensor *tensor) {
    if (!tensor || --tensor->references > 0)
        return;
    receipt_refund(&tensor->pinned);
    receipt_refund(&tensor->descriptor);
    if (tensor->mapping)
        workers_post(tensor->runtime->engine.errands, &tensor->freeing, client_tensor_free);
    else
        client_tensor_free(&tensor->freeing);
}

static struct client_tensor *client_tensor_describe(const struct call *call,
                                                    struct gpufuse_error *error) {
    struct client_tensor *tensor = allocate(1, sizeof *tensor, error);
    if (!tensor)
        return NULL;
    struct view *whole = &tensor->whole;
    tensor->references = 1;
    tensor->runtime = &call->client->server->runtime;
    tensor->storage.inode = (uintptr_t)tensor;
    if (message_dtype(call->fields, "dtype", FIELD_REQUIRED, &whole->dtype, error) &&
        message_shape(call->fields, "shape", FIELD_REQUIRED, &whole->shape, error) &&
        view_dense_bytes(whole->dtype, &whole->shape, &tensor->bytes, error))
        return tensor;
    free(tensor);
    return NULL;
}

struct making {
    struct deferral deferral;
    struct client_tensor *tensor;
};

static bool making_map(struct making *making, struct gpufuse_error *error) {
    struct client_tensor *tensor = making->tensor;
    struct runtime *runtime = tensor->runtime;
    uint64_t lead = tensor->storage_offset % (uint64_t)getpagesize();
    size_t bytes = tensor->mapping_bytes = lead + tensor->bytes;
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED,
                         making->deferral.descriptor, (off_t)(tensor->storage_offset - lead));
    if (mapping == MAP_FAILED)
        return error_from_errno(error, "cannot map the memfd for reading and writing");
    madvise(mapping, bytes, MADV_DONTDUMP);
    tensor->mapping = mapping;
    tensor->host = (char *)mapping + lead;
    tensor->memory_offset = lead;
    if (runtime->device.shares_memory && bytes <= runtime->device.target.max_buffer_bytes)
        return (tensor->memory = memory_wrap(runtime->engine.allocator, mapping, bytes, error)) !=
               NULL;
    if (!device_uses_host_cores(&runtime->device)) /* failing that, it is slower */
        pin_create(&runtime->device, runtime->pinning, mapping, bytes, &tensor->pin, NULL);
    return true;
}

static bool making_allocate(struct making *making, struct gpufuse_error *error) {
    struct client_tensor *tensor = making->tensor;
    struct client *client = making->deferral.request.client;
    tensor->memory =
        memory_allocate(tensor->runtime->engine.allocator, client->quota, tensor->bytes, error);
    if (!tensor->memory)
        return false;
    struct transfer clear = {TRANSFER_CLEAR, tensor->memory, .bytes = tensor->memory->bytes};
    return scheduler_transfer(tensor->runtime->engine.scheduler, &client->user->account.chores,
                              &clear, error);
}

static bool making_work(struct deferral *deferral, struct gpufuse_error *error) {
    struct making *making = (struct making *)deferral;
    if (making->tensor->bytes == 0)
        return true;
    return making->tensor->is_shared ? making_map(making, error) : making_allocate(making, error);
}

static bool making_conclude(struct deferral *deferral, struct gpufuse_error *error) {
    return handle_create(deferral->request.client, HANDLE_TENSOR,
                         ((struct making *)deferral)->tensor, &deferral->reply, error);
}

static void making_dispose(struct deferral *deferral) {
    client_tensor_release(((struct making *)deferral)->tensor);
}

/* Takes the tensor, which may be the NULL of a failure. */
static bool making_start(struct call *call, struct client_tensor *tensor,
                         struct gpufuse_error *error) {
    static const struct deferral_hooks hooks = {making_work, making_conclude, making_dispose};
    struct making *making =
        tensor ? deferral_create(call, sizeof *making, &hooks, RESOURCE_HANDLES, error) : NULL;
    if (!making) {
        client_tensor_release(tensor);
        return false;
    }
    making->tensor = tensor;
    deferral_start(&making->deferral, &call->client->user->errands);
    return true;
}

bool handle_tensor_create(struct call *call, struct gpufuse_error *error) {
    return making_start(call, client_tensor_describe(call, error), error);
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
    tensor->storage = (struct storage){status.st_dev, status.st_ino};
    tensor->storage_offset = view.offset;
    return quota_charge(quota, RESOURCE_DESCRIPTORS, 1, &tensor->descriptor, error) &&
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
