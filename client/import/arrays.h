/* The file formats that hold arrays. */
#pragma once

#include "client/import/files.h"

#include <jansson.h>

struct named_array {
    const char *name;
    struct gpufuse_array array;
};

/* Reads arrays from files of any format. It keeps the table of the last safetensors file, since a
 * workload usually takes all its constants from one. Zero all but `zone` to start. */
struct array_reader {
    msgpack_zone *zone;
    const char *table_path;
    json_t *table;
    uint64_t table_end;
};

/* `path` must outlive the reader. */
bool array_reader_read(struct array_reader *reader, const char *path, const char *name,
                       struct gpufuse_array *array, struct gpufuse_error *error);
void array_reader_close(struct array_reader *reader);

bool npy_recognise(struct bytes file);
/* The array may point into `file`, and rewrite it. */
bool npy_decode(msgpack_zone *zone, struct bytes file, struct gpufuse_array *array,
                struct gpufuse_error *error);
void npy_write(FILE *stream, const struct gpufuse_array *array);

bool picture_recognise(struct bytes file);
bool picture_decode(msgpack_zone *zone, struct bytes file, struct gpufuse_array *array,
                    struct gpufuse_error *error);
bool picture_save(const char *path, const struct gpufuse_array *array, struct gpufuse_error *error);

bool safetensors_read(struct array_reader *reader, const char *path, const char *name,
                      struct gpufuse_array *array, struct gpufuse_error *error);
bool safetensors_save(const char *path, const struct named_array *tensors, size_t count,
                      struct gpufuse_error *error);
