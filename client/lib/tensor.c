/* Making, viewing, handing over and freeing tensors. */
#include "client/lib/tensor.h"

#include "client/lib/receive.h"
#include "proto/error.h"
#include "proto/message.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A tensor with its own backing, of which the daemon knows nothing yet. */
static struct gpufuse_tensor *tensor_new(struct gpufuse_connection *connection,
                                         struct gpufuse_error *error) {
    if (!connection || !connection_is_ours(connection, error))
        return NULL;
    struct gpufuse_tensor *tensor = malloc(sizeof *tensor);
    struct backing *backing = malloc(sizeof *backing);
    if (!tensor || !backing) {
        free(tensor);
        free(backing);
        error_out_of_memory(error);
        return NULL;
    }
    *backing =
        (struct backing){.references = 1, .connection = connection_retain(connection), .memfd = -1};
    *tensor = (struct gpufuse_tensor){.backing = backing, .whole = true};
    return tensor;
}

static bool tensor_describe(struct gpufuse_tensor *tensor, enum gpufuse_dtype dtype,
                            const struct gpufuse_shape *shape, struct gpufuse_error *error) {
    tensor->view.dtype = tensor->backing->dtype = dtype;
    tensor->view.shape = tensor->backing->shape = *shape;
    return view_dense_bytes(dtype, shape, &tensor->backing->bytes, error);
}

static struct gpufuse_tensor *tensor_keep_if(bool made, struct gpufuse_tensor *tensor) {
    if (made)
        return tensor;
    gpufuse_tensor_free(tensor);
    return NULL;
}

/* Tells the daemon of a backing. */
static bool backing_announce(struct backing *backing, struct gpufuse_error *error) {
    struct gpufuse_connection *connection = backing->connection;
    bool shared = backing->memfd >= 0;
    struct writer *request =
        request_begin(connection, shared ? "tensor_share" : "tensor_create", error);
    if (!request)
        return false;
    writer_dtype(request, "dtype", backing->dtype);
    writer_shape(request, "shape", &backing->shape, NULL);
    if (shared)
        writer_unsigned(request, "offset", backing->file_offset);
    struct remote handle = {.generation = connection->generation};
    struct reply reply;
    bool done = request_call(connection, backing->memfd, &reply, error) &&
                message_unsigned(&reply.map, "tensor", FIELD_REQUIRED, &handle.number, error);
    if (done)
        backing->handle = handle;
    reply_free(&reply);
    return done;
}

/* A mapping starts on a page, and is never empty. */
static size_t mapping_lead(const struct backing *backing) {
    return backing->file_offset % (size_t)sysconf(_SC_PAGESIZE);
}

static size_t mapping_size(const struct backing *backing) {
    return mapping_lead(backing) + (backing->bytes ? backing->bytes : 1);
}

static bool backing_share(struct backing *backing, struct gpufuse_error *error) {
    struct gpufuse_connection *connection = backing->connection;
    if (!backing_announce(backing, error))
        return false;
    size_t lead = mapping_lead(backing);
    char *mapping = mmap(NULL, mapping_size(backing), PROT_READ | PROT_WRITE, MAP_SHARED,
                         backing->memfd, (off_t)(backing->file_offset - lead));
    if (mapping == MAP_FAILED)
        return error_from_errno(error, "cannot map the shared tensor");
    backing->data = mapping + lead;
    pthread_mutex_lock(&connection->send_lock);
    LIST_INSERT_HEAD(&connection->shared, backing, link);
    pthread_mutex_unlock(&connection->send_lock);
    return true;
}

static bool backing_allocate(struct backing *backing, struct gpufuse_error *error) {
    backing->memfd = memfd_create("gpufuse-tensor", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    return (backing->memfd >= 0 && ftruncate(backing->memfd, (off_t)backing->bytes) == 0 &&
            fcntl(backing->memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0) ||
           error_from_errno(error, "cannot make shared memory");
}

static bool backing_adopt(struct backing *backing, int memfd, uint64_t offset,
                          struct gpufuse_error *error) {
    backing->file_offset = offset;
    backing->memfd = fcntl(memfd, F_DUPFD_CLOEXEC, 0);
    return backing->memfd >= 0 || error_from_errno(error, "cannot take the descriptor %d", memfd);
}

static void backing_release(struct backing *backing) {
    struct gpufuse_connection *connection = backing->connection;
    if (atomic_fetch_sub(&backing->references, 1) > 1)
        return;
    if (backing->data && connection_is_ours(connection, NULL)) {
        pthread_mutex_lock(&connection->send_lock);
        LIST_REMOVE(backing, link);
        pthread_mutex_unlock(&connection->send_lock);
    }
    if (backing->handle.number)
        remote_release(connection, "tensor_release", "tensor", &backing->handle);
    if (backing->data)
        munmap(backing->data - mapping_lead(backing), mapping_size(backing));
    if (backing->memfd >= 0)
        close(backing->memfd);
    connection_release(connection);
    free(backing);
}

/* Each is held meanwhile, since the program may free tensors when it is asked to interrupt. */
bool backing_share_all(struct gpufuse_connection *connection, struct gpufuse_error *error) {
    bool done = true;
    for (struct backing *each = LIST_FIRST(&connection->shared), *next; each && done; each = next) {
        bool is_leaving = atomic_fetch_add(&each->references, 1) == 0; /* on another thread */
        done = is_leaving || backing_announce(each, error);
        next = LIST_NEXT(each, link);
        if (!is_leaving)
            backing_release(each);
    }
    return done;
}

struct gpufuse_tensor *gpufuse_tensor_shared(struct gpufuse_connection *connection,
                                             enum gpufuse_dtype dtype,
                                             const struct gpufuse_shape *shape,
                                             struct gpufuse_error *error) {
    struct gpufuse_tensor *tensor = tensor_new(connection, error);
    bool made = tensor && tensor_describe(tensor, dtype, shape, error) &&
                backing_allocate(tensor->backing, error) && backing_share(tensor->backing, error);
    return tensor_keep_if(made, tensor);
}

struct gpufuse_tensor *gpufuse_tensor_from_memfd(struct gpufuse_connection *connection, int memfd,
                                                 uint64_t offset, enum gpufuse_dtype dtype,
                                                 const struct gpufuse_shape *shape,
                                                 struct gpufuse_error *error) {
    struct gpufuse_tensor *tensor = tensor_new(connection, error);
    bool made = tensor && tensor_describe(tensor, dtype, shape, error) &&
                backing_adopt(tensor->backing, memfd, offset, error) &&
                backing_share(tensor->backing, error);
    return tensor_keep_if(made, tensor);
}

struct gpufuse_tensor *gpufuse_tensor_resident(struct gpufuse_connection *connection,
                                               enum gpufuse_dtype dtype,
                                               const struct gpufuse_shape *shape,
                                               struct gpufuse_error *error) {
    struct gpufuse_tensor *tensor = tensor_new(connection, error);
    bool made = tensor && tensor_describe(tensor, dtype, shape, error) &&
                backing_announce(tensor->backing, error);
    return tensor_keep_if(made, tensor);
}

struct gpufuse_tensor *gpufuse_job_output(struct gpufuse_job *job, size_t index,
                                          struct gpufuse_error *error) {
    struct gpufuse_tensor *tensor =
        gpufuse_job_wait(job, GPUFUSE_FOREVER, error) ? tensor_new(job->connection, error) : NULL;
    if (!tensor)
        return NULL;
    struct made_output made = {0};
    pthread_mutex_lock(&job->connection->lock);
    if (index < job->output_count) {
        made = job->outputs[index];
        job->outputs[index].number = 0;
    }
    pthread_mutex_unlock(&job->connection->lock);
    tensor->backing->handle = (struct remote){.number = made.number, .generation = job->generation};
    bool taken = made.number
                     ? tensor_describe(tensor, made.dtype, &made.shape, error)
                     : error_set(error, GPUFUSE_ERROR_INVALID,
                                 "output %zu was not left unbound, or has been taken", index);
    return tensor_keep_if(taken, tensor);
}

static bool view_derive(const struct gpufuse_tensor *tensor, enum gpufuse_dtype dtype,
                        int64_t offset, const struct gpufuse_shape *shape, const int64_t *strides,
                        struct view *view, struct gpufuse_error *error) {
    /* An offset before the start wraps round to one far past the end, and is refused as that. */
    *view = (struct view){.dtype = dtype,
                          .shape = *shape,
                          .offset = tensor->view.offset + (uint64_t)offset,
                          .strided = strides != NULL};
    for (int axis = 0; strides && axis < shape->rank && axis < GPUFUSE_MAX_RANK; axis++)
        view->strides[axis] = strides[axis];
    struct extent extent;
    return view_check(view, tensor->backing->bytes, &extent, error);
}

struct gpufuse_tensor *gpufuse_tensor_view(struct gpufuse_tensor *tensor, enum gpufuse_dtype dtype,
                                           int64_t offset, const struct gpufuse_shape *shape,
                                           const int64_t *strides, struct gpufuse_error *error) {
    struct view view;
    if (!tensor || !view_derive(tensor, dtype, offset, shape, strides, &view, error))
        return NULL;
    struct gpufuse_tensor *result = malloc(sizeof *result);
    if (!result) {
        error_out_of_memory(error);
        return NULL;
    }
    atomic_fetch_add(&tensor->backing->references, 1);
    *result = (struct gpufuse_tensor){.backing = tensor->backing, .view = view};
    return result;
}

void gpufuse_tensor_free(struct gpufuse_tensor *tensor) {
    if (tensor)
        backing_release(tensor->backing);
    free(tensor);
}

enum gpufuse_dtype gpufuse_tensor_dtype(const struct gpufuse_tensor *tensor) {
    return tensor->view.dtype;
}

const struct gpufuse_shape *gpufuse_tensor_shape(const struct gpufuse_tensor *tensor) {
    return &tensor->view.shape;
}

void *gpufuse_tensor_data(const struct gpufuse_tensor *tensor) {
    return tensor && tensor->backing->data ? tensor->backing->data + tensor->view.offset : NULL;
}

bool tensor_bind(const struct gpufuse_tensor *tensor, struct gpufuse_connection *connection,
                 const char *key, struct gpufuse_error *error) {
    const struct backing *backing = tensor->backing;
    if (backing->connection != connection)
        return error_set(error, GPUFUSE_ERROR_INVALID, "the tensor belongs to another connection");
    if (tensor->whole)
        writer_unsigned(&connection->request, key, backing->handle.number);
    else
        view_write(&connection->request, key, backing->handle.number, &tensor->view);
    return remote_check(connection, backing->handle, "tensor", error);
}

bool part_bind(const struct gpufuse_part *part, struct gpufuse_connection *connection,
               struct gpufuse_error *error) {
    if (!part->tensor)
        return false;
    if (part->shape.rank == GPUFUSE_WHOLE)
        return tensor_bind(part->tensor, connection, NULL, error);
    struct gpufuse_tensor passing = {.backing = part->tensor->backing};
    return view_derive(part->tensor, part->dtype, part->offset, &part->shape, NULL, &passing.view,
                       error) &&
           tensor_bind(&passing, connection, NULL, error);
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
    if (!tensor->whole || tensor->backing->data)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "only a whole resident tensor can be offered, not a view or a shared one");
    struct gpufuse_connection *connection = tensor->backing->connection;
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
    tensor->backing->handle = (struct remote){0};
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
    struct remote *handle = &tensor->backing->handle;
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
