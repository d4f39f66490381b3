#include "daemon/graph/sizes/layout.h"

#include <stdlib.h>

struct layout layout_dense(struct shape shape) {
    struct layout layout = {.shape = shape};
    struct size stride = SIZE(1);
    for (int i = (int)shape.rank - 1; i >= 0; i--) {
        layout.strides[i] = stride;
        stride = TIMES(stride, shape.dims[i]);
    }
    return layout;
}

struct layout layout_collapse(const struct layout *layout) {
    struct layout result = {.offset = layout->offset};
    for (int i = 0; i < layout->shape.rank; i++) {
        struct size size = layout->shape.dims[i];
        int64_t last = result.shape.rank - 1;
        if (SAME(size, 1))
            continue;
        if (last >= 0 && SAME(result.strides[last], TIMES(layout->strides[i], size))) {
            result.shape.dims[last] = TIMES(result.shape.dims[last], size);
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
        if (SAME(shape.dims[i], 1))
            continue;
        if (run == runs.shape.rank || !SURELY_DIVIDES(shape.dims[i], runs.shape.dims[run]))
            return false;
        runs.shape.dims[run] = OVER(runs.shape.dims[run], shape.dims[i]);
        result.strides[i] = TIMES(runs.strides[run], runs.shape.dims[run]);
        run += SAME(runs.shape.dims[run], 1);
    }
    if (run == runs.shape.rank)
        *layout = result;
    return run == runs.shape.rank;
}

static bool is_slower(struct size stride, struct size other) {
    int64_t length = llabs(size_estimate(stride)), other_length = llabs(size_estimate(other));
    return length != other_length
               ? length > other_length
               : !SAME(stride, other) && SURELY_DIVIDES(other, stride) && stride.formula;
}

/* An axis of size 1 could go anywhere, so it stays where it is. */
struct axes layout_order(const struct layout *layout) {
    struct axes order = axes_in_order((int)layout->shape.rank);
    for (int i = 0; i < order.count; i++) {
        for (int j = i + 1; j < order.count && !SAME(layout->shape.dims[i], 1); j++) {
            int slower = order.axis[i], faster = order.axis[j];
            if (!SAME(layout->shape.dims[j], 1) &&
                is_slower(layout->strides[faster], layout->strides[slower])) {
                order.axis[i] = faster;
                order.axis[j] = slower;
            }
        }
    }
    return order;
}

struct layout layout_permute(const struct layout *layout, struct axes order) {
    struct layout result = {.shape = shape_pick(layout->shape, order), .offset = layout->offset};
    for (int i = 0; i < order.count; i++)
        result.strides[i] = layout->strides[order.axis[i]];
    return result;
}

bool layout_is_identity(const struct layout *layout, struct size count) {
    struct size stride = SIZE(1);
    for (int i = (int)layout->shape.rank - 1; i >= 0; i--) {
        if (!SAME(layout->shape.dims[i], 1) && !SAME(layout->strides[i], stride))
            return false;
        stride = TIMES(stride, layout->shape.dims[i]);
    }
    return SAME(layout->offset, 0) && SAME(stride, count);
}

bool layout_is_permutation(const struct layout *layout, struct size count) {
    struct layout sorted = layout_permute(layout, layout_order(layout));
    return layout_is_identity(&sorted, count);
}

struct layout layout_invert(const struct layout *layout) {
    struct layout view = layout_dense(layout->shape);
    return layout_permute(&view, layout_order(layout));
}

bool layout_is_constant(const struct layout *layout) {
    bool constant = !layout->offset.formula;
    for (int i = 0; i < layout->shape.rank; i++)
        constant &= !layout->shape.dims[i].formula && !layout->strides[i].formula;
    return constant;
}

struct size layout_locate(const struct layout *layout, struct size position) {
    struct size place = layout->offset;
    for (int i = (int)layout->shape.rank - 1; i >= 0; i--) {
        place = PLUS(place, TIMES(MODULO(position, layout->shape.dims[i]), layout->strides[i]));
        position = OVER(position, layout->shape.dims[i]);
    }
    return place;
}

int64_t layout_probe(const struct layout *layout, int64_t position) {
    int64_t place = layout->offset.at_hand;
    for (int i = (int)layout->shape.rank - 1; i >= 0; i--) {
        place += position % layout->shape.dims[i].at_hand * layout->strides[i].at_hand;
        position /= layout->shape.dims[i].at_hand;
    }
    return place;
}
