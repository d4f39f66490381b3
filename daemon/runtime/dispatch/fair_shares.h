/* Whose turn it is. Users and streams count the device time that they have had, and the least goes
 * first: among users, then by priority, then among one user's streams. For the device thread alone.
 */
#pragma once

#include "daemon/runtime/dispatch/job.h"

struct fair_shares {
    struct list streams; /* those that have jobs */
    int64_t floor;       /* the `time` of the share last served */
};

void fair_shares_add(struct fair_shares *shares, struct job *job);

bool stream_precedes(const struct stream *a, const struct stream *b);
/* Whether it has more to enqueue, and need not wait for a batch. */
bool stream_is_ready(const struct stream *stream);

typedef bool stream_filter(const struct stream *stream, void *context);
/* Of the ready streams that the filter accepts, the `most` that come first, in one pass however
 * many there are. Returns how many it found. */
size_t fair_shares_shortlist(struct fair_shares *shares, stream_filter *accepts, void *context,
                             struct stream **best, size_t most);

/* A turn is charged by its estimate, and corrected once its time is known. */
void fair_shares_serve(struct fair_shares *shares, struct stream *stream, int64_t estimate);
void stream_charge(struct stream *stream, int64_t time);
/* A head start is for short jobs' sake: a long one would spend it all on holding others up. */
void stream_forgo_head_start(struct stream *stream);

/* False if it had begun already, or was withdrawn. */
bool job_begin(struct job *job);
/* Whether it has no more to enqueue: it is all on the device, or has failed or been dropped. */
bool job_is_over(struct job *job);
/* Moves past jobs that have no more to enqueue, and finishes those that have ended. The stream's
 * owner may free it as soon as the last one has. */
void stream_settle(struct stream *stream);
