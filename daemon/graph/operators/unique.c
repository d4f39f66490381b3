/* Unique, on the host. It sorts slices, each of which is one element if no axis is given. The two
 * zeros are equal, and so are all NaNs, which come last. */
#include "daemon/graph/operators/lowerings.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The input, seen as [outer, count, inner]. */
struct slices {
    const struct inline_tensor *tensor;
    size_t outer, count, inner;
};

/* Slices that are equal. */
struct kind_of_slice {
    int64_t first, count;
    size_t start; /* among the sorted ones */
};

static int compare_elements(enum gpufuse_dtype dtype, union element a, union element b) {
    if (dtype == GPUFUSE_U64)
        return ((uint64_t)a.integer > (uint64_t)b.integer) -
               ((uint64_t)a.integer < (uint64_t)b.integer);
    if (!dtype_is_float(dtype))
        return (a.integer > b.integer) - (a.integer < b.integer);
    if (isnan(a.real) || isnan(b.real))
        return !isnan(b.real) - !isnan(a.real);
    return (a.real > b.real) - (a.real < b.real);
}

static int compare_slices(const struct slices *slices, size_t a, size_t b) {
    const struct inline_tensor *x = slices->tensor;
    for (size_t row = 0; slices->inner > 0 && row < slices->outer; row++) {
        size_t start = row * slices->count * slices->inner;
        for (size_t at = start; at < start + slices->inner; at++) {
            int order =
                compare_elements(x->dtype, element_load(x->dtype, x->data, at + a * slices->inner),
                                 element_load(x->dtype, x->data, at + b * slices->inner));
            if (order != 0)
                return order;
        }
    }
    return 0;
}

static int compare_places(const void *left, const void *right, void *slices) {
    size_t a = *(const size_t *)left, b = *(const size_t *)right;
    int order = compare_slices(slices, a, b);
    return order != 0 ? order : (a > b) - (a < b);
}

static int compare_firsts(const void *left, const void *right) {
    const struct kind_of_slice *a = left, *b = right;
    return (a->first > b->first) - (a->first < b->first);
}

static int64_t *new_list(struct host_call *call, size_t output, size_t length) {
    int64_t *list = NEW_ARRAY(call->arena, int64_t, length);
    call->out[output] = (struct inline_tensor){GPUFUSE_I64, {1, {(int64_t)length}}, list};
    return list;
}

static void write_results(struct host_call *call, const struct slices *slices, const size_t *sorted,
                          const struct kind_of_slice *kinds, size_t count) {
    int64_t *firsts = new_list(call, 1, count), *inverse = new_list(call, 2, slices->count);
    int64_t *counts = new_list(call, 3, count);
    size_t bytes = slices->inner * dtype_size(slices->tensor->dtype);
    char *values = arena_allocate(call->arena, slices->outer * count, bytes);
    const char *source = slices->tensor->data;
    for (size_t i = 0; i < count; i++) {
        firsts[i] = kinds[i].first;
        counts[i] = kinds[i].count;
        for (int64_t j = 0; j < counts[i]; j++)
            inverse[sorted[kinds[i].start + j]] = (int64_t)i;
        for (size_t row = 0; bytes > 0 && row < slices->outer; row++)
            memcpy(values + (row * count + i) * bytes,
                   source + (row * slices->count + firsts[i]) * bytes, bytes);
    }
    call->out[0].data = values;
}

void compute_unique(struct host_call *call) {
    const struct inline_tensor *x = call->in;
    const struct attribute *given = operation_attribute(call->operation, "axis");
    struct shape shape = shape_from_public(&x->shape);
    shape = given ? shape : SHAPE(shape_count(shape));
    int rank = (int)shape.rank;
    int axis = axis_resolve(&(struct builder){.arena = call->arena},
                            given ? given->value.integer : 0, rank);
    struct slices slices = {.tensor = x,
                            .outer = size_pin(shape_count(shape_part(shape, 0, axis))),
                            .count = size_pin(shape.dims[axis]),
                            .inner = size_pin(shape_count(shape_part(shape, axis + 1, rank)))};
    if (slices.count > 1 && slices.outer * slices.inner == 0)
        arena_refuse(call->arena, "the slices along axis %d are empty", axis);

    size_t *sorted = NEW_ARRAY(call->arena, size_t, slices.count), count = 0;
    for (size_t i = 0; i < slices.count; i++)
        sorted[i] = i;
    qsort_r(sorted, slices.count, sizeof *sorted, compare_places, &slices);
    host_call_check(call);
    struct kind_of_slice *kinds = NEW_ARRAY(call->arena, struct kind_of_slice, slices.count);
    for (size_t i = 0; i < slices.count; i++) {
        if (i == 0 || compare_slices(&slices, sorted[i - 1], sorted[i]) != 0)
            kinds[count++] = (struct kind_of_slice){.first = (int64_t)sorted[i], .start = i};
        kinds[count - 1].count++;
    }
    if (!operation_attribute(call->operation, "sorted")->value.integer)
        qsort(kinds, count, sizeof *kinds, compare_firsts);

    shape.dims[axis] = SIZE((int64_t)count);
    call->out[0] = (struct inline_tensor){.dtype = x->dtype, .shape = shape_in(shape, NULL)};
    write_results(call, &slices, sorted, kinds, count);
}
