#include "daemon/server/connections/client.h"

#include "daemon/base/allocate.h"
#include "daemon/runtime/dispatch/scheduler.h"
#include "daemon/server/connections/handles.h"
#include "daemon/server/jobs/submission.h"
#include "daemon/server/requests/reports.h"

#include <sys/socket.h>
#include <unistd.h>

/* Past any of these, a client is not read until it has caught up. */
#define MAX_UNSENT_BYTES MIB
#define MAX_REQUEST_BYTES (16 * MIB)
#define MAX_ANSWERED_JOBS                                                                          \
    1024 /* beyond a full queue of them, so that all of one can be cancelled */

#define LAST_READS 64 /* of 8 KiB or more: as much as a socket holds */

bool client_is_operator(const struct client *client) {
    return client->user == client->server->own_user || client->user->account.user == 0;
}

void client_stir(struct client *client) {
    if (list_is_empty(&client->stirred))
        list_append(&client->server->stirred, &client->stirred);
}

static bool channel_queue_message(struct channel *channel, struct writer *message) {
    return writer_finish(message, NULL) &&
           channel_queue(channel, message->bytes.data, message->bytes.size, -1, NULL);
}

void client_send(struct client *client, struct writer *message) {
    if (!client->closed && !channel_queue_message(&client->channel, message))
        client_close(client);
    client_stir(client);
}

static struct writer *server_write_error(struct server *server, uint64_t id,
                                         const struct gpufuse_error *error) {
    writer_error(reply_start(&server->reply, id), "error", error);
    return &server->reply;
}

void client_send_error(struct client *client, uint64_t id, const struct gpufuse_error *error) {
    client_send(client, server_write_error(client->server, id, error));
}

static void client_on_closed(uv_handle_t *handle) {
    struct client *client = CONTAINER_OF(handle, struct client, poll);
    channel_flush(&client->channel, NULL);
    channel_close(&client->channel);
    client->references--;
    client_stir(client);
}

void client_close(struct client *client) {
    if (client->closed)
        return;
    client->closed = client->stop_tuning = true;
    uv_close((uv_handle_t *)&client->poll, client_on_closed);
    receipt_refund(&client->receipt);
    scheduler_wake(client->server->runtime.engine.scheduler);
    client_stir(client);
}

/* False if there was nothing to read. */
static bool client_read(struct client *client) {
    struct gpufuse_error error;
    struct frame frame;
    client->channel.max_body_bytes = client->server->settings.message_size;
    enum channel_status status = channel_receive(&client->channel, false, &error);
    if (status == CHANNEL_AGAIN)
        return false;
    while (status == CHANNEL_DONE && !client->closed &&
           (status = channel_next(&client->channel, &frame, &error)) == CHANNEL_DONE)
        request_dispatch(client, &frame);
    if (status == CHANNEL_FAILED)
        client_send_error(client, 0, &error);
    if (status != CHANNEL_AGAIN)
        client_close(client);
    return !client->closed;
}

static void client_on_event(uv_poll_t *poll, int status, int events) {
    struct client *client = CONTAINER_OF(poll, struct client, poll);
    if (status == 0 && events & UV_READABLE)
        client_read(client);
    else if (status < 0 || events & UV_DISCONNECT)
        client_close(client);
    client_stir(client);
}

static void client_watch(struct client *client) {
    size_t unsent = channel_unsent_bytes(&client->channel);
    size_t answered = client->queue.answered_count;
    uint64_t queued_jobs = client->server->settings.connection[RESOURCE_JOBS];
    bool is_behind = unsent > MAX_UNSENT_BYTES || client->request_bytes > MAX_REQUEST_BYTES ||
                     (answered > queued_jobs && answered - queued_jobs > MAX_ANSWERED_JOBS);
    int events = (is_behind ? UV_DISCONNECT : UV_READABLE) | (unsent > 0 ? UV_WRITABLE : 0);
    if (events != client->events)
        uv_poll_start(&client->poll, events, client_on_event);
    client->events = events;
}

static void client_free(struct client *client) {
    list_remove(&client->link);
    list_remove(&client->stirred);
    receipt_refund(&client->receipt);
    quota_release(client->quota);
    buffer_free(&client->queue.workspace);
    free(client);
}

void client_attend(struct client *client) {
    queue_advance(client);
    if (client->closed) {
        traces_end(client->server, client);
        handles_clear(client);
        if (client->references == 0)
            client_free(client);
        return;
    }
    enum channel_status status = channel_flush(&client->channel, NULL);
    if (status == CHANNEL_CLOSED || status == CHANNEL_FAILED ||
        (client->server->stopping && list_is_empty(&client->requests)))
        client_close(client);
    else
        client_watch(client);
}

void client_wind_down(struct client *client) {
    for (int i = 0; i < LAST_READS && client->events & UV_READABLE && !client->closed; i++)
        if (!client_read(client))
            break;
    client->stop_tuning = true;
    client_stir(client);
}

void client_fail_all(struct client *client, const struct gpufuse_error *error) {
    LIST_EACH(link, &client->requests)
    client_send_error(client, CONTAINER_OF(link, struct request, link)->id, error);
    if (!client->closed)
        channel_flush(&client->channel, NULL);
}

static struct client *client_create(struct server *server, int socket,
                                    struct gpufuse_error *error) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
        error_from_errno(error, "cannot tell who is connecting");
        return NULL;
    }
    struct user *user = server_user(server, peer.uid, error);
    struct client *client = user ? allocate(1, sizeof *client, error) : NULL;
    if (!client)
        return NULL;
    *client = (struct client){.server = server,
                              .user = user,
                              .id = ++server->last_client,
                              .pid = peer.pid,
                              .references = 1, /* the socket's */
                              .queue.next_deadline = INT64_MAX};
    client->stream = (struct stream){STREAM_CLIENT, PRIORITY_NORMAL, &user->account.share,
                                     .origin = {peer.uid, client->id}, &client->closed};
    list_append(&server->clients, &client->link);
    list_init(&client->stirred);
    list_init(&client->handle_list);
    list_init(&client->requests);
    list_init(&client->queue.waiting);
    list_init(&client->queue.running);
    struct quota *above = user->account.quota;
    if (quota_charge(above, RESOURCE_CONNECTIONS, 1, &client->receipt, error) &&
        (client->quota = quota_create(above, "connection", server->settings.connection, error)) &&
        (uv_poll_init(&server->loop, &client->poll, socket) == 0 || error_out_of_memory(error)))
        return client;
    client_free(client);
    return NULL;
}

void client_accept(struct server *server, int socket, bool is_surplus) {
    struct gpufuse_error error;
    struct channel channel;
    channel_open(&channel, socket, server->settings.message_size);
    if (is_surplus)
        error_set(&error, GPUFUSE_ERROR_LIMIT,
                  "the daemon has no descriptor left for a connection");
    struct client *client = is_surplus ? NULL : client_create(server, socket, &error);
    if (client) {
        client->channel = channel;
        client_watch(client);
        return;
    }
    if (channel_queue_message(&channel, server_write_error(server, 0, &error)))
        channel_flush(&channel, NULL);
    channel_close(&channel);
}
