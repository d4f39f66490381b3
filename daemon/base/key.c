#include "daemon/base/key.h"

#include <string.h>

void hasher_start(struct hasher *hasher, const char *purpose) {
    crypto_generichash_init(&hasher->state, NULL, 0, sizeof(struct key));
    hasher_add_text(hasher, purpose);
}

void hasher_add(struct hasher *hasher, const void *data, size_t size) {
    if (size > 0)
        crypto_generichash_update(&hasher->state, data, size);
}

void hasher_add_number(struct hasher *hasher, uint64_t number) {
    hasher_add(hasher, &number, sizeof number);
}

void hasher_add_text(struct hasher *hasher, const char *text) {
    hasher_add(hasher, text, strlen(text) + 1);
}

struct key hasher_finish(struct hasher *hasher) {
    struct key key;
    crypto_generichash_final(&hasher->state, key.bytes, sizeof key.bytes);
    return key;
}

bool key_equals(const struct key *a, const struct key *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

const char *key_format(const struct key *key, char text[KEY_TEXT_SIZE]) {
    return sodium_bin2hex(text, KEY_TEXT_SIZE, key->bytes, sizeof key->bytes);
}

bool key_parse(const char *text, struct key *key) {
    size_t size;
    int failed = sodium_hex2bin(key->bytes, sizeof *key, text, strlen(text), NULL, &size, NULL);
    return !failed && size == sizeof *key;
}
