/* A connection, and the requests in flight on it.
 *
 * The library has no thread of its own. Whichever caller waits for a reply becomes the reader: it
 * takes frames from the socket and ends the jobs that they answer, its own or not, while other
 * waiters sleep on `changed`. So a lone caller's reply passes through no other thread.
 *
 * `send_lock` is held from request_begin until the request is on its way. `lock` guards the
 * replies, and is never held across a call that blocks. Take `send_lock` first. */
#pragma once

#include "proto/address.h"
#include "proto/channel.h"
#include "proto/writer.h"

#include <gpufuse/gpufuse.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>
#include <time.h>

/* A reply, decoded. */
struct reply {
    struct buffer bytes;
    msgpack_zone *zone;
    msgpack_object map;
};

/* Any request that is waiting for its reply, not only one that computes. */
struct gpufuse_job {
    TAILQ_ENTRY(gpufuse_job) link;
    struct gpufuse_connection *connection;
    uint64_t id;
    bool ended;
    bool abandoned;             /* freed by its owner, so the connection frees it when it ends */
    bool unheeded;              /* nobody is to hear of its failure */
    struct buffer *reply_bytes; /* where to keep the reply, if it is wanted */
    uint64_t done, total;       /* the latest progress */
    int poller, bell;           /* see gpufuse_job_descriptor */
    struct gpufuse_error outcome;
};

struct gpufuse_connection {
    atomic_size_t references; /* the caller's, and one for each handle */
    pid_t process;
    struct addresses addresses;
    char label[64];
    enum gpufuse_priority priority;
    struct channel channel;

    pthread_mutex_t send_lock; /* recursive, so that reconnecting can make requests */
    struct writer request;
    uint64_t last_id;
    uint64_t generation; /* counts the sockets so far; a handle is good for one of them */
    uint64_t max_message_bytes;
    struct reply greeting;
    LIST_HEAD(, storage) shared; /* the tensors that reconnecting shares again */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool reading;
    bool replies_are_prompt; /* the reader's: its last wait was brief */
    msgpack_zone *zone;
    TAILQ_HEAD(, gpufuse_job) pending;
    struct gpufuse_error loss;       /* why the connection is down; GPUFUSE_OK while it is up */
    struct gpufuse_error unreported; /* the first failure of an abandoned job */
};

/* The daemon's number for a tensor or workload, and the socket on which it is good. */
struct handle {
    uint64_t number, generation;
};

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* connection.c */
struct gpufuse_connection *connection_retain(struct gpufuse_connection *connection);
void connection_release(struct gpufuse_connection *connection);
/* False after a fork, when neither the socket nor the locks may be touched. */
bool connection_is_ours(const struct gpufuse_connection *connection, struct gpufuse_error *error);
/* Copies as much of a caller's option struct as it has, and zeroes the rest of `known`. */
bool options_read(const void *given, void *known, size_t known_size, struct gpufuse_error *error);

/* request.c: after request_begin succeeds, write the fields, and then call exactly one of
 * request_drop, request_send, request_post and request_call. */
struct writer *request_begin(struct gpufuse_connection *connection, const char *type,
                             struct gpufuse_error *error);
void request_drop(struct gpufuse_connection *connection);
struct gpufuse_job *request_send(struct gpufuse_connection *connection, int descriptor,
                                 struct buffer *reply_bytes, struct gpufuse_error *error);
/* Sends a request whose outcome does not matter. */
void request_post(struct gpufuse_connection *connection);
/* Sends and waits. `reply` may be NULL; after a success, it is the caller's to free. */
bool request_call(struct gpufuse_connection *connection, int descriptor, struct reply *reply,
                  struct gpufuse_error *error);
void reply_free(struct reply *reply);
/* Whether `handle` may go into the request that is being written. */
bool handle_check(const struct gpufuse_connection *connection, struct handle handle,
                  const char *noun, struct gpufuse_error *error);
/* Sends the request `type`, with the handle as its one field, unless the handle is stale. */
void handle_release(struct gpufuse_connection *connection, const char *type, const char *key,
                    const struct handle *handle);

/* receive.c: call these with `lock` held. */
/* Reads and delivers what arrives, or lets the reader do so. May return early. */
void receive_replies(struct gpufuse_connection *connection, int timeout_ms);
/* Marks the connection as down, unless it is already, and fails every pending job. */
void receive_stop(struct gpufuse_connection *connection, const struct gpufuse_error *cause);

/* job.c */
void job_end(struct gpufuse_job *job); /* with `lock` held, once `outcome` is set */
