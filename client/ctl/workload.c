#include "client/ctl/workload.h"

#include "client/ctl/text.h"
#include "client/import/constants.h"
#include "proto/message.h"
#include "proto/view.h"

struct gpufuse_import *workload_import(struct session *session, const char *path) {
    struct gpufuse_import *import =
        OWN(session, gpufuse_import_free, gpufuse_import_file(path, &session->error));
    const char *precision = session_option(session, OPTION_PRECISION);
    if (precision)
        session_check(session, gpufuse_import_set_precision(import, precision, &session->error));
    return import;
}

static void add_constant(struct named_workload *workload, const char *name,
                         const struct gpufuse_array *array) {
    workload->constants[workload->constant_count++] = (struct gpufuse_constant){
        .name = name, .dtype = array->dtype, .shape = array->shape, .data = array->data};
}

/* A declaration that makes no sense is passed over: the compiler has the better sentence for it. */
static void bind_constant(struct session *session, struct named_workload *workload,
                          const char *name, const msgpack_object *declaration) {
    struct gpufuse_array array = {0};
    json_object_set_new(workload->bindable, name, json_true());
    if (!constant_describe(declaration, &array))
        return;
    array_bind_as_bytes(&array);
    struct gpufuse_port port = {.name = name, .dtype = array.dtype, .shape = array.shape};
    const char *path = port_path(session, name);
    if (path) {
        add_constant(workload, name, port_read(session, &port, "constant", path));
        return;
    }
    if (workload->unbound == UNBOUND_REFUSED)
        session_fail(session, "constant \"%s\" (%s) has no data; bind it with -i %s=FILE", name,
                     phrase_tensor(port.dtype, &port.shape, NULL).text, name);
    void *data = session_allocate(session, array.size, 1);
    if (workload->unbound == UNBOUND_RANDOM)
        elements_draw(port.dtype, data, array.size);
    array.data = data;
    add_constant(workload, name, &array);
}

static void gather_constants(struct session *session, struct named_workload *workload) {
    const struct gpufuse_import *import = workload->import;
    msgpack_object_array declared = constants_list(&import->tree);
    workload->constants = session_allocate(session, declared.size, sizeof *workload->constants);
    size_t next = 0; /* the import's constants are in the order of their declarations */
    for (uint32_t i = 0; i < declared.size; i++) {
        const msgpack_object *name = message_find(&declared.ptr[i], "name");
        if (!name || name->type != MSGPACK_OBJECT_STR || message_find(&declared.ptr[i], "data"))
            continue;
        const char *text = session_format(session, "%.*s", name->via.str.size, name->via.str.ptr);
        if (next < gpufuse_import_constant_count(import) &&
            strcmp(text, gpufuse_import_constant_name(import, next)) == 0)
            add_constant(workload, text, gpufuse_import_constant(import, next++));
        else
            bind_constant(session, workload, text, &declared.ptr[i]);
    }
}

struct named_workload workload_read(struct session *session, const char *path,
                                    enum unbound unbound) {
    struct named_workload workload = {
        .path = path, .unbound = unbound, .bindable = session_own_json(session, json_object())};
    if (*path != '@') {
        workload.import = workload_import(session, path);
        gather_constants(session, &workload);
    } else if (session_option(session, OPTION_PRECISION)) {
        usage_fail("--precision cannot change a published workload");
    }
    return workload;
}

static struct gpufuse_workload *send_workload(struct session *session,
                                              const struct named_workload *workload) {
    struct gpufuse_connection *connection = session_connect(session);
    if (!workload->import)
        return gpufuse_workload_open(connection, workload->path + 1, &session->error);
    size_t size;
    const void *encoded = gpufuse_import_workload(workload->import, &size);
    struct gpufuse_workload *handle = gpufuse_workload_load(
        connection, encoded, size, workload->constants, workload->constant_count, &session->error);
    if (!handle)
        session_fail(session, "%s: %s", workload->path, session->error.message);
    return handle;
}

struct named_workload workload_load(struct session *session, const char *path,
                                    enum unbound unbound) {
    struct named_workload workload = workload_read(session, path, unbound);
    workload.handle = OWN(session, gpufuse_workload_free, send_workload(session, &workload));
    workload.input_count = gpufuse_workload_input_count(workload.handle);
    workload.output_count = gpufuse_workload_output_count(workload.handle);
    workload.ports = session_allocate(session, workload.input_count, sizeof *workload.ports);
    for (size_t i = 0; i < workload.input_count; i++)
        workload.ports[i] = *gpufuse_workload_input(workload.handle, i);
    return workload;
}

json_t *workload_request(struct session *session, const struct named_workload *workload,
                         const char *type, json_t *fields, struct gpufuse_request_options extras) {
    bool needs_elements = false;
    bool has_stages = gpufuse_workload_output(workload->handle, 0)->sized_by_job;
    for (size_t i = 0; i < workload->input_count; i++)
        needs_elements |= workload->ports[i].sets_shape || (has_stages && workload->inputs[i].data);
    session_own_json(session, fields);
    if (needs_elements)
        extras.inputs = workload_share_inputs(session, workload);
    else
        json_object_set(fields, "dimensions", workload->dimensions);
    extras.workload = workload->handle;
    return session_request(session, type, json_incref(fields), &extras);
}
