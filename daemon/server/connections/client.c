#include "daemon/server/connections/client.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"

#include <sys/socket.h>
#include <unistd.h>

/* Past any of these, a client is not read until it has caught up. */
#define MAX_UNSENT_BYTES MIB
#define MAX_REQUEST_BYTES (16 * MIB)
#define MAX_ANSWERED_JOBS 1024 /* beyond a full queue, all of which may be cancelled */

#define LAST_READS 64 /* of 8 KiB or more: as much as a socket holds */

/* For so long beyond `spin_microseconds`, a client that was served is expected back. */
#define AWAKE_TIME (10 * MILLISECOND)

void client_stir(struct client *client) {
    if (list_is_empty(&client->stirred))
        list_append(&client->clients->stirred, &client->stirred);
}

struct writer *reply_start(struct writer *writer, uint64_t id) {
    writer_reset(writer);
    writer_map(writer, NULL);
    writer_unsigned(writer, "id", id);
    return writer;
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

static struct writer *clients_write_error(struct clients *clients, uint64_t id,
                                          const struct gpufuse_error *error) {
    writer_error(reply_start(&clients->reply, id), "error", error);
    return &clients->reply;
}

void client_send_error(struct client *client, uint64_t id, const struct gpufuse_error *error) {
    client_send(client, clients_write_error(client->clients, id, error));
}

/* Any of the user's connections may share the failed job's memfds. The client's own mark comes
 * last, as near to the sending as can be. */
static void client_mark_unread(struct client *client) {
    struct clients *clients = client->clients;
    LIST_EACH(link, &clients->all) {
        struct client *other = CONTAINER_OF(link, struct client, link);
        if (other != client && other->user == client->user && !other->closed &&
            !notices_mark(&other->notices, &other->channel, clients->moment))
            client_close(other);
    }
    if (!client->closed && !notices_mark(&client->notices, &client->channel, clients->moment))
        client_close(client);
}

void client_give_notice(struct client *client, struct failure *failure, int64_t time) {
    notices_add(&client->notices, &client->channel, failure);
    if (client->paused_until == 0)
        client->paused_until = time;
}

void client_drop_notices(struct client *client) {
    if (list_is_empty(&client->notices.untold))
        return;
    client_mark_unread(client);
    notices_drop(&client->notices, &client->clients->moment);
}

static void client_on_closed(uv_handle_t *handle) {
    struct client *client = CONTAINER_OF(handle, struct client, poll);
    channel_flush_last(&client->channel);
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
    client_stir(client);
}

/* Serves what a read with this `status` has brought. False if there was nothing. */
static bool client_serve(struct client *client, enum channel_status status,
                         struct gpufuse_error *error) {
    struct frame frame;
    if (status == CHANNEL_AGAIN)
        return false;
    client->channel.max_body_bytes = client->clients->settings->message_size;
    client_stir(client);
    while (status == CHANNEL_DONE && !client->closed &&
           (status = channel_next(&client->channel, &frame, error)) == CHANNEL_DONE) {
        notices_count_frame(&client->notices, &frame, client->clients->moment);
        client->clients->dispatch(client, &frame);
    }
    if (status == CHANNEL_FAILED)
        client_send_error(client, 0, error);
    if (status != CHANNEL_AGAIN)
        client_close(client);
    return !client->closed;
}

static bool client_read(struct client *client) {
    struct gpufuse_error error;
    enum channel_status status = client->is_behind && client->channel.rings
                                     ? channel_receive_bells(&client->channel, &error)
                                     : channel_receive(&client->channel, false, &error);
    return client_serve(client, status, &error);
}

/* False if it must stay awake, as a request has come. */
static bool client_doze(struct client *client) {
    if (!client->closed && !client->is_behind && !channel_doze(&client->channel))
        return false;
    list_remove(&client->awake);
    channel_trim(&client->channel);
    return true;
}

static bool clients_expect(const struct clients *clients, int64_t served_at, int64_t now) {
    return now - served_at - AWAKE_TIME <
           (int64_t)clients->settings->spin_microseconds * MICROSECOND;
}

bool clients_use_sockets(const struct clients *clients, int64_t now) {
    return clients_expect(clients, clients->socket_served_at, now);
}

void clients_read_rings(struct clients *clients, int64_t now) {
    LIST_EACH(link, &clients->awake) {
        struct client *client = CONTAINER_OF(link, struct client, awake);
        struct gpufuse_error error;
        bool rests =
            client->closed || client->is_behind || !clients_expect(clients, client->served_at, now);
        if (!rests || !client_doze(client))
            client_serve(client, channel_receive_ring(&client->channel, &error), &error);
    }
}

bool clients_doze(struct clients *clients) {
    LIST_EACH(link, &clients->awake) {
        if (!client_doze(CONTAINER_OF(link, struct client, awake)))
            return false;
    }
    return true;
}

static void client_on_event(uv_poll_t *poll, int status, int events) {
    struct client *client = CONTAINER_OF(poll, struct client, poll);
    if (status == 0 && events & UV_READABLE)
        client_read(client);
    else if (status < 0 || events & UV_DISCONNECT)
        client_close(client);
    client_stir(client);
}

/* Bells tell of room for replies, so they are heard even from a client that is behind, until one
 * brings a descriptor: those would pile up. Then it takes a timer to find the room. */
static bool client_is_heard(const struct client *client) {
    return !client->is_behind || (client->channel.rings && client->channel.arrived_count == 0);
}

static bool client_needs_timer(const struct client *client) {
    return client->paused_until || (client->channel.rings && !client_is_heard(client) &&
                                    channel_unsent_bytes(&client->channel) > 0);
}

static void clients_on_pause_timer(uv_timer_t *timer) {
    LIST_EACH(link, &CONTAINER_OF(timer, struct clients, pause_timer)->all) {
        struct client *client = CONTAINER_OF(link, struct client, link);
        if (client_needs_timer(client))
            client_stir(client);
    }
}

static void client_watch(struct client *client) {
    struct clients *clients = client->clients;
    struct channel *channel = &client->channel;
    size_t unsent = channel_unsent_bytes(channel);
    size_t answered = client->answered_jobs;
    uint64_t queued_jobs = clients->settings->connection[RESOURCE_JOBS];
    client->is_behind = unsent > MAX_UNSENT_BYTES || client->request_bytes > MAX_REQUEST_BYTES ||
                        (answered > queued_jobs && answered - queued_jobs > MAX_ANSWERED_JOBS);
    int events = (client_is_heard(client) ? UV_READABLE : UV_DISCONNECT) |
                 (unsent > 0 && !client->paused_until && !channel->rings ? UV_WRITABLE : 0);
    if (events != client->events)
        uv_poll_start(&client->poll, events, client_on_event);
    client->events = events;
    if (client_needs_timer(client) && !uv_is_active((uv_handle_t *)&clients->pause_timer))
        uv_timer_start(&clients->pause_timer, clients_on_pause_timer, 1, 0);
    client->served_at = clock_now();
    if (!channel->rings) {
        clients->socket_served_at = client->served_at;
    } else if (list_is_empty(&client->awake)) {
        channel_rouse(channel);
        list_append(&clients->awake, &client->awake);
    }
}

static bool client_is_paused(struct client *client) {
    if (client->paused_until && clock_now() >= client->paused_until)
        client->paused_until = 0;
    return client->paused_until != 0;
}

void client_flush(struct client *client) {
    if (!client_is_paused(client)) {
        struct channel *channel = &client->channel;
        size_t unsent = channel_unsent_bytes(channel);
        if (!list_is_empty(&client->notices.untold))
            client_mark_unread(client);
        enum channel_status status = channel_flush(channel, NULL);
        notices_count_sent(&client->notices, unsent - channel_unsent_bytes(channel),
                           &client->clients->moment);
        if (status == CHANNEL_CLOSED || status == CHANNEL_FAILED)
            client_close(client);
    }
    if (!client->closed)
        client_watch(client);
}

void client_use_rings(struct client *client, struct rings *rings, struct writer *reply) {
    client_send(client, reply);
    if (!client->closed)
        client_flush(client);
    if (channel_unsent_bytes(&client->channel) == 0) {
        channel_use_rings(&client->channel, rings, true);
    } else {
        rings_unmap(rings);
        client_close(client);
    }
}

void client_wind_down(struct client *client) {
    for (int i = 0; i < LAST_READS && !client->is_behind && !client->closed; i++)
        if (!client_read(client))
            break;
    client->stop_tuning = true;
    client_stir(client);
}

void client_fail_all(struct client *client, const struct gpufuse_error *error) {
    LIST_EACH(link, &client->requests)
    client_send_error(client, CONTAINER_OF(link, struct request, link)->id, error);
    if (!client->closed)
        channel_flush_last(&client->channel);
}

/* Jobs are mostly cancelled from the oldest or from the newest, so both ends are searched. */
struct request *request_find(struct client *client, uint64_t id) {
    struct list *all = &client->requests, *ends[] = {all->next, all->previous};
    for (; ends[0] != all; ends[0] = ends[0]->next, ends[1] = ends[1]->previous)
        for (size_t i = 0; i < 2; i++)
            if (CONTAINER_OF(ends[i], struct request, link)->id == id)
                return CONTAINER_OF(ends[i], struct request, link);
    return NULL;
}

void request_put_off(struct request *request, struct client *client, uint64_t id) {
    *request = (struct request){.client = client, .id = id};
    list_append(&client->requests, &request->link);
}

bool request_is_answered(const struct request *request) {
    return list_is_empty(&request->link);
}

void request_answer(struct request *request, struct writer *reply,
                    const struct gpufuse_error *error) {
    struct client *client = request->client;
    list_remove(&request->link);
    if (error->code != GPUFUSE_OK)
        client_send_error(client, request->id, error);
    else
        client_send(client, reply ? reply : reply_start(&client->clients->reply, request->id));
}

void client_dispose(struct client *client) {
    list_remove(&client->link);
    list_remove(&client->stirred);
    list_remove(&client->awake);
    receipt_refund(&client->receipt);
    notices_free(&client->notices);
    quota_release(client->quota);
}

bool client_open(struct client *client, struct clients *clients, struct users *users, int socket,
                 struct gpufuse_error *error) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0)
        return error_from_errno(error, "cannot tell who is connecting");
    struct user *user = users_find(users, peer.uid, error);
    if (!user)
        return false;
    *client = (struct client){.clients = clients,
                              .user = user,
                              .id = ++clients->last_id,
                              .pid = peer.pid,
                              .references = 1}; /* the socket's */
    client->stream = (struct stream){.kind = STREAM_CLIENT,
                                     .priority = PRIORITY_NORMAL,
                                     .share = &user->account.share,
                                     .origin = {.user = peer.uid, .connection = client->id},
                                     .abandoned = &client->closed};
    list_append(&clients->all, &client->link);
    list_init(&client->stirred);
    list_init(&client->awake);
    list_init(&client->handle_list);
    list_init(&client->requests);
    list_init(&client->notices.untold);
    struct quota *above = user->account.quota;
    if (!quota_charge(above, RESOURCE_CONNECTIONS, 1, &client->receipt, error) ||
        !(client->quota =
              quota_create(above, "connection", clients->settings->connection, error)) ||
        (uv_poll_init(clients->loop, &client->poll, socket) != 0 && !error_out_of_memory(error))) {
        client_dispose(client);
        return false;
    }
    channel_open(&client->channel, socket, clients->settings->message_size);
    client_watch(client);
    return true;
}

void clients_refuse(struct clients *clients, int socket, const struct gpufuse_error *error) {
    struct channel channel;
    channel_open(&channel, socket, 0);
    if (channel_queue_message(&channel, clients_write_error(clients, 0, error)))
        channel_flush(&channel, NULL);
    channel_close(&channel);
}
