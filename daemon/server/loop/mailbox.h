/* How work leaves the event loop and comes back. Everything in daemon/server belongs to the loop's
 * thread; other threads hand their results in through the mailbox. */
#pragma once

#include "daemon/base/workers.h"

#include <pthread.h>
#include <stdatomic.h>
#include <uv.h>

struct mailbox {
    pthread_mutex_t lock;
    struct list tasks;
    atomic_bool has_mail;
    atomic_bool is_polled; /* the loop is awake and will look, so it needs no bell */
    uv_async_t bell;
};

int mailbox_open(struct mailbox *mailbox, uv_loop_t *loop);

/* From any thread. Tasks run on the loop, in the order of posting. */
void mailbox_post(struct mailbox *mailbox, struct task *task, void (*run)(struct task *));

/* False if there was nothing to run. */
bool mailbox_deliver(struct mailbox *mailbox);

/* One user's way into a pool. It lets only so many through at once, so that other users find
 * threads free. */
struct gate {
    struct workers *workers;
    struct mailbox *mailbox;
    size_t room;
    struct list waiting;
};

void gate_init(struct gate *gate, struct workers *workers, struct mailbox *mailbox, size_t width);

struct detour {
    struct task task;
    struct gate *gate;
    void (*work)(struct detour *detour);
    void (*resume)(struct detour *detour);
};

/* Calls `work` on the pool, and then `resume` on the loop. */
void detour_start(struct detour *detour, struct gate *gate, void (*work)(struct detour *),
                  void (*resume)(struct detour *));
