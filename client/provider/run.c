#include "client/provider/run.h"

#include "proto/buffer.h"

enum { ALIGNMENT = 256, MOST_REMEMBERED_SHAPES = 4096 };

struct run {
    struct partition *partition;
    OrtKernelContext *context;
    struct host_tensor *inputs;
    struct gpufuse_part *parts; /* the inputs', and then `results` */
    struct gpufuse_part *results;
    struct gpufuse_shape *shapes;    /* the outputs' */
    struct gpufuse_tensor **tensors; /* room for a handle for each part */
    struct variant *variant;
    struct slab *input_slab, *output_slab;
};

static size_t part_size(const struct gpufuse_part *part) {
    size_t size = gpufuse_dtype_size(part->dtype);
    for (int axis = 0; axis < part->shape.rank; axis++)
        size *= (size_t)part->shape.dims[axis];
    return size;
}

static struct gpufuse_tensor *part_view(const struct gpufuse_part *part,
                                        struct gpufuse_error *error) {
    return gpufuse_tensor_view(part->tensor, part->dtype, part->offset, &part->shape, NULL, error);
}

/* Gives the parts their places, in a slab that it returns. */
static struct slab *parts_place(struct link *link, struct gpufuse_part *parts, size_t count,
                                struct gpufuse_error *error) {
    size_t size = 0;
    for (size_t i = 0; i < count; i++) {
        parts[i].offset = (int64_t)size;
        size += (part_size(&parts[i]) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    struct slab *slab = link_take_slab(link, size, error);
    for (size_t i = 0; slab && i < count; i++)
        parts[i].tensor = slab->tensor;
    return slab;
}

static bool inputs_stage(struct run *run, struct gpufuse_error *error) {
    size_t count = run->partition->input_count;
    for (size_t i = 0; i < count; i++) {
        run->parts[i].dtype = gpufuse_workload_input(run->variant->workload, i)->dtype;
        run->parts[i].shape = run->inputs[i].shape;
    }
    run->input_slab = parts_place(run->partition->link, run->parts, count, error);
    for (size_t i = 0; run->input_slab && i < count; i++)
        if (run->inputs[i].size > 0)
            memcpy(run->input_slab->data + run->parts[i].offset, run->inputs[i].data,
                   run->inputs[i].size);
    return run->input_slab != NULL;
}

static bool results_place(struct run *run, struct gpufuse_error *error) {
    size_t count = run->partition->output_count;
    for (size_t i = 0; i < count; i++) {
        run->results[i].dtype = gpufuse_workload_output(run->variant->workload, i)->dtype;
        run->results[i].shape = run->shapes[i];
    }
    run->output_slab = parts_place(run->partition->link, run->results, count, error);
    return run->output_slab != NULL;
}

static bool results_deliver(const struct run *run, struct gpufuse_error *error) {
    const struct partition *partition = run->partition;
    const struct host *host = partition->host;
    for (size_t i = 0; i < partition->output_count; i++) {
        const struct gpufuse_part *part = &run->results[i];
        OrtValue *value;
        void *data;
        size_t size;
        if (!HOST_CALL(host, error, KernelContext_GetOutput, run->context,
                       partition->places[partition->input_count + i], part->shape.dims,
                       (size_t)part->shape.rank, &value) ||
            !HOST_CALL(host, error, GetTensorMutableData, value, &data) ||
            !HOST_CALL(host, error, GetTensorSizeInBytes, value, &size))
            return false;
        if (size != part_size(part))
            return error_set(error, GPUFUSE_ERROR_UNSUPPORTED,
                             "output \"%s\" is of %s, and the runtime expects another type",
                             gpufuse_workload_output(run->variant->workload, i)->name,
                             gpufuse_dtype_name(part->dtype));
        if (size > 0)
            memcpy(data, run->output_slab->data + part->offset, size);
    }
    return true;
}

static bool job_finish(struct gpufuse_job *job, struct gpufuse_error *error) {
    bool done = gpufuse_job_wait(job, GPUFUSE_FOREVER, error);
    gpufuse_job_free(job);
    return done;
}

/* Outputs whose shapes are known beforehand */

/* All that decides the outputs' shapes. */
static bool key_write(const struct run *run, struct buffer *key) {
    bool done = buffer_reserve(key, 1);
    for (size_t i = 0; done && i < run->partition->input_count; i++) {
        const struct host_tensor *input = &run->inputs[i];
        done = buffer_append(key, input->shape.dims, (size_t)input->shape.rank * sizeof(int64_t));
        if (done && input->size && gpufuse_workload_input(run->variant->workload, i)->sets_shape)
            done = buffer_append(key, input->data, input->size);
    }
    return done;
}

static bool shapes_recall(struct run *run, const struct buffer *key) {
    pthread_mutex_lock(&run->partition->lock);
    const json_t *known = json_object_getn(run->variant->shapes, key->data, key->size);
    if (known)
        memcpy(run->shapes, json_string_value(known), json_string_length(known));
    pthread_mutex_unlock(&run->partition->lock);
    return known != NULL;
}

static bool shapes_learn(struct run *run, const struct buffer *key, struct gpufuse_error *error) {
    struct partition *partition = run->partition;
    for (size_t i = 0; i < partition->input_count; i++)
        run->tensors[i] = part_view(&run->parts[i], error);
    if (!gpufuse_workload_output_shapes(run->variant->workload, run->tensors, run->shapes, error))
        return false;
    size_t size = partition->output_count * sizeof *run->shapes;
    pthread_mutex_lock(&partition->lock);
    if (json_object_size(run->variant->shapes) == MOST_REMEMBERED_SHAPES)
        json_object_clear(run->variant->shapes);
    json_object_setn_new_nocheck(run->variant->shapes, key->data, key->size,
                                 json_stringn_nocheck((const char *)run->shapes, size));
    pthread_mutex_unlock(&partition->lock);
    return true;
}

static bool job_run_bound(struct run *run, struct gpufuse_error *error) {
    struct buffer key = {0};
    bool known = (key_write(run, &key) || error_out_of_memory(error)) &&
                 (shapes_recall(run, &key) || shapes_learn(run, &key, error));
    buffer_free(&key);
    return known && results_place(run, error) &&
           job_finish(gpufuse_submit_parts(run->variant->workload, run->parts, NULL, error), error);
}

/* Outputs whose shapes only the job tells */

static bool workload_sizes_outputs(const struct gpufuse_workload *workload) {
    const struct gpufuse_port *port;
    for (size_t i = 0; (port = gpufuse_workload_output(workload, i)); i++)
        if (port->sized_by_job)
            return true;
    return false;
}

static bool job_run_unbound(struct run *run, struct gpufuse_error *error) {
    size_t count = run->partition->output_count;
    struct gpufuse_tensor **made = run->tensors + run->partition->input_count;
    for (size_t i = 0; i < count; i++)
        run->results[i] = (struct gpufuse_part){.shape.rank = GPUFUSE_UNBOUND};
    struct gpufuse_job *job = gpufuse_submit_parts(run->variant->workload, run->parts, NULL, error);
    bool done = gpufuse_job_wait(job, GPUFUSE_FOREVER, error);
    for (size_t i = 0; done && i < count; i++)
        if ((done = (made[i] = gpufuse_job_output(job, i, error)) != NULL))
            run->shapes[i] = *gpufuse_tensor_shape(made[i]);
    gpufuse_job_free(job);
    done = done && results_place(run, error);
    for (size_t i = 0; done && i < count; i++) {
        struct gpufuse_tensor *view = part_view(&run->results[i], error);
        done = job_finish(gpufuse_copy(view, made[i], error), error);
        gpufuse_tensor_free(view);
    }
    return done;
}

/* The run */

static bool run_attempt(void *context, struct gpufuse_error *error) {
    struct run *run = context;
    struct partition *partition = run->partition;
    run->input_slab = run->output_slab = NULL;
    bool done = (run->variant = partition_variant(partition, run->context, run->inputs, error)) &&
                inputs_stage(run, error) &&
                (workload_sizes_outputs(run->variant->workload) ? job_run_unbound(run, error)
                                                                : job_run_bound(run, error)) &&
                results_deliver(run, error);
    for (size_t i = 0; i < partition->input_count + partition->output_count; i++) {
        gpufuse_tensor_free(run->tensors[i]);
        run->tensors[i] = NULL;
    }
    link_return_slab(partition->link, run->output_slab);
    link_return_slab(partition->link, run->input_slab);
    return done;
}

static bool inputs_read(struct run *run, struct gpufuse_error *error) {
    const struct partition *partition = run->partition;
    for (size_t i = 0; i < partition->input_count; i++) {
        const OrtValue *value;
        if (!HOST_CALL(partition->host, error, KernelContext_GetInput, run->context,
                       partition->places[i], &value) ||
            !host_tensor_read(partition->host, value, &run->inputs[i], error))
            return false;
    }
    return true;
}

bool partition_run(struct partition *partition, OrtKernelContext *context,
                   struct gpufuse_error *error) {
    size_t count = partition->input_count + partition->output_count;
    struct run run = {.partition = partition,
                      .context = context,
                      .inputs = calloc(count, sizeof *run.inputs),
                      .parts = calloc(count, sizeof *run.parts),
                      .shapes = calloc(count, sizeof *run.shapes),
                      .tensors = calloc(count, sizeof(void *))};
    bool done = run.inputs && run.parts && run.shapes && run.tensors;
    if (done) {
        run.results = run.parts + partition->input_count;
        done = inputs_read(&run, error) && link_use(partition->link, run_attempt, &run, error);
    } else {
        error_out_of_memory(error);
    }
    free(run.inputs);
    free(run.parts);
    free(run.shapes);
    free(run.tensors);
    return done;
}
