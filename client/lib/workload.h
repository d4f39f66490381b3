/* A loaded workload: the daemon's handle, and its description of the ports. */
#pragma once

#include "client/lib/request.h"

struct ports {
    struct gpufuse_port *list;
    size_t count;
};

struct gpufuse_workload {
    struct gpufuse_connection *connection;
    struct remote handle;
    struct ports inputs, outputs;
    struct reply description; /* its zone holds the ports' names */
};

/* Begins a request about a workload. */
struct writer *workload_begin_request(struct gpufuse_workload *workload, const char *type,
                                      struct gpufuse_error *error);
/* Adds the list "inputs" to the request. On failure, drops the request. */
bool workload_bind_inputs(struct gpufuse_workload *workload, struct gpufuse_tensor *const *tensors,
                          struct gpufuse_error *error);
