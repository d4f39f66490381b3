#include "daemon/runtime/models/weights.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"
#include "daemon/runtime/models/eviction.h"
#include "daemon/runtime/models/weight_store.h"

#include <inttypes.h>
#include <unistd.h>

#define MAX_IDLE_COUNT 16384

/* These four are called with the lock held. */

static void weights_count_out(struct weights *weights, struct weight *weight) {
    list_remove(&weight->link);
    weights->idle_count--;
    weights->counts.idle_bytes -= weight->bytes;
}

void weight_drop_copy(struct weight *weight) {
    weight->weights->counts.host_bytes -= weight->host ? weight->bytes : 0;
    list_remove(&weight->copied);
    free(weight->host);
    weight->host = NULL;
}

static void weight_destroy(struct weight *weight) {
    table_remove(&weight->weights->table, &weight->entry);
    weight_drop_copy(weight);
    memory_release(weight->memory);
    free(weight);
}

bool weights_drop_idle(struct weights *weights, int64_t time) {
    struct list *first = weights->idle.next;
    if (first == &weights->idle || CONTAINER_OF(first, struct weight, link)->idle_since >= time)
        return false;
    struct weight *oldest = CONTAINER_OF(list_take(&weights->idle), struct weight, link);
    weights_count_out(weights, oldest);
    weight_destroy(oldest);
    return true;
}

struct weights *weights_create(struct allocator *allocator, struct scheduler *scheduler,
                               struct workers *errands, const struct settings *settings,
                               struct gpufuse_error *error) {
    struct weights *weights = allocate(1, sizeof *weights, error);
    if (!weights)
        return NULL;
    *weights = (struct weights){.allocator = allocator,
                                .scheduler = scheduler,
                                .errands = errands,
                                .settings = settings,
                                .physical_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) *
                                                  (uint64_t)sysconf(_SC_PAGESIZE),
                                .turn = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP};
    pthread_mutex_init(&weights->lock, NULL);
    pthread_cond_init(&weights->changed, NULL);
    list_init(&weights->idle);
    list_init(&weights->sets);
    list_init(&weights->loose);
    list_init(&weights->spent);
    list_init(&weights->copied);
    allocator_set_reclaim(allocator, weights_yield, weights);
    return weights;
}

uint64_t weights_host_limit(const struct weights *weights) {
    uint64_t set = weights->settings->host_weights;
    return set != UNLIMITED ? set : weights->physical_bytes / 2;
}

void weights_expire(struct weights *weights, int64_t time) {
    pthread_mutex_lock(&weights->lock);
    while (weights_drop_idle(weights, time))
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

/* With the lock held. What the host cannot take must leave a quarter of the device for work. */
static bool weights_admit(const struct weights *weights, uint64_t bytes,
                          struct gpufuse_error *error) {
    uint64_t most = weights_host_limit(weights) + allocator_limit(weights->allocator) / 4 * 3;
    return weights->counts.held_bytes + bytes <= most ||
           error_set(error, GPUFUSE_ERROR_MEMORY,
                     "there is no room for more weights: host_weights and three quarters of "
                     "device_memory come to %" PRIu64 " bytes, and %" PRIu64 " more are wanted",
                     most, weights->counts.held_bytes + bytes - most);
}

/* With the lock held. */
static struct weight *weights_hold(struct weights *weights, struct account *account,
                                   const struct key *key, uint64_t bytes,
                                   struct gpufuse_error *error) {
    struct table_entry *entry = table_find(&weights->table, key);
    struct weight *weight = entry ? CONTAINER_OF(entry, struct weight, entry) : NULL;
    if (weight && weight->references > 0) {
        weight->references++;
        return weight;
    }
    struct receipt receipt;
    if (!weights_admit(weights, bytes, error) ||
        !quota_charge(account->quota, RESOURCE_DEVICE_MEMORY, bytes, &receipt, error))
        return NULL;
    if (weight) {
        weights_count_out(weights, weight);
    } else if ((weight = allocate(1, sizeof *weight, error))) {
        *weight = (struct weight){
            .entry.key = *key, .weights = weights, .owner = account, .bytes = bytes};
        list_init(&weight->link);
        list_init(&weight->copied);
        table_insert(&weights->table, &weight->entry);
    } else {
        receipt_refund(&receipt);
        return NULL;
    }
    weight->references = 1;
    weight->receipt = receipt;
    weights->counts.held_bytes += bytes;
    if (weight->memory) {
        weights->counts.device_bytes += bytes;
        list_append(&weights->loose, &weight->link);
    }
    return weight;
}

struct weight *weight_acquire(struct weights *weights, struct account *account,
                              const struct key *key, uint64_t bytes, bool *to_fill,
                              struct gpufuse_error *error) {
    pthread_mutex_lock(&weights->lock);
    struct weight *weight = weights_hold(weights, account, key, bytes, error);
    while (weight && weight->state == WEIGHT_FILLING)
        pthread_cond_wait(&weights->changed, &weights->lock);
    *to_fill = weight && weight->state == WEIGHT_EMPTY;
    if (*to_fill)
        weight->state = WEIGHT_FILLING;
    pthread_mutex_unlock(&weights->lock);
    return weight;
}

void weight_settle(struct weight *weight, bool filled) {
    struct weights *weights = weight->weights;
    pthread_mutex_lock(&weights->lock);
    weight->state = filled ? WEIGHT_FULL : WEIGHT_EMPTY;
    weights->counts.fills += filled;
    pthread_cond_broadcast(&weights->changed);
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
    struct transfer upload = {.kind = TRANSFER_UPLOAD, .bytes = bytes, .host = (void *)data};
    struct weight_set set = {0};
    bool is_pinned = weight_set_add(&set, weight, &upload.memory, error) &&
                     weight_set_pin(&set, NULL, NULL, error);
    bool filled = is_pinned && (bytes == 0 || scheduler_transfer(weights->scheduler,
                                                                 &account->chores, &upload, error));
    weight_settle(weight, filled);
    if (is_pinned)
        weight_set_unpin(&set);
    weight_set_clear(&set);
    if (filled)
        return weight;
    weight_release(weight);
    return NULL;
}

void weight_let_go(struct weight *weight) {
    if (--weight->references > 0)
        return;
    struct weights *weights = weight->weights;
    const struct settings *settings = weights->settings;
    receipt_refund(&weight->receipt);
    list_remove(&weight->link);
    weights->counts.held_bytes -= weight->bytes;
    weights->counts.device_bytes -= weight->memory ? weight->bytes : 0;
    if (weight->state != WEIGHT_FULL || weight->bytes == 0 || settings->idle_seconds == 0) {
        weight_destroy(weight);
        return;
    }
    weight->idle_since = clock_now();
    list_append(&weights->idle, &weight->link);
    weights->idle_count++;
    weights->counts.idle_bytes += weight->bytes;
    while (weights->counts.idle_bytes > settings->idle_weights ||
           weights->idle_count > MAX_IDLE_COUNT)
        weights_drop_idle(weights, INT64_MAX);
}

void weight_release(struct weight *weight) {
    if (!weight)
        return;
    struct weights *weights = weight->weights;
    pthread_mutex_lock(&weights->lock);
    weight_let_go(weight);
    pthread_mutex_unlock(&weights->lock);
}
