/* Requests that outlast the job that they came of. */
#include "daemon/fusion/plan.h"
#include "proto/error.h"
#include "proto/view.h"

#include <stdlib.h>
#include <string.h>

size_t binding_element_bytes(const struct binding *binding) {
    uint64_t bytes;
    return binding->elements && view_dense_bytes(binding->dtype, &binding->shape, &bytes, NULL)
               ? bytes
               : 0;
}

static size_t in_words(size_t bytes) {
    return (size_t)divide_up((int64_t)bytes, 8) * 8;
}

static void *put(char **end, const void *data, size_t bytes) {
    if (!data)
        return NULL;
    *end += in_words(bytes);
    return memcpy(*end - in_words(bytes), data, bytes);
}

struct plan_request *plan_request_copy(const struct graph *graph,
                                       const struct plan_request *request,
                                       struct gpufuse_error *error) {
    size_t inputs = graph->input_count * sizeof(struct binding);
    size_t outputs = graph->output_count * sizeof(struct binding);
    size_t overlaps = request->overlap_count * sizeof(struct overlap), elements = 0;
    for (size_t i = 0; i < graph->input_count; i++)
        elements += in_words(binding_element_bytes(&request->inputs[i]));
    struct plan_request *copy = malloc(sizeof *copy + inputs + outputs + overlaps + elements);
    if (!copy) {
        error_out_of_memory(error);
        return NULL;
    }
    char *end = (char *)(copy + 1);
    struct binding *bindings = put(&end, request->inputs, inputs);
    *copy = *request;
    copy->inputs = bindings;
    copy->outputs = put(&end, request->outputs, outputs);
    copy->overlaps = put(&end, request->overlaps, overlaps);
    for (size_t i = 0; bindings && i < graph->input_count; i++)
        bindings[i].elements = put(&end, bindings[i].elements, binding_element_bytes(&bindings[i]));
    return copy;
}
