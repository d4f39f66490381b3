/* A state: the daemon's handle, and which of its workload's ports it carries. */
#pragma once

#include "client/lib/request.h"

struct gpufuse_state {
    struct gpufuse_connection *connection;
    struct remote handle;
    size_t input_count, output_count;
    bool carries[]; /* for each input, and then for each output */
};

/* Adds the field "state" to the request that `connection` has begun. On failure, drops that. */
bool state_bind(const struct gpufuse_state *state, struct gpufuse_connection *connection,
                struct gpufuse_error *error);
