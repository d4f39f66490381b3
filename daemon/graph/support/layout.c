#include "daemon/graph/support/layout.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct shape shape_filled(int rank, int64_t value) {
    struct shape shape = {.rank = rank};
    for (int i = 0; i < rank; i++)
        shape.dims[i] = value;
    return shape;
}

struct shape shape_of_axes(int rank) {
    struct shape axes = {.rank = rank};
    for (int i = 0; i < rank; i++)
        axes.dims[i] = i;
    return axes;
}

struct shape shape_part(struct shape shape, int first, int end) {
    struct shape part = {0};
    for (int i = first; i < end; i++)
        part.dims[part.rank++] = shape.dims[i];
    return part;
}

struct shape shape_join(struct shape left, struct shape right) {
    for (int i = 0; i < right.rank; i++)
        left.dims[left.rank++] = right.dims[i];
    return left;
}

struct shape shape_insert(struct shape shape, int axis, int64_t size) {
    struct shape head = shape_join(shape_part(shape, 0, axis), SHAPE(size));
    return shape_join(head, shape_part(shape, axis, (int)shape.rank));
}

struct shape shape_pick(struct shape shape, struct shape order) {
    for (int i = 0; i < order.rank; i++)
        order.dims[i] = shape.dims[order.dims[i]];
    return order;
}

struct shape shape_inverse(struct shape order) {
    struct shape inverse = {.rank = order.rank};
    for (int i = 0; i < order.rank; i++)
        inverse.dims[order.dims[i]] = i;
    return inverse;
}

bool shape_equal(struct shape a, struct shape b) {
    return a.rank == b.rank && memcmp(a.dims, b.dims, (size_t)a.rank * sizeof *a.dims) == 0;
}

int64_t shape_count(struct shape shape) {
    int64_t count = 1;
    bool empty = false;
    for (int i = 0; i < shape.rank; i++) {
        empty |= shape.dims[i] == 0;
        if (__builtin_mul_overflow(count, MAX(shape.dims[i], 1), &count) || count > MAX_ELEMENTS)
            return MAX_ELEMENTS + 1;
    }
    return empty ? 0 : count;
}

const char *shape_text(struct arena *arena, struct shape shape) {
    struct text text = {0};
    for (int i = 0; i < shape.rank; i++)
        text_print(arena, &text, "%s%" PRId64, i > 0 ? ", " : "", shape.dims[i]);
    return arena_print(arena, "[%s]", text_string(&text));
}

struct shape shape_from_public(const struct gpufuse_shape *shape) {
    struct shape result = {.rank = shape->rank};
    memcpy(result.dims, shape->dims, (size_t)shape->rank * sizeof *shape->dims);
    return result;
}

struct gpufuse_shape shape_to_public(struct shape shape) {
    struct gpufuse_shape result = {.rank = (int)shape.rank};
    memcpy(result.dims, shape.dims, (size_t)shape.rank * sizeof *shape.dims);
    return result;
}

struct layout layout_dense(struct shape shape) {
    struct layout layout = {.shape = shape};
    int64_t stride = 1;
    for (int i = (int)shape.rank - 1; i >= 0; i--) {
        layout.strides[i] = stride;
        stride *= shape.dims[i];
    }
    return layout;
}

struct layout layout_collapse(const struct layout *layout) {
    struct layout result = {.offset = layout->offset};
    for (int i = 0; i < layout->shape.rank; i++) {
        int64_t size = layout->shape.dims[i];
        int64_t last = result.shape.rank - 1;
        if (size == 1)
            continue;
        if (last >= 0 && result.strides[last] == layout->strides[i] * size) {
            result.shape.dims[last] *= size;
        } else {
            last = result.shape.rank++;
            result.shape.dims[last] = size;
        }
        result.strides[last] = layout->strides[i];
    }
    return result;
}

/* Each new axis must be a factor of one collapsed axis. */
bool layout_reshape(struct layout *layout, struct shape shape) {
    struct layout runs = layout_collapse(layout);
    struct layout result = {.shape = shape, .offset = layout->offset};
    int run = 0;
    for (int i = 0; i < shape.rank; i++) {
        if (shape.dims[i] == 1)
            continue;
        if (runs.shape.dims[run] % shape.dims[i] != 0)
            return false;
        runs.shape.dims[run] /= shape.dims[i];
        result.strides[i] = runs.strides[run] * runs.shape.dims[run];
        run += runs.shape.dims[run] == 1;
    }
    *layout = result;
    return true;
}

int64_t layout_locate(const struct layout *layout, int64_t position) {
    int64_t place = layout->offset;
    for (int i = (int)layout->shape.rank - 1; i >= 0; i--) {
        place += position % layout->shape.dims[i] * layout->strides[i];
        position /= layout->shape.dims[i];
    }
    return place;
}

/* An axis of size 1 could go anywhere, so it stays where it is. */
struct shape layout_order(const struct layout *layout) {
    struct shape order = shape_of_axes((int)layout->shape.rank);
    for (int i = 0; i < order.rank; i++) {
        for (int j = i + 1; j < order.rank && layout->shape.dims[i] != 1; j++) {
            int64_t slower = order.dims[i], faster = order.dims[j];
            if (layout->shape.dims[j] != 1 &&
                llabs(layout->strides[faster]) > llabs(layout->strides[slower])) {
                order.dims[i] = faster;
                order.dims[j] = slower;
            }
        }
    }
    return order;
}

struct layout layout_permute(const struct layout *layout, struct shape order) {
    struct layout result = {.shape = shape_pick(layout->shape, order), .offset = layout->offset};
    for (int i = 0; i < order.rank; i++)
        result.strides[i] = layout->strides[order.dims[i]];
    return result;
}

bool layout_is_identity(const struct layout *layout, int64_t count) {
    int64_t stride = 1;
    for (int i = (int)layout->shape.rank - 1; i >= 0; i--) {
        if (layout->shape.dims[i] != 1 && layout->strides[i] != stride)
            return false;
        stride *= layout->shape.dims[i];
    }
    return layout->offset == 0 && stride == count;
}

bool layout_is_permutation(const struct layout *layout, int64_t count) {
    struct layout sorted = layout_permute(layout, layout_order(layout));
    return layout_is_identity(&sorted, count);
}

struct layout layout_invert(const struct layout *layout) {
    struct layout view = layout_dense(layout->shape);
    return layout_permute(&view, layout_order(layout));
}
