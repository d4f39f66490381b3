/* A stream of bytes in memory that two processes share, with one writer and one reader.
 *
 * Neither end trusts the other. Each keeps its own count, and only publishes it; the other's count
 * is checked whenever it is used; and bytes are copied out before anyone looks at them.
 *
 * An end that is about to sleep raises its flag and then looks once more. An end that has moved
 * bytes publishes its count and then looks at the other's flag. So one of them always notices. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define RING_BYTES 16384

enum ring_role { RING_WRITER, RING_READER };

/* As docs/protocol.md lays it out, with a cache line for each word. */
struct ring_memory {
    struct {
        _Alignas(64) _Atomic uint32_t count; /* of bytes moved, modulo 2^32 */
        _Alignas(64) _Atomic uint32_t sleeps;
    } ends[2];
    char bytes[RING_BYTES];
};

/* One end. */
struct ring {
    struct ring_memory *memory;
    enum ring_role role;
    uint32_t count;
};

/* How many bytes this end could move. Over RING_BYTES if the other's count is impossible. */
size_t ring_available(const struct ring *ring);

/* `size` is at most what was available, and at most RING_BYTES. Both return whether the other end
 * must now be woken. */
bool ring_write(struct ring *ring, const char *bytes, size_t size);
bool ring_read(struct ring *ring, char *bytes, size_t size);

/* Asks to be woken, once. False if there is no need to wait. */
bool ring_doze(struct ring *ring);
/* Takes that back. */
void ring_rouse(struct ring *ring);
