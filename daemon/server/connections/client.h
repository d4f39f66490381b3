/* A client is one connection. It outlives its socket until the last of its requests has come back
 * from the device or a pool, so that whatever works for it may keep a plain pointer. */
#pragma once

#include "daemon/base/table.h"
#include "daemon/server/connections/latencies.h"
#include "daemon/server/connections/notices.h"
#include "daemon/server/objects/user.h"
#include "proto/channel.h"
#include "proto/writer.h"

struct client;

/* What all connections have in common. */
struct clients {
    const struct settings *settings;
    uv_loop_t *loop;
    void (*dispatch)(struct client *client, const struct frame *frame);

    struct list all, stirred;
    struct list awake;        /* those whose rings the loop looks at, so that they ring no bell */
    int64_t socket_served_at; /* when a client without rings was last served */
    uint64_t last_id, last_handle;
    uint64_t moment; /* see failure.h */
    uv_timer_t pause_timer;
    struct table tickets;
    struct writer reply; /* kept from one to the next, so that a job allocates nothing */
};

struct client {
    struct list link, stirred, awake;
    struct clients *clients;
    struct user *user;
    uint64_t id;
    pid_t pid;
    char label[64];
    bool greeted;

    struct channel channel;
    struct notices notices;
    int64_t paused_until; /* nothing is sent before; 0 if there is no pause */
    uv_poll_t poll;
    int events;     /* that are being polled for */
    bool is_behind; /* its requests are left unread */
    int64_t served_at;
    atomic_bool closed, stop_tuning;
    size_t references;

    struct quota *quota;
    struct receipt receipt;
    struct table handles;
    struct list handle_list;
    struct list requests; /* unanswered */
    size_t request_bytes; /* that they hold copies of */
    size_t answered_jobs; /* that failed early, and only keep their place in the queue */

    struct stream stream;
    uint64_t jobs;
    int64_t device_time;
    struct latencies latencies;
};

/* Takes the socket, unless it fails. Then `client` holds nothing. */
bool client_open(struct client *client, struct clients *clients, struct users *users, int socket,
                 struct gpufuse_error *error);
/* Once it is closed, and has no references. The memory is the caller's to free. */
void client_dispose(struct client *client);

/* Tells a connection why it cannot be served, and closes the socket. */
void clients_refuse(struct clients *clients, int socket, const struct gpufuse_error *error);

/* Whether one without rings was served lately. */
bool clients_use_sockets(const struct clients *clients, int64_t now);
/* Reads the rings of those that were served lately, with no system call. */
void clients_read_rings(struct clients *clients, int64_t now);
/* Before the loop sleeps: has every client ring its bell from now on. False if a request waits. */
bool clients_doze(struct clients *clients);

/* Sends `reply` by the socket, and all else through the rings, which it takes. */
void client_use_rings(struct client *client, struct rings *rings, struct writer *reply);

/* Has it attended to at the end of this turn of the loop. That may free it. */
void client_stir(struct client *client);

/* Sends what is queued, and waits for whatever it needs next. That may close it. */
void client_flush(struct client *client);

/* Empties the writer, and opens a reply's map. Returns `writer`. */
struct writer *reply_start(struct writer *writer, uint64_t id);

/* Queues a frame; the writer need not be finished. A client that cannot be told is closed. */
void client_send(struct client *client, struct writer *message);
void client_send_error(struct client *client, uint64_t id, const struct gpufuse_error *error);

/* The reply that was queued last tells of `failure`, and should not leave before `time`. */
void client_give_notice(struct client *client, struct failure *failure, int64_t time);

/* For one that is closed. Its errors count as known, or its memfds would be spoilt for ever. */
void client_drop_notices(struct client *client);

/* Its jobs are then abandoned, and its handles released. */
void client_close(struct client *client);

/* The daemon is stopping: takes in what the client has sent so far. */
void client_wind_down(struct client *client);

/* The daemon is about to exit: answers every request with `error`. */
void client_fail_all(struct client *client, const struct gpufuse_error *error);

/* A request that is answered later. */
struct request {
    struct list link;
    struct client *client;
    uint64_t id;
    bool is_queued; /* it is a submission's */
};

/* Among those that are unanswered; or NULL. */
struct request *request_find(struct client *client, uint64_t id);
void request_put_off(struct request *request, struct client *client, uint64_t id);
bool request_is_answered(const struct request *request);

/* Sends `error` if it has a code; else `reply`, or a bare reply if that is NULL. */
void request_answer(struct request *request, struct writer *reply,
                    const struct gpufuse_error *error);
