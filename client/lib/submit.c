/* The requests that start jobs. Each is one frame, and none waits for the daemon. */
#include "client/lib/tensor.h"
#include "client/lib/workload.h"
#include "proto/dtype.h"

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
        !workload_bind(workload, &workload->outputs, outputs, error))
        return NULL;
    if (settings.deadline_ms)
        writer_unsigned(request, "deadline_ms", settings.deadline_ms);
    return request_send(workload->connection, -1, NULL, error);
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
    struct gpufuse_connection *connection = destination->storage->connection;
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
    struct gpufuse_connection *connection = tensor->storage->connection;
    struct writer *request = request_begin(connection, "fill", error);
    if (!request)
        return NULL;
    writer_binary(request, "value", element, dtype_size(tensor->view.dtype));
    return send_if(tensor_bind(tensor, connection, "destination", error), connection, error);
}
