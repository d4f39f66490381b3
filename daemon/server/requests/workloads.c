#include "daemon/server/requests/workloads.h"

#include "daemon/base/allocate.h"
#include "daemon/graph/operators/table.h"
#include "daemon/server/connections/handles.h"
#include "daemon/server/requests/constants.h"

static void ports_write(struct writer *reply, const char *key, const struct graph_port *ports,
                        size_t count, bool are_inputs) {
    writer_array(reply, key);
    for (const struct graph_port *port = ports; port < ports + count; port++) {
        writer_map(reply, NULL);
        writer_text(reply, "name", port->name);
        writer_dtype(reply, "dtype", port->dtype);
        if (are_inputs) {
            writer_shape(reply, "shape", &port->shape, port->symbols);
            writer_bool(reply, "sets_shape", port->sets_shape);
        }
        writer_end(reply);
    }
    writer_end(reply);
}

bool workload_hand_out(struct workload *workload, struct client *client, struct writer *reply,
                       struct gpufuse_error *error) {
    const struct graph *graph = workload->model->graph;
    ports_write(reply, "inputs", graph->inputs, graph->input_count, true);
    ports_write(reply, "outputs", graph->outputs, graph->output_count, false);
    return handle_create(client, HANDLE_WORKLOAD, workload, reply, error);
}

bool handle_workload_release(struct call *call, struct gpufuse_error *error) {
    struct handle *handle = call_handle_of(call, HANDLE_WORKLOAD, error);
    if (handle)
        handle_free(handle);
    return handle != NULL;
}

/* Loading */

/* Blocks. */
static struct model *model_load(const struct services *services, struct user *user,
                                const struct buffer *text, struct constants *constants,
                                struct gpufuse_error *error) {
    msgpack_zone zone;
    msgpack_object map;
    struct graph *graph = NULL;
    if (!msgpack_zone_init(&zone, MSGPACK_ZONE_CHUNK_SIZE)) {
        error_out_of_memory(error);
        return NULL;
    }
    if (request_parse(services->settings, text->data, text->size, &zone, &map, error))
        graph = graph_load(&map, services->settings->operators, error);
    else
        error_prefix(error, "the workload");
    msgpack_zone_destroy(&zone);
    if (!graph)
        return NULL;
    const void **contents = constants_bind(constants, graph, error);
    if (!contents) {
        graph_free(graph);
        return NULL;
    }
    struct model *model =
        model_create(&services->runtime->engine, &user->account, graph, contents, error);
    free(contents);
    return model;
}

struct loading {
    struct deferral deferral;
    struct buffer text;
    struct constants constants;
    struct model *model;
    struct key key;
};

static bool loading_work(struct deferral *deferral, struct gpufuse_error *error) {
    struct loading *loading = (struct loading *)deferral;
    struct client *client = deferral->request.client;
    if (constants_map(&loading->constants, deferral->descriptor, error))
        loading->model = model_load(deferral->services, client->user, &loading->text,
                                    &loading->constants, error);
    constants_free(&loading->constants);
    if (loading->model)
        loading->key = workload_key(loading->model, &loading->text);
    return loading->model != NULL;
}

static bool loading_conclude(struct deferral *deferral, struct gpufuse_error *error) {
    struct loading *loading = (struct loading *)deferral;
    struct client *client = deferral->request.client;
    struct workload *workload =
        workload_intern(&deferral->services->workloads, &loading->key, loading->model, error);
    bool loaded = workload && workload_hand_out(workload, client, &deferral->reply, error);
    workload_release(workload);
    return loaded;
}

static void loading_dispose(struct deferral *deferral) {
    struct loading *loading = (struct loading *)deferral;
    deferral->request.client->request_bytes -= loading->text.size;
    buffer_free(&loading->text);
    constants_free(&loading->constants);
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
