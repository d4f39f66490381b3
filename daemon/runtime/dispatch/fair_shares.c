#include "daemon/runtime/dispatch/fair_shares.h"

#include "daemon/base/clock.h"
#include "daemon/runtime/dispatch/command.h"
#include "proto/error.h"

#define HEAD_START (2 * MILLISECOND) /* that a stream keeps over others by having been idle */

void fair_shares_add(struct fair_shares *shares, struct job *job) {
    struct stream *stream = job->stream;
    if (!stream->active) {
        struct share *share = stream->share;
        share->time = later(share->time, shares->floor - HEAD_START);
        stream->is_rested = stream->time < share->floors[stream->priority] - HEAD_START;
        stream->time = later(stream->time, share->floors[stream->priority] - HEAD_START);
        stream->active = true;
        list_init(&stream->jobs);
        list_append(&shares->streams, &stream->link);
    }
    list_append(&stream->jobs, &job->link);
    stream->next = stream->next ? stream->next : job;
}

bool job_is_over(struct job *job) {
    const atomic_bool *abandoned = job->stream->abandoned;
    bool dropped = job->state == JOB_WITHDRAWN || (abandoned && *abandoned);
    if (dropped && !job->enqueued && job->error.code == GPUFUSE_OK)
        error_set(&job->error, GPUFUSE_ERROR_CANCELLED, "the job was cancelled");
    return job->enqueued || job->error.code != GPUFUSE_OK;
}

bool job_begin(struct job *job) {
    enum job_state waiting = JOB_WAITING;
    return atomic_compare_exchange_strong(&job->state, &waiting, JOB_STARTED);
}

void stream_settle(struct stream *stream) {
    for (struct job *job; (job = stream->next);) {
        if (job_is_empty(job) && job_begin(job))
            job->enqueued = true;
        if (!job_is_over(job))
            break;
        bool last = job->link.next == &stream->jobs;
        stream->next = last ? NULL : CONTAINER_OF(job->link.next, struct job, link);
    }
    for (bool more = true; more;) {
        struct job *job = CONTAINER_OF(stream->jobs.next, struct job, link);
        if (job == stream->next || job->packet_count > 0)
            return;
        list_remove(&job->link);
        more = stream->active = !list_is_empty(&stream->jobs);
        if (!more)
            list_remove(&stream->link);
        job->finish(job);
    }
}

bool stream_precedes(const struct stream *a, const struct stream *b) {
    if ((a->kind == STREAM_BACKGROUND) != (b->kind == STREAM_BACKGROUND))
        return b->kind == STREAM_BACKGROUND;
    if (a->share != b->share)
        return a->share->time < b->share->time;
    return a->priority != b->priority ? a->priority > b->priority : a->time < b->time;
}

bool stream_is_ready(const struct stream *stream) {
    return stream->next && stream->boarded_count == 0;
}

size_t fair_shares_shortlist(struct fair_shares *shares, stream_filter *accepts, void *context,
                             struct stream **best, size_t most) {
    size_t count = 0;
    LIST_EACH(link, &shares->streams) {
        struct stream *stream = CONTAINER_OF(link, struct stream, link);
        if (!stream_is_ready(stream) ||
            (count == most && !stream_precedes(stream, best[count - 1])) ||
            !accepts(stream, context))
            continue;
        size_t place = count < most ? count++ : count - 1;
        for (; place > 0 && stream_precedes(stream, best[place - 1]); place--)
            best[place] = best[place - 1];
        best[place] = stream;
    }
    return count;
}

void stream_forgo_head_start(struct stream *stream) {
    stream->time += stream->is_rested ? HEAD_START : 0;
    stream->is_rested = false;
}

void stream_charge(struct stream *stream, int64_t time) {
    stream->time += time / (int64_t)MAX(stream->weight, 1);
    stream->share->time += stream->kind == STREAM_BACKGROUND ? 0 : time;
}

void fair_shares_serve(struct fair_shares *shares, struct stream *stream, int64_t estimate) {
    int64_t *floor = &stream->share->floors[stream->priority];
    if (stream->kind != STREAM_BACKGROUND) {
        shares->floor = later(shares->floor, stream->share->time);
        *floor = later(*floor, stream->time);
    }
    stream_charge(stream, estimate);
}
