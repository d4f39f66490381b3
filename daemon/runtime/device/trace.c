#include "daemon/runtime/device/trace.h"

#include <stdio.h>

#define MAX_SPANS 200000

void trace_init(struct trace *trace) {
    pthread_mutex_init(&trace->lock, NULL);
    list_init(&trace->recordings);
}

void trace_start(struct trace *trace, struct recording *recording) {
    pthread_mutex_lock(&trace->lock);
    list_append(&trace->recordings, &recording->link);
    trace->active = true;
    pthread_mutex_unlock(&trace->lock);
}

void trace_stop(struct trace *trace, struct recording *recording) {
    pthread_mutex_lock(&trace->lock);
    list_remove(&recording->link);
    trace->active = !list_is_empty(&trace->recordings);
    pthread_mutex_unlock(&trace->lock);
}

void trace_record(struct trace *trace, struct origin origin, const char *category, const char *name,
                  int64_t start, int64_t end) {
    if (!trace->active)
        return;
    struct span span = {.category = category,
                        .name = "",
                        .connection = origin.connection,
                        .start = start,
                        .end = end};
    snprintf(span.name, sizeof span.name, "%s", name);
    pthread_mutex_lock(&trace->lock);
    LIST_EACH(link, &trace->recordings) {
        struct recording *recording = CONTAINER_OF(link, struct recording, link);
        if (!recording->sees_all && recording->user != origin.user)
            continue;
        if (recording->spans.size == MAX_SPANS * sizeof span ||
            !buffer_append(&recording->spans, &span, sizeof span))
            recording->dropped++;
    }
    pthread_mutex_unlock(&trace->lock);
}
