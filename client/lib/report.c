/* Requests whose replies are documents. They pass through as msgpack, so that a report can gain
 * fields, and the daemon whole requests, with no change to the library. */
#include "client/lib/job.h"
#include "client/lib/workload.h"
#include "proto/error.h"
#include "proto/message.h"

static bool write_fields(struct writer *request, const void *fields, size_t size,
                         struct gpufuse_error *error) {
    msgpack_zone zone;
    msgpack_object map;
    if (!msgpack_zone_init(&zone, MSGPACK_ZONE_CHUNK_SIZE))
        return error_out_of_memory(error);
    bool valid = message_parse(fields, size, &zone, &map, error);
    if (valid && (map.type != MSGPACK_OBJECT_MAP || message_find(&map, "id")))
        valid = error_set(error, GPUFUSE_ERROR_INVALID, "the fields must be a map without \"id\"");
    if (valid)
        writer_entries(request, &map);
    msgpack_zone_destroy(&zone);
    return valid;
}

static bool write_request(struct gpufuse_connection *connection, const char *type,
                          const struct gpufuse_request_options *options,
                          struct gpufuse_error *error) {
    struct gpufuse_workload *workload = options->workload;
    if (workload ? workload->connection != connection : options->inputs != NULL)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the request needs a workload of the same connection");
    struct writer *request = workload ? workload_begin_request(workload, type, error)
                                      : request_begin(connection, type, error);
    if (!request ||
        (workload && options->inputs && !workload_bind_inputs(workload, options->inputs, error)))
        return false;
    if (!options->fields || write_fields(request, options->fields, options->fields_size, error))
        return true;
    request_drop(connection);
    return false;
}

/* False if the wait was given up. */
static bool follow_progress(struct gpufuse_job *job, int64_t deadline,
                            const struct gpufuse_request_options *options,
                            struct gpufuse_error *error) {
    struct gpufuse_connection *connection = job->connection;
    uint64_t done = 0;
    uint64_t total = 0;
    pthread_mutex_lock(&connection->lock);
    bool patient = true;
    while (patient && (!job->ended || job->done != done || job->total != total)) {
        if (job->done == done && job->total == total) {
            patient = job_await_news(job, deadline, error);
            continue;
        }
        done = job->done;
        total = job->total;
        pthread_mutex_unlock(&connection->lock);
        options->progress(options->context, done, total);
        pthread_mutex_lock(&connection->lock);
    }
    job->unheeded = true;
    pthread_mutex_unlock(&connection->lock);
    return patient;
}

void *gpufuse_request(struct gpufuse_connection *connection, const char *type,
                      const struct gpufuse_request_options *options, size_t *size,
                      struct gpufuse_error *error) {
    struct gpufuse_request_options settings;
    if (!connection || !options_read(options, &settings, sizeof settings, error) ||
        !write_request(connection, type, &settings, error))
        return NULL;
    struct buffer reply = {0};
    struct gpufuse_job *job =
        request_send(connection, settings.descriptor ? *settings.descriptor : -1, &reply, error);
    int64_t deadline = settings.timeout_ms ? deadline_after(settings.timeout_ms) : NEVER;
    bool done = job && (!settings.progress || follow_progress(job, deadline, &settings, error)) &&
                job_conclude(job, deadline, error);
    gpufuse_job_free(job); /* first, so that no late reply is put in the buffer */
    if (!done)
        buffer_free(&reply);
    *size = reply.size;
    return reply.data;
}
