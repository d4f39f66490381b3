#include "daemon/server/objects/tensor.h"

#include "daemon/base/allocate.h"

#include <sys/mman.h>
#include <unistd.h>

static void client_tensor_free(struct task *task) {
    struct client_tensor *tensor = CONTAINER_OF(task, struct client_tensor, freeing);
    memory_release(tensor->memory);
    pin_free(tensor->engine->pinning, &tensor->pin);
    if (tensor->mapping)
        munmap(tensor->mapping, tensor->mapping_bytes);
    free(tensor->heap);
    free(tensor);
}

void client_tensor_release(struct client_tensor *tensor) {
    if (!tensor || --tensor->references > 0)
        return;
    storage_release(tensor->storage);
    receipt_refund(&tensor->pinned);
    receipt_refund(&tensor->descriptor);
    if (tensor->mapping)
        workers_post(tensor->engine->errands, &tensor->freeing, client_tensor_free);
    else
        client_tensor_free(&tensor->freeing);
}

struct client_tensor *client_tensor_create(const struct engine *engine, const struct view *whole,
                                           struct gpufuse_error *error) {
    uint64_t bytes;
    struct client_tensor *tensor = view_dense_bytes(whole->dtype, &whole->shape, &bytes, error)
                                       ? allocate(1, sizeof *tensor, error)
                                       : NULL;
    if (tensor)
        *tensor = (struct client_tensor){
            .references = 1, .engine = engine, .whole = *whole, .bytes = bytes};
    return tensor;
}

struct client_tensor *client_tensor_make(const struct engine *engine, struct storages *storages,
                                         const struct view *whole, bool on_host,
                                         struct quota *quota, struct gpufuse_error *error) {
    struct client_tensor *tensor = client_tensor_create(engine, whole, error);
    bool made = tensor && (tensor->storage = storage_acquire(storages, NULL, error));
    if (made && on_host) {
        tensor->is_shared = true;
        made = quota_charge(quota, RESOURCE_PINNED_MEMORY, tensor->bytes, &tensor->pinned, error) &&
               (tensor->host = tensor->heap = allocate(tensor->bytes, 1, error));
    }
    if (made)
        return tensor;
    client_tensor_release(tensor);
    return NULL;
}

bool client_tensor_map(struct client_tensor *tensor, int descriptor, struct gpufuse_error *error) {
    const struct engine *engine = tensor->engine;
    const struct device *device = engine->device;
    uint64_t lead = tensor->storage_offset % (uint64_t)getpagesize();
    size_t bytes = tensor->mapping_bytes = lead + tensor->bytes;
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor,
                         (off_t)(tensor->storage_offset - lead));
    if (mapping == MAP_FAILED)
        return error_from_errno(error, "cannot map the memfd for reading and writing");
    madvise(mapping, bytes, MADV_DONTDUMP);
    tensor->mapping = mapping;
    tensor->host = (char *)mapping + lead;
    tensor->memory_offset = lead;
    if (device->shares_memory && bytes <= device->target.max_buffer_bytes)
        return (tensor->memory = memory_wrap(engine->allocator, mapping, bytes, error)) != NULL;
    if (!device_uses_host_cores(device)) /* failing that, it is slower */
        pin_create(device, engine->pinning, mapping, bytes, &tensor->pin, NULL);
    return true;
}

bool client_tensor_allocate(struct client_tensor *tensor, struct quota *quota,
                            struct stream *chores, struct gpufuse_error *error) {
    tensor->memory = memory_allocate(tensor->engine->allocator, quota, tensor->bytes, error);
    if (!tensor->memory)
        return false;
    struct transfer clear = {
        .kind = TRANSFER_CLEAR, .memory = tensor->memory, .bytes = tensor->memory->bytes};
    return scheduler_transfer(tensor->engine->scheduler, chores, &clear, error);
}
