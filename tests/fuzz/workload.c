/* Workloads in msgpack or JSON, through the whole compiler to kernel source, in both tiers.
 * The input's length
 * picks the target and the size of every symbolic dimension. */
#include "client/import/imported.h"
#include "daemon/graph/operators/table.h"
#include "daemon/kernels/explain.h"
#include "daemon/kernels/kernel.h"
#include "daemon/kernels/targets/targets.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_OPERATIONS = 1000, MAX_PORTS = 32, MAX_SHAPE_ELEMENTS = 64 };

static int discard(void *context, const char *data, size_t size) {
    (void)context, (void)data, (void)size;
    return 0;
}

/* A daemon holds a tensor for every port, so none is larger than a tensor can be. */
static bool bind_port(const struct graph_port *port, int64_t dimension, const void *ones,
                      struct binding *binding) {
    *binding = (struct binding){
        .dtype = port->dtype, .shape = port->shape, .elements = port->sets_shape ? ones : NULL};
    if (port->takes_any_shape && !port->sets_shape)
        binding->shape.rank = (int)(dimension % 3);
    for (int axis = 0; axis < binding->shape.rank; axis++)
        if (port->symbols[axis] || port->takes_any_shape)
            binding->shape.dims[axis] = dimension;
    uint64_t size;
    return view_dense_bytes(port->dtype, &binding->shape, &size, NULL) &&
           (!port->sets_shape || size <= MAX_SHAPE_ELEMENTS * sizeof(int64_t));
}

/* As the tuner would, but of one candidate for each unit. */
static void write_candidates(const struct plan *plan, size_t choice) {
    for (size_t i = 0; i < plan->unit_count; i++) {
        const struct unit *unit = &plan->units[i];
        struct gpufuse_error error = {0};
        struct schedule candidates[MAX_CANDIDATES];
        size_t count = schedule_candidates(plan, unit, EFFORT_EXHAUSTIVE, candidates);
        if (count == 0)
            continue;
        struct kernel_set *set =
            kernel_set_write(plan, unit, &candidates[choice % count], TIER_SPECIALISED, &error);
        explained(set != NULL, &error);
        kernel_set_free(set);
    }
}

static void compile(const struct graph *graph, size_t choice) {
    static const char *const targets[] = {"portable", "cpu", "nvidia-sm80", "nvidia-sm90"};
    static const int64_t dimensions[] = {0, 1, 7, 64, 1000};
    int64_t ones[MAX_SHAPE_ELEMENTS];
    for (int i = 0; i < MAX_SHAPE_ELEMENTS; i++)
        ones[i] = 1;
    struct binding inputs[MAX_PORTS], constant;
    const void *constants[MAX_PORTS];
    if (graph->input_count > MAX_PORTS || graph->constant_count > MAX_PORTS)
        return;
    for (size_t i = 0; i < graph->input_count; i++)
        if (!bind_port(&graph->inputs[i], dimensions[choice % 5], ones, &inputs[i]))
            return;
    for (size_t i = 0; i < graph->constant_count; i++)
        if (!bind_port(&graph->constants[i], 0, constants[i] = ones, &constant))
            return;

    struct gpufuse_error error = {0};
    struct target target;
    require(target_named(targets[choice % 4], &target, NULL), "the target is known");
    struct plan_request request = {
        .scope = SCOPE_CLASS, .target = &target, .inputs = inputs, .constants = constants};
    struct plan *plan = plan_build(graph, &request, &error);
    if (!explained(plan != NULL, &error))
        return;
    explained(plans_explain(&plan, NULL, 1, true, &(msgpack_packer){NULL, discard}, &error),
              &error);
    write_candidates(plan, choice);
    plan_free(plan);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct gpufuse_error error = {0};
    enum gpufuse_format format =
        size > 0 && data[0] == '{' ? GPUFUSE_FORMAT_JSON : GPUFUSE_FORMAT_MSGPACK;
    struct gpufuse_import *import = gpufuse_import_memory(format, data, size, NULL, &error);
    struct graph *graph = import ? graph_load(&import->tree, MAX_OPERATIONS, &error) : NULL;
    gpufuse_import_free(import);
    if (explained(graph != NULL, &error)) {
        for (size_t i = 0; i < graph->stage_count; i++)
            compile(graph->stages[i], size + i);
        if (!graph->script)
            compile(graph, size);
        graph_free(graph);
    }
    return 0;
}
