/* What weights.c and eviction.c share. All of it is under `lock`, which is never held while waiting
 * for the device. */
#pragma once

#include "daemon/runtime/models/weights.h"

struct weights {
    struct allocator *allocator;
    struct scheduler *scheduler;
    struct workers *errands;
    const struct settings *settings;
    uint64_t physical_bytes; /* of the host */
    pthread_mutex_t lock;
    pthread_cond_t changed; /* a weight has settled, or a set has lost its last pin */
    struct table table;
    struct weight_counts counts;

    /* Each has the oldest first. */
    struct list idle;
    struct list sets;   /* that claim their weights */
    struct list loose;  /* weights that are held and on the device, but that no set claims */
    struct list spent;  /* the same, but they are to go even if there is room */
    struct list copied; /* weights that are both on the device and on the host */
    size_t idle_count;
    uint64_t last_mark;

    /* Whoever moves weights holds `turn`, which is recursive and is taken before `lock`. */
    pthread_mutex_t turn;
    struct weight_set *entering; /* that thread's */
    uint64_t entered_bytes;      /* how much of that is on the device */
    bool is_short;               /* it waits for jobs to end, so no others may begin */
    struct task clearing;
    bool is_clearing;
};

/* These three are called with the lock held. */
bool weights_drop_idle(struct weights *weights, int64_t time);
void weight_drop_copy(struct weight *weight);
void weight_let_go(struct weight *weight);

uint64_t weights_host_limit(const struct weights *weights);
reclaim_function weights_yield;
