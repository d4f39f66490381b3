/* A hash map from bytes to pointers, in an arena. The compiler looks names up in one, and interns
 * nodes, layouts and indices in others, so that equal things are the same pointer. */
#pragma once

#include "daemon/graph/support/arena.h"

/* A zeroed map is empty. */
struct map {
    struct map_entry **buckets;
    size_t count, capacity;
};

/* Where the value of `key` is kept; a new key's is NULL. The address stays valid. */
void **map_slot(struct arena *arena, struct map *map, const void *key, size_t size);

/* A lasting copy of `key`: the same one for all equal keys. */
const void *map_intern(struct arena *arena, struct map *map, const void *key, size_t size);
