/* A connection's queue starts its submissions, withdraws them, and ends them in order. */
#pragma once

#include "daemon/runtime/models/engine.h"
#include "daemon/server/connections/client.h"

struct submission;

/* What all queues have in common. */
struct queues {
    const struct engine *engine;
    struct mailbox *mailbox;
    struct list all;
    uv_timer_t timer;
    int64_t next_deadline;
    uint64_t jobs, failed_jobs, last_failure;
    struct list spare; /* submissions, kept so that a job allocates nothing */
    size_t spare_count;
};

struct queue {
    struct list link;
    struct queues *queues;
    struct client *client;
    struct list waiting, running;
    size_t running_count;
    int64_t next_deadline;
    uint64_t next_seed;      /* for a job that gives none; it starts at random */
    struct buffer workspace; /* a struct memory pointer, or NULL, for each slot */
};

void queues_open(struct queues *queues, const struct engine *engine, struct mailbox *mailbox,
                 uv_loop_t *loop);

void queue_open(struct queue *queue, struct queues *queues, struct client *client);
/* It must be empty. */
void queue_close(struct queue *queue);

/* If the submission has a request, that is answered when it ends. */
void queue_add(struct submission *submission);
/* Starts the submissions that can start, and drops those of a client that has gone. */
void queue_advance(struct queue *queue);
void queue_cancel(struct queue *queue, uint64_t id);
