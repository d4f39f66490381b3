/* When a failure could be known, and which requests were sent before that.
 *
 * An error can be known once its last byte is in the socket or ring. Just before that, the bytes
 * that wait to be read are counted, and a mark gives the requests among them the moment that is
 * about to end, however much later they are read. */
#pragma once

#include "daemon/server/objects/failure.h"
#include "proto/channel.h"

/* Of one connection. All zeros, and a list, to begin with. */
struct notices {
    struct list untold; /* failures, in the order of their replies */
    uint64_t read_bytes, sent_bytes;
    struct buffer marks;
    size_t passed_marks;
    uint64_t request_moment; /* of the request at hand */
};

void notices_free(struct notices *notices);

/* The failure's reply is the last that was queued on the channel. */
void notices_add(struct notices *notices, const struct channel *channel, struct failure *failure);

/* Notes that all that has reached the channel was sent by `now`. False: no memory. */
bool notices_mark(struct notices *notices, const struct channel *channel, uint64_t now);

/* Counts bytes as sent. The failures whose replies they end are known from a new moment on. */
void notices_count_sent(struct notices *notices, uint64_t bytes, uint64_t *now);
/* As if all had been sent. */
void notices_drop(struct notices *notices, uint64_t *now);

/* For each frame that is taken from the channel. Sets `request_moment`. */
void notices_count_frame(struct notices *notices, const struct frame *frame, uint64_t now);
