/* A connection's state, which every other file of the library builds on.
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

#define PATIENCE_MS 100 /* between two calls of `interrupted` */
#define NEVER INT64_MAX

/* The daemon's number for a tensor or workload, and the socket on which it is good. */
struct remote {
    uint64_t number, generation;
};

/* A reply, decoded. */
struct reply {
    struct buffer bytes;
    msgpack_zone *zone;
    msgpack_object map;
};

TAILQ_HEAD(job_list, gpufuse_job);

struct gpufuse_connection {
    atomic_size_t references; /* the caller's, and one for each handle */
    pid_t process;
    struct addresses addresses;
    char label[64];
    enum gpufuse_priority priority;
    uint64_t greeting_ms;
    bool (*interrupted)(void *context);
    void *context;
    atomic_int askers; /* of `interrupted`, which only the first of them calls */
    struct channel channel;

    pthread_mutex_t send_lock; /* recursive, so that reconnecting can make requests */
    struct writer request;
    uint64_t last_id;
    uint64_t generation; /* counts the sockets so far; a handle is good for one of them */
    uint64_t max_message_bytes;
    struct reply greeting;
    LIST_HEAD(, backing) shared; /* the tensors that reconnecting shares again */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool reading;
    bool replies_are_prompt; /* the reader's: its last wait was brief */
    int64_t crowded_until;   /* the reader's too: until then it does not poll */
    int64_t spin_ns; /* for how long the daemon polls, which it does if cores are to spare */
    bool is_polled;  /* the program may be waiting on the socket, so every reply needs a bell */
    msgpack_zone *zone;
    struct job_list pending;
    struct job_list noticed;         /* watched jobs that have ended */
    int poller, bell;                /* see gpufuse_job_watch */
    struct buffer orphans;           /* a struct remote for each unbound output that nobody took */
    struct gpufuse_error loss;       /* why the connection is down; GPUFUSE_OK while it is up */
    struct gpufuse_error unreported; /* the first failure of an abandoned job */
};

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

struct gpufuse_connection *connection_new(void);
struct gpufuse_connection *connection_retain(struct gpufuse_connection *connection);
void connection_release(struct gpufuse_connection *connection);
/* False after a fork, when neither the socket nor the locks may be touched. */
bool connection_is_ours(const struct gpufuse_connection *connection, struct gpufuse_error *error);
/* Copies as much of a caller's option struct as it has, and zeroes the rest of `known`. */
bool options_read(const void *given, void *known, size_t known_size, struct gpufuse_error *error);

void reply_free(struct reply *reply);

/* Asks the program whether to give a wait up. Without `lock`, as its answer may call the library.
 */
bool connection_is_interrupted(struct gpufuse_connection *connection, struct gpufuse_error *error);
/* When a timeout from an option struct runs out, by now_ns. */
int64_t deadline_after(uint64_t milliseconds);
