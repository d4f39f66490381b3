/* Frames over a Unix stream socket, for both ends.
 *
 * A frame is two little-endian 32-bit words, the body's length and its flags, and then the body.
 * It may carry one descriptor. No call blocks unless asked to, whatever the socket's mode, and the
 * input buffer grows only as bytes arrive, so half a frame costs half a frame.
 *
 * The receiving and the sending half share no state: one thread may use each. */
#pragma once

#include "proto/buffer.h"

#include <gpufuse/types.h>

#define PROTOCOL_VERSION 1
#define CHANNEL_HEADER_BYTES 8
#define CHANNEL_MAX_DESCRIPTORS 4

enum channel_status {
    CHANNEL_DONE,
    CHANNEL_AGAIN,  /* wait for the socket */
    CHANNEL_CLOSED, /* the peer has gone */
    CHANNEL_FAILED, /* the stream cannot go on; the error says why */
};

struct channel {
    int socket;
    size_t max_body_bytes;

    struct buffer input;
    size_t consumed;
    int arrived[CHANNEL_MAX_DESCRIPTORS]; /* descriptors whose frames are not yet whole */
    int arrived_count;

    struct buffer output;
    size_t sent;
    int departing;
};

struct frame {
    const char *body; /* valid until the next channel_receive, or channel_next that finds nothing */
    size_t size;
    int descriptor; /* the caller's to close; -1 if none came, or the process had no room for it */
};

/* The channel owns `socket`. */
void channel_open(struct channel *channel, int socket, size_t max_body_bytes);
void channel_close(struct channel *channel);

/* Reads from the socket once. Take every whole frame before reading again. */
enum channel_status channel_receive(struct channel *channel, bool block,
                                    struct gpufuse_error *error);
/* Takes the next frame of those received, or returns CHANNEL_AGAIN. */
enum channel_status channel_next(struct channel *channel, struct frame *frame,
                                 struct gpufuse_error *error);

/* Copies a frame to the output. `descriptor` is -1, or is borrowed until the output is flushed,
 * and no other frame with a descriptor may be queued before then. */
bool channel_queue(struct channel *channel, const void *body, size_t size, int descriptor,
                   struct gpufuse_error *error);
/* Sends what the socket takes. CHANNEL_DONE: nothing is left. */
enum channel_status channel_flush(struct channel *channel, struct gpufuse_error *error);
/* For a stream that is over. */
void channel_drop_unsent(struct channel *channel);
size_t channel_unsent_bytes(const struct channel *channel);
