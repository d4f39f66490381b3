/* NumPy's file of one array. */
#pragma once

#include "client/import/files.h"

bool npy_recognise(struct bytes file);
/* The array may point into `file`, and rewrite it. */
bool npy_decode(msgpack_zone *zone, struct bytes file, struct gpufuse_array *array,
                struct gpufuse_error *error);
void npy_write(FILE *stream, const struct gpufuse_array *array);
