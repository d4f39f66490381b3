#include "daemon/graph/support/dictionary.h"

#include <string.h>

struct map_entry {
    struct map_entry *next;
    uint64_t hash;
    size_t size;
    void *value;
    uint64_t key[];
};

/* The seed is an address, which a client cannot know, so it cannot choose names that collide. */
static uint64_t hash_bytes(uint64_t seed, const char *bytes, size_t size) {
    uint64_t hash = seed ^ size;
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        if (size - at >= 8)
            memcpy(&word, bytes + at, 8);
        else
            memcpy(&word, bytes + at, size - at);
        if (word == 0) /* most of a layout is unused axes */
            continue;
        __uint128_t product = (__uint128_t)((hash + at) ^ word) * 0x9e3779b97f4a7c15U;
        hash = (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    return hash;
}

static void link_entry(struct map *map, struct map_entry *entry) {
    struct map_entry **bucket = &map->buckets[entry->hash & (map->capacity - 1)];
    entry->next = *bucket;
    *bucket = entry;
}

static void grow(struct arena *arena, struct map *map) {
    struct map old = *map;
    map->capacity = old.capacity > 0 ? 4 * old.capacity : 16;
    map->buckets = NEW_ARRAY(arena, struct map_entry *, map->capacity);
    for (size_t i = 0; i < old.capacity; i++) {
        while (old.buckets[i]) {
            struct map_entry *entry = old.buckets[i];
            old.buckets[i] = entry->next;
            link_entry(map, entry);
        }
    }
}

static struct map_entry *find_entry(struct arena *arena, struct map *map, const void *key,
                                    size_t size) {
    if (map->count == map->capacity)
        grow(arena, map);
    uint64_t hash = hash_bytes((uintptr_t)arena, key, size);
    struct map_entry *entry = map->buckets[hash & (map->capacity - 1)];
    for (; entry; entry = entry->next)
        if (entry->hash == hash && entry->size == size && memcmp(entry->key, key, size) == 0)
            return entry;

    entry = arena_allocate(arena, 1, sizeof *entry + size);
    entry->hash = hash;
    entry->size = size;
    memcpy(entry->key, key, size);
    link_entry(map, entry);
    map->count++;
    return entry;
}

void **map_slot(struct arena *arena, struct map *map, const void *key, size_t size) {
    return &find_entry(arena, map, key, size)->value;
}

const void *map_intern(struct arena *arena, struct map *map, const void *key, size_t size) {
    return find_entry(arena, map, key, size)->key;
}
