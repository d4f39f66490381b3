#include "daemon/runtime/models/eviction.h"

#include "daemon/base/allocate.h"
#include "daemon/runtime/models/weight_store.h"

#include <inttypes.h>

#define SMALLEST_SPENT (64 * KIB) /* a smaller weight is not worth a transfer */
#define MOST_HEADROOM (2 * GIB)

struct member {
    struct weight *weight;
    struct memory **memory;
};

#define EACH_MEMBER(each, set)                                                                     \
    for (struct member * (each) = (struct member *)(set)->members.data;                            \
         (uintptr_t)(each) - (uintptr_t)(set)->members.data < (set)->members.size; (each)++)

/* Unless it says otherwise, a static function here is called with the lock held. */

static void set_claim(struct weight_set *set) {
    EACH_MEMBER(each, set) {
        if (!set->has_claims && each->weight->claims++ == 0)
            list_remove(&each->weight->link);
    }
    set->has_claims = true;
    list_remove(&set->link);
}

static void set_give_up(struct weight_set *set) {
    EACH_MEMBER(each, set) {
        if (set->has_claims && --each->weight->claims == 0 && each->weight->memory)
            list_append(&set->weights->loose, &each->weight->link);
    }
    set->has_claims = false;
    list_remove(&set->link);
}

static bool set_is_whole(const struct weight_set *set) {
    EACH_MEMBER(each, set) {
        if (!each->weight->memory)
            return false;
    }
    return true;
}

/* It is among the `sets` from its first pin until it gives up, and its weights do not move. */
static void set_add_pin(struct weight_set *set) {
    if (list_is_empty(&set->link)) {
        set_claim(set);
        EACH_MEMBER(each, set)
        *each->memory = each->weight->memory;
    }
    list_remove(&set->link);
    list_append(&set->weights->sets, &set->link);
    set->pins++;
}

/* Leaving the device */

/* The lock is let go meanwhile. */
static bool weight_transfer(struct weight *weight, enum transfer_kind kind, struct memory *memory,
                            struct gpufuse_error *error) {
    struct weights *weights = weight->weights;
    struct transfer transfer = {
        .kind = kind, .memory = memory, .bytes = weight->bytes, .host = weight->host};
    pthread_mutex_unlock(&weights->lock);
    bool done = weight->bytes == 0 ||
                scheduler_transfer(weights->scheduler, &weight->owner->chores, &transfer, error);
    pthread_mutex_lock(&weights->lock);
    return done;
}

static bool weights_find_host_room(struct weights *weights, uint64_t bytes) {
    uint64_t limit = weights_host_limit(weights);
    while (weights->counts.host_bytes + bytes > limit && !list_is_empty(&weights->copied))
        weight_drop_copy(CONTAINER_OF(weights->copied.next, struct weight, copied));
    return weights->counts.host_bytes + bytes <= limit;
}

static bool weight_copy_out(struct weight *weight, struct memory *memory) {
    if (!(weight->host = malloc(weight->bytes + 1)))
        return false;
    weight->weights->counts.host_bytes += weight->bytes;
    struct gpufuse_error ignored;
    if (weight_transfer(weight, TRANSFER_DOWNLOAD, memory, &ignored))
        return true;
    weight_drop_copy(weight);
    return false;
}

/* With the turn too. A weight that fails to go is loose again. */
static bool weight_evict(struct weight *weight) {
    struct weights *weights = weight->weights;
    struct memory *memory = weight->memory;
    weight->references++;
    weight->memory = NULL;
    list_remove(&weight->link);
    list_remove(&weight->copied);
    bool is_safe = weight->host || weight->state != WEIGHT_FULL || weight_copy_out(weight, memory);
    if (is_safe) {
        memory_release(memory);
        weights->counts.device_bytes -= weight->bytes;
        weights->counts.evictions++;
    } else {
        weight->memory = memory;
        list_append(&weights->loose, &weight->link);
    }
    weight_let_go(weight);
    return is_safe;
}

static struct weight *weights_find_victim(struct weights *weights, struct list *candidates) {
    LIST_EACH(link, candidates) {
        struct weight *weight = CONTAINER_OF(link, struct weight, link);
        if (weight->host || weights_find_host_room(weights, weight->bytes))
            return weight;
    }
    return NULL;
}

static struct weight_set *weights_find_set(struct weights *weights, bool is_pinned) {
    LIST_EACH(link, &weights->sets) {
        struct weight_set *set = CONTAINER_OF(link, struct weight_set, link);
        if ((set->pins > 0) == is_pinned && (is_pinned || set != weights->entering))
            return set;
    }
    return NULL;
}

static bool weights_evict_one(struct weights *weights) {
    struct weight *victim = weights_find_victim(weights, &weights->spent);
    while (!victim && !(victim = weights_find_victim(weights, &weights->loose))) {
        struct weight_set *oldest = weights_find_set(weights, false);
        if (!oldest)
            return false;
        set_give_up(oldest);
    }
    return weight_evict(victim);
}

static bool weights_await_job(struct weights *weights) {
    if (!weights_find_set(weights, true))
        return false;
    weights->is_short = true;
    pthread_cond_wait(&weights->changed, &weights->lock);
    weights->is_short = weights->entering != NULL;
    return true;
}

/* Nothing is evicted in vain. But a job that ends frees its workspace too, so a job waits for that
 * even then. */
static bool weights_make_room(struct weights *weights, uint64_t lacking) {
    uint64_t movable = weights->counts.device_bytes - weights->entered_bytes;
    bool can_help = movable > 0 && lacking <= allocator_most_taken(movable, weights->table.count);
    return (can_help && weights_evict_one(weights)) ||
           ((can_help || weights->entering) && weights_await_job(weights));
}

bool weights_yield(void *context, uint64_t wanted) {
    struct weights *weights = context;
    pthread_mutex_lock(&weights->turn);
    pthread_mutex_lock(&weights->lock);
    uint64_t spare = allocator_spare_bytes(weights->allocator);
    bool yielded = wanted <= spare || weights_drop_idle(weights, INT64_MAX) ||
                   weights_make_room(weights, wanted - spare);
    pthread_mutex_unlock(&weights->lock);
    pthread_mutex_unlock(&weights->turn);
    return yielded;
}

/* An errand, which begins with no lock. */
static void weights_clear_spent(struct task *task) {
    struct weights *weights = CONTAINER_OF(task, struct weights, clearing);
    pthread_mutex_lock(&weights->turn);
    pthread_mutex_lock(&weights->lock);
    struct weight *victim = weights_find_victim(weights, &weights->spent);
    weights->is_clearing = victim && weight_evict(victim);
    if (weights->is_clearing)
        workers_post(weights->errands, task, weights_clear_spent);
    pthread_mutex_unlock(&weights->lock);
    pthread_mutex_unlock(&weights->turn);
}

void weight_spend(struct weight *weight) {
    struct weights *weights = weight->weights;
    pthread_mutex_lock(&weights->lock);
    if (weight->claims == 0 && weight->memory && weight->bytes >= SMALLEST_SPENT) {
        list_remove(&weight->link);
        list_append(&weights->spent, &weight->link);
        if (!weights->is_clearing)
            workers_post(weights->errands, &weights->clearing, weights_clear_spent);
        weights->is_clearing = true;
    }
    pthread_mutex_unlock(&weights->lock);
}

/* Coming to the device */

/* With the turn too; the lock is let go meanwhile. The copy stays, so leaving again is free. */
static bool weight_bring(struct weight *weight, struct gpufuse_error *error) {
    struct weights *weights = weight->weights;
    pthread_mutex_unlock(&weights->lock);
    struct memory *memory = memory_allocate(weights->allocator, NULL, weight->bytes, error);
    pthread_mutex_lock(&weights->lock);
    if (!memory || (weight->host && !weight_transfer(weight, TRANSFER_UPLOAD, memory, error))) {
        memory_release(memory);
        return false;
    }
    weight->memory = memory;
    weights->counts.device_bytes += weight->bytes;
    weights->entered_bytes += weight->bytes;
    if (weight->host) {
        list_append(&weights->copied, &weight->copied);
        weights->counts.returns++;
    }
    return true;
}

static bool set_bring(struct weight_set *set, struct gpufuse_error *error) {
    struct weights *weights = set->weights;
    uint64_t bytes = 0, mark = ++weights->last_mark, limit = allocator_limit(weights->allocator);
    EACH_MEMBER(each, set) {
        uint64_t new_bytes = each->weight->mark == mark ? 0 : each->weight->bytes;
        each->weight->mark = mark;
        bytes += new_bytes;
        weights->entered_bytes += each->weight->memory ? new_bytes : 0;
    }
    if (!list_is_empty(&set->link))
        return true;
    if (bytes > limit)
        return error_set(error, GPUFUSE_ERROR_MEMORY,
                         "out of device memory: the job reads %" PRIu64
                         " bytes of weights, and the daemon has %" PRIu64 " in all",
                         bytes, limit);
    set_claim(set);
    EACH_MEMBER(each, set) {
        if (!each->weight->memory && !weight_bring(each->weight, error))
            return false;
    }
    return true;
}

/* The device thread takes only what is spare for its batches. No job is waited for to free that. */
static void weights_clear_headroom(struct weights *weights) {
    uint64_t headroom = MIN(allocator_limit(weights->allocator) / 16, MOST_HEADROOM);
    while (allocator_spare_bytes(weights->allocator) < headroom && weights_evict_one(weights))
        continue;
}

bool weight_set_pin(struct weight_set *set, bool (*furnish)(void *context, struct gpufuse_error *),
                    void *context, struct gpufuse_error *error) {
    struct weights *weights = set->weights;
    if (!weights)
        return !furnish || furnish(context, error);
    pthread_mutex_lock(&weights->turn);
    pthread_mutex_lock(&weights->lock);
    weights->entering = set;
    bool has_come = set_bring(set, error);
    pthread_mutex_unlock(&weights->lock);
    has_come = has_come && (!furnish || furnish(context, error));
    pthread_mutex_lock(&weights->lock);
    if (has_come) {
        weights_clear_headroom(weights);
        set_add_pin(set);
    } else if (list_is_empty(&set->link)) {
        set_give_up(set);
    }
    weights->entering = NULL;
    weights->entered_bytes = 0;
    weights->is_short = false;
    pthread_mutex_unlock(&weights->lock);
    pthread_mutex_unlock(&weights->turn);
    return has_come;
}

bool weight_set_try_pin(struct weight_set *set) {
    struct weights *weights = set->weights;
    if (!weights)
        return true;
    pthread_mutex_lock(&weights->lock);
    bool is_here = !weights->is_short && (!list_is_empty(&set->link) || set_is_whole(set));
    if (is_here)
        set_add_pin(set);
    pthread_mutex_unlock(&weights->lock);
    return is_here;
}

void weight_set_unpin(struct weight_set *set) {
    struct weights *weights = set->weights;
    if (!weights)
        return;
    pthread_mutex_lock(&weights->lock);
    if (--set->pins == 0 && weights->is_short)
        pthread_cond_broadcast(&weights->changed);
    pthread_mutex_unlock(&weights->lock);
}

bool weight_set_add(struct weight_set *set, struct weight *weight, struct memory **memory,
                    struct gpufuse_error *error) {
    set->weights = weight->weights;
    list_init(&set->link);
    return buffer_append(&set->members, &(struct member){weight, memory}, sizeof(struct member)) ||
           error_out_of_memory(error);
}

void weight_set_clear(struct weight_set *set) {
    if (set->weights) {
        pthread_mutex_lock(&set->weights->lock);
        set_give_up(set);
        pthread_mutex_unlock(&set->weights->lock);
    }
    buffer_free(&set->members);
    *set = (struct weight_set){0};
}
