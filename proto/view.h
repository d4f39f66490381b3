/* Where a tensor's elements lie in its memory. Both ends check sizes and bounds with this code,
 * in which no arithmetic overflows. */
#pragma once

#include "proto/writer.h"

struct view {
    enum gpufuse_dtype dtype;
    struct gpufuse_shape shape;
    uint64_t offset;                   /* of the first element, in bytes */
    bool strided;                      /* false: dense and row-major, and `strides` is unread */
    int64_t strides[GPUFUSE_MAX_RANK]; /* in elements */
};

/* The size of a dense tensor. Refuses a bad type, rank or dimension, and sizes of 2^63 or more. */
bool view_dense_bytes(enum gpufuse_dtype dtype, const struct gpufuse_shape *shape, uint64_t *bytes,
                      struct gpufuse_error *error);

/* The bytes from the lowest element to the end of the highest. Equal for an empty view. */
struct extent {
    uint64_t begin, end;
};

/* Whether every element is aligned, and lies in the first `capacity` bytes. */
bool view_check(const struct view *view, uint64_t capacity, struct extent *extent,
                struct gpufuse_error *error);

/* A binding on the wire is a handle, for the whole tensor, or a map of "tensor" and a view.
 * view_read changes in `view`, which must describe the whole tensor, what the binding gives. */
void view_write(struct writer *writer, const char *key, uint64_t handle, const struct view *view);
bool view_read_handle(const msgpack_object *binding, uint64_t *handle, struct gpufuse_error *error);
bool view_read(const msgpack_object *binding, struct view *view, struct gpufuse_error *error);
