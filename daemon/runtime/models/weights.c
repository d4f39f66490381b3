#include "daemon/runtime/models/weights.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"

#define MAX_IDLE_COUNT 16384

struct weights {
    struct allocator *allocator;
    struct scheduler *scheduler;
    const struct settings *settings;
    pthread_mutex_t lock;
    pthread_cond_t settled;
    struct table table;
    struct list idle; /* the oldest first */
    size_t idle_count;
    struct weight_counts counts;
};

/* These three are called with the lock held. */

static void weights_count_out(struct weights *weights, struct weight *weight) {
    weights->idle_count--;
    weights->counts.idle_bytes -= weight->bytes;
}

static void weight_destroy(struct weight *weight) {
    table_remove(&weight->weights->table, &weight->entry);
    memory_release(weight->memory);
    free(weight);
}

static bool weights_drop_oldest(struct weights *weights, int64_t time) {
    struct list *first = weights->idle.next;
    if (first == &weights->idle || CONTAINER_OF(first, struct weight, idle)->idle_since >= time)
        return false;
    struct weight *oldest = CONTAINER_OF(list_take(&weights->idle), struct weight, idle);
    weights_count_out(weights, oldest);
    weight_destroy(oldest);
    return true;
}

static bool weights_yield(void *context) {
    struct weights *weights = context;
    pthread_mutex_lock(&weights->lock);
    bool dropped = weights_drop_oldest(weights, INT64_MAX);
    pthread_mutex_unlock(&weights->lock);
    return dropped;
}

struct weights *weights_create(struct allocator *allocator, struct scheduler *scheduler,
                               const struct settings *settings, struct gpufuse_error *error) {
    struct weights *weights = allocate(1, sizeof *weights, error);
    if (!weights)
        return NULL;
    *weights =
        (struct weights){.allocator = allocator, .scheduler = scheduler, .settings = settings};
    pthread_mutex_init(&weights->lock, NULL);
    pthread_cond_init(&weights->settled, NULL);
    list_init(&weights->idle);
    allocator_set_reclaim(allocator, weights_yield, weights);
    return weights;
}

void weights_expire(struct weights *weights, int64_t time) {
    pthread_mutex_lock(&weights->lock);
    while (weights_drop_oldest(weights, time))
        continue;
    pthread_mutex_unlock(&weights->lock);
}

void weights_free(struct weights *weights) {
    if (!weights)
        return;
    weights_expire(weights, INT64_MAX);
    table_free(&weights->table);
    free(weights);
}

struct weight_counts weights_count(struct weights *weights) {
    pthread_mutex_lock(&weights->lock);
    struct weight_counts counts = weights->counts;
    pthread_mutex_unlock(&weights->lock);
    return counts;
}

/* With the lock held. */
static struct weight *weights_hold(struct weights *weights, struct quota *quota,
                                   const struct key *key, uint64_t bytes,
                                   struct gpufuse_error *error) {
    struct table_entry *entry = table_find(&weights->table, key);
    struct weight *weight = entry ? CONTAINER_OF(entry, struct weight, entry) : NULL;
    if (weight && weight->references > 0) {
        weight->references++;
        return weight;
    }
    struct receipt receipt;
    if (!quota_charge(quota, RESOURCE_DEVICE_MEMORY, bytes, &receipt, error))
        return NULL;
    if (weight) {
        list_remove(&weight->idle);
        weights_count_out(weights, weight);
    } else if ((weight = allocate(1, sizeof *weight, error))) {
        *weight = (struct weight){.entry.key = *key, .weights = weights, .bytes = bytes};
        table_insert(&weights->table, &weight->entry);
    } else {
        receipt_refund(&receipt);
        return NULL;
    }
    weight->references = 1;
    weight->receipt = receipt;
    weights->counts.held_bytes += bytes;
    return weight;
}

struct weight *weight_acquire(struct weights *weights, struct account *account,
                              const struct key *key, uint64_t bytes, bool *to_fill,
                              struct gpufuse_error *error) {
    pthread_mutex_lock(&weights->lock);
    struct weight *weight = weights_hold(weights, account->quota, key, bytes, error);
    while (weight && weight->state == WEIGHT_FILLING)
        pthread_cond_wait(&weights->settled, &weights->lock);
    *to_fill = weight && weight->state == WEIGHT_EMPTY;
    if (*to_fill)
        weight->state = WEIGHT_FILLING;
    pthread_mutex_unlock(&weights->lock);
    if (!*to_fill || weight->memory)
        return weight;
    weight->memory = memory_allocate(weights->allocator, NULL, bytes, error);
    if (weight->memory)
        return weight;
    *to_fill = false;
    weight_settle(weight, false);
    weight_release(weight);
    return NULL;
}

void weight_settle(struct weight *weight, bool filled) {
    struct weights *weights = weight->weights;
    pthread_mutex_lock(&weights->lock);
    weight->state = filled ? WEIGHT_FULL : WEIGHT_EMPTY;
    weights->counts.fills += filled;
    pthread_cond_broadcast(&weights->settled);
    pthread_mutex_unlock(&weights->lock);
}

struct weight *weight_upload(struct weights *weights, struct account *account, const void *data,
                             uint64_t bytes, struct gpufuse_error *error) {
    if (!allocator_admits(weights->allocator, bytes, error))
        return NULL;
    struct hasher hasher;
    hasher_start(&hasher, "contents");
    hasher_add_number(&hasher, account->user);
    hasher_add(&hasher, data, bytes);
    struct key key = hasher_finish(&hasher);
    bool to_fill;
    struct weight *weight = weight_acquire(weights, account, &key, bytes, &to_fill, error);
    if (!to_fill)
        return weight;
    struct transfer upload = {
        .kind = TRANSFER_UPLOAD, .memory = weight->memory, .bytes = bytes, .host = (void *)data};
    bool filled =
        bytes == 0 || scheduler_transfer(weights->scheduler, &account->chores, &upload, error);
    weight_settle(weight, filled);
    if (filled)
        return weight;
    weight_release(weight);
    return NULL;
}

/* With the lock held. */
static void weight_rest(struct weight *weight) {
    struct weights *weights = weight->weights;
    const struct settings *settings = weights->settings;
    receipt_refund(&weight->receipt);
    weights->counts.held_bytes -= weight->bytes;
    if (weight->state != WEIGHT_FULL || weight->bytes == 0 || settings->idle_seconds == 0) {
        weight_destroy(weight);
        return;
    }
    weight->idle_since = clock_now();
    list_append(&weights->idle, &weight->idle);
    weights->idle_count++;
    weights->counts.idle_bytes += weight->bytes;
    while (weights->counts.idle_bytes > settings->idle_weights ||
           weights->idle_count > MAX_IDLE_COUNT)
        weights_drop_oldest(weights, INT64_MAX);
}

void weight_release(struct weight *weight) {
    if (!weight)
        return;
    struct weights *weights = weight->weights;
    pthread_mutex_lock(&weights->lock);
    if (--weight->references == 0)
        weight_rest(weight);
    pthread_mutex_unlock(&weights->lock);
}
