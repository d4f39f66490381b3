/* Planning needs no device, so with --target the command line runs the compiler itself. */
#include "client/ctl/explain.h"
#include "client/ctl/workload.h"
#include "client/import/document.h"
#include "client/import/imported.h"
#include "daemon/graph/operators/table.h"
#include "daemon/graph/stages/script.h"
#include "daemon/kernels/explain.h"
#include "daemon/kernels/targets/targets.h"
#include "proto/message.h"

/* No daemon's quota is at stake here. */
#define MAX_OPERATIONS ((size_t)1 << 24)

static void *own_compiled(struct session *session, const struct named_workload *workload,
                          void (*release)(void *), void *object) {
    if (!object)
        session_fail(session, "%s: %s", workload->path, session->error.message);
    return session_own(session, release, object);
}

static const struct binding *bind_inputs(struct session *session, struct named_workload *workload,
                                         const struct graph *graph) {
    workload->input_count = graph->input_count;
    workload->ports = session_allocate(session, graph->input_count, sizeof *workload->ports);
    for (size_t i = 0; i < graph->input_count; i++) {
        const struct graph_port *input = &graph->inputs[i];
        workload->ports[i] = (struct gpufuse_port){.name = input->name,
                                                   .dtype = input->dtype,
                                                   .shape = input->shape,
                                                   .sets_shape = input->sets_shape};
        memcpy(workload->ports[i].symbols, input->symbols, sizeof input->symbols);
    }
    workload_bind(session, workload);
    struct binding *bindings = session_allocate(session, graph->input_count, sizeof *bindings);
    for (size_t i = 0; i < graph->input_count; i++) {
        const struct gpufuse_array *input = &workload->inputs[i];
        bindings[i] =
            (struct binding){.dtype = input->dtype,
                             .shape = input->shape,
                             .elements = graph->inputs[i].sets_shape ? input->data : NULL};
    }
    return bindings;
}

/* The workload has a constant for each of the graph's that has no data, in the same order. */
static const void *const *bind_constants(struct session *session,
                                         const struct named_workload *workload,
                                         const struct graph *graph) {
    const void **elements = session_allocate(session, graph->constant_count, sizeof *elements);
    for (size_t i = 0, next = 0; i < graph->constant_count; i++) {
        const struct graph_port *port = &graph->constants[i];
        if (port->data || next == workload->constant_count)
            continue;
        const struct gpufuse_constant *given = &workload->constants[next++];
        if (given->dtype != port->dtype || given->shape.rank != port->shape.rank ||
            memcmp(given->shape.dims, port->shape.dims, port->shape.rank * sizeof(int64_t)) != 0)
            session_fail(session, "constant \"%s\" differs in type or shape from its file",
                         port->name);
        elements[i] = given->data;
    }
    return elements;
}

static json_t *describe_plan(struct session *session, struct plan *plan) {
    msgpack_sbuffer *bytes = session_allocate(session, 1, sizeof *bytes);
    OWN(session, msgpack_sbuffer_destroy, bytes);
    msgpack_packer packer;
    msgpack_packer_init(&packer, bytes, msgpack_sbuffer_write);
    msgpack_object report;
    bool with_source = session_option(session, OPTION_SOURCE);
    session_check(session, plans_explain(&plan, NULL, 1, with_source, &packer, &session->error) &&
                               message_parse(bytes->data, bytes->size, &session->zone, &report,
                                             &session->error));
    return session_own_json(session, document_from_object(&report));
}

static const struct graph *narrow_to_first_stage(struct session *session, const struct graph *whole,
                                                 struct plan_request *request) {
    size_t first = 0;
    session_check(session, graph_check_inputs(whole, request->inputs, &session->error) &&
                               script_first_stage(whole, &first, &session->error));
    const struct graph *stage = whole->stages[first];
    struct binding *inputs = session_allocate(session, stage->input_count, sizeof *inputs);
    const void **constants = session_allocate(session, stage->constant_count, sizeof *constants);
    for (size_t i = 0; i < stage->input_count; i++)
        inputs[i] = request->inputs[stage->inputs[i].value->port];
    for (size_t i = 0; i < stage->constant_count; i++)
        constants[i] = request->constants[stage->constants[i].value->port];
    request->inputs = inputs;
    request->constants = constants;
    return stage;
}

json_t *explain_offline(struct session *session, const char *path, const char *target_name) {
    struct target target;
    if (!target_named(target_name, &target, &session->error))
        usage_fail("%s", session->error.message);
    if (*path == '@')
        usage_fail("--target needs the workload's file, not a published name");
    struct named_workload workload = workload_read(session, path, UNBOUND_ZEROS);
    const struct graph *graph =
        own_compiled(session, &workload, (void (*)(void *))graph_free,
                     graph_load(&workload.import->tree, MAX_OPERATIONS, &session->error));
    struct plan_request request = {.scope = SCOPE_CLASS,
                                   .target = &target,
                                   .inputs = bind_inputs(session, &workload, graph),
                                   .constants = bind_constants(session, &workload, graph),
                                   .dumps_passes = session_option(session, OPTION_PASSES) != NULL};
    if (graph->script)
        graph = narrow_to_first_stage(session, graph, &request);
    return describe_plan(session, own_compiled(session, &workload, (void (*)(void *))plan_free,
                                               plan_build(graph, &request, &session->error)));
}
