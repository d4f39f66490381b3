/* Kernels, tunings, weights and plans are all named by a hash of what they are made from. Users
 * share some of them, so the hash is BLAKE2b, which resists collisions. */
#pragma once

#include <sodium.h>
#include <stdbool.h>

struct key {
    unsigned char bytes[32];
};

#define KEY_TEXT_SIZE (2 * sizeof(struct key) + 1)

struct hasher {
    crypto_generichash_state state;
};

/* `purpose` keeps keys of different kinds apart. */
void hasher_start(struct hasher *hasher, const char *purpose);
void hasher_add(struct hasher *hasher, const void *data, size_t size);
void hasher_add_number(struct hasher *hasher, uint64_t number);
void hasher_add_text(struct hasher *hasher, const char *text);
struct key hasher_finish(struct hasher *hasher);

bool key_equals(const struct key *a, const struct key *b);

/* Hexadecimal. Returns `text`. */
const char *key_format(const struct key *key, char text[KEY_TEXT_SIZE]);
bool key_parse(const char *text, struct key *key);
