/* ONNX's tensors, whose elements may be raw bytes, a typed list, or part of another file. */
#include "client/import/document.h"
#include "client/import/onnx.h"
#include "proto/dtype.h"
#include "proto/error.h"

#include <ctype.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>

/* By TensorProto.DataType. The schema that we compile is older than the later rows. */
static const char *const type_names[] = {
    "undefined",
    "f32",
    "u8",
    "i8",
    "u16",
    "i16",
    "i32",
    "i64",
    "string",
    "bool",
    "f16",
    "f64",
    "u32",
    "u64",
    "complex64",
    "complex128",
    "bf16",
    "float8e4m3fn",
    "float8e4m3fnuz",
    "float8e5m2",
    "float8e5m2fnuz",
    "uint4",
    "int4",
    "float4e2m1",
    "float8e8m0",
    "uint2",
    "int2",
    "float6e2m3",
    "float6e3m2",
};

bool onnx_dtype(struct translation *translation, int64_t type, enum gpufuse_dtype *dtype) {
    if ((uint64_t)type >= sizeof type_names / sizeof *type_names) {
        translation_lack(translation, "type number %" PRId64, type);
        return false;
    }
    if (dtype_parse(type_names[type], strlen(type_names[type]), dtype))
        return true;
    translation_lack(translation, "type %s", type_names[type]);
    return false;
}

json_t *onnx_tensor_inline(const struct gpufuse_array *array) {
    return json_pack("{s:s, s:o, s:o}", "dtype", dtype_name(array->dtype), "shape",
                     document_from_integers(array->shape.dims, (size_t)array->shape.rank), "data",
                     document_from_elements(array->dtype, array->data, array_count(array)));
}

struct typed_list {
    const void *items;
    size_t count, width;
};

static struct typed_list tensor_list(const Onnx__TensorProto *tensor, enum gpufuse_dtype dtype) {
    switch (dtype) {
    case GPUFUSE_F32:
        return (struct typed_list){tensor->float_data, tensor->n_float_data, 4};
    case GPUFUSE_F64:
        return (struct typed_list){tensor->double_data, tensor->n_double_data, 8};
    case GPUFUSE_I64:
        return (struct typed_list){tensor->int64_data, tensor->n_int64_data, 8};
    case GPUFUSE_U32:
    case GPUFUSE_U64:
        return (struct typed_list){tensor->uint64_data, tensor->n_uint64_data, 8};
    default:
        return (struct typed_list){tensor->int32_data, tensor->n_int32_data, 4};
    }
}

/* Narrow types, f16 and bf16 among them, are the low bytes of each item. */
static bool elements_from_list(struct translation *translation, const Onnx__TensorProto *tensor,
                               struct gpufuse_array *array) {
    struct typed_list list = tensor_list(tensor, array->dtype);
    if (list.count != array_count(array))
        return error_set(translation->error, GPUFUSE_ERROR_INVALID,
                         "it has %zu elements, but its shape needs %zu", list.count,
                         array_count(array));
    size_t width = dtype_size(array->dtype);
    char *data = zone_allocate(&translation->import->zone, array->size, translation->error);
    for (size_t i = 0; data && i < list.count; i++)
        memcpy(data + i * width, (const char *)list.items + i * list.width, width);
    array->data = data;
    return data != NULL;
}

static bool size_check(uint64_t size, const struct gpufuse_array *array,
                       struct gpufuse_error *error) {
    return size == array->size ||
           error_set(error, GPUFUSE_ERROR_INVALID,
                     "it has %" PRIu64 " bytes, but its type and shape need %zu", size,
                     array->size);
}

static const char *external_field(const Onnx__TensorProto *tensor, const char *key) {
    for (size_t i = 0; i < tensor->n_external_data; i++) {
        if (tensor->external_data[i]->key && strcmp(tensor->external_data[i]->key, key) == 0)
            return tensor->external_data[i]->value;
    }
    return NULL;
}

/* Leaves `number` as it is if the field is absent. */
static bool external_number(const Onnx__TensorProto *tensor, const char *key, uint64_t *number,
                            struct gpufuse_error *error) {
    const char *text = external_field(tensor, key);
    if (!text)
        return true;
    char *end;
    *number = strtoull(text, &end, 10);
    return (isdigit((unsigned char)*text) && !*end) ||
           error_set(error, GPUFUSE_ERROR_INVALID, "its external %s is not a number", key);
}

static bool path_is_under(const char *path, const char *directory) {
    size_t length = strlen(directory);
    return strncmp(path, directory, length) == 0 && (path[length] == '/' || length == 1);
}

/* Judged with links followed. Download caches keep a model and its data as links into one folder,
 * so the folder where the model really is counts as beside it too. */
static bool path_is_beside_model(const char *resolved, struct onnx_origin origin) {
    char place[PATH_MAX];
    return (realpath(origin.directory, place) && path_is_under(resolved, place)) ||
           (origin.path && realpath(origin.path, place) && path_is_under(resolved, dirname(place)));
}

static bool external_read(struct translation *translation, const char *location, uint64_t offset,
                          struct gpufuse_array *array) {
    struct gpufuse_error *error = translation->error;
    msgpack_zone *zone = &translation->import->zone;
    const char *path = path_resolve(zone, translation->origin.directory, location, error);
    char resolved[PATH_MAX];
    if (!path)
        return false;
    if (!realpath(path, resolved))
        return error_from_errno(error, "cannot find it");
    if (location[0] == '/' || !path_is_beside_model(resolved, translation->origin))
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "it must be a relative path that stays in the model's folder");
    array->data = bytes_read_range(zone, resolved, offset, array->size, error);
    return array->data != NULL;
}

static bool elements_from_file(struct translation *translation, const Onnx__TensorProto *tensor,
                               struct gpufuse_array *array) {
    struct gpufuse_error *error = translation->error;
    const char *location = external_field(tensor, "location");
    uint64_t offset = 0;
    uint64_t length = array->size;
    if (!location)
        return error_set(error, GPUFUSE_ERROR_INVALID, "its external data has no location");
    if (!external_number(tensor, "offset", &offset, error) ||
        !external_number(tensor, "length", &length, error) || !size_check(length, array, error))
        return false;
    return external_read(translation, location, offset, array) ||
           error_prefix(error, "external data \"%s\"", location);
}

bool onnx_tensor_read(struct translation *translation, const Onnx__TensorProto *tensor,
                      struct gpufuse_array *array) {
    *array = (struct gpufuse_array){0};
    if (!onnx_dtype(translation, tensor->data_type, &array->dtype))
        return true;
    for (size_t axis = 0; axis < tensor->n_dims; axis++) {
        if (!array_add_axis(array, tensor->dims[axis], translation->error))
            return false;
    }
    if (!array_measure(array, translation->error))
        return false;
    if (tensor->data_location == ONNX__TENSOR_PROTO__DATA_LOCATION__EXTERNAL)
        return elements_from_file(translation, tensor, array);
    if (tensor->raw_data.len == 0)
        return elements_from_list(translation, tensor, array);
    array->data = tensor->raw_data.data;
    return size_check(tensor->raw_data.len, array, translation->error);
}
