/* Frames over a Unix stream socket, for both ends.
 *
 * A frame is two little-endian 32-bit words, the body's length and its flags, and then the body.
 * It may carry one descriptor. No call blocks unless asked to, whatever the socket's mode, and the
 * input buffer grows only as bytes arrive, so half a frame costs half a frame.
 *
 * The two ends may agree to move the stream to a pair of rings, which takes no system call while
 * both are awake. The socket then carries bells, single bytes that wake an end or bring a
 * descriptor ahead of its frame, and its end is still the end of the stream.
 *
 * The receiving and the sending half share no state: one thread may use each. */
#pragma once

#include "proto/buffer.h"
#include "proto/ring.h"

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

/* What a memfd of rings holds. */
struct rings {
    struct ring_memory requests, replies;
};

struct channel {
    int socket;
    size_t max_body_bytes;
    struct rings *rings; /* or NULL */

    struct ring incoming; /* has no memory while bytes come by the socket */
    struct buffer input;
    size_t consumed;
    int arrived[CHANNEL_MAX_DESCRIPTORS]; /* descriptors whose frames are not yet whole */
    int arrived_count;

    struct ring outgoing;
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

/* Maps a memfd of the right size, which cannot shrink. */
struct rings *rings_map(int memfd, struct gpufuse_error *error);
void rings_unmap(struct rings *rings);
/* Takes the rings, for all bytes from now on. Nothing may be unsent, and neither half in use. */
void channel_use_rings(struct channel *channel, struct rings *rings, bool is_daemon);

/* Reads from the socket once, and all that the ring holds. Take every whole frame before reading
 * again. */
enum channel_status channel_receive(struct channel *channel, bool block,
                                    struct gpufuse_error *error);
/* The same, but leaves the socket alone. */
enum channel_status channel_receive_ring(struct channel *channel, struct gpufuse_error *error);
/* Leaves the ring alone, and takes only bells. */
enum channel_status channel_receive_bells(struct channel *channel, struct gpufuse_error *error);
/* Has the socket become readable when bytes arrive. False if some have already. */
bool channel_doze(struct channel *channel);
/* Spares the other end that bell. */
void channel_rouse(struct channel *channel);
/* What has arrived, and has not been taken as frames. */
size_t channel_unread_bytes(const struct channel *channel);
/* Takes the next frame of those received, or returns CHANNEL_AGAIN. */
enum channel_status channel_next(struct channel *channel, struct frame *frame,
                                 struct gpufuse_error *error);

/* Copies a frame to the output. `descriptor` is -1, or is borrowed until the output is flushed,
 * and no other frame with a descriptor may be queued before then. */
bool channel_queue(struct channel *channel, const void *body, size_t size, int descriptor,
                   struct gpufuse_error *error);
/* Sends what there is room for. CHANNEL_DONE: nothing is left. With rings, it is a bell that tells
 * of new room. */
enum channel_status channel_flush(struct channel *channel, struct gpufuse_error *error);
/* The last flush: what the ring has no room for follows by the socket, which holds more. */
void channel_flush_last(struct channel *channel);
/* Gives back what a burst has left in empty buffers. Neither half may be in use. */
void channel_trim(struct channel *channel);
/* For a stream that is over. */
void channel_drop_unsent(struct channel *channel);
size_t channel_unsent_bytes(const struct channel *channel);
