/* A client is one connection. It outlives its socket until the last of its requests has come back
 * from the device or a pool, so that whatever works for it may keep a plain pointer. */
#pragma once

#include "daemon/server/server.h"
#include "proto/channel.h"

/* The connection's jobs, in order: see submission.h. */
struct queue {
    struct list waiting, running;
    size_t running_count;
    size_t answered_count; /* of those that failed early, and only keep their place */
    int64_t next_deadline;
    struct buffer workspace; /* a struct memory pointer, or NULL, for each slot */
};

struct client {
    struct list link, stirred;
    struct server *server;
    struct user *user;
    uint64_t id;
    pid_t pid;
    char label[64];
    bool greeted;

    struct channel channel;
    uv_poll_t poll;
    int events; /* that are being polled for */
    atomic_bool closed, stop_tuning;
    size_t references;

    struct quota *quota;
    struct receipt receipt;
    struct table handles;
    struct list handle_list;
    struct list requests; /* unanswered */
    size_t request_bytes; /* that they hold copies of */

    struct stream stream;
    struct queue queue;
    uint64_t jobs;
    int64_t device_time;
};

/* Takes the socket. A surplus one is only told so. */
void client_accept(struct server *server, int socket, bool is_surplus);

/* Has client_attend called at the end of this turn of the loop. That may free the client. */
void client_stir(struct client *client);
void client_attend(struct client *client);

/* Queues a frame; the writer need not be finished. A client that cannot be told is closed. */
void client_send(struct client *client, struct writer *message);
void client_send_error(struct client *client, uint64_t id, const struct gpufuse_error *error);

/* Abandons its jobs and releases its handles. */
void client_close(struct client *client);

/* The daemon is stopping: takes in what the client has sent so far. */
void client_wind_down(struct client *client);

/* The daemon is about to exit: answers every request with `error`. */
void client_fail_all(struct client *client, const struct gpufuse_error *error);

/* Whether it is of the daemon's own user, or root. */
bool client_is_operator(const struct client *client);
