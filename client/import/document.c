#include "client/import/document.h"

#include "proto/dtype.h"
#include "proto/error.h"
#include "proto/message.h"

#include <math.h>

bool text_starts_with(const char *text, size_t size, const char *mark) {
    return size >= strlen(mark) && memcmp(text, mark, strlen(mark)) == 0;
}

json_t *document_parse(const char *text, size_t size, struct gpufuse_error *error) {
    if (memchr(text, '\0', size < 4 ? size : 4)) {
        error_set(error, GPUFUSE_ERROR_INVALID, "it is not UTF-8 text; save it as UTF-8");
        return NULL;
    }
    size_t mark = text_starts_with(text, size, "\xef\xbb\xbf") ? 3 : 0;
    json_error_t fault;
    json_t *document = json_loadb(text + mark, size - mark, JSON_REJECT_DUPLICATES, &fault);
    if (!document)
        error_set(error, GPUFUSE_ERROR_INVALID, "not valid JSON at line %d, column %d: %s",
                  fault.line, fault.column, fault.text);
    return document;
}

/* Takes `item`. On failure releases `list` too, so that a loop need only test what it gets back. */
static json_t *list_append(json_t *list, json_t *item) {
    if (json_array_append_new(list, item) == 0)
        return list;
    json_decref(list);
    return NULL;
}

json_t *document_from_integers(const int64_t *values, size_t count) {
    return document_from_elements(GPUFUSE_I64, values, count);
}

json_t *document_from_real(double value) {
    if (isfinite(value))
        return json_real(value);
    if (isnan(value))
        return json_string("nan");
    return json_string(value > 0 ? "inf" : "-inf");
}

static json_t *document_from_element(enum gpufuse_dtype dtype, union element element) {
    if (dtype_is_float(dtype))
        return document_from_real(element.real);
    if (dtype == GPUFUSE_BOOL)
        return json_boolean(element.integer);
    return dtype == GPUFUSE_U64 && element.integer < 0 ? NULL : json_integer(element.integer);
}

json_t *document_from_elements(enum gpufuse_dtype dtype, const void *data, size_t count) {
    json_t *list = json_array();
    for (size_t i = 0; list && i < count; i++)
        list = list_append(list, document_from_element(dtype, element_load(dtype, data, i)));
    return list;
}

static bool text_to_object(msgpack_zone *zone, const char *text, msgpack_object *object,
                           struct gpufuse_error *error) {
    size_t length = strlen(text);
    *object = (msgpack_object){
        .type = MSGPACK_OBJECT_STR,
        .via.str = {.size = (uint32_t)length, .ptr = zone_copy_text(zone, text, length, error)}};
    return object->via.str.ptr != NULL;
}

static bool list_to_object(msgpack_zone *zone, json_t *list, msgpack_object *object,
                           struct gpufuse_error *error) {
    size_t count = json_array_size(list);
    msgpack_object *items = zone_allocate(zone, count * sizeof *items, error);
    *object = (msgpack_object){.type = MSGPACK_OBJECT_ARRAY,
                               .via.array = {.size = (uint32_t)count, .ptr = items}};
    for (size_t i = 0; items && i < count; i++) {
        if (!document_to_object(zone, json_array_get(list, i), &items[i], error))
            return false;
    }
    return items != NULL;
}

static bool map_to_object(msgpack_zone *zone, json_t *map, msgpack_object *object,
                          struct gpufuse_error *error) {
    size_t count = json_object_size(map);
    msgpack_object_kv *pair = zone_allocate(zone, count * sizeof *pair, error);
    if (!pair)
        return false;
    *object = (msgpack_object){.type = MSGPACK_OBJECT_MAP,
                               .via.map = {.size = (uint32_t)count, .ptr = pair}};
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at), pair++) {
        if (!text_to_object(zone, json_object_iter_key(at), &pair->key, error) ||
            !document_to_object(zone, json_object_iter_value(at), &pair->val, error))
            return false;
    }
    return true;
}

bool document_to_object(msgpack_zone *zone, json_t *document, msgpack_object *object,
                        struct gpufuse_error *error) {
    switch (json_typeof(document)) {
    case JSON_OBJECT:
        return map_to_object(zone, document, object, error);
    case JSON_ARRAY:
        return list_to_object(zone, document, object, error);
    case JSON_STRING:
        return text_to_object(zone, json_string_value(document), object, error);
    case JSON_INTEGER:
        object->via.i64 = json_integer_value(document);
        object->type =
            object->via.i64 < 0 ? MSGPACK_OBJECT_NEGATIVE_INTEGER : MSGPACK_OBJECT_POSITIVE_INTEGER;
        return true;
    case JSON_REAL:
        object->type = MSGPACK_OBJECT_FLOAT64;
        object->via.f64 = json_real_value(document);
        return true;
    default:
        object->type = json_is_null(document) ? MSGPACK_OBJECT_NIL : MSGPACK_OBJECT_BOOLEAN;
        object->via.boolean = json_is_true(document);
        return true;
    }
}

static json_t *document_from_list(const msgpack_object_array *items) {
    json_t *list = json_array();
    for (uint32_t i = 0; list && i < items->size; i++)
        list = list_append(list, document_from_object(&items->ptr[i]));
    return list;
}

/* Raw elements have no form in JSON, so they are spelt out by the type that stands beside them. */
static json_t *document_from_member(const msgpack_object *map, const msgpack_object *value) {
    enum gpufuse_dtype dtype;
    if (value->type != MSGPACK_OBJECT_BIN ||
        !message_dtype(map, "dtype", FIELD_REQUIRED, &dtype, NULL) ||
        value->via.bin.size % dtype_size(dtype) != 0)
        return document_from_object(value);
    return document_from_elements(dtype, value->via.bin.ptr,
                                  value->via.bin.size / dtype_size(dtype));
}

static json_t *document_from_map(const msgpack_object *object) {
    json_t *map = json_object();
    for (uint32_t i = 0; map && i < object->via.map.size; i++) {
        const msgpack_object_kv *pair = &object->via.map.ptr[i];
        if (pair->key.type != MSGPACK_OBJECT_STR ||
            json_object_setn_new(map, pair->key.via.str.ptr, pair->key.via.str.size,
                                 document_from_member(object, &pair->val)) != 0) {
            json_decref(map);
            return NULL;
        }
    }
    return map;
}

json_t *document_from_object(const msgpack_object *object) {
    switch (object->type) {
    case MSGPACK_OBJECT_MAP:
        return document_from_map(object);
    case MSGPACK_OBJECT_ARRAY:
        return document_from_list(&object->via.array);
    case MSGPACK_OBJECT_STR:
        return json_stringn(object->via.str.ptr, object->via.str.size);
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        return object->via.u64 <= INT64_MAX ? json_integer(object->via.i64) : NULL;
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return json_integer(object->via.i64);
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        return document_from_real(object->via.f64);
    case MSGPACK_OBJECT_BOOLEAN:
        return json_boolean(object->via.boolean);
    case MSGPACK_OBJECT_NIL:
        return json_null();
    default:
        return NULL;
    }
}

static msgpack_object_kv *tree_find_pair(const msgpack_object *map, const char *key) {
    for (uint32_t i = 0; map->type == MSGPACK_OBJECT_MAP && i < map->via.map.size; i++) {
        msgpack_object_kv *pair = &map->via.map.ptr[i];
        if (message_text_is(&pair->key, key))
            return pair;
    }
    return NULL;
}

void tree_mask_bad_text(const msgpack_object *tree) {
    for (uint32_t i = 0; tree->type == MSGPACK_OBJECT_MAP && i < tree->via.map.size; i++)
        tree_mask_bad_text(&tree->via.map.ptr[i].val);
    for (uint32_t i = 0; tree->type == MSGPACK_OBJECT_ARRAY && i < tree->via.array.size; i++)
        tree_mask_bad_text(&tree->via.array.ptr[i]);
    if (tree->type != MSGPACK_OBJECT_STR)
        return;
    char *text = (char *)tree->via.str.ptr;
    json_t *checked = document_from_object(tree);
    for (uint32_t i = 0; !checked && i < tree->via.str.size; i++)
        if (text[i] & 0x80)
            text[i] = '?';
    json_decref(checked);
}

void tree_remove(msgpack_object *map, const char *key) {
    msgpack_object_kv *pair = tree_find_pair(map, key);
    if (pair)
        *pair = map->via.map.ptr[--map->via.map.size];
}

bool tree_set_text(msgpack_zone *zone, msgpack_object *map, const char *key, const char *text,
                   struct gpufuse_error *error) {
    msgpack_object value;
    if (!text_to_object(zone, text, &value, error))
        return false;
    msgpack_object_kv *present = tree_find_pair(map, key);
    if (present) {
        present->val = value;
        return true;
    }
    uint32_t count = map->via.map.size;
    msgpack_object_kv *pairs = zone_allocate(zone, (count + 1UL) * sizeof *pairs, error);
    if (!pairs)
        return false;
    if (map->via.map.ptr)
        memcpy(pairs, map->via.map.ptr, count * sizeof *pairs);
    pairs[count] = (msgpack_object_kv){
        .key = {.type = MSGPACK_OBJECT_STR, .via.str = {.size = (uint32_t)strlen(key), .ptr = key}},
        .val = value};
    map->via.map = (msgpack_object_map){.size = count + 1, .ptr = pairs};
    return true;
}
