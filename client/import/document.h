/* A workload as a tree: jansson's for JSON, msgpack's for the wire, and the way between them. */
#pragma once

#include "client/import/files.h"

#include <jansson.h>

/* Functions that return a json_t give a new reference, or NULL on failure. */
json_t *document_parse(const char *text, size_t size, struct gpufuse_error *error);
json_t *document_from_integers(const int64_t *values, size_t count);
/* JSON has no infinities and no NaN, so these become "inf", "-inf" and "nan". */
json_t *document_from_real(double value);
/* A flat `data` list. JSON's integers stop at INT64_MAX, so a u64 above that is a failure. */
json_t *document_from_elements(enum gpufuse_dtype dtype, const void *data, size_t count);

bool document_to_object(msgpack_zone *zone, json_t *document, msgpack_object *object,
                        struct gpufuse_error *error);
json_t *document_from_object(const msgpack_object *object);

bool text_starts_with(const char *text, size_t size, const char *mark);

/* In each text that is not UTF-8, writes "?" over the bytes beyond ASCII. */
void tree_mask_bad_text(const msgpack_object *tree);
void tree_remove(msgpack_object *map, const char *key);
/* Adds or replaces `key`, which must outlive the map. `text` is copied. */
bool tree_set_text(msgpack_zone *zone, msgpack_object *map, const char *key, const char *text,
                   struct gpufuse_error *error);
