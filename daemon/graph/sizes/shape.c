#include "daemon/graph/sizes/shape.h"

#include <inttypes.h>
#include <string.h>

struct axes axes_in_order(int count) {
    struct axes axes = {.count = count};
    for (int i = 0; i < count; i++)
        axes.axis[i] = i;
    return axes;
}

struct axes axes_inverse(struct axes order) {
    struct axes inverse = {.count = order.count};
    for (int i = 0; i < order.count; i++)
        inverse.axis[order.axis[i]] = i;
    return inverse;
}

struct shape shape_filled(int rank, int64_t value) {
    struct shape shape = {.rank = rank};
    for (int i = 0; i < rank; i++)
        shape.dims[i] = SIZE(value);
    return shape;
}

struct shape shape_counting(int rank) {
    struct shape shape = {.rank = rank};
    for (int i = 0; i < rank; i++)
        shape.dims[i] = SIZE(i);
    return shape;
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

struct shape shape_insert(struct shape shape, int axis, struct size size) {
    for (int64_t i = shape.rank++; i > axis; i--)
        shape.dims[i] = shape.dims[i - 1];
    shape.dims[axis] = size;
    return shape;
}

struct shape shape_pick(struct shape shape, struct axes order) {
    struct shape picked = {.rank = order.count};
    for (int i = 0; i < order.count; i++)
        picked.dims[i] = shape.dims[order.axis[i]];
    return picked;
}

bool shape_same(struct shape a, struct shape b) {
    return a.rank == b.rank && memcmp(a.dims, b.dims, (size_t)a.rank * sizeof *a.dims) == 0;
}

/* Where one axis differs, it is chance if others agree, and that must leave no guard. */
bool shape_equal(struct shape a, struct shape b) {
    bool equal = a.rank == b.rank;
    for (int i = 0; equal && i < a.rank; i++)
        equal = a.dims[i].at_hand == b.dims[i].at_hand || IS_EQUAL(a.dims[i], b.dims[i]);
    for (int i = 0; equal && i < a.rank; i++)
        equal = IS_EQUAL(a.dims[i], b.dims[i]);
    return equal;
}

struct size shape_count(struct shape shape) {
    struct size count = SIZE(1);
    bool empty = false;
    for (int i = 0; i < shape.rank; i++) {
        int64_t product;
        if (IS_EQUAL(shape.dims[i], 0)) {
            empty = true;
        } else if (__builtin_mul_overflow(count.at_hand, shape.dims[i].at_hand, &product) ||
                   product > MAX_ELEMENTS) {
            return SIZE(MAX_ELEMENTS + 1);
        } else {
            count = TIMES(count, shape.dims[i]);
        }
    }
    return IS_LESS(MAX_ELEMENTS, count) || !empty ? count : SIZE(0);
}

const char *shape_text(struct arena *arena, struct shape shape) {
    struct text text = {0};
    for (int i = 0; i < shape.rank; i++)
        text_print(arena, &text, "%s%" PRId64, i > 0 ? ", " : "", shape.dims[i].at_hand);
    return arena_print(arena, "[%s]", text_string(&text));
}

struct shape shape_from_public(const struct gpufuse_shape *shape) {
    struct shape result = {.rank = shape->rank};
    for (int i = 0; i < shape->rank; i++)
        result.dims[i] = SIZE(shape->dims[i]);
    return result;
}

struct shape shape_keep(struct shape shape) {
    for (int i = 0; i < shape.rank; i++)
        size_keep(shape.dims[i]);
    return shape;
}

struct gpufuse_shape shape_in(struct shape kept, const int64_t *figures) {
    struct gpufuse_shape shape = {.rank = (int)kept.rank};
    for (int i = 0; i < shape.rank; i++)
        shape.dims[i] = size_in(kept.dims[i], figures);
    return shape;
}
