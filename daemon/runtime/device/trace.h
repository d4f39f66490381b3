/* Records spans of time while someone is tracing, and costs one atomic load while no one is. */
#pragma once

#include "daemon/base/list.h"
#include "proto/buffer.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/types.h>

/* On whose behalf work is done. */
struct origin {
    uid_t user;
    uint64_t connection; /* 0: none in particular */
};

struct span {
    const char *category; /* a literal */
    char name[48];
    uint64_t connection;
    int64_t start, end;
};

struct recording {
    struct list link;
    uid_t user;
    bool sees_all;
    struct buffer spans;
    uint64_t dropped;
};

struct trace {
    atomic_bool active;
    pthread_mutex_t lock;
    struct list recordings;
};

void trace_init(struct trace *trace);

/* Between these two calls the recording is the trace's. */
void trace_start(struct trace *trace, struct recording *recording);
void trace_stop(struct trace *trace, struct recording *recording);

void trace_record(struct trace *trace, struct origin origin, const char *category, const char *name,
                  int64_t start, int64_t end);
