/* The safetensors format: the length of a table (u64), the table (JSON; for each name, its dtype,
 * shape and data_offsets), then the elements. Only the tensors asked for are read. */
#include "client/import/safetensors.h"

#include "client/import/document.h"
#include "proto/dtype.h"
#include "proto/error.h"

enum { LENGTH_SIZE = 8, MAX_TABLE_SIZE = 100000000 /* the format's own limit */ };

static const char *const type_names[DTYPE_COUNT] = {
    [GPUFUSE_BOOL] = "BOOL", [GPUFUSE_U8] = "U8",   [GPUFUSE_I8] = "I8",     [GPUFUSE_U16] = "U16",
    [GPUFUSE_I16] = "I16",   [GPUFUSE_U32] = "U32", [GPUFUSE_I32] = "I32",   [GPUFUSE_U64] = "U64",
    [GPUFUSE_I64] = "I64",   [GPUFUSE_F16] = "F16", [GPUFUSE_BF16] = "BF16", [GPUFUSE_F32] = "F32",
    [GPUFUSE_F64] = "F64",
};

void safetensors_close(struct safetensors_reader *reader) {
    json_decref(reader->table);
    reader->table = NULL;
}

static bool table_load(struct safetensors_reader *reader, const char *path,
                       struct gpufuse_error *error) {
    if (reader->table && strcmp(reader->table_path, path) == 0)
        return true;
    safetensors_close(reader);
    const uint64_t *length = bytes_read_range(reader->zone, path, 0, LENGTH_SIZE, error);
    if (!length)
        return false;
    if (*length > MAX_TABLE_SIZE)
        return error_set(error, GPUFUSE_ERROR_INVALID, "it is not a safetensors file");
    const char *text = bytes_read_range(reader->zone, path, LENGTH_SIZE, *length, error);
    if (!text)
        return false;
    reader->table = document_parse(text, *length, error);
    if (!reader->table)
        return error_prefix(error, "its table of tensors");
    json_object_del(reader->table, "__metadata__");
    reader->table_path = path;
    reader->table_end = LENGTH_SIZE + *length;
    return true;
}

static json_t *table_find(json_t *table, const char *name, struct gpufuse_error *error) {
    json_t *entry = name ? json_object_get(table, name) : NULL;
    if (entry)
        return entry;
    size_t count = json_object_size(table);
    if (count == 1 && !name)
        return json_object_iter_value(json_object_iter(table));
    if (count == 0)
        error_set(error, GPUFUSE_ERROR_INVALID, "it holds no tensors");
    else if (name)
        error_set(error, GPUFUSE_ERROR_INVALID,
                  "it has no tensor \"%s\" (it has %zu; the first is \"%s\")", name, count,
                  json_object_iter_key(json_object_iter(table)));
    else
        error_set(error, GPUFUSE_ERROR_INVALID, "it holds %zu tensors, so one must be named",
                  count);
    return NULL;
}

static bool entry_describe(const char *type, const json_t *shape, struct gpufuse_array *array,
                           struct gpufuse_error *error) {
    int dtype = 0;
    while (dtype < DTYPE_COUNT && strcmp(type_names[dtype], type) != 0)
        dtype++;
    if (dtype == DTYPE_COUNT)
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED, "the type %s is not supported", type);
    array->dtype = (enum gpufuse_dtype)dtype;
    for (size_t axis = 0; axis < json_array_size(shape); axis++) {
        const json_t *size = json_array_get(shape, axis);
        if (!array_add_axis(array, json_is_integer(size) ? json_integer_value(size) : -1, error))
            return false;
    }
    return array_measure(array, error);
}

bool safetensors_read(struct safetensors_reader *reader, const char *path, const char *name,
                      struct gpufuse_array *array, struct gpufuse_error *error) {
    json_t *entry = table_load(reader, path, error) ? table_find(reader->table, name, error) : NULL;
    if (!entry)
        return false;
    const char *type = NULL;
    json_t *shape = NULL;
    json_int_t begin = 0;
    json_int_t end = 0;
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &type, "shape", &shape, "data_offsets",
                    &begin, &end) != 0 ||
        !json_is_array(shape))
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the tensor's entry needs a dtype, a shape and two data_offsets");
    if (!entry_describe(type, shape, array, error))
        return false;
    if (begin < 0 || end < begin || (size_t)(end - begin) != array->size)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the tensor's data_offsets do not span the %zu bytes that it needs",
                         array->size);
    array->data = bytes_read_range(reader->zone, path, reader->table_end + (uint64_t)begin,
                                   array->size, error);
    return array->data != NULL;
}

static char *table_format(const struct named_array *tensors, size_t count) {
    json_t *table = json_object();
    json_int_t offset = 0;
    int failed = 0;
    for (size_t i = 0; i < count; i++) {
        const struct gpufuse_array *array = &tensors[i].array;
        json_int_t end = offset + (json_int_t)array->size;
        failed |= json_object_set_new(
            table, tensors[i].name,
            json_pack("{s:s, s:o, s:[II]}", "dtype", type_names[array->dtype], "shape",
                      document_from_integers(array->shape.dims, (size_t)array->shape.rank),
                      "data_offsets", offset, end));
        offset = end;
    }
    char *text = failed ? NULL : json_dumps(table, JSON_COMPACT);
    json_decref(table);
    return text;
}

bool safetensors_save(const char *path, const struct named_array *tensors, size_t count,
                      struct gpufuse_error *error) {
    char *table = table_format(tensors, count);
    if (!table)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "a constant's name is not UTF-8, or memory ran out");
    FILE *stream = stream_create(path, error);
    if (stream) {
        uint64_t length = (strlen(table) + LENGTH_SIZE - 1) / LENGTH_SIZE * LENGTH_SIZE;
        (void)fwrite(&length, LENGTH_SIZE, 1, stream);
        (void)fprintf(stream, "%-*s", (int)length, table);
        for (size_t i = 0; i < count; i++)
            (void)fwrite(tensors[i].array.data, 1, tensors[i].array.size, stream);
    }
    free(table);
    return stream && stream_finish(stream, error);
}
