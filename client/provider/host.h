/* ONNX Runtime, as the library that it has loaded sees it: a table of functions, and a log.
 *
 * Within the provider a failure is a struct gpufuse_error, as everywhere. It is made of a status
 * where we call the runtime, and becomes one again where we return to it. */
#pragma once

#include "proto/error.h"

#include <onnxruntime_c_api.h>

enum {
    /* Whatever the headers' version, we call and offer only what this one has. */
    HOST_VERSION = 23,
    /* Earlier ones give the same names to the fused nodes of each graph, and then refuse them. */
    FIRST_VERSION_OF_MANY_GRAPHS = 25,
    /* Earlier ones do not give a fused node the values that its subgraphs read from outside. */
    FIRST_VERSION_OF_CAPTURES = 27,
};

struct host {
    const OrtApi *api;
    const OrtLogger *logger;
    long version; /* the 23 of 1.23 */
};

/* Calls a function of the runtime, and is false if that failed. */
#define HOST_CALL(host, error, function, ...)                                                      \
    host_succeeded(host, (host)->api->function(__VA_ARGS__), error)

/* Releases `status`. */
bool host_succeeded(const struct host *host, OrtStatus *status, struct gpufuse_error *error);
OrtStatus *host_failure(const struct host *host, struct gpufuse_error *error);
void host_say(const struct host *host, OrtLoggingLevel level, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* A tensor of the runtime, whose elements it goes on owning. Strings have no `data`. */
struct host_tensor {
    ONNXTensorElementDataType type;
    struct gpufuse_shape shape;
    const void *data;
    size_t size;
};

bool host_tensor_read(const struct host *host, const OrtValue *value, struct host_tensor *tensor,
                      struct gpufuse_error *error);
