/* The requests about jobs. Each is one frame, and only cancelling and syncing wait for the daemon.
 */
#include "client/lib/receive.h"
#include "client/lib/state.h"
#include "client/lib/tensor.h"
#include "client/lib/workload.h"
#include "proto/dtype.h"
#include "proto/error.h"

static struct gpufuse_job *send_job(struct gpufuse_connection *connection,
                                    const struct gpufuse_job_options *settings,
                                    struct gpufuse_error *error) {
    if (settings->deadline_ms)
        writer_unsigned(&connection->request, "deadline_ms", settings->deadline_ms);
    if (settings->seed)
        writer_unsigned(&connection->request, "seed", *settings->seed);
    return request_send(connection, -1, NULL, error);
}

/* From `parts`, or else from `tensors`. With neither, all are left unbound. */
static bool bind_side(struct gpufuse_workload *workload, const struct ports *ports,
                      const struct gpufuse_part *parts, struct gpufuse_tensor *const *tensors,
                      const struct gpufuse_state *state, struct gpufuse_error *error) {
    struct gpufuse_connection *connection = workload->connection;
    bool inputs = ports == &workload->inputs;
    writer_array(&connection->request, inputs ? "inputs" : "outputs");
    for (size_t i = 0; i < ports->count; i++) {
        bool is_carried =
            inputs ? gpufuse_state_has_input(state, i) : gpufuse_state_has_output(state, i);
        if (is_carried || (parts ? parts[i].shape.rank == GPUFUSE_UNBOUND : !tensors)) {
            writer_nil(&connection->request, NULL);
            continue;
        }
        const struct gpufuse_tensor *tensor = parts ? parts[i].tensor : tensors[i];
        if (!tensor)
            return false;
        if (parts ? !part_bind(&parts[i], connection, error)
                  : !tensor_bind(tensor, connection, NULL, error))
            return error_prefix(error, "%s \"%s\"", inputs ? "input" : "output",
                                ports->list[i].name);
    }
    writer_end(&connection->request);
    return true;
}

static struct gpufuse_job *
submit(struct gpufuse_workload *workload, const struct gpufuse_part *parts,
       struct gpufuse_tensor *const *inputs, struct gpufuse_tensor *const *outputs,
       const struct gpufuse_job_options *options, struct gpufuse_error *error) {
    struct gpufuse_job_options settings;
    if (!workload || !options_read(options, &settings, sizeof settings, error) ||
        !workload_begin_request(workload, "submit", error) ||
        (settings.state && !state_bind(settings.state, workload->connection, error)))
        return NULL;
    const struct gpufuse_part *output_parts = parts ? parts + workload->inputs.count : NULL;
    if (bind_side(workload, &workload->inputs, parts, inputs, settings.state, error) &&
        bind_side(workload, &workload->outputs, output_parts, outputs, settings.state, error))
        return send_job(workload->connection, &settings, error);
    request_drop(workload->connection);
    return NULL;
}

struct gpufuse_job *gpufuse_submit(struct gpufuse_workload *workload,
                                   struct gpufuse_tensor *const *inputs,
                                   struct gpufuse_tensor *const *outputs,
                                   const struct gpufuse_job_options *options,
                                   struct gpufuse_error *error) {
    return submit(workload, NULL, inputs, outputs, options, error);
}

struct gpufuse_job *gpufuse_submit_parts(struct gpufuse_workload *workload,
                                         const struct gpufuse_part *parts,
                                         const struct gpufuse_job_options *options,
                                         struct gpufuse_error *error) {
    return submit(workload, parts, NULL, NULL, options, error);
}

bool gpufuse_run(struct gpufuse_workload *workload, struct gpufuse_tensor *const *inputs,
                 struct gpufuse_tensor *const *outputs, struct gpufuse_error *error) {
    struct gpufuse_job *job = gpufuse_submit(workload, inputs, outputs, NULL, error);
    bool done = gpufuse_job_wait(job, GPUFUSE_FOREVER, error);
    gpufuse_job_free(job);
    return done;
}

static struct gpufuse_job *send_if(bool bound, struct gpufuse_connection *connection,
                                   struct gpufuse_error *error) {
    if (bound)
        return request_send(connection, -1, NULL, error);
    request_drop(connection);
    return NULL;
}

struct gpufuse_job *gpufuse_copy(struct gpufuse_tensor *destination, struct gpufuse_tensor *source,
                                 struct gpufuse_error *error) {
    if (!destination || !source)
        return NULL;
    struct gpufuse_connection *connection = destination->backing->connection;
    if (!request_begin(connection, "copy", error))
        return NULL;
    bool bound = tensor_bind(source, connection, "source", error) &&
                 tensor_bind(destination, connection, "destination", error);
    return send_if(bound, connection, error);
}

struct gpufuse_job *gpufuse_fill(struct gpufuse_tensor *tensor, const void *element,
                                 struct gpufuse_error *error) {
    if (!tensor)
        return NULL;
    struct gpufuse_connection *connection = tensor->backing->connection;
    struct writer *request = request_begin(connection, "fill", error);
    if (!request)
        return NULL;
    writer_binary(request, "value", element, dtype_size(tensor->view.dtype));
    return send_if(tensor_bind(tensor, connection, "destination", error), connection, error);
}

bool gpufuse_job_cancel(struct gpufuse_job *job, struct gpufuse_error *error) {
    struct writer *request = job ? request_begin(job->connection, "cancel", error) : NULL;
    if (!request)
        return false;
    writer_unsigned(request, "job", job->id); /* no id is used twice, even after reconnecting */
    return request_call(job->connection, -1, NULL, error);
}

bool gpufuse_sync(struct gpufuse_connection *connection, struct gpufuse_error *error) {
    if (!request_begin(connection, "sync", error) || !request_call(connection, -1, NULL, error))
        return false;
    pthread_mutex_lock(&connection->lock);
    struct gpufuse_error *failure = &connection->unreported;
    bool clean =
        failure->code == GPUFUSE_OK || error_set(error, failure->code, "%s", failure->message);
    failure->code = GPUFUSE_OK;
    pthread_mutex_unlock(&connection->lock);
    return clean;
}
