#include "daemon/server/jobs/operands.h"

#include "daemon/base/allocate.h"
#include "daemon/runtime/dispatch/scheduler.h"
#include "daemon/server/connections/handles.h"
#include "daemon/server/objects/geometry.h"
#include "proto/dtype.h"

#include <string.h>

#define VECTOR_BYTES 16
#define MAX_SHAPE_BYTES MIB
#define MAX_COMPARISONS 1000000
#define MAX_CONFLICT_PAIRS 1024 /* jobs with more are taken to conflict */

bool operands_reserve(struct operands *operands, size_t input_count, size_t output_count,
                      struct gpufuse_error *error) {
    size_t count = input_count + output_count;
    size_t each = sizeof(struct operand) + sizeof(struct binding) + sizeof(struct operand *);
    size_t bytes = count * each + (SLOT_STAGING + count) * sizeof(struct slot_use);
    if (!buffer_reserve(&operands->block, bytes))
        return error_out_of_memory(error);
    operands->input_count = input_count;
    operands->count = count;
    operands->slot_count = SLOT_STAGING;
    operands->list = memset(operands->block.data, 0, bytes);
    operands->bindings = (struct binding *)(operands->list + count);
    operands->order = (struct operand **)(operands->bindings + count);
    operands->slots = (struct slot_use *)(operands->order + count);
    return true;
}

void operands_clear(struct operands *operands) {
    for (size_t i = 0; i < operands->slot_count; i++)
        memory_release(operands->slots[i].memory);
    for (size_t i = 0; i < operands->count; i++) {
        client_tensor_release(operands->list[i].tensor);
        free((void *)operands->bindings[i].elements);
    }
    operands->input_count = operands->count = operands->slot_count = operands->overlaps.size = 0;
}

void operands_free(struct operands *operands) {
    operands_clear(operands);
    buffer_free(&operands->block);
    buffer_free(&operands->overlaps);
}

void operand_copy(struct operand *operand, const struct operand *source) {
    struct operand copy = {.tensor = source->tensor,
                           .view = source->view,
                           .extent = source->extent,
                           .offers = source->offers};
    if (copy.tensor)
        copy.tensor->references++;
    client_tensor_release(operand->tensor);
    *operand = copy;
}

void operand_clear(struct operand *operand) {
    operand_copy(operand, &(struct operand){0});
}

void operand_set(struct operand *operand, struct client_tensor *tensor) {
    *operand = (struct operand){.tensor = tensor,
                                .view = tensor->whole,
                                .extent = {.begin = 0, .end = tensor->bytes},
                                .offers = tensor->offers};
    tensor->references++;
}

bool operand_bind(struct operand *operand, struct client *client, const msgpack_object *binding,
                  struct gpufuse_error *error) {
    uint64_t number;
    struct handle *handle = view_read_handle(binding, &number, error)
                                ? handle_find(client, HANDLE_TENSOR, number, error)
                                : NULL;
    if (!handle)
        return false;
    struct client_tensor *tensor = handle->object;
    struct view view = tensor->whole;
    struct extent extent;
    if (!view_read(binding, &view, error) || !view_check(&view, tensor->bytes, &extent, error))
        return false;
    if (tensor->storage_offset % dtype_size(view.dtype) != 0)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the tensor's place in its memfd is not aligned for %s",
                         dtype_name(view.dtype));
    view_simplify(&view);
    operand_set(operand, tensor);
    operand->view = view;
    operand->extent = extent;
    return true;
}

/* Clusters */

static uint64_t operand_begin(const struct operand *operand) {
    return operand->tensor->storage_offset + operand->extent.begin;
}

static uint64_t operand_end(const struct operand *operand) {
    return operand->tensor->storage_offset + operand->extent.end;
}

static struct view operand_view_in_storage(const struct operand *operand) {
    struct view view = operand->view;
    view.offset += operand->tensor->storage_offset;
    return view;
}

static int compare_storage(const struct operand *a, const struct operand *b) {
    uintptr_t first = (uintptr_t)a->tensor->storage, second = (uintptr_t)b->tensor->storage;
    return (first > second) - (first < second);
}

static int compare_operands(const void *first, const void *second) {
    const struct operand *a = *(struct operand *const *)first,
                         *b = *(struct operand *const *)second;
    int order = compare_storage(a, b);
    if (order != 0)
        return order;
    if (operand_begin(a) != operand_begin(b))
        return operand_begin(a) < operand_begin(b) ? -1 : 1;
    return (a > b) - (a < b);
}

static int compare_overlaps(const void *first, const void *second) {
    const struct overlap *a = first, *b = second;
    if (a->output != b->output)
        return a->output < b->output ? -1 : 1;
    return (a->input > b->input) - (a->input < b->input);
}

static const char *output_name(const struct graph *graph, size_t index) {
    return graph ? graph->outputs[index].name : "destination";
}

static bool operands_compare(struct operands *operands, size_t output, size_t other,
                             const struct graph *graph, struct gpufuse_error *error) {
    size_t first = operands->input_count;
    struct view a = operand_view_in_storage(&operands->list[output]);
    struct view b = operand_view_in_storage(&operands->list[other]);
    if (!views_overlap(&a, &b))
        return true;
    if (other >= first)
        return error_set(error, GPUFUSE_ERROR_INVALID, "the outputs \"%s\" and \"%s\" overlap",
                         output_name(graph, other - first), output_name(graph, output - first));
    struct overlap overlap = {.input = other,
                              .output = output - first,
                              .exact = views_equal(&a, &b),
                              .resident = !operands->list[output].tensor->is_shared};
    return buffer_append(&operands->overlaps, &overlap, sizeof overlap) ||
           error_out_of_memory(error);
}

static bool cluster_compare(struct operands *operands, struct operand **members, size_t count,
                            const struct graph *graph, struct gpufuse_error *error) {
    size_t comparisons = 0;
    for (size_t i = 0; i < count; i++) {
        size_t output = (size_t)(members[i] - operands->list);
        if (output < operands->input_count)
            continue;
        if ((comparisons += count) > MAX_COMPARISONS)
            return error_set(error, GPUFUSE_ERROR_LIMIT,
                             "too many of the job's views are interleaved in one tensor");
        for (size_t j = 0; j < count; j++) {
            size_t other = (size_t)(members[j] - operands->list);
            if (other < output && !operands_compare(operands, output, other, graph, error))
                return false;
        }
    }
    return true;
}

static void cluster_place(struct operands *operands, struct operand **members, size_t count,
                          uint64_t end) {
    uint64_t base = operand_begin(members[0]) / VECTOR_BYTES * VECTOR_BYTES;
    bool staged = false;
    for (size_t i = 0; i < count; i++)
        staged |= !members[i]->tensor->memory;
    for (size_t i = 0; i < count; i++) {
        const struct client_tensor *tensor = members[i]->tensor;
        members[i]->slot = staged ? operands->slot_count : 0;
        members[i]->position = members[i]->view.offset +
                               (staged ? tensor->storage_offset - base : tensor->memory_offset);
    }
    if (staged)
        operands->slots[operands->slot_count++].bytes = end - base;
}

static bool operands_cluster(struct operands *operands, const struct graph *graph,
                             struct gpufuse_error *error) {
    struct operand **order = operands->order;
    size_t count = 0;
    for (struct operand *each = operands->list; each < operands->list + operands->count; each++)
        if (each->tensor && each->extent.begin < each->extent.end)
            order[count++] = each;
    qsort(order, count, sizeof *order, compare_operands);
    for (size_t first = 0, next; first < count; first = next) {
        uint64_t end = operand_end(order[first]);
        for (next = first + 1; next < count && compare_storage(order[first], order[next]) == 0 &&
                               operand_begin(order[next]) < end;
             next++)
            end = operand_end(order[next]) > end ? operand_end(order[next]) : end;
        if (!cluster_compare(operands, order + first, next - first, graph, error))
            return false;
        cluster_place(operands, order + first, next - first, end);
    }
    if (operands->overlaps.size > 0)
        qsort(operands->overlaps.data, operands->overlaps.size / sizeof(struct overlap),
              sizeof(struct overlap), compare_overlaps);
    return true;
}

bool operands_arrange(struct operands *operands, const struct graph *graph,
                      struct gpufuse_error *error) {
    for (size_t i = operands->input_count; i < operands->count; i++)
        if (view_overlaps_itself(&operands->list[i].view))
            return error_set(error, GPUFUSE_ERROR_INVALID,
                             "the strides of the output \"%s\" make it overlap itself",
                             output_name(graph, i - operands->input_count));
    if (!operands_cluster(operands, graph, error))
        return false;
    for (size_t i = 0; i < operands->count; i++) {
        const struct view *view = &operands->list[i].view;
        struct binding *binding = &operands->bindings[i];
        *binding = (struct binding){.dtype = view->dtype,
                                    .shape = view->shape,
                                    .strided = view->strided,
                                    .unaligned = operands->list[i].position % VECTOR_BYTES != 0,
                                    .is_unbound = operands->list[i].origin != TENSOR_BOUND};
        binding->loose_axes = operands->list[i].tensor ? operands->list[i].tensor->loose_axes : 0;
        memcpy(binding->strides, view->strides, sizeof binding->strides);
    }
    return true;
}

struct plan_request operands_plan_request(const struct operands *operands) {
    bool has_outputs = operands->count > operands->input_count;
    return (struct plan_request){
        .scope = SCOPE_CLASS,
        .inputs = operands->bindings,
        .outputs = has_outputs ? operands->bindings + operands->input_count : NULL,
        .overlaps = (const struct overlap *)operands->overlaps.data,
        .overlap_count = operands->overlaps.size / sizeof(struct overlap),
    };
}

static bool operands_write_over(const struct operands *writer, const struct operands *other) {
    for (const struct operand *a = writer->list + writer->input_count;
         a < writer->list + writer->count; a++)
        for (const struct operand *b = other->list;
             !a->is_carried && b < other->list + other->count; b++)
            if (a->tensor && b->tensor && compare_storage(a, b) == 0 &&
                operand_begin(a) < operand_end(b) && operand_begin(b) < operand_end(a))
                return true;
    return false;
}

static size_t operands_count_given(const struct operands *operands) {
    size_t count = 0;
    for (size_t i = 0; i < operands->count; i++)
        count += !operands->list[i].is_carried;
    return count;
}

bool operands_conflict(const struct operands *first, const struct operands *second) {
    return operands_count_given(first) * operands_count_given(second) > MAX_CONFLICT_PAIRS ||
           operands_write_over(first, second) || operands_write_over(second, first);
}

/* Damage */

static struct extent operand_extent_in_storage(const struct operand *operand) {
    return (struct extent){.begin = operand_begin(operand), .end = operand_end(operand)};
}

const struct failure *operand_find_failure(const struct operand *input, uint64_t moment) {
    if (!input->tensor || damage_is_none(&input->tensor->storage->damage))
        return NULL;
    struct view view = operand_view_in_storage(input);
    return damage_find(&input->tensor->storage->damage, &view, operand_extent_in_storage(input),
                       input->tensor->is_shared ? moment : 0);
}

void operands_record_outcome(const struct operands *operands, struct failure *failure) {
    for (size_t i = operands->input_count; i < operands->count; i++) {
        const struct operand *output = &operands->list[i];
        if (!output->tensor ||
            (failure ? output->is_carried : damage_is_none(&output->tensor->storage->damage)))
            continue;
        struct damage *damage = &output->tensor->storage->damage;
        struct view view = operand_view_in_storage(output);
        if (failure)
            damage_add(damage, &view, operand_extent_in_storage(output), failure);
        else
            damage_mend(damage, &view, operand_extent_in_storage(output));
    }
}

bool operands_have_shared_output(const struct operands *operands) {
    for (size_t i = operands->input_count; i < operands->count; i++)
        if (operands->list[i].tensor && operands->list[i].tensor->is_shared)
            return true;
    return false;
}

/* Inputs that set a shape */

bool operands_have_resident_shapes(const struct operands *operands, const struct graph *graph) {
    for (size_t i = 0; i < operands->input_count; i++)
        if (graph->inputs[i].sets_shape && !operands->list[i].tensor->is_shared)
            return true;
    return false;
}

static void *operand_read(const struct operand *operand, struct stream *chores,
                          struct gpufuse_error *error) {
    const struct client_tensor *tensor = operand->tensor;
    size_t size = dtype_size(operand->view.dtype), count = view_element_count(&operand->view);
    uint64_t begin = operand->extent.begin, span = operand->extent.end - begin;
    if (count * size > MAX_SHAPE_BYTES || span > MAX_SHAPE_BYTES) {
        error_set(error, GPUFUSE_ERROR_LIMIT, "it sets a shape, and so may span at most 1 MiB");
        return NULL;
    }
    char *elements = allocate(count * size + span, 1, error);
    if (!elements || count == 0)
        return elements;
    char *copy = elements + count * size;
    struct transfer download = {.kind = TRANSFER_DOWNLOAD,
                                .memory = tensor->memory,
                                .offset = begin,
                                .bytes = span,
                                .host = copy};
    if (tensor->is_shared) {
        memcpy(copy, tensor->host + begin, span);
    } else if (!scheduler_transfer(tensor->engine->scheduler, chores, &download, error)) {
        free(elements);
        return NULL;
    }
    for (size_t i = 0; i < count; i++)
        memcpy(elements + i * size, copy + (view_element_offset(&operand->view, i) - begin), size);
    return elements;
}

bool operands_read_shapes(struct operands *operands, const struct graph *graph,
                          struct stream *chores, struct gpufuse_error *error) {
    for (size_t i = 0; i < operands->input_count; i++)
        if (graph->inputs[i].sets_shape &&
            !(operands->bindings[i].elements = operand_read(&operands->list[i], chores, error)))
            return error_prefix(error, "input \"%s\"", graph->inputs[i].name);
    return true;
}
