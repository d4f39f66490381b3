/* A session's way to the daemon: its options, a connection, and shared memory to pass tensors in.
 *
 * A session outlives a restart of the daemon, and a fork. Either way the connection is replaced and
 * `generation` grows, and whoever holds a workload of an earlier one loads it again. Runs hold the
 * link together, and only the replacing holds it alone. */
#pragma once

#include "client/provider/host.h"

#include <gpufuse/gpufuse.h>
#include <pthread.h>
#include <sys/types.h>

enum link_option { LINK_SOCKET, LINK_INSTANCE, LINK_LABEL, LINK_PRECISION, LINK_OPTION_COUNT };

struct slab {
    struct slab *next;
    struct gpufuse_tensor *tensor;
    char *data;
    size_t size;
};

struct link {
    char *options[LINK_OPTION_COUNT]; /* NULL where none was given */
    pthread_rwlock_t use;
    struct gpufuse_connection *connection; /* NULL until a daemon has answered */
    uint64_t generation;
    pid_t process;
    pthread_mutex_t lock; /* of `idle` */
    struct slab *idle;
};

/* Connects to nothing yet. The link is to be closed even if this fails. */
bool link_open(struct link *link, const struct host *host, const OrtSessionOptions *options,
               struct gpufuse_error *error);
void link_close(struct link *link);

/* Does `work` with a connection, and once more with a new one if that proves to be lost. */
bool link_use(struct link *link, bool (*work)(void *context, struct gpufuse_error *error),
              void *context, struct gpufuse_error *error);

/* For that work. Making a slab costs a round trip and page-locking, so they are kept. */
struct slab *link_take_slab(struct link *link, size_t size, struct gpufuse_error *error);
void link_return_slab(struct link *link, struct slab *slab);
