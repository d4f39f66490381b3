#include "proto/message.h"

#include "proto/dtype.h"
#include "proto/error.h"

#include <string.h>

enum { QUOTED_BYTES = 64 };

/* How a msgpack value goes on after its first byte: `length_bytes` hold a length, each unit of
 * which stands for `children` values or else for a byte; and `fixed` bytes follow in any case. */
struct format {
    unsigned char length_bytes, children, fixed;
};

static struct format format_of(unsigned char marker, uint64_t *length) {
    static const struct format formats[32] = {
        [0x04] = {1, 0, 0},  [0x05] = {2, 0, 0}, [0x06] = {4, 0, 0}, /* bin */
        [0x07] = {1, 0, 1},  [0x08] = {2, 0, 1}, [0x09] = {4, 0, 1}, /* ext */
        [0x0a] = {0, 0, 4},  [0x0b] = {0, 0, 8},                     /* float */
        [0x0c] = {0, 0, 1},  [0x0d] = {0, 0, 2}, [0x0e] = {0, 0, 4},
        [0x0f] = {0, 0, 8}, /* uint */
        [0x10] = {0, 0, 1},  [0x11] = {0, 0, 2}, [0x12] = {0, 0, 4},
        [0x13] = {0, 0, 8}, /* int */
        [0x14] = {0, 0, 2},  [0x15] = {0, 0, 3}, [0x16] = {0, 0, 5},
        [0x17] = {0, 0, 9},                                          /* fixext */
        [0x18] = {0, 0, 17},                                         /* fixext */
        [0x19] = {1, 0, 0},  [0x1a] = {2, 0, 0}, [0x1b] = {4, 0, 0}, /* str */
        [0x1c] = {2, 1, 0},  [0x1d] = {4, 1, 0},                     /* array */
        [0x1e] = {2, 2, 0},  [0x1f] = {4, 2, 0},                     /* map */
    };
    *length = 0;
    if (marker < 0x80 || marker >= 0xe0)
        return (struct format){0};
    if (marker >= 0xc0)
        return formats[marker - 0xc0];
    *length = marker & (marker < 0xa0 ? 0x0f : 0x1f);
    return (struct format){.children = marker < 0x90 ? 2 : marker < 0xa0};
}

/* msgpack-c allocates for an array as soon as it has read the count. This pass first makes sure
 * that every value which is announced is really there, and nothing else. */
static bool is_one_value(const unsigned char *data, size_t size) {
    uint64_t at = 0;
    for (uint64_t pending = 1; pending > 0; pending--) {
        if (at + pending > size)
            return false;
        uint64_t length;
        struct format format = format_of(data[at++], &length);
        if (at + format.length_bytes > size)
            return false;
        for (int i = 0; i < format.length_bytes; i++)
            length = length << 8 | data[at++];
        pending += length * format.children;
        at += format.fixed + (format.children ? 0 : length);
    }
    return at == size;
}

bool message_parse(const void *data, size_t size, msgpack_zone *zone, msgpack_object *value,
                   struct gpufuse_error *error) {
    if (!is_one_value(data, size))
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "expected one msgpack value, but it is cut short or more follows it");
    msgpack_unpack_return result = msgpack_unpack(data, size, NULL, zone, value);
    if (result == MSGPACK_UNPACK_NOMEM_ERROR || result == MSGPACK_UNPACK_PARSE_ERROR)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the msgpack is malformed, too large, or nested more than %d deep",
                         MESSAGE_MAX_DEPTH);
    return true;
}

bool message_text_is(const msgpack_object *value, const char *text) {
    return value && value->type == MSGPACK_OBJECT_STR && value->via.str.size == strlen(text) &&
           memcmp(value->via.str.ptr, text, value->via.str.size) == 0;
}

/* How much of a client's string an error quotes: never half a character. */
static int quoted_length(msgpack_object_str text) {
    if (text.size <= QUOTED_BYTES)
        return (int)text.size;
    int length = QUOTED_BYTES;
    while (length > 0 && (text.ptr[length] & 0xc0) == 0x80)
        length--;
    return length;
}

bool message_check(const msgpack_object *map, const char *const *known,
                   struct gpufuse_error *error) {
    if (map->type != MSGPACK_OBJECT_MAP)
        return error_set(error, GPUFUSE_ERROR_INVALID, "expected a map");
    uint64_t seen = 0;
    for (uint32_t i = 0; i < map->via.map.size; i++) {
        const msgpack_object *key = &map->via.map.ptr[i].key;
        if (key->type != MSGPACK_OBJECT_STR)
            return error_set(error, GPUFUSE_ERROR_INVALID, "a field's name is not a string");
        int index = 0;
        while (known[index] && !message_text_is(key, known[index]))
            index++;
        if (!known[index])
            return error_set(error, GPUFUSE_ERROR_INVALID, "unknown field \"%.*s\"",
                             quoted_length(key->via.str), key->via.str.ptr);
        if (seen >> index & 1)
            return error_set(error, GPUFUSE_ERROR_INVALID, "the field \"%s\" is given twice",
                             known[index]);
        seen |= 1ULL << index;
    }
    return true;
}

const msgpack_object *message_find(const msgpack_object *map, const char *key) {
    if (!map || map->type != MSGPACK_OBJECT_MAP)
        return NULL;
    for (uint32_t i = 0; i < map->via.map.size; i++) {
        const msgpack_object_kv *entry = &map->via.map.ptr[i];
        if (message_text_is(&entry->key, key))
            return entry->val.type == MSGPACK_OBJECT_NIL ? NULL : &entry->val;
    }
    return NULL;
}

static bool refuse(const char *key, const char *expected, struct gpufuse_error *error) {
    return error_set(error, GPUFUSE_ERROR_INVALID, "the field \"%s\" must be %s", key, expected);
}

/* Copies the field's member of msgpack's union, which is `size` bytes, to `result`. */
static bool get(const msgpack_object *map, const char *key, enum presence presence,
                msgpack_object_type type, void *result, size_t size, struct gpufuse_error *error) {
    static const char *const descriptions[] = {
        [MSGPACK_OBJECT_BOOLEAN] = "true or false",
        [MSGPACK_OBJECT_POSITIVE_INTEGER] = "an integer, 0 or more",
        [MSGPACK_OBJECT_STR] = "a string",
        [MSGPACK_OBJECT_BIN] = "binary",
        [MSGPACK_OBJECT_ARRAY] = "an array",
        [MSGPACK_OBJECT_MAP] = "a map",
    };
    const msgpack_object *field = message_find(map, key);
    if (!field)
        return presence == FIELD_OPTIONAL ||
               error_set(error, GPUFUSE_ERROR_INVALID, "the field \"%s\" is missing", key);
    if (field->type != type)
        return refuse(key, descriptions[type], error);
    memcpy(result, &field->via, size);
    return true;
}

bool message_bool(const msgpack_object *map, const char *key, enum presence presence, bool *value,
                  struct gpufuse_error *error) {
    return get(map, key, presence, MSGPACK_OBJECT_BOOLEAN, value, sizeof *value, error);
}

bool message_unsigned(const msgpack_object *map, const char *key, enum presence presence,
                      uint64_t *value, struct gpufuse_error *error) {
    return get(map, key, presence, MSGPACK_OBJECT_POSITIVE_INTEGER, value, sizeof *value, error);
}

bool message_string(const msgpack_object *map, const char *key, enum presence presence,
                    msgpack_object_str *value, struct gpufuse_error *error) {
    return get(map, key, presence, MSGPACK_OBJECT_STR, value, sizeof *value, error);
}

bool message_binary(const msgpack_object *map, const char *key, enum presence presence,
                    msgpack_object_bin *value, struct gpufuse_error *error) {
    return get(map, key, presence, MSGPACK_OBJECT_BIN, value, sizeof *value, error);
}

bool message_array(const msgpack_object *map, const char *key, enum presence presence,
                   msgpack_object_array *value, struct gpufuse_error *error) {
    return get(map, key, presence, MSGPACK_OBJECT_ARRAY, value, sizeof *value, error);
}

bool message_map(const msgpack_object *map, const char *key, enum presence presence,
                 msgpack_object_map *value, struct gpufuse_error *error) {
    return get(map, key, presence, MSGPACK_OBJECT_MAP, value, sizeof *value, error);
}

static bool is_left_out(const msgpack_object *map, const char *key, enum presence presence) {
    return presence == FIELD_OPTIONAL && !message_find(map, key);
}

bool message_text(const msgpack_object *map, const char *key, enum presence presence, char *text,
                  size_t capacity, struct gpufuse_error *error) {
    if (is_left_out(map, key, presence))
        return true;
    msgpack_object_str string = {0, ""};
    if (!message_string(map, key, presence, &string, error))
        return false;
    if (string.size >= capacity)
        return error_set(error, GPUFUSE_ERROR_LIMIT, "the field \"%s\" is longer than %zu bytes",
                         key, capacity - 1);
    if (memchr(string.ptr, '\0', string.size))
        return refuse(key, "free of NUL characters", error);
    memcpy(text, string.ptr, string.size);
    text[string.size] = '\0';
    return true;
}

bool message_dtype(const msgpack_object *map, const char *key, enum presence presence,
                   enum gpufuse_dtype *dtype, struct gpufuse_error *error) {
    if (is_left_out(map, key, presence))
        return true;
    msgpack_object_str name = {0, ""};
    if (!message_string(map, key, presence, &name, error))
        return false;
    return dtype_parse(name.ptr, name.size, dtype) ||
           error_set(error, GPUFUSE_ERROR_INVALID, "unknown type \"%.*s\"", quoted_length(name),
                     name.ptr);
}

static bool read_axes(const msgpack_object *value, const char *key, struct gpufuse_shape *axes,
                      struct gpufuse_error *error) {
    if (!value || value->type != MSGPACK_OBJECT_ARRAY)
        return refuse(key, "a list of integers", error);
    msgpack_object_array list = value->via.array;
    if (list.size > GPUFUSE_MAX_RANK)
        return error_set(error, GPUFUSE_ERROR_LIMIT,
                         "the field \"%s\" has %u axes, and the limit is %d", key, list.size,
                         GPUFUSE_MAX_RANK);
    *axes = (struct gpufuse_shape){.rank = (int)list.size};
    for (uint32_t i = 0; i < list.size; i++) {
        const msgpack_object *item = &list.ptr[i];
        if (item->type != MSGPACK_OBJECT_NEGATIVE_INTEGER &&
            (item->type != MSGPACK_OBJECT_POSITIVE_INTEGER || item->via.u64 > INT64_MAX))
            return refuse(key, "a list of integers below 2^63", error);
        axes->dims[i] = item->via.i64;
    }
    return true;
}

bool message_axes(const msgpack_object *map, const char *key, enum presence presence,
                  struct gpufuse_shape *axes, struct gpufuse_error *error) {
    return is_left_out(map, key, presence) || read_axes(message_find(map, key), key, axes, error);
}

bool message_read_shape(const msgpack_object *value, const char *key, struct gpufuse_shape *shape,
                        struct gpufuse_error *error) {
    if (!read_axes(value, key, shape, error))
        return false;
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->dims[axis] < 0)
            return refuse(key, "free of negative dimensions", error);
    return true;
}

bool message_shape(const msgpack_object *map, const char *key, enum presence presence,
                   struct gpufuse_shape *shape, struct gpufuse_error *error) {
    return is_left_out(map, key, presence) ||
           message_read_shape(message_find(map, key), key, shape, error);
}
