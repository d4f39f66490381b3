/* Where a model's external data may lie. A model can come from anyone, and must not be able to make
 * the user's other files its weights. */
#pragma once

#include "client/import/files.h"

/* Either may be NULL. */
struct onnx_origin {
    const char *directory;
    const char *path; /* of the model's own file */
};

/* Reads exactly `size` bytes at `offset` of the file that a model calls `location`. */
void *onnx_external_read(msgpack_zone *zone, struct onnx_origin origin, const char *location,
                         uint64_t offset, uint64_t size, struct gpufuse_error *error);
