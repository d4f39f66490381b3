/* Reads an array from a file of any format. */
#pragma once

#include "client/import/safetensors.h"

/* The elements live in the reader's zone, whatever the format. `path` must outlive the reader. */
bool array_read(struct safetensors_reader *reader, const char *path, const char *name,
                struct gpufuse_array *array, struct gpufuse_error *error);
