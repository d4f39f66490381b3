/* Binds a workload's inputs. A symbolic dimension takes its size from --dim, or from the first file
 * that has it. The daemon checks bindings too, but only here can an error name the file. */
#include "client/ctl/npz.h"
#include "client/ctl/text.h"
#include "client/ctl/workload.h"
#include "proto/dtype.h"
#include "proto/view.h"

#include <inttypes.h>

const char *port_path(struct session *session, const char *name) {
    const char *path = options_find(&session->options, OPTION_INPUT, name);
    const char *archive = session->options.archive;
    return !path && archive && npz_holds(session, archive, name) ? archive : path;
}

static struct gpufuse_array *file_read(struct session *session, const char *path,
                                       const char *name) {
    if (npz_recognise(path))
        return npz_read(session, path, name);
    struct gpufuse_array *array = gpufuse_array_read(path, name, &session->error);
    return array ? OWN(session, gpufuse_array_free, array) : NULL;
}

const struct gpufuse_array *port_read(struct session *session, const struct gpufuse_port *port,
                                      const char *noun, const char *path) {
    struct gpufuse_array *array = file_read(session, path, port->name);
    if (!array)
        session_fail(session, "%s \"%s\": %s", noun, port->name, session->error.message);
    bool suits = array->dtype == port->dtype && array->shape.rank == port->shape.rank;
    for (int axis = 0; suits && axis < port->shape.rank; axis++)
        suits = port->symbols[axis] || array->shape.dims[axis] == port->shape.dims[axis];
    if (!suits)
        session_fail(session, "%s \"%s\" must be %s, but %s holds %s", noun, port->name,
                     phrase_tensor(port->dtype, &port->shape, port->symbols).text, path,
                     phrase_tensor(array->dtype, &array->shape, NULL).text);
    return array;
}

void elements_draw(enum gpufuse_dtype dtype, void *data, size_t size) {
    unsigned short seed[3] = {1, 2, (unsigned short)size};
    size_t count = size / dtype_size(dtype);
    bool is_byte = dtype == GPUFUSE_U8 || dtype == GPUFUSE_I8;
    for (size_t i = 0; i < count; i++) {
        union element value = {.real = 2 * erand48(seed) - 1};
        if (!dtype_is_float(dtype))
            value.integer = is_byte ? (int64_t)(value.real * 128) : value.real > 0;
        element_store(dtype, data, i, value);
    }
}

static noreturn void refuse_name(struct session *session, const char *noun, const char *name,
                                 json_t *known) {
    const char *list = "";
    for (void *at = json_object_iter(known); at && strlen(list) < sizeof session->error.message;
         at = json_object_iter_next(known, at))
        list = session_format(session, "%s%s\"%s\"", list, *list ? ", " : "",
                              json_object_iter_key(at));
    session_fail(session, "the workload has no %s \"%s\"; it has %s", noun, name,
                 *list ? list : "none");
}

void assignments_check(struct session *session, enum option_id option, const char *noun,
                       json_t *known) {
    for (size_t i = 0; i < session->options.assignment_count; i++) {
        const struct assignment *each = &session->options.assignments[i];
        if (each->option == option && !json_object_get(known, each->name))
            refuse_name(session, noun, each->name, known);
    }
}

/* Each symbol starts with the size that --dim gives it, or with null. */
static void declare_names(struct session *session, struct named_workload *workload) {
    workload->dimensions = session_own_json(session, json_object());
    for (size_t i = 0; i < workload->input_count; i++) {
        const struct gpufuse_port *port = &workload->ports[i];
        json_object_set_new(workload->bindable, port->name, json_true());
        for (int axis = 0; axis < port->shape.rank; axis++) {
            const char *symbol = port->symbols[axis];
            const char *size = symbol ? options_find(&session->options, OPTION_DIM, symbol) : NULL;
            if (symbol)
                json_object_set_new(workload->dimensions, symbol,
                                    size ? json_integer(options_integer(OPTION_DIM, size))
                                         : json_null());
        }
    }
    assignments_check(session, OPTION_INPUT, "input or constant without data", workload->bindable);
    assignments_check(session, OPTION_DIM, "dimension", workload->dimensions);
}

static void bind_file(struct session *session, struct named_workload *workload, size_t index,
                      const char *path) {
    const struct gpufuse_port *port = &workload->ports[index];
    workload->inputs[index] = *port_read(session, port, "input", path);
    for (int axis = 0; axis < port->shape.rank; axis++) {
        const char *symbol = port->symbols[axis];
        if (!symbol)
            continue;
        int64_t size = workload->inputs[index].shape.dims[axis];
        const json_t *known = json_object_get(workload->dimensions, symbol);
        if (options_find(&session->options, OPTION_DIM, symbol) &&
            json_integer_value(known) != size)
            session_fail(session, "input \"%s\": \"%s\" is %lld elsewhere, but %" PRId64 " in %s",
                         port->name, symbol, json_integer_value(known), size, path);
        json_object_set_new(workload->dimensions, symbol, json_integer(size));
    }
}

static void bind_shape(struct session *session, struct named_workload *workload, size_t index) {
    const struct gpufuse_port *port = &workload->ports[index];
    if (workload->unbound == UNBOUND_REFUSED || port->sets_shape)
        session_fail(session, "input \"%s\" (%s) %s; bind it with -i %s=FILE", port->name,
                     phrase_tensor(port->dtype, &port->shape, port->symbols).text,
                     port->sets_shape ? "decides a shape" : "is missing", port->name);
    struct gpufuse_array *input = &workload->inputs[index];
    *input = (struct gpufuse_array){.dtype = port->dtype, .shape = port->shape};
    for (int axis = 0; axis < port->shape.rank; axis++) {
        const char *symbol = port->symbols[axis];
        if (!symbol)
            continue;
        const json_t *size = json_object_get(workload->dimensions, symbol);
        if (!json_is_integer(size))
            session_fail(session, "input \"%s\" has the dimension \"%s\"; set it with --dim %s=N",
                         port->name, symbol, symbol);
        input->shape.dims[axis] = json_integer_value(size);
    }
    uint64_t size;
    if (!view_dense_bytes(input->dtype, &input->shape, &size, &session->error))
        session_fail(session, "input \"%s\": %s", port->name, session->error.message);
    input->size = size;
}

void workload_bind(struct session *session, struct named_workload *workload) {
    declare_names(session, workload);
    workload->inputs = session_allocate(session, workload->input_count, sizeof *workload->inputs);
    for (size_t i = 0; i < workload->input_count; i++) {
        const char *path = port_path(session, workload->ports[i].name);
        if (path)
            bind_file(session, workload, i, path);
    }
    for (size_t i = 0; i < workload->input_count; i++)
        if (!workload->inputs[i].data)
            bind_shape(session, workload, i);
}

static struct gpufuse_tensor *share(struct session *session, const char *noun,
                                    const struct gpufuse_port *port,
                                    const struct gpufuse_shape *shape) {
    struct gpufuse_tensor *tensor =
        gpufuse_tensor_shared(session->connection, port->dtype, shape, &session->error);
    if (!tensor)
        session_fail(session, "%s \"%s\": %s", noun, port->name, session->error.message);
    return OWN(session, gpufuse_tensor_free, tensor);
}

struct gpufuse_tensor **workload_share_inputs(struct session *session,
                                              const struct named_workload *workload) {
    struct gpufuse_tensor **tensors =
        session_allocate(session, workload->input_count, sizeof *tensors);
    for (size_t i = 0; i < workload->input_count; i++) {
        const struct gpufuse_array *input = &workload->inputs[i];
        tensors[i] = share(session, "input", &workload->ports[i], &input->shape);
        if (input->data)
            memcpy(gpufuse_tensor_data(tensors[i]), input->data, input->size);
        else if (workload->unbound == UNBOUND_RANDOM)
            elements_draw(input->dtype, gpufuse_tensor_data(tensors[i]), input->size);
    }
    return tensors;
}

struct gpufuse_tensor **workload_share_outputs(struct session *session,
                                               const struct named_workload *workload,
                                               struct gpufuse_tensor *const *inputs) {
    size_t count = workload->output_count;
    struct gpufuse_shape *shapes = session_allocate(session, count, sizeof *shapes);
    struct gpufuse_tensor **tensors = session_allocate(session, count, sizeof *tensors);
    if (!gpufuse_workload_output_shapes(workload->handle, inputs, shapes, &session->error))
        session_fail(session, "%s: %s", workload->path, session->error.message);
    for (size_t i = 0; i < count; i++)
        tensors[i] =
            share(session, "output", gpufuse_workload_output(workload->handle, i), &shapes[i]);
    return tensors;
}

struct gpufuse_tensor **workload_run(struct session *session, const struct named_workload *workload,
                                     struct gpufuse_tensor *const *inputs,
                                     const struct gpufuse_job_options *options) {
    struct gpufuse_error *error = &session->error;
    bool is_sized_by_job = gpufuse_workload_output(workload->handle, 0)->sized_by_job;
    struct gpufuse_tensor **outputs =
        is_sized_by_job ? NULL : workload_share_outputs(session, workload, inputs);
    struct gpufuse_job *job =
        OWN(session, gpufuse_job_free,
            gpufuse_submit(workload->handle, inputs, outputs, options, error));
    session_check(session, gpufuse_job_wait(job, GPUFUSE_FOREVER, error));
    if (outputs)
        return outputs;
    outputs = session_allocate(session, workload->output_count, sizeof *outputs);
    for (size_t i = 0; i < workload->output_count; i++) {
        struct gpufuse_tensor *made =
            OWN(session, gpufuse_tensor_free, gpufuse_job_output(job, i, error));
        outputs[i] = share(session, "output", gpufuse_workload_output(workload->handle, i),
                           gpufuse_tensor_shape(made));
        struct gpufuse_job *copy =
            OWN(session, gpufuse_job_free, gpufuse_copy(outputs[i], made, error));
        session_check(session, gpufuse_job_wait(copy, GPUFUSE_FOREVER, error));
    }
    return outputs;
}
