#include "proto/ring.h"

#include <string.h>

size_t ring_available(const struct ring *ring) {
    uint32_t other = ring->memory->ends[!ring->role].count;
    return (uint32_t)(other - ring->count + (ring->role == RING_WRITER ? RING_BYTES : 0));
}

static size_t ring_before_wrap(const struct ring *ring, size_t size) {
    size_t left = RING_BYTES - ring->count % RING_BYTES;
    return size < left ? size : left;
}

static bool ring_advance(struct ring *ring, size_t size) {
    _Atomic uint32_t *other_sleeps = &ring->memory->ends[!ring->role].sleeps;
    ring->count += (uint32_t)size;
    ring->memory->ends[ring->role].count = ring->count;
    return *other_sleeps && atomic_exchange(other_sleeps, 0);
}

bool ring_write(struct ring *ring, const char *bytes, size_t size) {
    size_t first = ring_before_wrap(ring, size);
    memcpy(ring->memory->bytes + ring->count % RING_BYTES, bytes, first);
    memcpy(ring->memory->bytes, bytes + first, size - first);
    return ring_advance(ring, size);
}

bool ring_read(struct ring *ring, char *bytes, size_t size) {
    size_t first = ring_before_wrap(ring, size);
    memcpy(bytes, ring->memory->bytes + ring->count % RING_BYTES, first);
    memcpy(bytes + first, ring->memory->bytes, size - first);
    return ring_advance(ring, size);
}

bool ring_doze(struct ring *ring) {
    ring->memory->ends[ring->role].sleeps = 1;
    return ring_available(ring) == 0;
}

void ring_rouse(struct ring *ring) {
    _Atomic uint32_t *sleeps = &ring->memory->ends[ring->role].sleeps;
    if (*sleeps)
        *sleeps = 0;
}
