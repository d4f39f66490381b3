/* Opening, reopening and closing a connection. Handles keep its memory alive, not its socket. */
#include "client/lib/job.h"
#include "client/lib/tensor.h"
#include "proto/error.h"
#include "proto/message.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define USUAL_GREETING_MS 20000

/* A socket that is connected to `address`, or -1 with errno set: to EAGAIN if the daemon's backlog
 * stayed full. No later call heeds the socket's timeout, since none of them blocks to send. */
static int dial_one(const struct sockaddr_un *address) {
    static const struct timeval patience = {.tv_usec = PATIENCE_MS * 1000L};
    int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (descriptor < 0)
        return -1;
    setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    if (connect(descriptor, (const struct sockaddr *)address, sizeof *address) == 0)
        return descriptor;
    int cause = errno;
    close(descriptor);
    errno = cause == EINTR ? EAGAIN : cause;
    return -1;
}

static int dial(struct gpufuse_connection *connection, int64_t deadline,
                struct gpufuse_error *error) {
    const struct addresses *addresses = &connection->addresses;
    struct gpufuse_error causes[2] = {{0}};
    for (int i = 0; i < addresses->count; i++) {
        int descriptor;
        while ((descriptor = dial_one(&addresses->list[i])) < 0 && errno == EAGAIN)
            if (!wait_goes_on(connection, deadline, error))
                return -1;
        if (descriptor >= 0)
            return descriptor;
        error_from_errno(&causes[i], "%s", addresses->list[i].sun_path);
    }
    error_set(error, GPUFUSE_ERROR_CONNECTION, "no gpufused answers at %s%s%s", causes[0].message,
              addresses->count > 1 ? ", nor at " : "", causes[1].message);
    return -1;
}

static bool greet(struct gpufuse_connection *connection, int64_t deadline,
                  struct gpufuse_error *error) {
    static const char *const priorities[] = {[GPUFUSE_PRIORITY_NORMAL] = "normal",
                                             [GPUFUSE_PRIORITY_LOW] = "low",
                                             [GPUFUSE_PRIORITY_HIGH] = "high"};
    struct writer *request = request_begin(connection, "hello", error);
    if (!request)
        return false;
    writer_unsigned(request, "version", PROTOCOL_VERSION);
    writer_text(request, "label", connection->label);
    writer_text(request, "priority", priorities[connection->priority]);
    connection->max_message_bytes = UINT32_MAX;
    reply_free(&connection->greeting);
    return request_call_until(connection, -1, &connection->greeting, deadline, error) &&
           message_unsigned(&connection->greeting.map, "max_message_bytes", FIELD_OPTIONAL,
                            &connection->max_message_bytes, error);
}

static void stop_and_wait(struct gpufuse_connection *connection) {
    static const struct gpufuse_error closed = {.code = GPUFUSE_ERROR_CONNECTION,
                                                .message = "the connection has been closed"};
    pthread_mutex_lock(&connection->lock);
    receive_stop(connection, &closed);
    while (connection->reading)
        pthread_cond_wait(&connection->changed, &connection->lock);
    pthread_mutex_unlock(&connection->lock);
}

/* No other request may follow before the answer, so the program is not asked for its patience. */
static bool request_rings(struct gpufuse_connection *connection, int memfd, int64_t deadline,
                          uint64_t *spin_us, struct gpufuse_error *error) {
    struct reply reply;
    atomic_fetch_add(&connection->askers, 1);
    bool agreed = request_begin(connection, "rings", error) &&
                  request_call_until(connection, memfd, &reply, deadline, error);
    atomic_fetch_sub(&connection->askers, 1);
    if (agreed) {
        message_unsigned(&reply.map, "spin_us", FIELD_OPTIONAL, spin_us, NULL);
        reply_free(&reply);
    }
    return agreed;
}

/* Where rings cannot be had, the socket serves. False only if the daemon's answer is unknown. */
static bool open_rings(struct gpufuse_connection *connection, int64_t deadline,
                       struct gpufuse_error *error) {
    int memfd = memfd_create("gpufuse-rings", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (memfd < 0)
        return true;
    struct gpufuse_error cause = {0};
    struct rings *rings = NULL;
    uint64_t spin_us = 0;
    bool agreed = ftruncate(memfd, sizeof *rings) == 0 &&
                  fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0 &&
                  (rings = rings_map(memfd, NULL)) &&
                  request_rings(connection, memfd, deadline, &spin_us, &cause);
    close(memfd);
    if (!agreed) {
        rings_unmap(rings);
        if (cause.code != GPUFUSE_ERROR_TIMEOUT && cause.code != GPUFUSE_ERROR_CONNECTION &&
            cause.code != GPUFUSE_ERROR_MEMORY)
            return true;
        stop_and_wait(connection);
        return error_set(error, cause.code, "%s", cause.message);
    }
    pthread_mutex_lock(&connection->lock);
    while (connection->reading)
        pthread_cond_wait(&connection->changed, &connection->lock);
    channel_use_rings(&connection->channel, rings, false);
    connection->spin_ns = (int64_t)(spin_us * 1000);
    connection->is_polled = false;
    pthread_mutex_unlock(&connection->lock);
    return true;
}

/* With `send_lock` held, and the channel closed. */
static bool open_socket(struct gpufuse_connection *connection, struct gpufuse_error *error) {
    int64_t deadline = deadline_after(connection->greeting_ms);
    int descriptor = dial(connection, deadline, error);
    if (descriptor < 0)
        return false;
    pthread_mutex_lock(&connection->lock);
    channel_open(&connection->channel, descriptor, UINT32_MAX);
    connection->generation++;
    connection->spin_ns = 0;
    connection->loss.code = GPUFUSE_OK;
    connection->unreported.code = GPUFUSE_OK;
    pthread_mutex_unlock(&connection->lock);
    return greet(connection, deadline, error) && (!gpufuse_has_capability(connection, "rings") ||
                                                  open_rings(connection, deadline, error));
}

/* Closes the socket, and returns with `send_lock` held. The first stop dislodges a blocked sender;
 * the second is for a socket that another thread opened meanwhile. */
static void close_socket(struct gpufuse_connection *connection) {
    stop_and_wait(connection);
    pthread_mutex_lock(&connection->send_lock);
    stop_and_wait(connection);
    pthread_mutex_lock(&connection->lock);
    channel_close(&connection->channel);
    pthread_mutex_unlock(&connection->lock);
}

static bool configure(struct gpufuse_connection *connection,
                      const struct gpufuse_connect_options *given, struct gpufuse_error *error) {
    struct gpufuse_connect_options options;
    if (!options_read(given, &options, sizeof options, error))
        return false;
    if ((unsigned)options.priority > GPUFUSE_PRIORITY_HIGH)
        return error_set(error, GPUFUSE_ERROR_INVALID, "%d is not a priority", options.priority);
    connection->priority = options.priority;
    connection->greeting_ms = options.timeout_ms ? options.timeout_ms : USUAL_GREETING_MS;
    connection->interrupted = options.interrupted;
    connection->context = options.context;

    const char *label = options.label ? options.label : program_invocation_short_name;
    size_t length = strnlen(label, sizeof connection->label - 1);
    while (length > 0 && (label[length] & 0xc0) == 0x80) /* cut between characters */
        length--;
    memcpy(connection->label, label, length);
    return address_resolve(options.socket, options.instance, &connection->addresses, error);
}

struct gpufuse_connection *gpufuse_connect(const struct gpufuse_connect_options *options,
                                           struct gpufuse_error *error) {
    struct gpufuse_connection *connection = connection_new();
    if (!connection) {
        error_out_of_memory(error);
        return NULL;
    }
    if (configure(connection, options, error) && open_socket(connection, error))
        return connection;
    gpufuse_disconnect(connection);
    return NULL;
}

bool gpufuse_reconnect(struct gpufuse_connection *connection, struct gpufuse_error *error) {
    if (!connection || !connection_is_ours(connection, error))
        return false;
    close_socket(connection);
    struct gpufuse_error cause;
    bool done = open_socket(connection, &cause) && backing_share_all(connection, &cause);
    if (!done && cause.code == GPUFUSE_ERROR_TIMEOUT)
        stop_and_wait(connection); /* rather than leave it half made */
    pthread_mutex_unlock(&connection->send_lock);
    return done || error_set(error, cause.code, "%s", cause.message);
}

void gpufuse_disconnect(struct gpufuse_connection *connection) {
    if (!connection)
        return;
    atomic_fetch_add(&connection->askers, 1); /* for good */
    if (connection_is_ours(connection, NULL)) {
        close_socket(connection);
        pthread_mutex_unlock(&connection->send_lock);
    } else if (connection->channel.socket >= 0) {
        close(connection->channel.socket);
        connection->channel.socket = -1;
    }
    connection_release(connection);
}

bool gpufuse_has_capability(struct gpufuse_connection *connection, const char *name) {
    if (!connection || !connection_is_ours(connection, NULL))
        return false;
    pthread_mutex_lock(&connection->send_lock);
    msgpack_object_array names = {0};
    message_array(&connection->greeting.map, "capabilities", FIELD_OPTIONAL, &names, NULL);
    bool found = false;
    for (uint32_t i = 0; i < names.size && !found; i++)
        found = message_text_is(&names.ptr[i], name);
    pthread_mutex_unlock(&connection->send_lock);
    return found;
}
