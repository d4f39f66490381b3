/* The requests about jobs. Each is one frame, and only cancelling and syncing wait for the daemon.
 */
#include "client/lib/receive.h"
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

struct gpufuse_job *gpufuse_submit(struct gpufuse_workload *workload,
                                   struct gpufuse_tensor *const *inputs,
                                   struct gpufuse_tensor *const *outputs,
                                   const struct gpufuse_job_options *options,
                                   struct gpufuse_error *error) {
    struct gpufuse_job_options settings;
    if (!workload || !options_read(options, &settings, sizeof settings, error))
        return NULL;
    struct writer *request = workload_begin_request(workload, "submit", error);
    if (!request || !workload_bind(workload, &workload->inputs, inputs, error) ||
        (outputs && !workload_bind(workload, &workload->outputs, outputs, error)))
        return NULL;
    if (!outputs) {
        writer_array(request, "outputs");
        for (size_t i = 0; i < workload->outputs.count; i++)
            writer_nil(request, NULL);
        writer_end(request);
    }
    return send_job(workload->connection, &settings, error);
}

static bool bind_parts(struct gpufuse_connection *connection, const char *side, const char *key,
                       const struct ports *ports, const struct gpufuse_part *parts,
                       struct gpufuse_error *error) {
    writer_array(&connection->request, key);
    for (size_t i = 0; i < ports->count; i++)
        if (parts[i].shape.rank == GPUFUSE_UNBOUND)
            writer_nil(&connection->request, NULL);
        else if (!part_bind(&parts[i], connection, error))
            return parts[i].tensor && error_prefix(error, "%s \"%s\"", side, ports->list[i].name);
    writer_end(&connection->request);
    return true;
}

struct gpufuse_job *gpufuse_submit_parts(struct gpufuse_workload *workload,
                                         const struct gpufuse_part *parts,
                                         const struct gpufuse_job_options *options,
                                         struct gpufuse_error *error) {
    struct gpufuse_job_options settings;
    if (!workload || !options_read(options, &settings, sizeof settings, error) ||
        !workload_begin_request(workload, "submit", error))
        return NULL;
    struct gpufuse_connection *connection = workload->connection;
    if (bind_parts(connection, "input", "inputs", &workload->inputs, parts, error) &&
        bind_parts(connection, "output", "outputs", &workload->outputs,
                   parts + workload->inputs.count, error))
        return send_job(connection, &settings, error);
    request_drop(connection);
    return NULL;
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
