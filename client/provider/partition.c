#include "client/provider/partition.h"

#include "client/import/files.h"
#include "client/provider/excerpt.h"

static void variants_free(struct partition *partition) {
    while (partition->variants) {
        struct variant *variant = partition->variants;
        partition->variants = variant->next;
        gpufuse_workload_free(variant->workload);
        json_decref(variant->shapes);
        free(variant);
    }
}

static struct variant *variant_load(struct partition *partition, const struct host_tensor *misfits,
                                    struct gpufuse_error *error) {
    struct excerpt excerpt = {.outline = partition->outline,
                              .nodes = partition->outline->nodes,
                              .node_count = partition->outline->node_count,
                              .misfits = misfits};
    struct gpufuse_workload *workload = excerpt_load(&excerpt, partition->link, error);
    struct variant *variant = workload ? malloc(sizeof *variant) : NULL;
    if (!variant) {
        if (workload)
            error_out_of_memory(error);
        gpufuse_workload_free(workload);
        return NULL;
    }
    *variant = (struct variant){.workload = workload, .shapes = json_object()};
    struct variant **end = &partition->variants;
    while (*end)
        end = &(*end)->next;
    return *end = variant;
}

/* Loads the declared one, unless this connection has it. */
static bool partition_refresh(void *context, struct gpufuse_error *error) {
    struct partition *partition = context;
    if (partition->generation != partition->link->generation)
        variants_free(partition);
    partition->generation = partition->link->generation;
    return partition->variants || variant_load(partition, NULL, error);
}

/* The size that the first axis of this name has. */
static int64_t symbol_size(const struct gpufuse_workload *workload,
                           const struct host_tensor *inputs, const char *symbol) {
    for (size_t i = 0;; i++) {
        const struct gpufuse_port *port = gpufuse_workload_input(workload, i);
        for (int axis = 0; axis < port->shape.rank; axis++)
            if (port->symbols[axis] && strcmp(port->symbols[axis], symbol) == 0)
                return inputs[i].shape.dims[axis];
    }
}

static bool workload_takes(const struct gpufuse_workload *workload,
                           const struct host_tensor *inputs) {
    const struct gpufuse_port *port;
    for (size_t i = 0; (port = gpufuse_workload_input(workload, i)); i++) {
        if (port->shape.rank != inputs[i].shape.rank)
            return false;
        for (int axis = 0; axis < port->shape.rank; axis++) {
            const char *symbol = port->symbols[axis];
            if (inputs[i].shape.dims[axis] !=
                (symbol ? symbol_size(workload, inputs, symbol) : port->shape.dims[axis]))
                return false;
        }
    }
    return true;
}

static bool weights_adopt(struct partition *partition, const OrtKernelContext *context,
                          struct gpufuse_error *error) {
    const struct host *host = partition->host;
    bool done = true, may_differ = false;
    for (size_t i = 0; done && i < partition->operand_count; i++) {
        struct outline_value *value = partition->operands[i];
        const OrtValue *elements;
        if (value && value->constant)
            done = HOST_CALL(host, error, KernelContext_GetInput, context, i, &elements) &&
                   outline_replace_constant(host, partition->outline, value, elements, &may_differ,
                                            error);
    }
    if (may_differ)
        variants_free(partition);
    return partition->has_weights = done;
}

struct variant *partition_variant(struct partition *partition, const OrtKernelContext *context,
                                  const struct host_tensor *inputs, struct gpufuse_error *error) {
    struct variant *variant = NULL;
    pthread_mutex_lock(&partition->lock);
    if ((partition->has_weights || weights_adopt(partition, context, error)) &&
        partition_refresh(partition, error)) {
        variant = partition->variants;
        while (variant && !workload_takes(variant->workload, inputs))
            variant = variant->next;
        if (!variant)
            variant = variant_load(partition, inputs, error);
    }
    pthread_mutex_unlock(&partition->lock);
    return variant;
}

static bool place_find(const struct host *host, const OrtValueInfo **values, size_t count,
                       const char *name, size_t *place, struct gpufuse_error *error) {
    for (*place = 0; *place < count; ++*place) {
        const char *each = "";
        if (values[*place] && !HOST_CALL(host, error, GetValueInfoName, values[*place], &each))
            return false;
        if (strcmp(each, name) == 0)
            return true;
    }
    return error_set(error, GPUFUSE_ERROR_SYSTEM, "the fused node lacks \"%s\"", name);
}

static bool operands_find(struct partition *partition, const OrtValueInfo **values, size_t count,
                          struct gpufuse_error *error) {
    partition->operand_count = count;
    partition->operands = zone_allocate(&partition->outline->zone, count * sizeof(void *), error);
    for (size_t i = 0; partition->operands && i < count; i++) {
        const char *name = "";
        if (values[i] && !HOST_CALL(partition->host, error, GetValueInfoName, values[i], &name))
            return false;
        partition->operands[i] = outline_find(partition->outline, name);
    }
    return partition->operands != NULL;
}

static bool places_find(struct partition *partition, const OrtNode *fused,
                        struct gpufuse_error *error) {
    const struct host *host = partition->host;
    const struct gpufuse_workload *workload = partition->variants->workload;
    msgpack_zone *zone = &partition->outline->zone;
    size_t ins = partition->input_count = gpufuse_workload_input_count(workload);
    size_t outs = partition->output_count = gpufuse_workload_output_count(workload);
    const OrtValueInfo **values = NULL;
    size_t reads, writes;
    bool done = HOST_CALL(host, error, Node_GetNumInputs, fused, &reads) &&
                HOST_CALL(host, error, Node_GetNumOutputs, fused, &writes) &&
                (values = zone_allocate(zone, (reads + writes) * sizeof(void *), error)) &&
                (partition->places = zone_allocate(zone, (ins + outs) * sizeof(size_t), error)) &&
                HOST_CALL(host, error, Node_GetInputs, fused, values, reads) &&
                HOST_CALL(host, error, Node_GetOutputs, fused, values + reads, writes) &&
                operands_find(partition, values, reads, error);
    for (size_t i = 0; done && i < ins; i++)
        done = place_find(host, values, reads, gpufuse_workload_input(workload, i)->name,
                          &partition->places[i], error);
    for (size_t i = 0; done && i < outs; i++)
        done = place_find(host, values + reads, writes, gpufuse_workload_output(workload, i)->name,
                          &partition->places[ins + i], error);
    return done;
}

struct partition *partition_create(const struct host *host, struct link *link,
                                   const OrtGraph *graph, const OrtNode *fused,
                                   struct gpufuse_error *error) {
    struct partition *partition = malloc(sizeof *partition);
    if (!partition) {
        error_out_of_memory(error);
        return NULL;
    }
    *partition = (struct partition){.host = host,
                                    .link = link,
                                    .outline = outline_read(host, graph, error),
                                    .lock = PTHREAD_MUTEX_INITIALIZER};
    if (partition->outline && link_use(link, partition_refresh, partition, error) &&
        places_find(partition, fused, error))
        return partition;
    partition_free(partition);
    return NULL;
}

void partition_free(struct partition *partition) {
    if (!partition)
        return;
    variants_free(partition);
    outline_free(partition->outline);
    free(partition);
}
