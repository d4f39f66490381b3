#include "proto/view.h"

#include "proto/dtype.h"
#include "proto/error.h"
#include "proto/message.h"

#include <inttypes.h>

bool view_dense_bytes(enum gpufuse_dtype dtype, const struct gpufuse_shape *shape, uint64_t *bytes,
                      struct gpufuse_error *error) {
    *bytes = 0;
    if ((unsigned)dtype >= DTYPE_COUNT)
        return error_set(error, GPUFUSE_ERROR_INVALID, "%d is not an element type", (int)dtype);
    if (shape->rank < 0 || shape->rank > GPUFUSE_MAX_RANK)
        return error_set(error, GPUFUSE_ERROR_INVALID, "a rank of %d is not between 0 and %d",
                         shape->rank, GPUFUSE_MAX_RANK);
    int64_t size = (int64_t)dtype_size(dtype);
    bool empty = false;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t dimension = shape->dims[axis];
        if (dimension < 0)
            return error_set(error, GPUFUSE_ERROR_INVALID, "axis %d has the negative size %" PRId64,
                             axis, dimension);
        empty |= dimension == 0;
        if (dimension > 0 && __builtin_mul_overflow(size, dimension, &size))
            return error_set(error, GPUFUSE_ERROR_LIMIT, "the shape is too large to address");
    }
    *bytes = empty ? 0 : (uint64_t)size;
    return true;
}

/* How far a strided view reaches below its first element, and above it, in bytes. */
static bool measure_reach(const struct view *view, uint64_t *below, uint64_t *above) {
    uint64_t size = dtype_size(view->dtype);
    *below = 0;
    *above = size;
    for (int axis = 0; axis < view->shape.rank; axis++) {
        int64_t stride = view->strides[axis];
        uint64_t step = stride < 0 ? -(uint64_t)stride : (uint64_t)stride;
        uint64_t *side = stride < 0 ? below : above;
        uint64_t span;
        if (__builtin_mul_overflow((uint64_t)(view->shape.dims[axis] - 1) * size, step, &span) ||
            __builtin_add_overflow(*side, span, side))
            return false;
    }
    return true;
}

bool view_check(const struct view *view, uint64_t capacity, struct extent *extent,
                struct gpufuse_error *error) {
    uint64_t below = 0;
    uint64_t above;
    if (!view_dense_bytes(view->dtype, &view->shape, &above, error))
        return false;
    if (view->offset % dtype_size(view->dtype) != 0)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the offset %" PRIu64 " is not a multiple of the size of %s", view->offset,
                         dtype_name(view->dtype));
    bool measured = !view->strided || above == 0 || measure_reach(view, &below, &above);
    if (!measured || view->offset > capacity || below > view->offset ||
        above > capacity - view->offset)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the view at offset %" PRIu64 " reaches outside its %" PRIu64 " bytes",
                         view->offset, capacity);
    *extent = (struct extent){.begin = view->offset - below, .end = view->offset + above};
    return true;
}

void view_write(struct writer *writer, const char *key, uint64_t handle, const struct view *view) {
    writer_map(writer, key);
    writer_unsigned(writer, "tensor", handle);
    writer_dtype(writer, "dtype", view->dtype);
    writer_shape(writer, "shape", &view->shape, NULL);
    writer_unsigned(writer, "offset", view->offset);
    if (view->strided)
        writer_integers(writer, "strides", view->strides, (size_t)view->shape.rank);
    writer_end(writer);
}

bool view_read_handle(const msgpack_object *binding, uint64_t *handle,
                      struct gpufuse_error *error) {
    if (binding && binding->type == MSGPACK_OBJECT_MAP)
        return message_unsigned(binding, "tensor", FIELD_REQUIRED, handle, error);
    if (!binding || binding->type != MSGPACK_OBJECT_POSITIVE_INTEGER)
        return error_set(error, GPUFUSE_ERROR_INVALID, "expected a tensor's handle, or a view");
    *handle = binding->via.u64;
    return true;
}

bool view_read(const msgpack_object *binding, struct view *view, struct gpufuse_error *error) {
    if (binding->type != MSGPACK_OBJECT_MAP)
        return true;
    struct gpufuse_shape strides = {.rank = -1};
    if (!message_check(binding, FIELDS("tensor", "dtype", "shape", "offset", "strides"), error) ||
        !message_dtype(binding, "dtype", FIELD_OPTIONAL, &view->dtype, error) ||
        !message_shape(binding, "shape", FIELD_OPTIONAL, &view->shape, error) ||
        !message_unsigned(binding, "offset", FIELD_OPTIONAL, &view->offset, error) ||
        !message_axes(binding, "strides", FIELD_OPTIONAL, &strides, error))
        return false;
    view->strided = strides.rank >= 0;
    if (view->strided && strides.rank != view->shape.rank)
        return error_set(error, GPUFUSE_ERROR_INVALID, "the view has %d axes but %d strides",
                         view->shape.rank, strides.rank);
    for (int axis = 0; axis < strides.rank; axis++)
        view->strides[axis] = strides.dims[axis];
    return true;
}
