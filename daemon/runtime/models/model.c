#include "daemon/runtime/models/model.h"

#include "daemon/base/allocate.h"
#include "daemon/graph/operators/table.h"
#include "proto/message.h"
#include "proto/view.h"

#include <string.h>

static bool model_take_constant(struct model *model, size_t index, const void *contents,
                                struct gpufuse_error *error) {
    const struct graph_port *port = &model->graph->constants[index];
    uint64_t bytes;
    if (!view_dense_bytes(port->dtype, &port->shape, &bytes, error))
        return false;
    model->weights[index] =
        weight_upload(model->engine->weights, model->owner, contents, bytes, error);
    if (!model->weights[index] || !port->sets_shape)
        return model->weights[index] != NULL;
    model->shape_constants[index] = allocate(bytes, 1, error);
    if (model->shape_constants[index] && bytes > 0)
        memcpy(model->shape_constants[index], contents, bytes);
    return model->shape_constants[index] != NULL;
}

struct model *model_create(const struct engine *engine, struct account *owner, struct graph *graph,
                           const void *const *contents, struct gpufuse_error *error) {
    size_t count = graph->constant_count;
    struct model *model = allocate(1, sizeof *model + 2 * count * sizeof(void *), error);
    if (!model) {
        graph_free(graph);
        return NULL;
    }
    *model = (struct model){
        .references = 1, .readers = 1, .engine = engine, .owner = owner, .graph = graph};
    model->weights = (struct weight **)(model + 1);
    model->shape_constants = (void **)(model->weights + count);
    for (size_t i = 0; i < count; i++) {
        if (!model_take_constant(model, i, contents[i], error)) {
            error_prefix(error, "constant \"%s\"", graph->constants[i].name);
            model_release(model);
            return NULL;
        }
    }
    return model;
}

void model_stop_reading(struct model *model) {
    if (--model->readers > 0)
        return;
    for (size_t i = 0; i < model->graph->constant_count; i++)
        free(model->shape_constants[i]);
    graph_free(model->graph);
    free(model);
}

static void model_free(struct task *task) {
    struct model *model = CONTAINER_OF(task, struct model, freeing);
    for (size_t i = 0; i < model->graph->constant_count; i++)
        weight_release(model->weights[i]);
    model_stop_reading(model);
}

void model_release(struct model *model) {
    if (model && --model->references == 0)
        workers_post(model->engine->errands, &model->freeing, model_free);
}

static void operator_write(struct writer *writer, const char *name, size_t input_count,
                           enum gpufuse_dtype dtype, int rank) {
    static const char *const symbols[] = {"a", "b", "c", "d", "e", "f", "g", "h", "i"};
    writer_map(writer, NULL);
    writer_unsigned(writer, "version", 1);
    writer_array(writer, "inputs");
    for (size_t i = 0; i < input_count; i++) {
        writer_map(writer, NULL);
        writer_text(writer, "name", i ? "other" : "source");
        writer_dtype(writer, "dtype", dtype);
        writer_shape(writer, "shape", &(struct gpufuse_shape){.rank = rank}, symbols + i);
        writer_end(writer);
    }
    writer_end(writer);
    writer_array(writer, "outputs");
    writer_text(writer, NULL, "destination");
    writer_end(writer);
    writer_array(writer, "ops");
    writer_map(writer, NULL);
    writer_text(writer, "op", name);
    writer_array(writer, "in");
    for (size_t i = 0; i < input_count; i++)
        writer_text(writer, NULL, i ? "other" : "source");
    writer_end(writer);
    writer_array(writer, "out");
    writer_text(writer, NULL, "destination");
}

struct graph *graph_of_operator(const char *name, size_t input_count, enum gpufuse_dtype dtype,
                                int rank, struct gpufuse_error *error) {
    struct writer writer = {0};
    struct graph *graph = NULL;
    msgpack_zone zone;
    msgpack_object map;
    if (!msgpack_zone_init(&zone, MSGPACK_ZONE_CHUNK_SIZE)) {
        error_out_of_memory(error);
        return NULL;
    }
    operator_write(&writer, name, input_count, dtype, rank);
    if (writer_finish(&writer, error) &&
        message_parse(writer.bytes.data, writer.bytes.size, &zone, &map, error))
        graph = graph_load(&map, 1, error);
    msgpack_zone_destroy(&zone);
    writer_free(&writer);
    return graph;
}
