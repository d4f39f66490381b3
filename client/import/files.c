#include "client/import/files.h"

#include "proto/dtype.h"
#include "proto/error.h"
#include "proto/view.h"

#include <inttypes.h>
#include <strings.h>
#include <sys/stat.h>

enum { FIRST_READ_SIZE = 1 << 16 };

void *zone_allocate(msgpack_zone *zone, size_t size, struct gpufuse_error *error) {
    void *memory = size < PTRDIFF_MAX ? msgpack_zone_malloc(zone, size) : NULL;
    if (!memory)
        error_out_of_memory(error);
    return memory;
}

char *zone_copy_text(msgpack_zone *zone, const char *text, size_t length,
                     struct gpufuse_error *error) {
    char *copy = zone_allocate(zone, length + 1, error);
    if (copy) {
        memcpy(copy, text, length);
        copy[length] = '\0';
    }
    return copy;
}

bool path_has_suffix(const char *path, const char *suffix) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, suffix) == 0;
}

const char *path_resolve(msgpack_zone *zone, const char *directory, const char *name,
                         struct gpufuse_error *error) {
    if (!directory) {
        error_set(error, GPUFUSE_ERROR_INVALID, "no directory was given to look for it in");
        return NULL;
    }
    if (name[0] == '/')
        return name;
    size_t size = strlen(directory) + strlen(name) + 2;
    char *path = zone_allocate(zone, size, error);
    if (path)
        (void)snprintf(path, size, "%s/%s", directory, name);
    return path;
}

static size_t stream_size(FILE *stream) {
    struct stat status;
    return fstat(fileno(stream), &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : 0;
}

static bool stream_read_all(msgpack_zone *zone, FILE *stream, struct bytes *bytes,
                            struct gpufuse_error *error) {
    *bytes = (struct bytes){.data = "", .size = 0};
    for (size_t room = stream_size(stream) + FIRST_READ_SIZE;; room *= 2) {
        char *larger = zone_allocate(zone, room, error);
        if (!larger)
            return false;
        bytes->data = memcpy(larger, bytes->data, bytes->size);
        bytes->size += fread(bytes->data + bytes->size, 1, room - bytes->size, stream);
        if (bytes->size < room) {
            bytes->data[bytes->size] = '\0';
            return !ferror(stream) || error_from_errno(error, "cannot read it");
        }
    }
}

bool bytes_read(msgpack_zone *zone, const char *path, struct bytes *bytes,
                struct gpufuse_error *error) {
    FILE *stream = fopen(path, "rbe");
    if (!stream)
        return error_from_errno(error, "cannot open it");
    bool done = stream_read_all(zone, stream, bytes, error);
    (void)fclose(stream);
    return done;
}

static void *stream_read_range(msgpack_zone *zone, FILE *stream, uint64_t offset, uint64_t size,
                               struct gpufuse_error *error) {
    size_t total = stream_size(stream);
    if (offset > total || size > total - offset) {
        error_set(error, GPUFUSE_ERROR_INVALID,
                  "it ends after %zu bytes, but should hold %" PRIu64 " from byte %" PRIu64, total,
                  size, offset);
        return NULL;
    }
    void *data = zone_allocate(zone, size, error);
    if (data && (fseeko(stream, (off_t)offset, SEEK_SET) || fread(data, 1, size, stream) < size)) {
        error_from_errno(error, "cannot read it");
        return NULL;
    }
    return data;
}

void *bytes_read_range(msgpack_zone *zone, const char *path, uint64_t offset, uint64_t size,
                       struct gpufuse_error *error) {
    FILE *stream = fopen(path, "rbe");
    if (!stream) {
        error_from_errno(error, "cannot open it");
        return NULL;
    }
    void *data = stream_read_range(zone, stream, offset, size, error);
    (void)fclose(stream);
    return data;
}

FILE *stream_create(const char *path, struct gpufuse_error *error) {
    FILE *stream = fopen(path, "wbe");
    if (!stream)
        error_from_errno(error, "cannot create it");
    return stream;
}

bool stream_finish(FILE *stream, struct gpufuse_error *error) {
    bool written = !ferror(stream);
    return (fclose(stream) == 0 && written) || error_from_errno(error, "cannot write it");
}

bool array_measure(struct gpufuse_array *array, struct gpufuse_error *error) {
    uint64_t size;
    if (!view_dense_bytes(dtype_unpacked(array->dtype), &array->shape, &size, error))
        return false;
    array->size = dtype_bytes(array->dtype, (size_t)size / dtype_size(array->dtype));
    return true;
}

size_t array_count(const struct gpufuse_array *array) {
    size_t count = 1;
    for (int axis = 0; axis < array->shape.rank; axis++)
        count *= (size_t)array->shape.dims[axis];
    return count;
}

bool array_add_axis(struct gpufuse_array *array, int64_t size, struct gpufuse_error *error) {
    if (array->shape.rank == GPUFUSE_MAX_RANK)
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED, "it has more than %d axes",
                         GPUFUSE_MAX_RANK);
    array->shape.dims[array->shape.rank++] = size;
    return true;
}
