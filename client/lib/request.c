/* The sending half of a connection. A request is written straight into the connection's one
 * writer and sent at once; the job that stands for it is ended by receive.c. */
#include "client/lib/connection.h"
#include "proto/error.h"
#include "proto/message.h"

#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

struct writer *request_begin(struct gpufuse_connection *connection, const char *type,
                             struct gpufuse_error *error) {
    if (!connection || !connection_is_ours(connection, error))
        return NULL;
    pthread_mutex_lock(&connection->send_lock);
    struct writer *request = &connection->request;
    writer_map(request, NULL);
    writer_text(request, "type", type);
    writer_unsigned(request, "id", ++connection->last_id);
    return request;
}

void request_drop(struct gpufuse_connection *connection) {
    writer_reset(&connection->request);
    pthread_mutex_unlock(&connection->send_lock);
}

/* While the socket is full, takes replies: the daemon stops reading a client that reads none. */
static void await_room(struct gpufuse_connection *connection) {
    struct pollfd socket = {connection->channel.socket, POLLIN | POLLOUT, 0};
    poll(&socket, 1, -1);
    if (!(socket.revents & POLLIN))
        return;
    pthread_mutex_lock(&connection->lock);
    receive_replies(connection, 0);
    pthread_mutex_unlock(&connection->lock);
}

/* A failure here ends the pending jobs, which is how their owners hear of it. */
static void flush(struct gpufuse_connection *connection) {
    struct gpufuse_error cause;
    enum channel_status status;
    while ((status = channel_flush(&connection->channel, &cause)) == CHANNEL_AGAIN)
        await_room(connection);
    if (status == CHANNEL_DONE)
        return;
    pthread_mutex_lock(&connection->lock);
    if (status == CHANNEL_FAILED)
        receive_stop(connection, &cause);
    shutdown(connection->channel.socket, SHUT_RDWR);
    while (connection->loss.code == GPUFUSE_OK) /* the daemon's last words may say why */
        receive_replies(connection, GPUFUSE_FOREVER);
    pthread_mutex_unlock(&connection->lock);
}

static bool enqueue(struct gpufuse_job *job, int descriptor, struct gpufuse_error *error) {
    struct gpufuse_connection *connection = job->connection;
    const struct buffer *body = &connection->request.bytes;
    if (!writer_finish(&connection->request, error))
        return false;
    if (body->size > connection->max_message_bytes)
        return error_set(error, GPUFUSE_ERROR_LIMIT,
                         "a message of %zu bytes is over the daemon's limit of %" PRIu64,
                         body->size, connection->max_message_bytes);
    pthread_mutex_lock(&connection->lock);
    bool queued =
        connection->loss.code == GPUFUSE_OK
            ? channel_queue(&connection->channel, body->data, body->size, descriptor, error)
            : error_set(error, GPUFUSE_ERROR_CONNECTION, "%s", connection->loss.message);
    if (queued)
        TAILQ_INSERT_TAIL(&connection->pending, job, link);
    pthread_mutex_unlock(&connection->lock);
    return queued;
}

static struct gpufuse_job *send_as(struct gpufuse_connection *connection, int descriptor,
                                   struct buffer *reply_bytes, bool unheeded,
                                   struct gpufuse_error *error) {
    struct gpufuse_job *job = malloc(sizeof *job);
    if (job)
        *job = (struct gpufuse_job){.connection = connection,
                                    .id = connection->last_id,
                                    .unheeded = unheeded,
                                    .reply_bytes = reply_bytes,
                                    .poller = -1,
                                    .bell = -1};
    if (job ? enqueue(job, descriptor, error) : error_out_of_memory(error)) {
        connection_retain(connection);
        flush(connection);
    } else {
        free(job);
        job = NULL;
    }
    request_drop(connection);
    return job;
}

struct gpufuse_job *request_send(struct gpufuse_connection *connection, int descriptor,
                                 struct buffer *reply_bytes, struct gpufuse_error *error) {
    return send_as(connection, descriptor, reply_bytes, false, error);
}

void request_post(struct gpufuse_connection *connection) {
    gpufuse_job_free(send_as(connection, -1, NULL, true, NULL));
}

static bool reply_decode(struct reply *reply, struct gpufuse_error *error) {
    reply->zone = msgpack_zone_new(MSGPACK_ZONE_CHUNK_SIZE);
    if (!reply->zone)
        return error_out_of_memory(error);
    return message_parse(reply->bytes.data, reply->bytes.size, reply->zone, &reply->map, error);
}

bool request_call(struct gpufuse_connection *connection, int descriptor, struct reply *reply,
                  struct gpufuse_error *error) {
    if (reply)
        *reply = (struct reply){0};
    struct gpufuse_job *job =
        request_send(connection, descriptor, reply ? &reply->bytes : NULL, error);
    bool done =
        gpufuse_job_wait(job, GPUFUSE_FOREVER, error) && (!reply || reply_decode(reply, error));
    gpufuse_job_free(job);
    if (!done && reply)
        reply_free(reply);
    return done;
}

void reply_free(struct reply *reply) {
    buffer_free(&reply->bytes);
    msgpack_zone_free(reply->zone);
    *reply = (struct reply){0};
}

bool handle_check(const struct gpufuse_connection *connection, struct handle handle,
                  const char *noun, struct gpufuse_error *error) {
    if (handle.generation == connection->generation)
        return true;
    return error_set(error, GPUFUSE_ERROR_STALE,
                     handle.generation ? "the %s was lost with an earlier connection"
                                       : "the %s has been offered to another process",
                     noun);
}

void handle_release(struct gpufuse_connection *connection, const char *type, const char *key,
                    const struct handle *handle) {
    struct writer *request = request_begin(connection, type, NULL);
    if (!request)
        return;
    writer_unsigned(request, key, handle->number);
    if (handle->generation == connection->generation)
        request_post(connection);
    else
        request_drop(connection);
}
