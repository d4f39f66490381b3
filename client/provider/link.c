#include "client/provider/link.h"

#include <unistd.h>

enum { SMALLEST_SLAB = 64 << 10, LARGEST_KEPT_SLAB = 256 << 20 };

/* The runtime files a provider's options under its name, in lower case. */
static const char option_prefix[] = "ep.gpufuseexecutionprovider.";

static bool option_set(struct link *link, const char *key, const char *value,
                       struct gpufuse_error *error) {
    static const char *const names[] = {[LINK_SOCKET] = "socket",
                                        [LINK_INSTANCE] = "instance",
                                        [LINK_LABEL] = "label",
                                        [LINK_PRECISION] = "precision"};
    for (size_t i = 0; i < LINK_OPTION_COUNT; i++)
        if (strcmp(key, names[i]) == 0)
            return !*value || (link->options[i] = strdup(value)) || error_out_of_memory(error);
    return error_set(error, GPUFUSE_ERROR_INVALID,
                     "the options are socket, instance, label and precision, not \"%s\"", key);
}

bool link_open(struct link *link, const struct host *host, const OrtSessionOptions *options,
               struct gpufuse_error *error) {
    *link = (struct link){.use = PTHREAD_RWLOCK_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER};
    OrtKeyValuePairs *entries;
    const char *const *keys, *const *values;
    size_t count, length = strlen(option_prefix);
    if (!HOST_CALL(host, error, GetSessionOptionsConfigEntries, options, &entries))
        return false;
    host->api->GetKeyValuePairs(entries, &keys, &values, &count);
    bool done = true;
    for (size_t i = 0; done && i < count; i++)
        if (strncmp(keys[i], option_prefix, length) == 0)
            done = option_set(link, keys[i] + length, values[i], error);
    host->api->ReleaseKeyValuePairs(entries);
    return done;
}

static void slab_free(struct slab *slab) {
    if (slab)
        gpufuse_tensor_free(slab->tensor);
    free(slab);
}

static void link_disconnect(struct link *link) {
    while (link->idle) {
        struct slab *slab = link->idle;
        link->idle = slab->next;
        slab_free(slab);
    }
    gpufuse_disconnect(link->connection);
    link->connection = NULL;
}

void link_close(struct link *link) {
    link_disconnect(link);
    for (size_t i = 0; i < LINK_OPTION_COUNT; i++)
        free(link->options[i]);
}

/* Unless another thread has done so since `lost`. */
static bool link_renew(struct link *link, uint64_t lost, struct gpufuse_error *error) {
    struct gpufuse_connect_options options = {.size = sizeof options,
                                              .socket = link->options[LINK_SOCKET],
                                              .instance = link->options[LINK_INSTANCE],
                                              .label = link->options[LINK_LABEL]};
    pthread_rwlock_wrlock(&link->use);
    if (link->generation == lost) {
        link_disconnect(link);
        link->connection = gpufuse_connect(&options, error);
        link->generation += link->connection != NULL;
        link->process = getpid();
    }
    bool renewed = link->generation != lost;
    pthread_rwlock_unlock(&link->use);
    return renewed;
}

bool link_use(struct link *link, bool (*work)(void *context, struct gpufuse_error *error),
              void *context, struct gpufuse_error *error) {
    for (bool is_last = false;; is_last = true) {
        pthread_rwlock_rdlock(&link->use);
        uint64_t generation = link->generation;
        bool done = link->connection && link->process == getpid()
                        ? work(context, error)
                        : error_set(error, GPUFUSE_ERROR_CONNECTION, "the daemon has gone");
        pthread_rwlock_unlock(&link->use);
        if (done || is_last || error->code != GPUFUSE_ERROR_CONNECTION ||
            !link_renew(link, generation, error))
            return done;
    }
}

static struct slab *slab_make(struct link *link, size_t size, struct gpufuse_error *error) {
    size_t rounded = SMALLEST_SLAB;
    while (rounded < size && rounded < LARGEST_KEPT_SLAB)
        rounded *= 2;
    struct slab *slab = calloc(1, sizeof *slab);
    if (!slab) {
        error_out_of_memory(error);
        return NULL;
    }
    slab->size = rounded < size ? size : rounded;
    struct gpufuse_shape shape = {.rank = 1, .dims = {(int64_t)slab->size}};
    if (!(slab->tensor = gpufuse_tensor_shared(link->connection, GPUFUSE_U8, &shape, error))) {
        free(slab);
        return NULL;
    }
    slab->data = gpufuse_tensor_data(slab->tensor);
    return slab;
}

/* The smallest that fits. If none does, one gives way, so there are never more than runs need. */
struct slab *link_take_slab(struct link *link, size_t size, struct gpufuse_error *error) {
    pthread_mutex_lock(&link->lock);
    struct slab **best = &link->idle;
    for (struct slab **at = best; *at; at = &(*at)->next)
        if ((*at)->size >= size && ((*best)->size < size || (*at)->size < (*best)->size))
            best = at;
    struct slab *slab = *best;
    if (slab)
        *best = slab->next;
    pthread_mutex_unlock(&link->lock);
    if (slab && slab->size >= size)
        return slab;
    slab_free(slab);
    return slab_make(link, size, error);
}

void link_return_slab(struct link *link, struct slab *slab) {
    if (!slab || slab->size > LARGEST_KEPT_SLAB) {
        slab_free(slab);
        return;
    }
    pthread_mutex_lock(&link->lock);
    slab->next = link->idle;
    link->idle = slab;
    pthread_mutex_unlock(&link->lock);
}
