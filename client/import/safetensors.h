/* The safetensors file of named arrays. */
#pragma once

#include "client/import/files.h"

#include <jansson.h>

/* It keeps the table of the last file, since a workload usually takes all its constants from one.
 * Zero all but `zone` to start. */
struct safetensors_reader {
    msgpack_zone *zone;
    const char *table_path;
    json_t *table;
    uint64_t table_end;
};

void safetensors_close(struct safetensors_reader *reader);

/* `path` must outlive the reader. */
bool safetensors_read(struct safetensors_reader *reader, const char *path, const char *name,
                      struct gpufuse_array *array, struct gpufuse_error *error);
bool safetensors_save(const char *path, const struct named_array *tensors, size_t count,
                      struct gpufuse_error *error);
