#include "client/import/onnx/tensor.h"

#include "client/import/document.h"
#include "proto/dtype.h"
#include "proto/error.h"

#include <ctype.h>
#include <inttypes.h>

enum { MOST_DENSIFIED_BYTES = 1 << 30 };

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
    "u4",
    "i4",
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
    if (dtype_parse_with_packed(type_names[type], strlen(type_names[type]), dtype))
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
        return (struct typed_list){
            .items = tensor->float_data, .count = tensor->n_float_data, .width = 4};
    case GPUFUSE_F64:
        return (struct typed_list){
            .items = tensor->double_data, .count = tensor->n_double_data, .width = 8};
    case GPUFUSE_I64:
        return (struct typed_list){
            .items = tensor->int64_data, .count = tensor->n_int64_data, .width = 8};
    case GPUFUSE_U32:
    case GPUFUSE_U64:
        return (struct typed_list){
            .items = tensor->uint64_data, .count = tensor->n_uint64_data, .width = 8};
    default:
        return (struct typed_list){
            .items = tensor->int32_data, .count = tensor->n_int32_data, .width = 4};
    }
}

/* Narrow types, f16 and bf16 among them, are the low bytes of each item, and so is a pair of 4
 * bits. */
static bool elements_from_list(struct translation *translation, const Onnx__TensorProto *tensor,
                               struct gpufuse_array *array) {
    struct typed_list list = tensor_list(tensor, array->dtype);
    size_t width = dtype_size(array->dtype);
    if (list.count != array->size / width)
        return error_set(translation->error, GPUFUSE_ERROR_INVALID,
                         "it has %zu elements, but its shape needs %zu", list.count,
                         array->size / width);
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
    array->data = onnx_external_read(&translation->import->zone, translation->origin, location,
                                     offset, array->size, error);
    return array->data || error_prefix(error, "external data \"%s\"", location);
}

static bool array_set_shape(struct gpufuse_array *array, const int64_t *dims, size_t rank,
                            struct gpufuse_error *error) {
    for (size_t axis = 0; axis < rank; axis++) {
        if (!array_add_axis(array, dims[axis], error))
            return false;
    }
    return array_measure(array, error);
}

bool onnx_tensor_read(struct translation *translation, const Onnx__TensorProto *tensor,
                      struct gpufuse_array *array) {
    *array = (struct gpufuse_array){0};
    if (!onnx_dtype(translation, tensor->data_type, &array->dtype) || translation->surveying)
        return true;
    if (!array_set_shape(array, tensor->dims, tensor->n_dims, translation->error))
        return false;
    if (tensor->data_location == ONNX__TENSOR_PROTO__DATA_LOCATION__EXTERNAL)
        return elements_from_file(translation, tensor, array);
    if (tensor->raw_data.len == 0)
        return elements_from_list(translation, tensor, array);
    array->data = tensor->raw_data.data;
    return size_check(tensor->raw_data.len, array, translation->error);
}

/* Indices are positions in the flat tensor, or rows of coordinates. Negative if it is outside. */
static int64_t sparse_position(const struct gpufuse_array *indices, size_t item,
                               const struct gpufuse_array *dense) {
    bool is_flat = indices->shape.rank == 1;
    size_t depth = is_flat ? 1 : (size_t)dense->shape.rank;
    int64_t position = 0;
    for (size_t axis = 0; axis < depth; axis++) {
        int64_t length = is_flat ? (int64_t)array_count(dense) : dense->shape.dims[axis];
        int64_t index = element_load(indices->dtype, indices->data, item * depth + axis).integer;
        if (index < 0 || index >= length)
            return -1;
        position = position * length + index;
    }
    return position;
}

static bool sparse_scatter(struct translation *translation, const Onnx__TensorProto *places,
                           const struct gpufuse_array *values, const struct gpufuse_array *dense,
                           char *data) {
    struct gpufuse_array indices = {0};
    size_t count = array_count(values), width = dtype_size(values->dtype);
    if (count == 0)
        return true;
    if (places && !onnx_tensor_read(translation, places, &indices))
        return false;
    size_t depth = indices.shape.rank == 1 ? 1 : (size_t)dense->shape.rank;
    if (!indices.data || dtype_is_float(indices.dtype) || array_count(&indices) != count * depth)
        return error_set(translation->error, GPUFUSE_ERROR_INVALID,
                         "it needs an integer index for each of its %zu values", count);
    for (size_t i = 0; i < count; i++) {
        int64_t position = sparse_position(&indices, i, dense);
        if (position < 0)
            return error_set(translation->error, GPUFUSE_ERROR_INVALID,
                             "the index of its value %zu is out of range", i);
        memcpy(data + (size_t)position * width, (const char *)values->data + i * width, width);
    }
    return true;
}

bool onnx_sparse_read(struct translation *translation, const Onnx__SparseTensorProto *sparse,
                      struct gpufuse_array *array) {
    struct gpufuse_error *error = translation->error;
    struct gpufuse_array values;
    *array = (struct gpufuse_array){0};
    if (!sparse->values)
        return error_set(error, GPUFUSE_ERROR_INVALID, "it is sparse, but has no values");
    if (!onnx_tensor_read(translation, sparse->values, &values))
        return false;
    if (dtype_is_packed(values.dtype))
        translation_lack(translation, "sparse tensors of 4 bits");
    if (!values.data || dtype_is_packed(values.dtype))
        return true;
    array->dtype = values.dtype;
    if (!array_set_shape(array, sparse->dims, sparse->n_dims, error))
        return false;
    if (array->size > MOST_DENSIFIED_BYTES - translation->densified_bytes)
        return error_set(error, GPUFUSE_ERROR_LIMIT,
                         "with their zeros, the sparse tensors take more than 1 GiB");
    translation->densified_bytes += array->size;
    char *data = zone_allocate(&translation->import->zone, array->size, error);
    array->data = data;
    return data && sparse_scatter(translation, sparse->indices, &values, array,
                                  memset(data, 0, array->size));
}
