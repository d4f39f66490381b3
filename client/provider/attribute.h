/* The runtime's attributes and tensors as ONNX's messages, which is how the importer takes them. */
#pragma once

#include "client/provider/host.h"

#include <msgpack.h>
#include <onnx.pb-c.h>

struct reading {
    const struct host *host;
    msgpack_zone *zone; /* holds all that is read */
    struct gpufuse_error *error;
};

/* Zeroed. */
void *reading_allocate(const struct reading *reading, size_t count, size_t size);
char *reading_copy(const struct reading *reading, const char *text);

/* Elements of more than `most_copied` bytes stay the runtime's. */
Onnx__TensorProto *tensor_read(const struct reading *reading, const OrtValue *value,
                               size_t most_copied);
/* A graph is left empty: see outline.c. */
Onnx__AttributeProto *attribute_read(const struct reading *reading, const OrtOpAttr *source);
