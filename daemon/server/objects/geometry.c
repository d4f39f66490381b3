#include "daemon/server/objects/geometry.h"

#include "proto/dtype.h"

#include <stdlib.h>
#include <string.h>

#define SEARCH_STEPS 20000

/* Is there a sum of stride * x over the terms, each x from 0 to `most`, between `low` and `high`?
 */
struct equation {
    struct equation_term {
        int64_t stride, most;
    } terms[2 * GPUFUSE_MAX_RANK]; /* the longest stride first */
    int count;
    int64_t low, high;
    int budget;
};

static uint64_t view_bytes(const struct view *view) {
    uint64_t bytes;
    view_dense_bytes(view->dtype, &view->shape, &bytes, NULL);
    return bytes;
}

static int64_t dense_stride(const struct view *view, int axis) {
    int64_t stride = 1;
    while (++axis < view->shape.rank)
        stride *= view->shape.dims[axis];
    return stride;
}

/* In bytes. An axis of one element goes nowhere, whatever its stride. */
static int64_t view_stride(const struct view *view, int axis) {
    if (view->shape.dims[axis] <= 1)
        return 0;
    return (view->strided ? view->strides[axis] : dense_stride(view, axis)) *
           (int64_t)dtype_size(view->dtype);
}

/* Adds stride * x to the sum, for x from `least` to `most`. */
static void equation_add(struct equation *equation, int64_t stride, int64_t least, int64_t most) {
    int64_t smallest = stride * (stride < 0 ? most : least);
    equation->low -= smallest;
    equation->high -= smallest;
    struct equation_term term = {.stride = stride < 0 ? -stride : stride, .most = most - least},
                         *at = equation->terms;
    struct equation_term *end = at + equation->count;
    if (term.stride == 0 || term.most == 0)
        return;
    while (at < end && at->stride > term.stride)
        at++;
    if (at < end && at->stride == term.stride) {
        at->most += term.most;
        return;
    }
    memmove(at + 1, at, (size_t)(end - at) * sizeof *at);
    *at = term;
    equation->count++;
}

static int64_t common_divisor(int64_t a, int64_t b) {
    return b == 0 ? a : common_divisor(b, a % b);
}

static bool equation_solve(struct equation *equation, int first, int64_t low, int64_t high) {
    if (first == equation->count || high < 0)
        return low <= 0 && high >= 0;
    struct equation_term term = equation->terms[first];
    int64_t reach = 0, divisor = term.stride;
    for (int i = first + 1; i < equation->count; i++) {
        reach += equation->terms[i].stride * equation->terms[i].most;
        divisor = common_divisor(divisor, equation->terms[i].stride);
    }
    if (high / divisor * divisor < low)
        return false;
    int64_t x = low > reach ? (low - reach + term.stride - 1) / term.stride : 0;
    for (; x <= term.most && x * term.stride <= high; x++)
        if (--equation->budget < 0 ||
            equation_solve(equation, first + 1, low - x * term.stride, high - x * term.stride))
            return true;
    return false;
}

bool views_overlap(const struct view *a, const struct view *b) {
    if (view_bytes(a) == 0 || view_bytes(b) == 0)
        return false;
    int64_t distance = (int64_t)b->offset - (int64_t)a->offset;
    struct equation equation = {.low = distance - (int64_t)dtype_size(a->dtype) + 1,
                                .high = distance + (int64_t)dtype_size(b->dtype) - 1,
                                .budget = SEARCH_STEPS};
    for (int axis = 0; axis < a->shape.rank; axis++)
        equation_add(&equation, view_stride(a, axis), 0, a->shape.dims[axis] - 1);
    for (int axis = 0; axis < b->shape.rank; axis++)
        equation_add(&equation, -view_stride(b, axis), 0, b->shape.dims[axis] - 1);
    return equation_solve(&equation, 0, equation.low, equation.high);
}

/* Two elements coincide if some difference of their indices, first non-zero at `lead`, goes
 * nowhere. */
bool view_overlaps_itself(const struct view *view) {
    if (!view->strided || view_bytes(view) == 0)
        return false;
    for (int lead = 0; lead < view->shape.rank; lead++) {
        if (view->shape.dims[lead] == 1)
            continue;
        struct equation equation = {.budget = SEARCH_STEPS};
        for (int axis = lead; axis < view->shape.rank; axis++) {
            int64_t last = view->shape.dims[axis] - 1;
            equation_add(&equation, view_stride(view, axis), axis == lead ? 1 : -last, last);
        }
        if (equation_solve(&equation, 0, equation.low, equation.high))
            return true;
    }
    return false;
}

bool views_equal(const struct view *a, const struct view *b) {
    bool equal = a->dtype == b->dtype && a->offset == b->offset && a->shape.rank == b->shape.rank;
    for (int axis = 0; equal && axis < a->shape.rank; axis++)
        equal = a->shape.dims[axis] == b->shape.dims[axis] &&
                view_stride(a, axis) == view_stride(b, axis);
    return equal;
}

void view_simplify(struct view *view) {
    if (!view->strided)
        return;
    bool dense = true;
    for (int axis = 0; axis < view->shape.rank; axis++) {
        if (view->shape.dims[axis] == 1)
            view->strides[axis] = 0;
        else
            dense &= view->strides[axis] == dense_stride(view, axis);
    }
    view->strided = !dense && view_bytes(view) > 0;
}

bool view_fills(const struct view *view, struct extent extent) {
    return view_bytes(view) == extent.end - extent.begin;
}

static int compare_pieces(const void *first, const void *second) {
    const struct extent *a = first, *b = second;
    return (a->begin > b->begin) - (a->begin < b->begin);
}

/* Of pieces that are all one size. Returns how many are left. */
static size_t pieces_join(struct extent *pieces, size_t count) {
    bool sorted = true;
    for (size_t i = 1; i < count; i++)
        sorted &= pieces[i - 1].begin <= pieces[i].begin;
    if (!sorted)
        qsort(pieces, count, sizeof *pieces, compare_pieces);
    size_t last = 0;
    for (size_t i = 1; i < count; i++) {
        if (pieces[i].begin > pieces[last].end)
            pieces[++last].begin = pieces[i].begin;
        pieces[last].end = pieces[i].end;
    }
    return last + 1;
}

/* The shortest strides make one solid piece, and each of the others repeats what there is so far.
 */
struct extent *view_pieces(const struct view *view, size_t most, size_t *count) {
    struct equation axes = {0};
    for (int axis = 0; axis < view->shape.rank; axis++)
        equation_add(&axes, view_stride(view, axis), 0, view->shape.dims[axis] - 1);
    uint64_t begin = view->offset - (uint64_t)axes.low, size = dtype_size(view->dtype), total = 1;
    for (; axes.count > 0 && (uint64_t)axes.terms[axes.count - 1].stride <= size; axes.count--)
        size += (uint64_t)(axes.terms[axes.count - 1].stride * axes.terms[axes.count - 1].most);
    for (int i = 0; i < axes.count; i++)
        if (__builtin_mul_overflow(total, axes.terms[i].most + 1, &total) || total > most)
            return NULL;
    struct extent *pieces = malloc(total * sizeof *pieces);
    if (!pieces)
        return NULL;
    pieces[0] = (struct extent){.begin = begin, .end = begin + size};
    size_t made = 1;
    for (int i = axes.count; i-- > 0;) {
        uint64_t stride = (uint64_t)axes.terms[i].stride;
        size_t period = made, end = made * (size_t)(axes.terms[i].most + 1);
        for (; made < end; made++)
            pieces[made] = (struct extent){.begin = pieces[made - period].begin + stride,
                                           .end = pieces[made - period].end + stride};
    }
    *count = pieces_join(pieces, made);
    return pieces;
}

uint64_t view_element_count(const struct view *view) {
    return view_bytes(view) / dtype_size(view->dtype);
}

uint64_t view_element_offset(const struct view *view, uint64_t index) {
    int64_t offset = (int64_t)view->offset;
    for (int axis = view->shape.rank; axis-- > 0; index /= (uint64_t)view->shape.dims[axis])
        offset += (int64_t)(index % (uint64_t)view->shape.dims[axis]) * view_stride(view, axis);
    return (uint64_t)offset;
}
