/* The receiving half of a connection: replies end the jobs that wait for them. A job is shared
 * between its owner and the connection's list of pending ones, and whichever lets go last frees it.
 *
 * Call all of these with `lock` held. */
#pragma once

#include "client/lib/connection.h"

/* An output that the daemon made. Its number is 0 if the output was bound, or has been taken. */
struct made_output {
    uint64_t number;
    enum gpufuse_dtype dtype;
    struct gpufuse_shape shape;
};

/* Any request that is waiting for its reply, not only one that computes. */
struct gpufuse_job {
    TAILQ_ENTRY(gpufuse_job) link;
    struct gpufuse_connection *connection;
    uint64_t id, generation;
    bool ended;
    bool watched;                /* once it has ended, `link` is in the connection's `noticed` */
    bool abandoned;              /* freed by its owner, so the connection frees it when it ends */
    bool unheeded;               /* nobody is to hear of its failure */
    struct buffer *reply_bytes;  /* where to keep the reply, if it is wanted */
    uint64_t done, total;        /* the latest progress */
    int64_t asked;               /* when it was sent, or its waiter last asked whether to go on */
    int poller, bell;            /* see gpufuse_job_descriptor */
    struct made_output *outputs; /* if any was unbound */
    size_t output_count;
    struct gpufuse_error outcome;
};

/* Reads and delivers what arrives, or lets the reader do so. May return early. */
void receive_replies(struct gpufuse_connection *connection, int timeout_ms);
/* From now on, a reply makes the socket readable. May deliver some. */
void receive_by_polling(struct gpufuse_connection *connection);
/* Marks the connection as down, unless it is already, and fails every pending job. */
void receive_stop(struct gpufuse_connection *connection, const struct gpufuse_error *cause);

/* Frees a job that has ended. A failure that nobody has heard of is kept for gpufuse_sync. */
void job_discard(struct gpufuse_job *job);
/* Lists a watched job that has ended, for gpufuse_job_next_ended. */
void job_notice(struct gpufuse_job *job);
