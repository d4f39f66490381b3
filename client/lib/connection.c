#include "client/lib/connection.h"

#include "proto/error.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool options_read(const void *given, void *known, size_t known_size, struct gpufuse_error *error) {
    memset(known, 0, known_size);
    if (!given)
        return true;
    size_t size = *(const size_t *)given;
    if (size < sizeof size)
        return error_set(error, GPUFUSE_ERROR_INVALID, "the options' size is not set");
    for (size_t i = known_size; i < size; i++)
        if (((const char *)given)[i])
            return error_set(error, GPUFUSE_ERROR_UNSUPPORTED,
                             "an option is set that gpufuse " GPUFUSE_VERSION " does not know");
    memcpy(known, given, size < known_size ? size : known_size);
    return true;
}

struct gpufuse_connection *connection_new(void) {
    struct gpufuse_connection *connection = calloc(1, sizeof *connection);
    if (!connection || !(connection->zone = msgpack_zone_new(MSGPACK_ZONE_CHUNK_SIZE))) {
        free(connection);
        return NULL;
    }
    atomic_init(&connection->references, 1);
    connection->process = getpid();
    channel_open(&connection->channel, -1, UINT32_MAX);
    LIST_INIT(&connection->shared);
    TAILQ_INIT(&connection->pending);
    TAILQ_INIT(&connection->noticed);
    connection->poller = connection->bell = -1;
    connection->send_lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    connection->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    connection->changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    return connection;
}

struct gpufuse_connection *connection_retain(struct gpufuse_connection *connection) {
    atomic_fetch_add(&connection->references, 1);
    return connection;
}

void connection_release(struct gpufuse_connection *connection) {
    if (atomic_fetch_sub(&connection->references, 1) > 1)
        return;
    channel_close(&connection->channel);
    if (connection->poller >= 0) {
        close(connection->poller);
        close(connection->bell);
    }
    buffer_free(&connection->orphans);
    writer_free(&connection->request);
    reply_free(&connection->greeting);
    msgpack_zone_free(connection->zone);
    free(connection);
}

bool connection_is_ours(const struct gpufuse_connection *connection, struct gpufuse_error *error) {
    return connection->process == getpid() ||
           error_set(error, GPUFUSE_ERROR_CONNECTION,
                     "this connection was opened before a fork; connect again in the child");
}

void reply_free(struct reply *reply) {
    buffer_free(&reply->bytes);
    msgpack_zone_free(reply->zone);
    *reply = (struct reply){0};
}

bool connection_is_interrupted(struct gpufuse_connection *connection, struct gpufuse_error *error) {
    if (!connection->interrupted)
        return false;
    bool interrupted = atomic_fetch_add(&connection->askers, 1) == 0 &&
                       connection->interrupted(connection->context);
    atomic_fetch_sub(&connection->askers, 1);
    if (interrupted)
        error_set(error, GPUFUSE_ERROR_TIMEOUT, "the wait for gpufused was interrupted");
    return interrupted;
}

int64_t deadline_after(uint64_t milliseconds) {
    return milliseconds > UINT32_MAX ? NEVER : now_ns() + (int64_t)milliseconds * 1000000;
}
