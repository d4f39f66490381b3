/* A pool of threads for work that may block. Threads start as they are needed, up to a limit, and
 * sleep while there is nothing to do. Tasks are embedded in their owners, so posting never fails.
 */
#pragma once

#include "daemon/base/list.h"

#include <gpufuse/types.h>

struct task {
    struct list link;
    void (*run)(struct task *task);
};

struct workers *workers_create(const char *name, size_t limit, struct gpufuse_error *error);

/* Waits until every task has run, those that tasks post included. */
void workers_drain(struct workers *workers);
void workers_free(struct workers *workers);

void workers_post(struct workers *workers, struct task *task, void (*run)(struct task *));

/* The task starts only when no ordinary one is waiting. */
void workers_post_spare(struct workers *workers, struct task *task, void (*run)(struct task *));

/* Makes a spare task an ordinary one, if it has not started. */
void workers_hasten(struct workers *workers, struct task *task);

/* How many tasks are waiting or running. */
size_t workers_load(struct workers *workers);
