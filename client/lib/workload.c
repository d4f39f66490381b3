/* Loading, opening and publishing workloads. All the constants of a load go into one memfd, sealed
 * against writing, so that the daemon can hash them once and trust them from then on. */
#include "client/lib/workload.h"

#include "client/lib/tensor.h"
#include "proto/error.h"
#include "proto/message.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CONSTANT_ALIGNMENT = 64 };

static bool write_all(int file, const char *data, uint64_t size, uint64_t offset) {
    for (uint64_t done = 0; done < size;) {
        ssize_t written = pwrite(file, data + done, size - done, (off_t)(offset + done));
        if (written < 0 && errno != EINTR)
            return false;
        done += written > 0 ? (uint64_t)written : 0;
    }
    return true;
}

/* Copies the constants into `memfd` and seals it; `table` gets the list of where they lie. */
static bool pack_constants(const struct gpufuse_constant *constants, size_t count, int memfd,
                           struct writer *table, struct gpufuse_error *error) {
    uint64_t offset = 0;
    writer_array(table, NULL);
    for (const struct gpufuse_constant *each = constants; each < constants + count; each++) {
        uint64_t bytes;
        if (!view_dense_bytes(each->dtype, &each->shape, &bytes, error))
            return error_prefix(error, "constant \"%s\"", each->name);
        if (!write_all(memfd, each->data, bytes, offset))
            return error_from_errno(error, "cannot copy the constant \"%s\"", each->name);
        writer_map(table, NULL);
        writer_text(table, "name", each->name);
        writer_dtype(table, "dtype", each->dtype);
        writer_shape(table, "shape", &each->shape, NULL);
        writer_unsigned(table, "offset", offset);
        writer_end(table);
        offset += (bytes + CONSTANT_ALIGNMENT - 1) / CONSTANT_ALIGNMENT * CONSTANT_ALIGNMENT;
    }
    if (ftruncate(memfd, (off_t)offset) < 0 ||
        fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE) < 0)
        return error_from_errno(error, "cannot seal the constants");
    return writer_finish(table, error);
}

static bool read_name(const msgpack_object *value, msgpack_zone *zone, const char **name,
                      struct gpufuse_error *error) {
    if (!value || value->type != MSGPACK_OBJECT_STR)
        return error_set(error, GPUFUSE_ERROR_INVALID, "the daemon's reply lacks a port's name");
    char *copy = msgpack_zone_malloc(zone, (size_t)value->via.str.size + 1);
    if (!copy)
        return error_out_of_memory(error);
    *(char *)mempcpy(copy, value->via.str.ptr, value->via.str.size) = '\0';
    *name = copy;
    return true;
}

static bool read_port(const msgpack_object *map, msgpack_zone *zone, struct gpufuse_port *port,
                      struct gpufuse_error *error) {
    msgpack_object_array axes = {0};
    *port = (struct gpufuse_port){0};
    if (!read_name(message_find(map, "name"), zone, &port->name, error) ||
        !message_dtype(map, "dtype", FIELD_REQUIRED, &port->dtype, error) ||
        !message_bool(map, "sets_shape", FIELD_OPTIONAL, &port->sets_shape, error) ||
        !message_bool(map, "sized_by_job", FIELD_OPTIONAL, &port->sized_by_job, error) ||
        !message_array(map, "shape", FIELD_OPTIONAL, &axes, error))
        return false;
    if (axes.size > GPUFUSE_MAX_RANK)
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED, "\"%s\" has %u axes", port->name,
                         axes.size);
    port->shape.rank = (int)axes.size;
    for (uint32_t axis = 0; axis < axes.size; axis++) {
        bool fixed = axes.ptr[axis].type == MSGPACK_OBJECT_POSITIVE_INTEGER;
        port->shape.dims[axis] = fixed ? axes.ptr[axis].via.i64 : -1;
        if (!fixed && !read_name(&axes.ptr[axis], zone, &port->symbols[axis], error))
            return false;
    }
    return true;
}

static bool read_ports(struct reply *reply, const char *key, struct ports *ports,
                       struct gpufuse_error *error) {
    msgpack_object_array list = {0};
    if (!message_array(&reply->map, key, FIELD_REQUIRED, &list, error))
        return false;
    ports->list = calloc((size_t)list.size + 1, sizeof *ports->list);
    if (!ports->list)
        return error_out_of_memory(error);
    for (; ports->count < list.size; ports->count++)
        if (!read_port(&list.ptr[ports->count], reply->zone, &ports->list[ports->count], error))
            return false;
    return true;
}

/* Sends the "load" or "open" that has been written, and makes a workload of the reply. */
static struct gpufuse_workload *receive_workload(struct gpufuse_connection *connection, int memfd,
                                                 struct gpufuse_error *error) {
    struct gpufuse_workload *workload = calloc(1, sizeof *workload);
    if (!workload) {
        request_drop(connection);
        error_out_of_memory(error);
        return NULL;
    }
    workload->connection = connection_retain(connection);
    workload->handle.generation = connection->generation;
    struct reply *reply = &workload->description;
    if (request_call(connection, memfd, reply, error) &&
        message_unsigned(&reply->map, "workload", FIELD_REQUIRED, &workload->handle.number,
                         error) &&
        read_ports(reply, "inputs", &workload->inputs, error) &&
        read_ports(reply, "outputs", &workload->outputs, error))
        return workload;
    gpufuse_workload_free(workload);
    return NULL;
}

struct gpufuse_workload *gpufuse_workload_load(struct gpufuse_connection *connection,
                                               const void *encoded, size_t size,
                                               const struct gpufuse_constant *constants,
                                               size_t constant_count, struct gpufuse_error *error) {
    if (!connection || !encoded)
        return NULL;
    int memfd = -1;
    if (constant_count > 0 &&
        (memfd = memfd_create("gpufuse-constants", MFD_CLOEXEC | MFD_ALLOW_SEALING)) < 0) {
        error_from_errno(error, "cannot make shared memory");
        return NULL;
    }
    struct gpufuse_workload *workload = NULL;
    struct writer table = {0};
    if ((memfd < 0 || pack_constants(constants, constant_count, memfd, &table, error)) &&
        request_begin(connection, "load", error)) {
        writer_binary(&connection->request, "workload", encoded, size);
        if (memfd >= 0)
            writer_encoded(&connection->request, "constants", table.bytes.data, table.bytes.size);
        workload = receive_workload(connection, memfd, error);
    }
    writer_free(&table);
    if (memfd >= 0)
        close(memfd);
    return workload;
}

struct gpufuse_workload *gpufuse_workload_open(struct gpufuse_connection *connection,
                                               const char *name, struct gpufuse_error *error) {
    struct writer *request = request_begin(connection, "open", error);
    if (!request)
        return NULL;
    writer_text(request, "name", name);
    return receive_workload(connection, -1, error);
}

bool gpufuse_workload_publish(struct gpufuse_workload *workload, const char *name,
                              struct gpufuse_error *error) {
    return gpufuse_workload_publish_ranges(workload, name, NULL, 0, error);
}

bool gpufuse_workload_publish_ranges(struct gpufuse_workload *workload, const char *name,
                                     const struct gpufuse_range *ranges, size_t count,
                                     struct gpufuse_error *error) {
    for (size_t i = 0; i < count; i++)
        if (!ranges || !ranges[i].dimension)
            return error_set(error, GPUFUSE_ERROR_INVALID, "range %zu names no dimension", i);
    struct writer *request = workload_begin_request(workload, "publish", error);
    if (!request)
        return false;
    writer_text(request, "name", name);
    if (count > 0) /* an older daemon refuses the field */
        writer_map(request, "ranges");
    for (size_t i = 0; i < count; i++)
        writer_integers(request, ranges[i].dimension,
                        (int64_t[]){ranges[i].least, ranges[i].greatest}, 2);
    if (count > 0)
        writer_end(request);
    return request_call(workload->connection, -1, NULL, error);
}

bool gpufuse_workload_unpublish(struct gpufuse_connection *connection, const char *name,
                                struct gpufuse_error *error) {
    struct writer *request = request_begin(connection, "unpublish", error);
    if (!request)
        return false;
    writer_text(request, "name", name);
    return request_call(connection, -1, NULL, error);
}

void gpufuse_workload_free(struct gpufuse_workload *workload) {
    if (!workload)
        return;
    if (workload->handle.number)
        remote_release(workload->connection, "workload_release", "workload", &workload->handle);
    free(workload->inputs.list);
    free(workload->outputs.list);
    reply_free(&workload->description);
    connection_release(workload->connection);
    free(workload);
}

size_t gpufuse_workload_input_count(const struct gpufuse_workload *workload) {
    return workload ? workload->inputs.count : 0;
}

size_t gpufuse_workload_output_count(const struct gpufuse_workload *workload) {
    return workload ? workload->outputs.count : 0;
}

const struct gpufuse_port *gpufuse_workload_input(const struct gpufuse_workload *workload,
                                                  size_t index) {
    return index < gpufuse_workload_input_count(workload) ? &workload->inputs.list[index] : NULL;
}

const struct gpufuse_port *gpufuse_workload_output(const struct gpufuse_workload *workload,
                                                   size_t index) {
    return index < gpufuse_workload_output_count(workload) ? &workload->outputs.list[index] : NULL;
}

bool workload_bind_inputs(struct gpufuse_workload *workload, struct gpufuse_tensor *const *tensors,
                          struct gpufuse_error *error) {
    struct gpufuse_connection *connection = workload->connection;
    const struct ports *ports = &workload->inputs;
    writer_array(&connection->request, "inputs");
    for (size_t i = 0; i < ports->count; i++) {
        if (tensors[i] && tensor_bind(tensors[i], connection, NULL, error))
            continue;
        if (tensors[i])
            error_prefix(error, "input \"%s\"", ports->list[i].name);
        request_drop(connection);
        return false;
    }
    writer_end(&connection->request);
    return true;
}

struct writer *workload_begin_request(struct gpufuse_workload *workload, const char *type,
                                      struct gpufuse_error *error) {
    struct writer *request = workload ? request_begin(workload->connection, type, error) : NULL;
    if (!request)
        return NULL;
    if (!remote_check(workload->connection, workload->handle, "workload", error)) {
        request_drop(workload->connection);
        return NULL;
    }
    writer_unsigned(request, "workload", workload->handle.number);
    return request;
}

static bool read_shapes(const struct reply *reply, struct gpufuse_shape *shapes, size_t count,
                        struct gpufuse_error *error) {
    msgpack_object_array list = {0};
    if (!message_array(&reply->map, "shapes", FIELD_REQUIRED, &list, error))
        return false;
    if (list.size != count)
        return error_set(error, GPUFUSE_ERROR_INVALID, "the daemon gave %u shapes for %zu outputs",
                         list.size, count);
    for (size_t i = 0; i < count; i++)
        if (!message_read_shape(&list.ptr[i], "shapes", &shapes[i], error))
            return false;
    return true;
}

bool gpufuse_workload_output_shapes(struct gpufuse_workload *workload,
                                    struct gpufuse_tensor *const *inputs,
                                    struct gpufuse_shape *shapes, struct gpufuse_error *error) {
    if (!workload_begin_request(workload, "shapes", error) ||
        !workload_bind_inputs(workload, inputs, error))
        return false;
    struct reply reply;
    bool done = request_call(workload->connection, -1, &reply, error) &&
                read_shapes(&reply, shapes, workload->outputs.count, error);
    reply_free(&reply);
    return done;
}
