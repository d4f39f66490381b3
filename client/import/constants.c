#include "client/import/constants.h"

#include "client/import/arrays.h"
#include "client/import/document.h"
#include "proto/dtype.h"
#include "proto/error.h"
#include "proto/message.h"

#include <math.h>

enum { LARGEST_IN_MESSAGE = 64 << 10 };

msgpack_object_array constants_list(const msgpack_object *tree) {
    const msgpack_object *list = message_find(tree, "constants");
    return list && list->type == MSGPACK_OBJECT_ARRAY ? list->via.array : (msgpack_object_array){0};
}

static const char *constant_text(msgpack_zone *zone, const msgpack_object *constant,
                                 const char *key, struct gpufuse_error *error) {
    const msgpack_object *text = message_find(constant, key);
    if (text && text->type == MSGPACK_OBJECT_STR &&
        !memchr(text->via.str.ptr, 0, text->via.str.size))
        return zone_copy_text(zone, text->via.str.ptr, text->via.str.size, error);
    error_set(error, GPUFUSE_ERROR_INVALID, "a constant's \"%s\" must be a string", key);
    return NULL;
}

static bool constant_read_file(struct safetensors_reader *reader, const char *directory,
                               const msgpack_object *constant, struct named_array *result,
                               struct gpufuse_error *error) {
    result->name = constant_text(reader->zone, constant, "name", error);
    const char *file = result->name ? constant_text(reader->zone, constant, "file", error) : NULL;
    if (!file)
        return false;
    if (message_find(constant, "data"))
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "constant \"%s\" has both \"data\" and a \"file\"", result->name);
    const char *path = path_resolve(reader->zone, directory, file, error);
    return (path && array_read(reader, path, result->name, &result->array, error)) ||
           error_prefix(error, "constant \"%s\": %s", result->name, path ? path : file);
}

void array_bind_as_bytes(struct gpufuse_array *array) {
    if (dtype_is_packed(array->dtype)) {
        array->dtype = GPUFUSE_U8;
        array->shape = (struct gpufuse_shape){.rank = 1, .dims = {(int64_t)array->size}};
    }
}

bool constant_describe(const msgpack_object *constant, struct gpufuse_array *array) {
    msgpack_object_str name;
    return message_string(constant, "dtype", FIELD_REQUIRED, &name, NULL) &&
           dtype_parse_with_packed(name.ptr, name.size, &array->dtype) &&
           message_shape(constant, "shape", FIELD_REQUIRED, &array->shape, NULL) &&
           array_measure(array, NULL);
}

static bool real_parse(const msgpack_object *item, double *real) {
    if (item->type == MSGPACK_OBJECT_FLOAT32 || item->type == MSGPACK_OBJECT_FLOAT64)
        *real = item->via.f64;
    else if (item->type == MSGPACK_OBJECT_POSITIVE_INTEGER)
        *real = (double)item->via.u64;
    else if (item->type == MSGPACK_OBJECT_NEGATIVE_INTEGER)
        *real = (double)item->via.i64;
    else
        return false;
    return true;
}

/* Stores a number that plainly fits its type. Any other item is for the daemon to judge. */
static bool item_store(const msgpack_object *item, enum gpufuse_dtype dtype, void *data,
                       size_t index) {
    union element value;
    if (dtype_is_float(dtype)) {
        if (!real_parse(item, &value.real))
            return false;
        element_store(dtype, data, index, value);
        return isfinite(element_load(dtype, data, index).real);
    }
    bool negative = item->type == MSGPACK_OBJECT_NEGATIVE_INTEGER;
    if (negative ? !dtype_is_signed(dtype)
                 : item->type != MSGPACK_OBJECT_POSITIVE_INTEGER || item->via.i64 < 0)
        return false;
    value.integer = item->via.i64;
    element_store(dtype, data, index, value);
    return element_load(dtype, data, index).integer == value.integer;
}

/* False leaves the constant in the message: it is small, or not plainly right. */
static bool constant_take_data(msgpack_zone *zone, const msgpack_object *constant,
                               struct named_array *result) {
    struct gpufuse_array *array = &result->array;
    const msgpack_object *data = message_find(constant, "data");
    if (!data || !constant_describe(constant, array) || array->size <= LARGEST_IN_MESSAGE)
        return false;
    bool raw = data->type == MSGPACK_OBJECT_BIN && data->via.bin.size == array->size;
    bool listed = data->type == MSGPACK_OBJECT_ARRAY && data->via.array.size == array_count(array);
    void *elements = raw || listed ? zone_allocate(zone, array->size, NULL) : NULL;
    if (!elements)
        return false;
    if (raw)
        memcpy(elements, data->via.bin.ptr, array->size);
    for (size_t i = 0; listed && i < data->via.array.size; i++) {
        if (!item_store(&data->via.array.ptr[i], array->dtype, elements, i))
            return false;
    }
    array->data = elements;
    array_bind_as_bytes(array);
    result->name = constant_text(zone, constant, "name", NULL);
    return result->name != NULL;
}

bool constants_extract(struct gpufuse_import *import, const char *directory,
                       struct gpufuse_error *error) {
    msgpack_object_array list = constants_list(&import->tree);
    import->constants = zone_allocate(&import->zone, list.size * sizeof *import->constants, error);
    struct safetensors_reader reader = {.zone = &import->zone};
    bool done = import->constants != NULL;
    for (uint32_t i = 0; done && i < list.size; i++) {
        msgpack_object *constant = &list.ptr[i];
        struct named_array *result = &import->constants[import->constant_count];
        if (message_find(constant, "file")) {
            done = constant_read_file(&reader, directory, constant, result, error);
            tree_remove(constant, "file");
            import->constant_count++;
        } else if (constant_take_data(&import->zone, constant, result)) {
            tree_remove(constant, "data");
            import->constant_count++;
        }
    }
    safetensors_close(&reader);
    return done;
}
