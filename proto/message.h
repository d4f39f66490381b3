/* Reads msgpack maps whose fields have known names and types.
 *
 * Each getter checks a field's type and names the field in its error. An optional field that is
 * absent or nil leaves the result as it was, so set the default first. The daemon calls
 * message_check to refuse unknown fields; a client skips it, and so ignores them. */
#pragma once

#include <gpufuse/types.h>
#include <msgpack.h>
#include <stdbool.h>

#define MESSAGE_MAX_DEPTH 32 /* msgpack-c's */

/* Decodes exactly one value, in time and memory proportional to `size` whatever counts it claims.
 * The result points into `data` and `zone`. */
bool message_parse(const void *data, size_t size, msgpack_zone *zone, msgpack_object *value,
                   struct gpufuse_error *error);

/* Whether `map` is a map whose keys are all in `known`, which ends with NULL, and none repeated. */
bool message_check(const msgpack_object *map, const char *const *known,
                   struct gpufuse_error *error);
#define FIELDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* NULL if the field is absent or nil, or if `map` is NULL or no map. */
const msgpack_object *message_find(const msgpack_object *map, const char *key);
bool message_text_is(const msgpack_object *value, const char *text);

enum presence { FIELD_OPTIONAL, FIELD_REQUIRED };

bool message_bool(const msgpack_object *map, const char *key, enum presence presence, bool *value,
                  struct gpufuse_error *error);
bool message_unsigned(const msgpack_object *map, const char *key, enum presence presence,
                      uint64_t *value, struct gpufuse_error *error);
bool message_string(const msgpack_object *map, const char *key, enum presence presence,
                    msgpack_object_str *value, struct gpufuse_error *error);
/* Copies a string that holds no NUL, and fits `capacity` with the one that ends it. */
bool message_text(const msgpack_object *map, const char *key, enum presence presence, char *text,
                  size_t capacity, struct gpufuse_error *error);
bool message_binary(const msgpack_object *map, const char *key, enum presence presence,
                    msgpack_object_bin *value, struct gpufuse_error *error);
bool message_array(const msgpack_object *map, const char *key, enum presence presence,
                   msgpack_object_array *value, struct gpufuse_error *error);
bool message_map(const msgpack_object *map, const char *key, enum presence presence,
                 msgpack_object_map *value, struct gpufuse_error *error);
bool message_dtype(const msgpack_object *map, const char *key, enum presence presence,
                   enum gpufuse_dtype *dtype, struct gpufuse_error *error);
/* Up to GPUFUSE_MAX_RANK signed integers, such as strides. */
bool message_axes(const msgpack_object *map, const char *key, enum presence presence,
                  struct gpufuse_shape *axes, struct gpufuse_error *error);
/* The same, none of them negative. */
bool message_shape(const msgpack_object *map, const char *key, enum presence presence,
                   struct gpufuse_shape *shape, struct gpufuse_error *error);
/* The same of a value that has been found already; `key` is for the error. */
bool message_read_shape(const msgpack_object *value, const char *key, struct gpufuse_shape *shape,
                        struct gpufuse_error *error);
