#include "daemon/server/requests/workloads.h"

#include "daemon/base/allocate.h"
#include "daemon/graph/operators/table.h"
#include "daemon/graph/workload/operation.h"
#include "daemon/server/connections/handles.h"
#include "daemon/server/requests/constants.h"

static void ports_write(struct writer *reply, const char *key, const struct graph_port *ports,
                        size_t count, bool are_inputs, bool has_stages) {
    writer_array(reply, key);
    for (const struct graph_port *port = ports; port < ports + count; port++) {
        writer_map(reply, NULL);
        writer_text(reply, "name", port->name);
        writer_dtype(reply, "dtype", port->dtype);
        if (are_inputs) {
            writer_shape(reply, "shape", &port->shape, port->symbols);
            writer_bool(reply, "sets_shape", port->sets_shape);
        } else if (has_stages) {
            writer_bool(reply, "sized_by_job", true);
        }
        writer_end(reply);
    }
    writer_end(reply);
}

bool workload_hand_out(struct workload *workload, struct client *client, struct writer *reply,
                       struct gpufuse_error *error) {
    const struct graph *graph = workload->model->graph;
    ports_write(reply, "inputs", graph->inputs, graph->input_count, true, false);
    ports_write(reply, "outputs", graph->outputs, graph->output_count, false,
                graph->script != NULL);
    return handle_create(client, HANDLE_WORKLOAD, workload, reply, error);
}

bool handle_workload_release(struct call *call, struct gpufuse_error *error) {
    struct handle *handle = call_handle_of(call, HANDLE_WORKLOAD, error);
    if (handle)
        handle_free(handle);
    return handle != NULL;
}

/* Loading */

struct loading {
    struct deferral deferral;
    struct buffer text;
    struct constants constants;
    struct model *model, **stages;
    struct key key;
};

/* Each stage's model holds only the weights that it reads, and shares them by their contents. */
static bool stages_load(struct loading *loading, const void *const *contents,
                        struct gpufuse_error *error) {
    const struct model *whole = loading->model;
    const struct graph *graph = whole->graph;
    uint64_t limit = loading->deferral.services->settings->computed_elements;
    const void **own = allocate(graph->constant_count, sizeof *own, error);
    bool loaded =
        own && (loading->stages = allocate(graph->stage_count, sizeof *loading->stages, error));
    for (size_t i = 0; loaded && i < graph->stage_count; i++) {
        struct graph *stage = graph->stages[i];
        for (size_t j = 0; j < stage->constant_count; j++)
            own[j] = contents[stage->constants[j].value->port];
        for (size_t j = 0; j < stage->input_count; j++)
            if (stage->inputs[j].sets_shape)
                stage->element_limit = (int64_t)CLAMP(limit, 1, (uint64_t)MAX_ELEMENTS);
        loading->stages[i] =
            model_create(whole->engine, whole->owner, graph_retain(stage), own, error);
        loaded = loading->stages[i] != NULL;
    }
    free(own);
    return loaded;
}

/* Blocks. */
static bool models_load(struct loading *loading, struct gpufuse_error *error) {
    const struct services *services = loading->deferral.services;
    struct user *user = loading->deferral.request.client->user;
    const struct buffer *text = &loading->text;
    msgpack_zone zone;
    msgpack_object map;
    struct graph *graph = NULL;
    if (!msgpack_zone_init(&zone, MSGPACK_ZONE_CHUNK_SIZE))
        return error_out_of_memory(error);
    if (request_parse(services->settings, text->data, text->size, &zone, &map, error))
        graph = graph_load(&map, services->settings->operators, error);
    else
        error_prefix(error, "the workload");
    msgpack_zone_destroy(&zone);
    if (!graph)
        return false;
    const void **contents = constants_bind(&loading->constants, graph, error);
    if (!contents) {
        graph_free(graph);
        return false;
    }
    loading->model =
        model_create(&services->runtime->engine, &user->account, graph, contents, error);
    bool loaded = loading->model && stages_load(loading, contents, error);
    free(contents);
    return loaded;
}

static bool loading_work(struct deferral *deferral, struct gpufuse_error *error) {
    struct loading *loading = (struct loading *)deferral;
    bool loaded = constants_map(&loading->constants, deferral->descriptor, error) &&
                  models_load(loading, error);
    constants_free(&loading->constants);
    if (loaded)
        loading->key = workload_key(loading->model, &loading->text);
    return loaded;
}

static bool loading_conclude(struct deferral *deferral, struct gpufuse_error *error) {
    struct loading *loading = (struct loading *)deferral;
    struct client *client = deferral->request.client;
    struct workload *workload =
        workload_intern(&deferral->services->workloads, &loading->key, loading->model, error);
    bool loaded = workload && workload_take_stages(workload, loading->stages, error) &&
                  workload_hand_out(workload, client, &deferral->reply, error);
    workload_release(workload);
    return loaded;
}

static void loading_dispose(struct deferral *deferral) {
    struct loading *loading = (struct loading *)deferral;
    deferral->request.client->request_bytes -= loading->text.size;
    buffer_free(&loading->text);
    constants_free(&loading->constants);
    for (size_t i = 0; loading->stages && i < loading->model->graph->stage_count; i++)
        model_release(loading->stages[i]);
    free(loading->stages);
    model_release(loading->model);
}

bool handle_load(struct call *call, struct gpufuse_error *error) {
    static const struct deferral_hooks hooks = {
        .work = loading_work, .conclude = loading_conclude, .dispose = loading_dispose};
    msgpack_object_bin text;
    struct constants constants = {0};
    struct loading *loading = NULL;
    if (message_binary(call->fields, "workload", FIELD_REQUIRED, &text, error) &&
        constants_read(&constants, call, error))
        loading = deferral_create(call, sizeof *loading, &hooks, RESOURCE_BUILDS, error);
    if (!loading) {
        constants_free(&constants);
        return false;
    }
    loading->constants = constants;
    if (buffer_append(&loading->text, text.ptr, text.size)) {
        call->client->request_bytes += text.size;
        deferral_start(&loading->deferral, &call->client->user->planning);
    } else {
        error_out_of_memory(&loading->deferral.error);
        deferral_end(&loading->deferral);
    }
    return true;
}
