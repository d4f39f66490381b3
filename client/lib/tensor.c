/* Making, viewing, handing over and freeing tensors. */
#include "client/lib/tensor.h"

#include "proto/error.h"
#include "proto/message.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A tensor with its own storage, of which the daemon knows nothing yet. */
static struct gpufuse_tensor *tensor_new(struct gpufuse_connection *connection,
                                         struct gpufuse_error *error) {
    if (!connection || !connection_is_ours(connection, error))
        return NULL;
    struct gpufuse_tensor *tensor = malloc(sizeof *tensor);
    struct storage *storage = malloc(sizeof *storage);
    if (!tensor || !storage) {
        free(tensor);
        free(storage);
        error_out_of_memory(error);
        return NULL;
    }
    *storage =
        (struct storage){.references = 1, .connection = connection_retain(connection), .memfd = -1};
    *tensor = (struct gpufuse_tensor){.storage = storage, .whole = true};
    return tensor;
}

static bool tensor_describe(struct gpufuse_tensor *tensor, enum gpufuse_dtype dtype,
                            const struct gpufuse_shape *shape, struct gpufuse_error *error) {
    tensor->view.dtype = tensor->storage->dtype = dtype;
    tensor->view.shape = tensor->storage->shape = *shape;
    return view_dense_bytes(dtype, shape, &tensor->storage->bytes, error);
}

static struct gpufuse_tensor *tensor_keep_if(bool made, struct gpufuse_tensor *tensor) {
    if (made)
        return tensor;
    gpufuse_tensor_free(tensor);
    return NULL;
}

/* Tells the daemon of a storage. */
static bool storage_announce(struct storage *storage, struct gpufuse_error *error) {
    struct gpufuse_connection *connection = storage->connection;
    bool shared = storage->memfd >= 0;
    struct writer *request =
        request_begin(connection, shared ? "tensor_share" : "tensor_create", error);
    if (!request)
        return false;
    writer_dtype(request, "dtype", storage->dtype);
    writer_shape(request, "shape", &storage->shape, NULL);
    if (shared)
        writer_unsigned(request, "offset", storage->file_offset);
    struct handle handle = {.generation = connection->generation};
    struct reply reply;
    bool done = request_call(connection, storage->memfd, &reply, error) &&
                message_unsigned(&reply.map, "tensor", FIELD_REQUIRED, &handle.number, error);
    if (done)
        storage->handle = handle;
    reply_free(&reply);
    return done;
}

bool storage_share_all(struct gpufuse_connection *connection, struct gpufuse_error *error) {
    for (struct storage *each = LIST_FIRST(&connection->shared); each; each = LIST_NEXT(each, link))
        if (!storage_announce(each, error))
            return false;
    return true;
}

/* A mapping starts on a page, and is never empty. */
static size_t mapping_lead(const struct storage *storage) {
    return storage->file_offset % (size_t)sysconf(_SC_PAGESIZE);
}

static size_t mapping_size(const struct storage *storage) {
    return mapping_lead(storage) + (storage->bytes ? storage->bytes : 1);
}

static bool storage_share(struct storage *storage, struct gpufuse_error *error) {
    struct gpufuse_connection *connection = storage->connection;
    if (!storage_announce(storage, error))
        return false;
    size_t lead = mapping_lead(storage);
    char *mapping = mmap(NULL, mapping_size(storage), PROT_READ | PROT_WRITE, MAP_SHARED,
                         storage->memfd, (off_t)(storage->file_offset - lead));
    if (mapping == MAP_FAILED)
        return error_from_errno(error, "cannot map the shared tensor");
    storage->data = mapping + lead;
    pthread_mutex_lock(&connection->send_lock);
    LIST_INSERT_HEAD(&connection->shared, storage, link);
    pthread_mutex_unlock(&connection->send_lock);
    return true;
}

static bool storage_allocate(struct storage *storage, struct gpufuse_error *error) {
    storage->memfd = memfd_create("gpufuse-tensor", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    return (storage->memfd >= 0 && ftruncate(storage->memfd, (off_t)storage->bytes) == 0 &&
            fcntl(storage->memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0) ||
           error_from_errno(error, "cannot make shared memory");
}

static bool storage_adopt(struct storage *storage, int memfd, uint64_t offset,
                          struct gpufuse_error *error) {
    storage->file_offset = offset;
    storage->memfd = fcntl(memfd, F_DUPFD_CLOEXEC, 0);
    return storage->memfd >= 0 || error_from_errno(error, "cannot take the descriptor %d", memfd);
}

static void storage_release(struct storage *storage) {
    struct gpufuse_connection *connection = storage->connection;
    if (atomic_fetch_sub(&storage->references, 1) > 1)
        return;
    if (storage->data && connection_is_ours(connection, NULL)) {
        pthread_mutex_lock(&connection->send_lock);
        LIST_REMOVE(storage, link);
        pthread_mutex_unlock(&connection->send_lock);
    }
    if (storage->handle.number)
        handle_release(connection, "tensor_release", "tensor", &storage->handle);
    if (storage->data)
        munmap(storage->data - mapping_lead(storage), mapping_size(storage));
    if (storage->memfd >= 0)
        close(storage->memfd);
    connection_release(connection);
    free(storage);
}

struct gpufuse_tensor *gpufuse_tensor_shared(struct gpufuse_connection *connection,
                                             enum gpufuse_dtype dtype,
                                             const struct gpufuse_shape *shape,
                                             struct gpufuse_error *error) {
    struct gpufuse_tensor *tensor = tensor_new(connection, error);
    bool made = tensor && tensor_describe(tensor, dtype, shape, error) &&
                storage_allocate(tensor->storage, error) && storage_share(tensor->storage, error);
    return tensor_keep_if(made, tensor);
}

struct gpufuse_tensor *gpufuse_tensor_from_memfd(struct gpufuse_connection *connection, int memfd,
                                                 uint64_t offset, enum gpufuse_dtype dtype,
                                                 const struct gpufuse_shape *shape,
                                                 struct gpufuse_error *error) {
    struct gpufuse_tensor *tensor = tensor_new(connection, error);
    bool made = tensor && tensor_describe(tensor, dtype, shape, error) &&
                storage_adopt(tensor->storage, memfd, offset, error) &&
                storage_share(tensor->storage, error);
    return tensor_keep_if(made, tensor);
}

struct gpufuse_tensor *gpufuse_tensor_resident(struct gpufuse_connection *connection,
                                               enum gpufuse_dtype dtype,
                                               const struct gpufuse_shape *shape,
                                               struct gpufuse_error *error) {
    struct gpufuse_tensor *tensor = tensor_new(connection, error);
    bool made = tensor && tensor_describe(tensor, dtype, shape, error) &&
                storage_announce(tensor->storage, error);
    return tensor_keep_if(made, tensor);
}

struct gpufuse_tensor *gpufuse_tensor_view(struct gpufuse_tensor *tensor, enum gpufuse_dtype dtype,
                                           int64_t offset, const struct gpufuse_shape *shape,
                                           const int64_t *strides, struct gpufuse_error *error) {
    if (!tensor)
        return NULL;
    /* An offset before the start wraps round to one far past the end, and is refused as that. */
    struct view view = {
        dtype, *shape, tensor->view.offset + (uint64_t)offset, strides != NULL, {0}};
    for (int axis = 0; strides && axis < shape->rank && axis < GPUFUSE_MAX_RANK; axis++)
        view.strides[axis] = strides[axis];
    struct extent extent;
    if (!view_check(&view, tensor->storage->bytes, &extent, error))
        return NULL;
    struct gpufuse_tensor *result = malloc(sizeof *result);
    if (!result) {
        error_out_of_memory(error);
        return NULL;
    }
    atomic_fetch_add(&tensor->storage->references, 1);
    *result = (struct gpufuse_tensor){.storage = tensor->storage, .view = view};
    return result;
}

void gpufuse_tensor_free(struct gpufuse_tensor *tensor) {
    if (tensor)
        storage_release(tensor->storage);
    free(tensor);
}

enum gpufuse_dtype gpufuse_tensor_dtype(const struct gpufuse_tensor *tensor) {
    return tensor->view.dtype;
}

const struct gpufuse_shape *gpufuse_tensor_shape(const struct gpufuse_tensor *tensor) {
    return &tensor->view.shape;
}

void *gpufuse_tensor_data(const struct gpufuse_tensor *tensor) {
    return tensor && tensor->storage->data ? tensor->storage->data + tensor->view.offset : NULL;
}

bool tensor_bind(const struct gpufuse_tensor *tensor, struct gpufuse_connection *connection,
                 const char *key, struct gpufuse_error *error) {
    const struct storage *storage = tensor->storage;
    if (storage->connection != connection)
        return error_set(error, GPUFUSE_ERROR_INVALID, "the tensor belongs to another connection");
    if (tensor->whole)
        writer_unsigned(&connection->request, key, storage->handle.number);
    else
        view_write(&connection->request, key, storage->handle.number, &tensor->view);
    return handle_check(connection, storage->handle, "tensor", error);
}

static bool read_ticket(const struct reply *reply, struct gpufuse_ticket *ticket,
                        struct gpufuse_error *error) {
    msgpack_object_bin bytes = {0};
    if (!message_binary(&reply->map, "ticket", FIELD_REQUIRED, &bytes, error))
        return false;
    if (bytes.size != sizeof ticket->bytes)
        return error_set(error, GPUFUSE_ERROR_INVALID, "the ticket has %u bytes", bytes.size);
    memcpy(ticket->bytes, bytes.ptr, bytes.size);
    return true;
}

bool gpufuse_tensor_offer(struct gpufuse_tensor *tensor, struct gpufuse_ticket *ticket,
                          struct gpufuse_error *error) {
    if (!tensor)
        return false;
    if (!tensor->whole || tensor->storage->data)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "only a whole resident tensor can be offered, not a view or a shared one");
    struct gpufuse_connection *connection = tensor->storage->connection;
    if (!request_begin(connection, "tensor_offer", error))
        return false;
    if (!tensor_bind(tensor, connection, "tensor", error)) {
        request_drop(connection);
        return false;
    }
    struct reply reply;
    if (!request_call(connection, -1, &reply, error))
        return false;
    pthread_mutex_lock(&connection->send_lock);
    tensor->storage->handle = (struct handle){0};
    pthread_mutex_unlock(&connection->send_lock);
    bool done = read_ticket(&reply, ticket, error);
    reply_free(&reply);
    return done;
}

struct gpufuse_tensor *gpufuse_tensor_accept(struct gpufuse_connection *connection,
                                             const struct gpufuse_ticket *ticket,
                                             struct gpufuse_error *error) {
    struct gpufuse_tensor *tensor = tensor_new(connection, error);
    struct writer *request = tensor ? request_begin(connection, "tensor_accept", error) : NULL;
    if (!request)
        return tensor_keep_if(false, tensor);
    writer_binary(request, "ticket", ticket->bytes, sizeof ticket->bytes);
    struct handle *handle = &tensor->storage->handle;
    handle->generation = connection->generation;
    struct reply reply;
    struct view view = {0};
    bool made = request_call(connection, -1, &reply, error) &&
                message_unsigned(&reply.map, "tensor", FIELD_REQUIRED, &handle->number, error) &&
                message_dtype(&reply.map, "dtype", FIELD_REQUIRED, &view.dtype, error) &&
                message_shape(&reply.map, "shape", FIELD_REQUIRED, &view.shape, error) &&
                tensor_describe(tensor, view.dtype, &view.shape, error);
    reply_free(&reply);
    return tensor_keep_if(made, tensor);
}
