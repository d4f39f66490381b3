#include "client/lib/request.h"

#include "client/lib/job.h"
#include "proto/error.h"
#include "proto/message.h"

#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

/* Takes `send_lock`, whose holder may be waiting for a daemon that does not read. */
static bool await_turn(struct gpufuse_connection *connection, struct gpufuse_error *error) {
    if (!connection->interrupted)
        return pthread_mutex_lock(&connection->send_lock) == 0;
    do {
        struct timespec end;
        clock_gettime(CLOCK_REALTIME, &end);
        long nanoseconds = end.tv_nsec + PATIENCE_MS * 1000000L;
        end.tv_sec += nanoseconds / 1000000000;
        end.tv_nsec = nanoseconds % 1000000000;
        if (pthread_mutex_timedlock(&connection->send_lock, &end) == 0)
            return true;
    } while (!connection_is_interrupted(connection, error));
    return false;
}

static bool await_socket(struct gpufuse_connection *connection, int timeout_ms) {
    struct pollfd socket = {.fd = connection->channel.socket, .events = POLLIN | POLLOUT};
    if (poll(&socket, 1, timeout_ms) <= 0)
        return false;
    if (socket.revents & POLLIN) {
        pthread_mutex_lock(&connection->lock);
        receive_replies(connection, 0);
        pthread_mutex_unlock(&connection->lock);
    }
    return true;
}

/* The bell that tells of room goes to whichever thread reads, and that one tells the others under
 * `lock`. So the bell is asked for under `lock` too. */
static enum channel_status await_ring(struct gpufuse_connection *connection, int timeout_ms) {
    struct ring *ring = &connection->channel.outgoing;
    pthread_mutex_lock(&connection->lock);
    if (ring_doze(ring)) {
        if (!connection->reading)
            connection->replies_are_prompt = false; /* only a reader that sleeps hears bells */
        receive_replies(connection, timeout_ms);
    }
    bool is_lost = connection->loss.code != GPUFUSE_OK;
    pthread_mutex_unlock(&connection->lock);
    return is_lost ? CHANNEL_CLOSED : ring_available(ring) > 0 ? CHANNEL_DONE : CHANNEL_AGAIN;
}

/* While there is no room, takes replies: the daemon stops reading a client that reads none.
 * CHANNEL_AGAIN if it was interrupted. */
static enum channel_status send_all(struct gpufuse_connection *connection,
                                    struct gpufuse_error *cause, struct gpufuse_error *error) {
    struct channel *channel = &connection->channel;
    int timeout_ms = connection->interrupted ? PATIENCE_MS : GPUFUSE_FOREVER;
    enum channel_status status;
    while ((status = channel_flush(channel, cause)) == CHANNEL_AGAIN) {
        if (channel->rings && channel->departing < 0)
            status = await_ring(connection, timeout_ms);
        else if (await_socket(connection, timeout_ms))
            status = CHANNEL_DONE;
        if (status == CHANNEL_CLOSED ||
            (status == CHANNEL_AGAIN && connection_is_interrupted(connection, error)))
            break;
    }
    return status;
}

/* False if it was interrupted. That leaves half a frame, so like any failure here it ends the
 * connection and its pending jobs, which is how their owners hear of it. */
static bool flush(struct gpufuse_connection *connection, struct gpufuse_error *error) {
    struct gpufuse_error cause;
    enum channel_status status = send_all(connection, &cause, error);
    if (status == CHANNEL_DONE)
        return true;
    if (status == CHANNEL_AGAIN)
        error_set(&cause, GPUFUSE_ERROR_CONNECTION,
                  "the connection was closed, since a request was interrupted on its way");
    channel_drop_unsent(&connection->channel);
    pthread_mutex_lock(&connection->lock);
    if (status != CHANNEL_CLOSED)
        receive_stop(connection, &cause);
    shutdown(connection->channel.socket, SHUT_RDWR);
    while (connection->loss.code == GPUFUSE_OK) /* the daemon's last words may say why */
        receive_replies(connection, GPUFUSE_FOREVER);
    pthread_mutex_unlock(&connection->lock);
    return status != CHANNEL_AGAIN;
}

struct writer *request_begin(struct gpufuse_connection *connection, const char *type,
                             struct gpufuse_error *error) {
    if (!connection || !connection_is_ours(connection, error) || !await_turn(connection, error))
        return NULL;
    /* Bytes are left only if `interrupted` makes a request in the middle of another's flush. */
    if (!flush(connection, error)) {
        request_drop(connection);
        return NULL;
    }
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
                                    .generation = connection->generation,
                                    .unheeded = unheeded,
                                    .reply_bytes = reply_bytes,
                                    .asked = now_ns(),
                                    .poller = -1,
                                    .bell = -1};
    if (job ? enqueue(job, descriptor, error) : error_out_of_memory(error)) {
        connection_retain(connection);
        writer_reset(&connection->request);
        if (!flush(connection, error)) {
            gpufuse_job_free(job);
            job = NULL;
        }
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
    return request_call_until(connection, descriptor, reply, NEVER, error);
}

bool request_call_until(struct gpufuse_connection *connection, int descriptor, struct reply *reply,
                        int64_t deadline, struct gpufuse_error *error) {
    if (reply)
        *reply = (struct reply){0};
    struct gpufuse_job *job =
        request_send(connection, descriptor, reply ? &reply->bytes : NULL, error);
    bool done = job_conclude(job, deadline, error) && (!reply || reply_decode(reply, error));
    gpufuse_job_free(job);
    if (!done && reply)
        reply_free(reply);
    return done;
}

bool remote_check(const struct gpufuse_connection *connection, struct remote handle,
                  const char *noun, struct gpufuse_error *error) {
    if (handle.generation == connection->generation)
        return true;
    return error_set(error, GPUFUSE_ERROR_STALE,
                     handle.generation ? "the %s was lost with an earlier connection"
                                       : "the %s has been offered to another process",
                     noun);
}

void remote_release(struct gpufuse_connection *connection, const char *type, const char *key,
                    const struct remote *handle) {
    struct writer *request = request_begin(connection, type, NULL);
    if (!request)
        return;
    writer_unsigned(request, key, handle->number);
    if (handle->generation == connection->generation)
        request_post(connection);
    else
        request_drop(connection);
}
