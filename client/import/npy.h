/* NumPy's file of one array. */
#pragma once

#include "client/import/files.h"

bool npy_recognise(struct bytes file);
/* The array may point into `file`, and rewrite it. */
bool npy_decode(msgpack_zone *zone, struct bytes file, struct gpufuse_array *array,
                struct gpufuse_error *error);

enum { NPY_HEADER_CAPACITY = 512 }; /* eight dimensions of 20 digits take half of it */
/* All that comes before the elements. Returns its size. */
size_t npy_header(char header[NPY_HEADER_CAPACITY], const struct gpufuse_array *array);
void npy_write(FILE *stream, const struct gpufuse_array *array);
